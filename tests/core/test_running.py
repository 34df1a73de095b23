import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves, tree_map
from toys import Small, Tiled, noisy_image, ragged, tiled

import haltwise as hw
from haltwise.core.staged import Subset, take_rows
from haltwise.inference.predictor import read_ahead
from haltwise.runtimes.base import Pooled

toys = pytest.mark.parametrize("toy", [ragged, tiled])


def record(model, inputs):
    return hw.Trace.record(model, [(inputs, None)], lambda output, _: output.flatten(1).sum(1))


@toys
def test_a_batch_equals_its_rows_one_at_a_time(toy):
    model, inputs, policy = toy()
    result = hw.run(model, policy, inputs)
    assert len(result.exit.unique()) > 2
    for row in range(len(result.exit)):
        alone = hw.run(model, policy, take_rows(inputs, torch.tensor([row])))
        assert alone.exit.item() == result.exit[row]
        torch.testing.assert_close(alone.output[0], result.output[row])


@toys
def test_replay_equals_run(toy):
    model, inputs, policy = toy()
    result = hw.run(model, policy, inputs)
    trace = record(model, inputs)
    assert torch.equal(trace.replay(policy), result.exit)
    torch.testing.assert_close(trace.loss_at(result.exit), result.output.flatten(1).sum(1))
    torch.testing.assert_close(trace.costs[result.exit], result.cost)


@toys
def test_later_stages_see_only_the_survivors(toy):
    model, inputs, policy = toy()
    exits = hw.run(model, policy, inputs).exit
    assert model.rows_seen == [int((exits >= t).sum()) for t in range(exits.max() + 1)]


def test_tiles_that_never_stop_equal_the_whole_image():
    whole = F.pad(noisy_image(), (Tiled.HALO,) * 4)[None]
    for _ in range(Tiled.HALO):
        whole = F.avg_pool2d(whole, 3, stride=1)
    output = hw.run(Tiled(), hw.policies.Fixed(), Tiled.tiles(noisy_image())).output
    torch.testing.assert_close(output.reshape(2, 4, 4, 4).transpose(1, 2).reshape(8, 16), whole[0])


class Scripted(hw.Staged):
    """Row i carries the exit at which it is to stop, and answers (i, t)."""

    def __init__(self):
        super().__init__(exits=5)
        self.rows_seen = []

    def start(self, inputs):
        return hw.State({"nest": [(inputs, torch.arange(len(inputs)))], "nothing": None})

    def step(self, t, state):
        self.rows_seen.append((t, len(state.rows["nest"][0][0])))
        return state

    def read(self, t, state):
        names = state.rows["nest"][0][1]
        return torch.stack([names, torch.full_like(names, t)], dim=1)

    def observe(self, t, state, output):
        return state.rows["nest"][0][0]


class OnCue(hw.Policy):
    def forward(self, t, features, memory):
        return features <= t, None


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.integers(0, 4), max_size=12), st.integers(1, 5))
def test_any_pattern_of_stops_keeps_order_pooled_or_not(stops, batch_size):
    for model in (Scripted(), Pooled(Subset(Scripted(), range(5)), batch_size)):
        result = hw.run(model, OnCue(), torch.tensor(stops))
        assert result.exit.tolist() == stops
        assert result.output.tolist() == [list(pair) for pair in enumerate(stops)]


class Nested(hw.Staged):
    """Every leaf of its state is the inputs, and so is every answer, as long as all leaves keep the same rows."""

    def __init__(self, nest):
        super().__init__(5)
        self.nest = nest

    def start(self, inputs):
        return hw.State(tree_map(lambda width: inputs[:, None].expand(-1, width), [1, self.nest]), shared=inputs)

    def step(self, t, state):
        return state

    def read(self, t, state):
        return torch.cat(tree_leaves(state.rows), 1)


class WhenNamed(hw.Policy):
    def forward(self, t, features, memory):
        memory = {"first": [features[:, 0]]} if memory is None else memory
        return memory["first"][0] % 5 == t, memory


NESTS = st.recursive(
    st.integers(1, 3),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=6,
)


@settings(deadline=None, derandomize=True)
@given(NESTS, st.lists(st.integers(0, 99), max_size=12), st.integers(1, 5))
def test_any_nesting_of_state_keeps_its_rows_together(nest, values, batch_size):
    inputs = torch.tensor(values, dtype=torch.long)
    for model in (Nested(nest), Pooled(Subset(Nested(nest), range(5)), batch_size)):
        result = hw.run(model, WhenNamed(), inputs)
        assert torch.equal(result.exit, inputs % 5)
        assert (result.output == inputs[:, None]).all()


def test_a_pool_gives_deep_stages_full_batches():
    model = Scripted()
    hw.run(Pooled(Subset(model, [0, 1]), 4), OnCue(), torch.tensor([0, 0, 0, 1] * 4))
    assert model.rows_seen == [(0, 4)] * 4 + [(1, 4)]


def test_reading_ahead_keeps_order_and_passes_errors_on():
    assert list(read_ahead(range(5))) == list(read_ahead(range(5), 3)) == [0, 1, 2, 3, 4]
    with pytest.raises(ZeroDivisionError):
        list(read_ahead(1 / n for n in (1, 0)))


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -float("inf")])
def test_a_non_finite_score_never_exits_early(bad):
    assert hw.run(Scripted(), hw.policies.Fixed(0), torch.tensor([0, bad])).exit.tolist() == [0, 4]


def test_a_subset_skips_exits_and_ends_early():
    model = Scripted()
    result = hw.run(Subset(model, [1, 3]), OnCue(), torch.tensor([0, 4]))
    assert result.exit.tolist() == [0, 1]
    assert result.output[:, 1].tolist() == [1, 3]
    assert result.cost.tolist() == pytest.approx([0.4, 0.8])
    assert model.rows_seen == [(0, 2), (1, 2), (2, 1), (3, 1)]


@pytest.mark.parametrize("kept", [[2, 1], [1, 1], [5], [-1], []])
def test_a_subset_needs_rising_exits(kept):
    with pytest.raises(hw.HaltwiseError, match="exit"):
        Subset(Scripted(), kept)


def test_unroll_is_differentiable_and_lazy():
    model, (points, real), _ = ragged()
    first = next(hw.unroll(model, (points.requires_grad_(), real)))
    first.output.sum().backward()
    torch.testing.assert_close(points.grad[..., 0], 0.6 * real / real.sum(1, keepdim=True))
    assert model.rows_seen == [8]


def test_exits_of_different_shapes_are_refused():
    class Shrinking(Tiled):
        def read(self, t, state):
            return state.rows

    with pytest.raises(hw.HaltwiseError, match="one shape"):
        hw.run(Shrinking(), Small(0.05), Tiled.tiles(noisy_image()))


def test_a_trace_needs_a_loss_per_sample():
    model, inputs, _ = tiled()
    with pytest.raises(hw.HaltwiseError, match="per sample"):
        hw.Trace.record(model, [(inputs, None)], lambda output, _: output.mean())


def test_recording_leaves_a_model_in_training_as_it_was():
    model, inputs, _ = tiled()
    model.blur = torch.nn.Sequential(model.blur, torch.nn.Dropout(0.5))
    assert torch.equal(record(model, inputs).losses, record(model, inputs).losses)
    assert model.blur.training


def test_a_policy_with_an_axis_too_many_is_refused():
    class Column(hw.Policy):
        def forward(self, t, features, memory):
            return features < 0.1, None

    model, inputs, _ = tiled()
    with pytest.raises(hw.HaltwiseError, match=r"\(rows,\), but got \(8, 1\)"):
        hw.run(model, Column(), inputs)


def test_thresholds_in_a_tensor_are_one_for_each_exit():
    logits = torch.tensor([[2.0, 0.0]] * 2)
    thresholds = torch.tensor([0.99, 0.5])
    stops = [hw.policies.Confidence(thresholds)(t, logits, None)[0].tolist() for t in range(2)]
    assert stops == [[False, False], [True, True]]
