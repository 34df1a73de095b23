"""A file skips a model whose exits `first_exit` rules out, and answers as if it had run it."""

import json
from pathlib import Path

import fitting
import listing
import numpy as np
import onnxruntime
import pytest

import haltwise as hw

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")
TEXTS = fitting.texts(40, seed=1)[0]


@pytest.fixture(scope="module")
def twice(text_model):
    """The model in int8 and then in float32, as two models in a row."""
    return fitting.with_int8(text_model)


def exported(fitted, policy, kept, folder):
    hw.export(fitting.with_rule(fitted, policy, kept), folder / "fast.onnx")
    return hw.load(folder / "fast.onnx")


def runs_int8(model, first_exit):
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(model.path.with_name("profile"))
    session = onnxruntime.InferenceSession(model.path, options)
    [(_, inputs)] = model.preprocessor.batches(TEXTS, len(TEXTS))
    session.run(None, inputs | {"first_exit": np.array(first_exit)})
    events = json.loads(Path(session.end_profiling()).read_text())
    return any("Integer" in event["args"]["op_name"] for event in events if event["cat"] == "Node")


@pytest.mark.parametrize(
    ("policy", "is_run"),
    [(hw.policies.Confidence(2.0), [True, False, False]), (hw.policies.Patience(2), [True, True, False])],
)
def test_it_is_skipped_unless_a_later_decision_remembers_it(twice, policy, is_run, tmp_path):
    last = twice.model.reference
    model = exported(twice, policy, [0, last - 1, last], tmp_path)
    assert [runs_int8(model, first_exit) for first_exit in range(3)] == is_run
    assert [0 not in skipped for skipped in model.facts["skips"]] == is_run
    expected, found = (model.answer(model.read(TEXTS), first_exit=first_exit) for first_exit in (0, 1))
    np.testing.assert_array_equal(found.exit, expected.exit)
    np.testing.assert_allclose(found.output, expected.output, atol=1e-5)


def test_a_tagger_s_file_skips_to_its_reference(tagger, tmp_path):
    fitted = fitting.with_int8(tagger)
    model = exported(fitted, hw.policies.Fixed(0), [0, fitted.model.reference], tmp_path)
    assert "skips" not in model.facts  # Some windows of a text may need the first model again.
    found, expected = (listing.flat(each.predict(TEXTS, full=True).output) for each in (model, tagger))
    np.testing.assert_allclose(found, expected, atol=1e-3)
