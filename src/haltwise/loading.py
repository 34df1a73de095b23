"""Opening a model. An exported file needs no torch, so the rest of haltwise is imported only for a folder."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from haltwise.inference.errors import HaltwiseError, needing_torch
from haltwise.inference.manifest import MANIFEST, locate_model
from haltwise.prediction.answerer import Answerer
from haltwise.prediction.cross_encoder import CrossEncoderAdapter
from haltwise.prediction.exported import Exported
from haltwise.prediction.pipelines import Pipeline, pipeline_for

if TYPE_CHECKING:
    from haltwise.tasks.fitted import ModelSource

#: What transformers calls the tasks.
TASKS = {"sentiment-analysis": "text-classification", "ner": "token-classification"}
TASKS |= {f"{kind}-classification": f"{kind}-classification" for kind in ("text", "token", "image", "zero-shot")}


def load(
    folder: str | Path,
    model: "ModelSource | None" = None,
    *,
    device: str = "auto",
    runtime: str | None = None,
    threads: int = 0,
    revision: str | None = None,
    token: str | bool | None = None,
) -> Any:
    """Open a saved model from a folder or the Hugging Face hub, an exported file, or the shipped "denoiser".

    One from your own code needs that `model` again, and a student the function to defer to. `runtime` defaults to the
    one fitted for. An exported file gives NumPy arrays, and anything else is a `Fitted`, which gives tensors.
    `threads` limits those of the model; for a `Fitted` it sets torch's, for the whole process. `revision` and `token`
    are those of a repository on the hub.
    """
    _check_threads(threads)
    path = locate_model(folder, revision, token)
    if not is_exported(path):
        with needing_torch():
            import torch

            from haltwise import api
        if threads:
            torch.set_num_threads(threads)
        return api.load(path, model, device=device, runtime=runtime)
    if not _suits_graph(model, device, runtime):
        raise HaltwiseError(f"{path} runs by itself, in ONNX Runtime on the CPU. Drop --model, --device and --runtime.")
    return Exported(path, threads)


def pipeline(
    folder: Any,
    model: Any = None,
    *,
    device: str | int = "auto",
    runtime: str | None = None,
    threads: int = 0,
    revision: str | None = None,
    token: str | bool | None = None,
    **options: Any,
) -> Pipeline:
    """Wrap a loaded model, or what `load` opens, as a transformers-style pipeline. `options` are for every call.

    As there, the task may come first: `pipeline("text-classification", model="fast.onnx")`.
    """
    task = TASKS.get(str(folder)) if model is not None else None
    if task:
        folder, model = model, None
    if isinstance(device, int):  # As transformers numbers them.
        device = "cpu" if device < 0 else f"cuda:{device}"
    if isinstance(folder, str | Path):
        folder = quickest(locate_model(folder, revision, token), model, device, runtime, threads)
    elif threads or revision:
        raise HaltwiseError("threads and revision are for opening a model, but this one is open. Pass them to load.")
    found = pipeline_for(answerer(folder), **options)
    if task not in (None, found.task):
        raise HaltwiseError(f"Expected a model for {task}, but this one is for {found.task}.")
    return found


def as_cross_encoder(fitted: Any) -> CrossEncoderAdapter:
    """Wrap a fitted model of pairs for code that expects a `CrossEncoder`, or one of LangChain's cross-encoders."""
    return CrossEncoderAdapter(answerer(fitted))


def as_sklearn(fitted: Any) -> Any:
    """Wrap a fitted classifier or scorer as an estimator of scikit-learn, whose `fit` changes nothing."""
    if not find_spec("sklearn"):
        raise HaltwiseError("as_sklearn needs scikit-learn. Run pip install scikit-learn.")
    from haltwise.prediction.estimators import estimator_for

    return estimator_for(answerer(fitted))


def quickest(
    folder: str | Path, model: Any, device: str, runtime: str | None, threads: int = 0, audits: bool = False
) -> Any:
    """Open a model as `load` does, but of a folder that holds an ONNX graph, open only that graph.

    If the caller `audits`, the graph serves only if the original model is in it.
    """
    _check_threads(threads)
    path = locate_model(folder)
    if _suits_graph(model, device, runtime):
        if is_exported(path):
            return Exported(path, threads)
        graph = Exported.in_folder(path, threads) if (path / MANIFEST).is_file() else None
        if graph and (not audits or _audits_itself(graph)):
            return graph
    return load(path, model, device=device, runtime=runtime, threads=threads)


def answerer(opened: Any) -> Answerer:
    if not isinstance(opened, Answerer):
        found = getattr(opened, "noun", type(opened).__name__)
        raise HaltwiseError(f"Expected a fitted model for texts or images, but got {found}. Use `predict`.")
    return opened


def is_exported(path: Path) -> bool:
    return path.is_file() or (path.suffix.lower() == ".onnx" and not path.is_dir())


def _audits_itself(graph: Exported) -> bool:
    """Tell whether the graph's last exit is the best reference at hand. One in int8 is only if torch is missing."""
    reference = graph.facts["reference"]
    return bool(reference == "float32" or (reference and len(graph.exit_names) > 1 and not find_spec("torch")))


def _check_threads(threads: object) -> None:
    if not isinstance(threads, int) or threads < 0:
        raise HaltwiseError(f"Expected threads as a whole number, or 0 for one on each core, but got {threads!r}.")


def _suits_graph(model: object, device: str, runtime: str | None) -> bool:
    return model is None and str(device) in ("auto", "cpu") and runtime in (None, "auto", "onnx")
