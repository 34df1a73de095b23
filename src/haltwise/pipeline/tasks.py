"""The table of tasks."""

import inspect
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from haltwise.deploy.fitted import Fitted
from haltwise.deploy.folder import MANIFEST
from haltwise.deploy.task import Task
from haltwise.inference.errors import HaltwiseError
from haltwise.tasks import denoise

#: Each task's folder, and the built-in names that `fit` sends there. Any other model is a classifier.
TASKS = {"classify": (), "sparse": ("lista", "vamp"), "denoise": ("denoiser", "dncnn"), "fewshot": ("fewshot", "maml")}
#: Saved models that come with the package, by the name under which they load.
SHIPPED = {"denoiser": denoise.SHIPPED}
#: The options that say how to read held-out data.
DATA_OPTIONS = ("no_labels", "text", "label", "snr", "sigma", "ways", "shots", "vary")
#: What every task does, whether or not it offers a choice.
EVERYWHERE = (("runtime", "torch"), ("precision", "no"))


def shipped_as(folder: str | Path) -> Path | None:
    return None if Path(folder, MANIFEST).exists() else SHIPPED.get(str(folder))


def task_named(name: str) -> Task:
    if name not in TASKS:
        raise HaltwiseError(
            f"Expected a model for one of {list(TASKS)}, but got {name!r}. Upgrade haltwise to open it."
        )
    task: Task = import_module(f"haltwise.tasks.{name}.task").TASK
    return task


def task_to_fit(model: object) -> Task:
    built_in = (name for name, models in TASKS.items() if isinstance(model, str) and model in models)
    return task_named(next(built_in, "classify"))


def task_of(fitted: object) -> Task:
    if not isinstance(fitted, Fitted):
        raise HaltwiseError(f"Expected what fit or load returned, but got {type(fitted).__name__}. Load it first.")
    return task_named(fitted.task)


def accepted(task: Task, function: Callable[..., Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """The `options` that were set, provided that the task's `function` takes them all."""
    taken = inspect.signature(function).parameters
    given = {name: value for name, value in options.items() if not _is_unset(value)}
    if foreign := [name for name, value in given.items() if name not in taken and (name, value) not in EVERYWHERE]:
        raise HaltwiseError(f"--{foreign[0].replace('_', '-')} does not apply to {task.noun}. Leave it out.")
    return {name: value for name, value in given.items() if name in taken}


def _is_unset(value: Any) -> bool:
    return value is None or value is False or (isinstance(value, tuple) and not value)
