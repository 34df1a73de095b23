"""Every released format opens, and answers as it did. Never change the folders beside this file: add new ones."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from saved.make import answer, exits_by_rule

import haltwise as hw
from haltwise.outputs.kinds import OUTPUTS
from haltwise.storage.folder import read
from haltwise.storage.formats import FORMAT
from haltwise.tasks.registry import TASKS

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")
FOLDERS = sorted(Path(__file__).parent.glob("format-*/*"))


@pytest.fixture(scope="module", params=FOLDERS, ids=lambda folder: f"{folder.parent.name}-{folder.name}")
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
