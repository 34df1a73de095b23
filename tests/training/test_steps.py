import emulated
import pytest
import torch
from training import captured

import haltwise as hw

OBJECTIVES = [
    captured.DECAYING,
    hw.objectives.DeepSupervision(schedule=lambda progress: progress < 0.5),
    hw.objectives.RampedWeights([0.02, 0.5, 1]),
    hw.objectives.SampledOracle(),
]


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_replayed_steps_train_as_eager_ones_do(objective):
    with emulated.captured_training() as launches:
        found = captured.trained(objective, captured=True)
    torch.testing.assert_close(found, captured.trained(objective))
    assert launches.call_count == captured.STEPS - 2


def test_replayed_steps_follow_the_scale_of_float16():
    with emulated.captured_training() as launches:
        found = captured.trained(captured=True, precision="fp16")
    torch.testing.assert_close(found, captured.trained(precision="fp16"), atol=1e-3, rtol=1e-3)
    assert launches.called


@pytest.mark.parametrize("fault", captured.FAULTS)
def test_a_step_that_cannot_be_captured_runs_eagerly_and_says_so(fault, logged):
    with emulated.captured_training() as launches:
        found = captured.trained(fault=fault, captured=True)
    torch.testing.assert_close(found, captured.trained(fault=fault))
    assert not launches.called
    assert sum("The training step runs eagerly" in line for line in logged) == 1


def test_shapes_beyond_the_most_graphs_run_eagerly(monkeypatch):
    monkeypatch.setattr("haltwise.training.steps.MOST_GRAPHS", 1)
    with emulated.captured_training() as launches:
        found = captured.trained(captured=True)
    torch.testing.assert_close(found, captured.trained())
    assert launches.call_count == 7


def test_a_cpu_captures_nothing(logged):
    torch.testing.assert_close(captured.trained(fault="waits", captured=True), captured.trained(fault="waits"))
    assert not any("eagerly" in line for line in logged)
