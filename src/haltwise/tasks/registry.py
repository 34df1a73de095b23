"""The tasks by name. Each is imported when it is asked for, and its training code only to train or to measure."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from torch import nn

from haltwise.inference.errors import HaltwiseError
from haltwise.inference.manifest import MANIFEST
from haltwise.inference.zero_shot import OPTIONS
from haltwise.models.users_code import CALL, LOGGED
from haltwise.models.zero_shot import is_pipeline
from haltwise.prediction.answerer import Answerer
from haltwise.tasks.base import Task
from haltwise.tasks.fitted import Fitted

#: A task whose options, data and model are not known until it runs.
AnyTask = Task[Any, Any, Any]


@dataclass(frozen=True)
class Entry:
    fitted: str
    task: str
    #: The built-in names that `fit` sends here.
    models: tuple[str, ...] = ()
    #: The module of the task's own networks, if `fit` can start from one of those.
    networks: str | None = None


TASKS = {
    "pretrained": Entry("plans.fast:FastModel", "fitting.task:PretrainedTask"),
    "deferring": Entry("plans.deferring:Deferrer", "fitting.function_task:DeferringTask"),
    "sparse": Entry("papers.sparse.solver:Solver", "papers.sparse.task:SparseTask", ("lista", "vamp")),
    "denoise": Entry(
        "papers.denoise.denoiser:Denoiser",
        "papers.denoise.task:DenoiseTask",
        ("denoiser", "dncnn"),
        "papers.denoise.networks",
    ),
    "fewshot": Entry("papers.fewshot.learner:Learner", "papers.fewshot.task:FewShotTask", ("fewshot", "maml")),
}
#: Saved models that come with the package, by the name under which they load.
SHIPPED = {"denoiser": Path(__file__).parents[1] / "papers" / "denoise" / "shipped"}


def shipped_as(folder: str | Path) -> Path | None:
    return None if Path(folder, MANIFEST).exists() else SHIPPED.get(str(folder))


def fitted_type(name: str) -> type[Fitted]:
    if name not in TASKS:
        raise HaltwiseError(
            f"Expected a model for one of {list(TASKS)}, but got {name!r}. Upgrade haltwise to open it."
        )
    return _imported(TASKS[name].fitted)


def task_to_fit(model: object, options: Mapping[str, object]) -> type[AnyTask]:
    if isinstance(model, str) and model == LOGGED:
        return _imported("fitting.function_task:LoggedTask")
    is_function = callable(model) and not (isinstance(model, nn.Module) or is_pipeline(model))
    if is_function or (isinstance(model, str) and model.startswith(CALL)):
        return _imported(TASKS["deferring"].task)
    for entry in TASKS.values():
        is_built_in = isinstance(model, str) and model in entry.models
        if is_built_in or type(model).__module__ == f"haltwise.{entry.networks}":
            return _imported(entry.task)
    if is_pipeline(model) or any(options[name] is not None for name in OPTIONS):
        return _imported("fitting.zero_shot:ZeroShotTask")
    return _imported(TASKS["pretrained"].task)


def task_of(fitted: object) -> type[AnyTask]:
    if not isinstance(fitted, Fitted):
        fix = "Exported files only predict and serve." if isinstance(fitted, Answerer) else "Load it first."
        raise HaltwiseError(f"Expected what fit or load returned, but got {type(fitted).__name__}. {fix}")
    return _imported(TASKS[fitted.task].task)


def _imported(path: str) -> type[Any]:
    found: type[Any] = resolve_name(f"haltwise.{path}")
    return found
