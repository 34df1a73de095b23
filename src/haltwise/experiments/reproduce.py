"""Running an experiment by name and recording where its figures came from.

An experiment is a module with `run(workspace) -> Table`, and `PUBLISHED`, the table of figures measured by others.
One that has several `SETTINGS`, of which the first is the default, has a `published` table in each instead.
"""

import subprocess
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

from haltwise.experiments.workspace import Workspace
from haltwise.inference.errors import HaltwiseError, suggest
from haltwise.runtimes.timing import hardware

EXPERIMENTS = (
    "denoise",
    "dsn-cifar10",
    "dsn-cifar100",
    "dsn-depth",
    "dsn-imagenet",
    "dsn-mnist",
    "dsn-svhn",
    "fewshot",
    "optimal-stopping",
    "sparse",
    "vgg-stop",
)
PRESETS = ("smoke", "cpu", "paper")


def reproduce(
    name: str,
    preset: str = "cpu",
    data: str | Path | None = None,
    out: str | Path = Path("results"),
    setting: str | None = None,
) -> dict[str, Any]:
    """Run an experiment, or resume it, and write what this returns to `out`/`name`.json.

    The result has `command`, `commit`, `hardware`, `seconds` and `table`, which maps row to column to number.
    Rows whose names end in "(published)" were measured by others.
    """
    if name not in EXPERIMENTS:
        raise HaltwiseError(
            f"Expected an experiment among {list(EXPERIMENTS)}, but got {name!r}.{suggest(name, EXPERIMENTS)}"
        )
    if preset not in PRESETS:
        raise HaltwiseError(f"Expected a preset among {list(PRESETS)}, but got {preset!r}.{suggest(preset, PRESETS)}")
    if data is not None and not Path(data).is_dir():
        raise HaltwiseError(f"Expected --data to be a folder, but {data} is not one.")
    experiment = import_module(f"haltwise.experiments.{name.replace('-', '_')}")
    settings = getattr(experiment, "SETTINGS", {})
    if setting is not None and setting not in settings:
        known = f"among {list(settings)}" if settings else f"only for an experiment that has several, unlike {name}"
        raise HaltwiseError(f"Expected a --setting {known}, but got {setting!r}.{suggest(setting, settings)}")
    default = next(iter(settings), None)
    published = settings[setting or default].published if settings else experiment.PUBLISHED
    options = ("" if data is None else " --data DIR") + ("" if setting in (None, default) else f" --setting {setting}")
    label = name if setting in (None, default) else f"{name}-{setting}"
    workspace = Workspace(label, preset, None if data is None else Path(data), Path(out), commit(), setting or default)
    try:
        table = experiment.run(workspace)
    except HaltwiseError:
        if workspace.is_empty():  # Or a mistaken --data would stand in the way of the right one.
            workspace.clear()
        raise
    except KeyboardInterrupt:
        workspace.save()
        raise
    result = {
        "command": f"haltwise reproduce {name} --preset {preset}{options}",
        "commit": "+".join(workspace.commits),
        "hardware": hardware(workspace.processes.device),
        "seconds": round(workspace.seconds, 1),
        "table": table | {f"{row} (published)": columns for row, columns in published.items()},
    }
    workspace.write(workspace.out / f"{label}.json", result)
    workspace.clear()
    return result


def commit() -> str:
    """The commit of the running code, marked if the source differs from it. Outside a checkout, the version."""

    def git(*arguments: str) -> str:
        package = Path(__file__).parents[1]
        return subprocess.run(["git", *arguments], cwd=package, capture_output=True, text=True, check=True).stdout

    try:
        git("ls-files", "--error-unmatch", "__init__.py")  # An installed copy may lie inside someone else's checkout.
        return git("rev-parse", "--short=12", "HEAD").strip() + ("-dirty" if git("status", "--porcelain", ".") else "")
    except (OSError, subprocess.CalledProcessError):
        return f"v{metadata.version('haltwise')}"
