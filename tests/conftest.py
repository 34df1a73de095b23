import logging
import warnings

import fitting
import listing
import pytest
import torch

import haltwise as hw
from haltwise.fitting import compiling, pipeline

# With many threads, tiny models spend their time waiting on each other, and `fit` would judge their exits by that.
torch.set_num_threads(min(torch.get_num_threads(), 2))
# pytest gives a handler to each logger that does not propagate. One here would make torch log every step of an export.
logging.getLogger("torch.__trace").propagate = True


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    """The folder of a tiny Hugging Face text model without a head."""
    return fitting.save_bert(tmp_path_factory.mktemp("bert"), num_hidden_layers=2)


@pytest.fixture(scope="session")
def text_model(bert):
    with warnings.catch_warnings(action="ignore", category=hw.HaltwiseWarning):
        return fitting.with_exits(hw.fit(bert, fitting.texts(300), tolerance=0.05), fitting.texts(60, seed=1)[0])


@pytest.fixture(scope="session")
def tagger(tmp_path_factory):
    """With its own head, and exits that part the texts."""
    rows = listing.tagged(150)
    with warnings.catch_warnings(action="ignore", category=hw.HaltwiseWarning):
        fitted = hw.fit(listing.save_tagger(tmp_path_factory.mktemp("tagger")), rows, tolerance=0.2, no_labels=True)
        return fitting.with_exits(fitted, rows[:60])


@pytest.fixture(scope="session")
def reranker(tmp_path_factory):
    rows = listing.queries(120)
    with warnings.catch_warnings(action="ignore", category=hw.HaltwiseWarning):
        fitted = hw.fit(listing.save_reranker(tmp_path_factory.mktemp("reranker")), rows, tolerance=0.2, top_k=3)
        return fitting.with_exits(fitted, rows[:60])


@pytest.fixture(scope="session")
def parity_model():
    data = fitting.parity_data(250)
    calibration = fitting.parity_data(400, seed=1)
    with warnings.catch_warnings(action="ignore", category=hw.HaltwiseWarning):
        fitted = hw.fit(fitting.parity(), data, calibration=calibration, tolerance=0.02, blocks=["first"])
    return fitting.by_estimate(fitted)


@pytest.fixture
def logged(monkeypatch):
    """The lines that haltwise logs."""
    lines = []
    monkeypatch.setattr(logging.getLogger("haltwise"), "info", lambda text, *values: lines.append(text % values))
    return lines


@pytest.fixture(scope="session", autouse=True)
def same_on_every_machine(tmp_path_factory):
    """The tests of the GPU ask for it by name, and no test touches the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACCELERATE_USE_CPU", "1")
        patch.setenv("HALTWISE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def converting_is_asked_for():
    """Converting takes seconds even for a tiny model, so `auto` serves in torch, except within `fitting.in_auto`."""

    def compile_blocks(job, *others):
        is_asked = fitting.CONVERTS or job.options.insists_on_onnx
        return compiling.compile_blocks(job, *others) if is_asked else None

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "compile_blocks", compile_blocks)
        yield
