"""Every released format opens, and answers as it did. Never change the folders beside this file: add new ones."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from saved.make import answer, exits_by_rule

import haltwise as hw
from haltwise.deploy.folder import FORMAT, read
from haltwise.pipeline.tasks import TASKS

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")
FOLDERS = sorted(Path(__file__).parent.glob("format-*/*"))


def test_every_task_has_a_model_in_the_present_format():
    assert {read(folder).settings["task"] for folder in FOLDERS if folder.parent.name == f"format-{FORMAT}"} == {*TASKS}


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: f"{folder.parent.name}-{folder.name}")
def test_it_answers_as_it_did_also_to_several_threads_at_once(folder):
    fitted, expected = hw.load(folder), load_file(folder / "expected.safetensors")
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(answer, [fitted] * 16, [expected["inputs"]] * 16))
    for result in results:
        assert torch.equal(result.exit, expected["exit"])
        torch.testing.assert_close(result.output, expected["output"], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: f"{folder.parent.name}-{folder.name}")
def test_its_other_rules_stop_as_they_did_and_can_be_certified(folder):
    fitted, expected = hw.load(folder), load_file(folder / "expected.safetensors")
    assert torch.equal(exits_by_rule(fitted, expected["inputs"]), expected["exits_by_rule"])
    assert hw.calibrate(fitted, tolerance=0.7).certificate.attempts == 2
