"""One set of checks over every kind of model."""

import pickle
import warnings
from copy import deepcopy

import pytest
import torch
import zoo
from torch import nn

import haltwise as hw
from haltwise.core.staged import take_rows
from haltwise.models.blocks import Tap
from haltwise.models.heads import POOLS, Head, pool_by_slices
from haltwise.stopping.rules import top_probability

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")


class Case:
    def __init__(self, name):
        self.name = name
        self.model, self.inputs = zoo.build(name)
        self.before = deepcopy(self.model)
        self.headless = "headless" in name
        self.staged = hw.attach(self.model, self.inputs, zoo.CLASSES if self.headless else None, hidden=8)
        with warnings.catch_warnings(record=True, action="always") as self.warnings:
            self.trace = hw.Trace.record(self.staged, [(self.inputs, None)], lambda output, _: output.sum(1))
        self.policy = hw.policies.Confidence(self.thresholds())

    def thresholds(self):
        """At each exit the surest row still there leaves, by as wide a margin as it has."""
        thresholds, alive = [], torch.ones(zoo.ROWS, dtype=torch.bool)
        for logits in self.trace.features[:-1]:
            top = top_probability(logits)[alive].sort(descending=True).values
            thresholds.append(float(top[:2].mean()) if len(top) > 2 and top[0] - top[1] > 1e-5 else 2.0)
            alive &= top_probability(logits) < thresholds[-1]
        return thresholds


@pytest.fixture(scope="module", params=zoo.BUILDERS)
def case(request):
    return Case(request.param)


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)


def test_never_stopping_equals_the_original(case):
    expected = zoo.call(case.before, case.inputs)
    if case.headless:
        expected = case.staged.heads[-1](expected, case.inputs.get("attention_mask"))
    result = hw.run(case.staged, hw.policies.Fixed(), case.inputs)
    close(result.output, expected)
    assert result.cost.tolist() == [1] * zoo.ROWS


def test_a_batch_equals_its_rows_one_at_a_time(case):
    result = hw.run(case.staged, case.policy, case.inputs)
    assert len(result.exit.unique()) > 1
    for row in range(zoo.ROWS):
        alone = hw.run(case.staged, case.policy, take_rows(case.inputs, torch.tensor([row])))
        assert alone.exit.item() == result.exit[row]
        close(alone.output[0], result.output[row])


def test_replay_equals_run(case):
    learned = hw.policies.CostAware.fit(case.trace)
    profile = learned.break_even(case.trace).flatten().sort().values
    widest = profile.diff().argmax()
    for policy in (case.policy, hw.policies.Patience(2), learned.at_price(float(profile[widest : widest + 2].mean()))):
        result = hw.run(case.staged, policy, case.inputs)
        assert torch.equal(case.trace.replay(policy), result.exit)
        close(result.output, torch.stack(list(case.trace.features))[result.exit, torch.arange(zoo.ROWS)])


def test_later_stages_see_only_the_surviving_rows(case, monkeypatch):
    if case.name == "branching":
        pytest.skip("runs through hooks")
    [cut], seen = case.staged.cuts, []

    def watched(step):
        return lambda *values: (seen.append({len(value) for value in values}), step(*values))[1]

    monkeypatch.setattr(cut, "steps", [watched(step) for step in cut.steps])
    exits = hw.run(case.staged, case.policy, case.inputs).exit
    assert seen == [{int((exits >= t).sum())} for t in range(exits.max() + 1)]


def test_tapped_and_cut_features_agree(case):
    with torch.no_grad():
        tapped = [(values.clone(), mask) for values, mask in case.staged.eager().tapped(case.inputs)]
        for (hooked, mask), (cut, _) in zip(tapped, case.staged.tapped(case.inputs), strict=True):
            real = slice(None) if mask is None or hooked.ndim != 3 else mask
            close(cut[real], hooked[real])


def test_only_a_model_that_cannot_be_exported_gets_a_warning(case):
    ours = [str(warning.message) for warning in case.warnings if warning.category is hw.HaltwiseWarning]
    if case.name == "branching":
        [message] = ours
        assert "data-dependent" in message
        assert "as long as its slowest row" in message
    else:
        assert ours == []


def test_gradients_reach_the_heads_and_the_first_layer(case):
    staged = deepcopy(case.staged).train()
    sum(output.square().mean() for output in staged(case.inputs)[:-1]).backward()
    assert all(head.classifier.weight.grad.abs().sum() > 0 for head in staged.heads[: staged.exits - 1])
    assert next(weight for weight in staged.model.parameters() if weight.grad is not None).grad.abs().sum() > 0


def test_the_model_is_left_as_it_was(case):
    hw.run(case.staged, case.policy, case.inputs)
    state, before = case.model.state_dict(), case.before.state_dict()
    assert list(state) == list(before)
    assert all(torch.equal(state[name], before[name]) for name in before)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in case.model.modules())
    copy = pickle.loads(pickle.dumps(case.model))
    assert torch.equal(zoo.call(copy, case.inputs), zoo.call(case.before, case.inputs))


def test_each_submodule_keeps_its_mode_and_statistics():
    model, inputs = zoo.build("cnn")
    model.train()[1].eval()
    modes, before = [module.training for module in model.modules()], deepcopy(model.state_dict())
    staged = hw.attach(model, inputs)
    assert staged.cut_for({"input": inputs}) is not None
    assert [module.training for module in model.modules()] == modes
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())


@pytest.mark.parametrize(
    ("name", "blocks"),
    [
        ("cnn", ["3", "7"]),
        ("skips", ["stem", "norm"]),
        ("bert", ["bert.embeddings", "bert.encoder.layer.0", "bert.encoder.layer.1"]),
        ("llama", ["model.embed_tokens", "model.layers.0", "model.layers.1"]),
    ],
)
def test_blocks_are_found(name, blocks):
    assert hw.attach(*zoo.build(name)).blocks == blocks


def test_named_blocks_are_put_in_running_order():
    assert hw.attach(*zoo.build("cnn"), blocks=["6", "1"]).blocks == ["1", "6"]


def test_a_layer_that_runs_several_times_gets_an_exit_each_time():
    layer, inputs = nn.Linear(8, 8), torch.randn(4, 8)
    model = nn.Sequential(layer, nn.Tanh(), layer, layer, nn.Linear(8, 3)).eval()
    staged = hw.attach(model, inputs, blocks=["0", "0"])
    with torch.no_grad():
        close([values for values, _ in staged.tapped(inputs)][1], layer(layer(inputs).tanh()))
    assert staged.cuts


def test_an_unknown_block_gets_a_suggestion():
    with pytest.raises(hw.HaltwiseError, match=r"Did you mean 'bert\.encoder\.layer\.0'"):
        hw.attach(*zoo.build("bert"), blocks=["bert.encoder.layers.0"])


def test_a_headless_model_needs_outputs():
    with pytest.raises(hw.HaltwiseError, match="outputs=N"):
        hw.attach(*zoo.build("bert-headless"))


def test_inputs_that_the_model_refuses_are_named():
    with pytest.raises(hw.HaltwiseError, match=r"failed on .*\(2, 5\)"):
        hw.attach(zoo.build("mlp")[0], torch.randn(4, 5))


def test_padding_changes_no_answer_and_is_trimmed():
    model, inputs = zoo.build("bert")
    staged = hw.attach(model, inputs)
    short = {name: value[1:2, : zoo.LENGTHS[1]] for name, value in inputs.items()}
    with torch.no_grad():
        for padded, alone in zip(staged(inputs), staged(short), strict=True):
            close(padded[1], alone[0])
        state = staged.step(0, staged.start(inputs)).take(torch.tensor([1, 6]))
        assert staged.features(1, staged.step(1, state))[0].shape == (2, 4, 16)


def test_padding_is_kept_for_a_model_that_reads_it():
    class Unmasked(zoo.Encoder):
        def forward(self, ids, padding_mask):
            return self.out(self.encoder(self.embed(ids.T)).mean(0))

    model, inputs = Unmasked(False).eval(), zoo.build("length-first")[1]
    staged = hw.attach(model, inputs)
    with torch.no_grad():
        state = staged.step(0, staged.start(inputs)).take(torch.tensor([1]))
        for t in range(1, staged.exits):
            state = staged.step(t, state)
        close(staged.read(t, state)[0], model(*inputs)[1])


@pytest.mark.parametrize(
    "quirk",
    [lambda x: x - x.mean(0), lambda x: x * 2 if x.shape[0] == 1 else x],
    ids=["mixes rows", "branches on size"],
)
def test_a_model_that_couples_rows_is_not_cut(quirk):
    class Quirky(zoo.Folded):
        def forward(self, x):
            return self.out(self.layers[1](quirk(self.layers[0](x))))

    model, inputs = Quirky().eval(), torch.randn(5, 8)
    with pytest.warns(hw.HaltwiseWarning, match="other rows of its batch"):
        result = hw.run(hw.attach(model, inputs), hw.policies.Fixed(), inputs)
    close(result.output, zoo.call(model, inputs))


def test_a_branch_on_large_batches_is_followed():
    class Chunking(zoo.Folded):
        def forward(self, x):
            return super().forward(x) + (1 if x.shape[0] > 5 else 0)

    model, inputs = Chunking().eval(), torch.randn(9, 8)
    staged = hw.attach(model, inputs)
    for rows in (4, 9):
        close(hw.run(staged, hw.policies.Fixed(), inputs[:rows]).output, zoo.call(model, inputs[:rows]))


@pytest.mark.filterwarnings("ignore:The model cannot be cut")
def test_through_hooks_the_pass_ends_when_all_have_stopped():
    model, inputs = zoo.build("branching")
    staged, calls = hw.attach(model, inputs), []
    hw.run(staged, hw.policies.Fixed(), inputs)
    model.layers[1].register_forward_hook(lambda *_: calls.append(1))
    assert hw.run(staged, hw.policies.Fixed(0), inputs).exit.tolist() == [0] * zoo.ROWS
    assert calls == []


def test_stages_follow_training_and_a_change_of_type():
    model, inputs = zoo.build("cnn")
    staged = hw.attach(model, inputs)
    hw.run(staged, hw.policies.Fixed(), inputs)
    staged.train()(inputs)[-1].sum().backward()
    torch.optim.SGD(staged.parameters(), 0.1).step()
    close(hw.run(staged.eval(), hw.policies.Fixed(), inputs).output, zoo.call(model, inputs))
    staged.double()
    close(hw.run(staged, hw.policies.Fixed(), inputs.double()).output, zoo.call(model, inputs.double()))


def test_another_image_size_gets_stages_of_its_own():
    model, inputs = zoo.build("hf-resnet")
    staged, larger = hw.attach(model, inputs), {"pixel_values": zoo.images(48)}
    for batch in (inputs, larger):
        close(hw.run(staged, hw.policies.Fixed(), batch).output, zoo.call(model, batch))
    assert len(staged.cuts) == 2


def test_dense_exits_train_at_their_own_size_and_answer_at_the_output_s():
    layers = [nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 8, 3, 1, 1), nn.ReLU(), nn.ConvTranspose2d(8, 2, 2, 2)]
    staged = hw.attach(nn.Sequential(*layers), zoo.images(), dense=True)
    assert [output.shape[1:] for output in staged(zoo.images())] == [(2, 8, 8), (2, 8, 8), (2, 16, 16)]
    assert hw.run(staged.eval(), hw.policies.Fixed(0), zoo.images(24)).output.shape[1:] == (2, 24, 24)


@pytest.mark.parametrize("name", ["cnn", "bert"])
def test_torch_compile_takes_each_stage_whole(name):
    case = Case(name)
    expected = hw.run(case.staged, case.policy, case.inputs)
    case.staged.cuts[0].compile(backend="aot_eager", fullgraph=True)
    result = hw.run(case.staged, case.policy, case.inputs)
    assert torch.equal(result.exit, expected.exit)
    close(result.output, expected.output)


@pytest.mark.parametrize("pooling", ["first", "last", "max", "weighted"])
def test_each_pooling_reads_the_real_tokens_wherever_the_padding_is(pooling):
    head = Head(Tap("", "tokens", (3, 4), 0, True, 0, pooling=pooling), 2)
    real = torch.randn(1, 3, 4)
    weighted = (real[:, 0] + 2 * real[:, 1] + 3 * real[:, 2]) / 6
    chosen = {"first": real[:, 0], "last": real[:, 2], "max": real.amax(1), "weighted": weighted}
    expected = torch.cat([chosen[pooling], real.mean(1)], dim=1)
    padded = nn.functional.pad(real, (0, 0, 2, 1), value=9)
    close(head.pool(real), expected)
    close(head.pool(padded, torch.tensor([[False, False, True, True, True, False]])), expected)


@pytest.mark.parametrize(("space", "grid"), [((7, 7), (5, 5)), ((11,), (4,)), ((3, 8, 5), (2, 3, 5))])
def test_pooling_for_apple_gpus_gives_the_values_of_torch(space, grid):
    features = torch.randn(2, 3, *space)
    close(pool_by_slices(features, grid), POOLS[len(grid)](features, grid))
