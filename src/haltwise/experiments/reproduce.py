"""Running an experiment by name and recording where its figures came from."""

import subprocess
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

from haltwise.experiments import (
    denoise,
    dsn_depth,
    dsn_imagenet,
    dsn_mnist,
    dsn_nin,
    fewshot,
    optimal_stopping,
    sparse,
    vgg_stop,
)
from haltwise.experiments.workspace import Json, Table, Workspace
from haltwise.inference.errors import HaltwiseError, require, suggest
from haltwise.runtimes.timing import hardware

#: What runs each experiment, and the figures that others measured. Those of `fewshot` depend on its setting.
EXPERIMENTS: dict[str, tuple[Callable[[Workspace], Table], Table]] = {
    "denoise": (denoise.run, denoise.PUBLISHED),
    "dsn-cifar10": (dsn_nin.cifar10, dsn_nin.PUBLISHED_CIFAR10),
    "dsn-cifar100": (dsn_nin.cifar100, dsn_nin.PUBLISHED_CIFAR100),
    "dsn-depth": (dsn_depth.run, {}),
    "dsn-imagenet": (dsn_imagenet.run, dsn_imagenet.PUBLISHED),
    "dsn-mnist": (dsn_mnist.run, dsn_mnist.PUBLISHED),
    "dsn-svhn": (dsn_nin.svhn, dsn_nin.PUBLISHED_SVHN),
    "fewshot": (fewshot.run, {}),
    "optimal-stopping": (optimal_stopping.run, optimal_stopping.PUBLISHED),
    "sparse": (sparse.run, sparse.PUBLISHED),
    "vgg-stop": (vgg_stop.run, vgg_stop.PUBLISHED),
}
PLOTTED = ("dsn-depth", "dsn-mnist", "fewshot", "sparse")
PRESETS = ("smoke", "cpu", "paper")


def reproduce(
    name: str,
    preset: str = "cpu",
    data: str | Path | None = None,
    out: str | Path = Path("results"),
    setting: str | None = None,
) -> Json:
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
    run, published = EXPERIMENTS[name]
    settings = fewshot.SETTINGS if name == "fewshot" else {}
    if setting is not None and setting not in settings:
        known = f"among {list(settings)}" if settings else f"only for an experiment that has several, unlike {name}"
        raise HaltwiseError(f"Expected a --setting {known}, but got {setting!r}.{suggest(setting, settings)}")
    if name in PLOTTED:
        require("matplotlib", "The plot", "plots")
    default = next(iter(settings), None)
    setting = setting or default
    if setting is not None:
        published = settings[setting].published
    label = name
    options = "" if data is None else " --data DIR"
    if setting != default:
        label += f"-{setting}"
        options += f" --setting {setting}"
    workspace = Workspace(label, preset, None if data is None else Path(data), Path(out), commit(), setting)
    try:
        table = run(workspace)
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
        "hardware": hardware(workspace.device),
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
