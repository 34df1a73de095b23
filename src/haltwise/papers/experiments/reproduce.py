"""Running an experiment by name and recording where its figures came from."""

import _thread
import multiprocessing
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path

import torch

from haltwise.core.processes import Processes
from haltwise.inference.errors import HaltwiseError, require, suggest, warn
from haltwise.papers.experiments import (
    denoise,
    denoise_mixed,
    dsn_depth,
    dsn_imagenet,
    dsn_mnist,
    dsn_mnist_chosen,
    dsn_nin,
    dsn_recipes,
    fewshot,
    fewshot_shots,
    optimal_stopping,
    sparse,
    sparse_mixed,
    vgg_stop,
)
from haltwise.papers.experiments.fewshot_settings import SETTINGS
from haltwise.papers.experiments.workspace import MIXED_PRECISION, Json, Table, Workspace
from haltwise.runtimes.timing import hardware

#: What runs each experiment, and the figures that others measured. Those of `fewshot` depend on its setting.
EXPERIMENTS: dict[str, tuple[Callable[[Workspace], Table], Table]] = {
    "denoise": (denoise.run, denoise.PUBLISHED),
    "denoise-mixed": (denoise_mixed.run, {}),
    "dsn-cifar10": (dsn_nin.cifar10, dsn_nin.PUBLISHED_CIFAR10),
    "dsn-cifar10-augmented": (dsn_nin.cifar10_augmented, dsn_nin.PUBLISHED_AUGMENTED),
    "dsn-cifar100": (dsn_nin.cifar100, dsn_nin.PUBLISHED_CIFAR100),
    "dsn-depth": (dsn_depth.run, {}),
    "dsn-imagenet": (dsn_imagenet.run, dsn_imagenet.PUBLISHED),
    "dsn-mnist": (dsn_mnist.run, dsn_mnist.PUBLISHED),
    "dsn-mnist-chosen": (dsn_mnist_chosen.run, dsn_mnist_chosen.PUBLISHED),
    "dsn-recipes": (dsn_recipes.run, {}),
    "dsn-svhn": (dsn_nin.svhn, dsn_nin.PUBLISHED_SVHN),
    "fewshot": (fewshot.run, {}),
    "fewshot-cifar-fs": (fewshot.cifar_fs, {}),
    "fewshot-shots": (fewshot_shots.run, {}),
    "optimal-stopping": (optimal_stopping.run, optimal_stopping.PUBLISHED),
    "sparse": (sparse.run, sparse.PUBLISHED),
    "sparse-mixed": (sparse_mixed.run, {}),
    "vgg-stop": (vgg_stop.run, vgg_stop.PUBLISHED),
}
PLOTTED = ("dsn-depth", "dsn-mnist", "fewshot", "fewshot-cifar-fs", "fewshot-shots", "sparse")
PRESETS = ("smoke", "cpu", "gpu", "paper")


def reproduce(
    name: str,
    preset: str = "cpu",
    data: str | Path | None = None,
    out: str | Path = Path("results"),
    setting: str | None = None,
    workers: int = 1,
    time_limit: float | None = None,
) -> Json:
    """Run an experiment, or resume it, and write what this returns to `out`/`name`.json.

    The result has `command`, `commit`, `hardware`, `seconds` and `table`, which maps row to column to number.
    Rows whose names end in "(published)" were measured by others. `workers` processes share the experiment's parts.
    After `time_limit` minutes it stops with an error, and the same call goes on from there.
    """
    if name not in EXPERIMENTS:
        raise HaltwiseError(
            f"Expected an experiment among {list(EXPERIMENTS)}, but got {name!r}.{suggest(name, EXPERIMENTS)}"
        )
    if preset not in PRESETS:
        raise HaltwiseError(f"Expected a preset among {list(PRESETS)}, but got {preset!r}.{suggest(preset, PRESETS)}")
    if data is not None and not Path(data).is_dir():
        raise HaltwiseError(f"Expected --data to be a folder, but {data} is not one.")
    if workers < 1 or not (time_limit is None or time_limit > 0):
        raise HaltwiseError(f"Expected positive --workers and --time-limit, but got {workers} and {time_limit}.")
    run, published = EXPERIMENTS[name]
    settings = SETTINGS if name == "fewshot" else {}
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
    if workspace.is_gpu and workspace.device.type == "cpu":
        warn("The gpu preset is running on the CPU, where it may take days. The cpu preset takes an hour or two.")
    if workers > 1:
        options += f" --workers {workers}"
    try:
        with _limited(time_limit), _helped(run, workspace, workers - 1):
            table = run(workspace)
    except (HaltwiseError, KeyboardInterrupt):
        workspace.save()
        if workspace.is_empty():  # Or a mistaken --data would stand in the way of the right one.
            workspace.clear()
        raise
    environment = "" if workspace.is_gpu or workspace.precision == "no" else f"{MIXED_PRECISION}={workspace.precision} "
    result = {
        "command": f"{environment}haltwise reproduce {name} --preset {preset}{options}",
        "commit": "+".join(workspace.commits),
        "hardware": hardware(workspace.device),
        "seconds": round(workspace.seconds, 1),
        "table": table | {f"{row} (published)": columns for row, columns in published.items()},
    }
    workspace.write(workspace.out / f"{label}.json", result)
    workspace.clear()
    return result


@contextmanager
def _limited(minutes: float | None) -> Iterator[None]:
    """Interrupt the block after that many `minutes`, as Ctrl-C would, and then say how to go on."""
    if minutes is None:
        yield
        return
    timer = threading.Timer(60 * minutes, _thread.interrupt_main)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores Ctrl-C.
    timer.start()
    try:
        yield
    except KeyboardInterrupt:
        if not timer.finished.wait(0.1):
            raise
        raise HaltwiseError(
            f"The experiment is not finished after {minutes:g} minutes. Run the same command again to go on."
        ) from None
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, before)


@contextmanager
def _helped(run: Callable[[Workspace], Table], workspace: Workspace, count: int) -> Iterator[None]:
    """Have `count` more processes run the experiment during the block. The first does any part that they fail at."""
    if count and workspace.processes.size > 1:
        raise HaltwiseError("Expected either --workers or `accelerate launch`, but got both. Leave one out.")
    threads = torch.get_num_threads()
    share = max(threads // (count + 1), 1)
    context = multiprocessing.get_context("spawn")  # A forked process cannot use a GPU.
    others = [context.Process(target=_help, args=(run, workspace, share)) for _ in range(count)]
    torch.set_num_threads(share)
    try:
        for other in others:
            other.start()
        yield
    finally:
        torch.set_num_threads(threads)
        for other in filter(lambda each: each.is_alive(), others):
            other.terminate()
            other.join()


def _help(run: Callable[[Workspace], Table], workspace: Workspace, threads: int) -> None:
    torch.set_num_threads(threads)
    workspace.is_first_worker = False
    workspace.processes = Processes.join()  # Opens the device in this process.
    with suppress(HaltwiseError, KeyboardInterrupt):  # The first worker meets the same, and reports it.
        run(workspace)


def commit() -> str:
    """Name the commit of the running code, marked if the source differs from it, or the version outside a checkout."""

    def git(*arguments: str) -> str:
        package = Path(__file__).parents[2]
        return subprocess.run(["git", *arguments], cwd=package, capture_output=True, text=True, check=True).stdout

    try:
        git("ls-files", "--error-unmatch", "__init__.py")  # An installed copy may lie inside someone else's checkout.
        return git("rev-parse", "--short=12", "HEAD").strip() + ("-dirty" if git("status", "--porcelain", ".") else "")
    except (OSError, subprocess.CalledProcessError):
        return f"v{metadata.version('haltwise')}"
