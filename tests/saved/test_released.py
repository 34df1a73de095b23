"""Every released format opens, and answers as it did. Never change the folders beside this file: add new ones."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import listing
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from saved.make import answer, exits_by_rule

import haltwise as hw
from haltwise.inference.manifest import FORMAT
from haltwise.outputs.kinds import OUTPUTS
from haltwise.storage.folder import read
from haltwise.tasks.registry import TASKS

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")
FOLDERS = sorted(Path(__file__).parent.glob("format-*/*"))
#: Those that read texts keep what they answered as JSON, as do the files that were exported.
ON_TEXTS = [folder for folder in FOLDERS if (folder / "expected.json").exists()]
EXPORTED = sorted(Path(__file__).parent.glob("exported-*/*.onnx"))


@pytest.fixture(
    scope="module", params=sorted({*FOLDERS} - {*ON_TEXTS}), ids=lambda folder: f"{folder.parent.name}-{folder.name}"
)
def released(request):
    return hw.load(request.param), load_file(request.param / "expected.safetensors")


def test_every_task_and_output_has_a_model_in_the_present_format():
    present = [read(folder) for folder in FOLDERS if folder.parent.name == f"format-{FORMAT}"]
    assert {saved.settings["task"] for saved in present} == set(TASKS)
    assert {saved.settings["output"]["name"] for saved in present if "output" in saved.settings} == set(OUTPUTS)
    assert any({"rows", "classes"} <= saved.part("calibration").keys() for saved in present)


def test_it_answers_as_it_did_also_to_several_threads_at_once(released):
    fitted, expected = released
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(answer, [fitted] * 16, [expected["inputs"]] * 16))
    for result in results:
        assert torch.equal(result.exit, expected["exit"])
        for name in expected.keys() & {"output", "score"}:
            torch.testing.assert_close(getattr(result, name), expected[name], atol=1e-3, rtol=1e-3)


def test_its_other_rules_stop_as_they_did_and_can_be_certified(released, tmp_path):
    fitted, expected = released
    assert torch.equal(exits_by_rule(fitted, expected["inputs"]), expected["exits_by_rule"])
    again = hw.calibrate(fitted, tolerance=0.7, out=tmp_path)
    assert again.certificate.attempts == 2
    assert hw.Certificate.from_json(read(tmp_path).settings["certificate"]) == again.certificate


def test_a_released_classifier_is_still_judged_by_its_labels():
    fitted = hw.load(Path(__file__).parent / "format-1/classify")
    _, by_labels = fitted.model.output.labelled
    assert fitted.record.calibration.loss == fitted.record.limit.loss == by_labels


@pytest.mark.parametrize("folder", ON_TEXTS, ids=lambda folder: f"{folder.parent.name}-{folder.name}")
def test_a_model_of_texts_answers_as_it_did(folder):
    expected = json.loads((folder / "expected.json").read_text())
    fitted = hw.load(folder)
    result = fitted.predict(expected["inputs"])
    assert result.exit.tolist() == expected["exit"]
    rounding = 0.1 if fitted.facts["precision"] == "int8" else 1e-3
    torch.testing.assert_close(listing.flat(result.output), torch.tensor(expected["output"]), atol=rounding, rtol=1e-3)
    assert len(fitted.predict(expected["inputs"], full=True).exit) == len(expected["inputs"])


@pytest.mark.parametrize("file", EXPORTED, ids=lambda file: f"{file.parent.name}-{file.stem}")
def test_an_exported_file_gives_the_answers_of_the_folder_that_it_came_from(file):
    expected = json.loads(file.with_suffix(".json").read_text())
    inputs = [each if isinstance(each, str) else Image.fromarray(np.uint8(each)) for each in expected["inputs"]]
    exported = hw.load(file)
    result = exported.predict(inputs)
    assert (result.label, result.exit.tolist()) == (expected["label"], expected["exit"])
    np.testing.assert_allclose(result.output, expected["output"], atol=1e-3)
    with pytest.raises(hw.HaltwiseError, match="from an earlier haltwise"):
        exported.predict(inputs, full=True)
