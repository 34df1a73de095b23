import json
import time
from copy import deepcopy
from functools import cache

import listing
import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
import transformers
import zoo
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch._lazy import ts_backend

import haltwise as hw
from haltwise.core.loop import Policy, run
from haltwise.core.staged import Subset, take_rows
from haltwise.core.trace import Trace
from haltwise.inference.errors import HaltwiseError, HaltwiseWarning
from haltwise.inference.predictor import is_grouped
from haltwise.inference.preprocessing import WORD_MASK
from haltwise.inference.ranking import Query
from haltwise.models.inputs import name_inputs
from haltwise.runtimes.onnx import groups
from haltwise.runtimes.onnx.conversion import segments
from haltwise.runtimes.onnx.first_token import for_first_token
from haltwise.runtimes.onnx.graph import Graph
from haltwise.runtimes.onnx.runtime import Onnx, Sessions, TensorSession, decision_seconds, runner_of, survivors
from haltwise.runtimes.onnx.writer import Writer, new_model
from haltwise.stopping.cost_aware import CostAware
from haltwise.stopping.learned import LearnedPolicy
from haltwise.stopping.rules import Confidence, Entropy, Fixed, Patience, normalised_entropy, top_probability


def subset(model, inputs, kept=None, outputs=None):
    attached = hw.attach(model, inputs, outputs, hidden=8).eval()
    return Subset(attached, kept or sorted({0, 1, attached.exits - 1})), name_inputs(inputs, attached.names)


@cache
def prepared(name):
    torch.manual_seed(0)
    if name == "dinov2-headless":
        config = transformers.Dinov2Config(**zoo.LAYERS | {"num_hidden_layers": 2}, image_size=32, patch_size=4)
        return subset(transformers.Dinov2Model(config), {"pixel_values": zoo.images()}, [0, 2], zoo.CLASSES)
    if name == "shared-weights":  # They are wide, since the exporter copies small ones.
        config = transformers.BertConfig(**zoo.TEXT, **zoo.LAYERS, intermediate_size=1024)
        model = transformers.BertForSequenceClassification(config)
        first, *others = (layer.intermediate.dense for layer in model.bert.encoder.layer)
        for other in others:
            other.weight = first.weight
        return subset(model, zoo.tokens())
    if name == "gpt2":  # Its causal mask passes from each stage to the next.
        config = transformers.GPT2Config(**zoo.TEXT, **zoo.LAYERS, pad_token_id=0, bos_token_id=1, eos_token_id=1)
        return subset(transformers.GPT2ForSequenceClassification(config), zoo.tokens())
    if name == "one-logit":
        layers = [nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1)]
        return subset(nn.Sequential(*layers), torch.randn(zoo.ROWS, 8))
    return subset(*zoo.build(name))


@cache
def runtime(name):
    return Onnx(prepared(name)[1])


def graph_of(name):
    return runtime(name).graph(prepared(name)[0])


@cache
def converted(name, int8=False):
    graph = graph_of(name).quantised([prepared(name)[1]]) if int8 else graph_of(name)
    return graph, graph.adaptive(splitting(name))


def splitting(name):
    """A policy that stops some of the example's rows at each exit."""
    return Confidence([between(top_probability(logits), -3) for logits in trace(*prepared(name)).features])


def between(scores, rank):
    """A threshold that rounding cannot cross."""
    return float(scores.sort().values[rank - 1 : rank + 1].mean())


def trace(model, inputs):
    return Trace.record(model, [(inputs, None)], lambda output, _: output[:, 0])


def nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes(attribute.g)


def count(file, kind):
    return sum(node.op_type == kind for node in nodes(file.graph))


def assert_same(file, model, policy, inputs):
    (output, exits), expected = TensorSession(file)(inputs), run(model, policy, inputs)
    assert exits.tolist() == expected.exit.tolist()
    torch.testing.assert_close(output, expected.output, atol=1e-4, rtol=1e-4)
    return exits


def profile(file, inputs, folder, side="output", place=0):
    """The name and operator of each node that ran, and the shape of one of its outputs or inputs."""
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
    session = onnxruntime.InferenceSession(file.SerializeToString(), options)
    session.run(None, {name: value.numpy() for name, value in inputs.items()})
    events = json.loads((folder / session.end_profiling()).read_text())
    ran = []
    for event in events:
        if event["cat"] == "Node":
            shapes = [shape for each in event["args"][f"{side}_type_shape"] for shape in each.values()]
            ran.append((event["name"], event["args"]["op_name"], shapes[place] if place < len(shapes) else []))
    return ran


@pytest.mark.parametrize("name", ["bert", "dinov2-headless", "cnn", "skips", "folded"])
def test_the_file_equals_torch_at_any_batch_size(name):
    (model, inputs), (_, file) = prepared(name), converted(name)
    assert len(assert_same(file, model, splitting(name), inputs).unique()) > 1
    for rows in ([0], [3], [6, 1], [*range(7)] * 3):
        assert_same(file, model, splitting(name), take_rows(inputs, torch.tensor(rows)))


def test_a_stock_session_runs_the_saved_file(tmp_path):
    (model, inputs), (_, file) = prepared("bert"), converted("bert")
    onnx.checker.check_model(file, full_check=True)
    onnx.save(file, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert [(value.name, value.shape) for value in session.get_inputs()] == [(n, ["batch", "length"]) for n in inputs]
    _, exits = session.run(["output", "exit"], {name: value.numpy() for name, value in inputs.items()})
    assert exits.dtype == "int64"
    assert exits.tolist() == run(model, splitting("bert"), inputs).exit.tolist()
    assert b"site-packages" not in file.SerializeToString()


@pytest.mark.parametrize("padding", [(0, -8), (0, -5), (0, 6), (4, 0)])
def test_other_lengths_and_padding_on_either_side(padding):
    (model, inputs), (_, file) = prepared("bert"), converted("bert")
    assert_same(file, model, splitting("bert"), {name: F.pad(value, padding) for name, value in inputs.items()})


@pytest.mark.parametrize(("name", "layers"), [("bert", 3), ("dinov2-headless", 2)])
def test_attention_is_fused_in_every_branch(name, layers):
    assert count(converted(name)[1], "MultiHeadAttention") == layers


class Window(nn.Module):
    """Attention to near tokens, which on a short example looks like attention to all."""

    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.out = nn.Embedding(zoo.VOCABULARY, 8), nn.Linear(8, 8), nn.Linear(8, 3)

    def forward(self, input_ids, attention_mask):
        x = self.mix(self.embed(input_ids)).unflatten(2, (2, 4)).transpose(1, 2)
        places = torch.arange(input_ids.shape[1])
        visible = attention_mask.bool()[:, None, None] & ((places[:, None] - places).abs() < 10)
        return self.out(F.scaled_dot_product_attention(x, x, x, visible)[:, :, 0].flatten(1))


def test_a_sliding_window_is_not_taken_for_padding():
    attached = hw.attach(Window().eval(), zoo.tokens()).eval()
    model = Subset(attached, [attached.exits - 1])
    file = Graph.of(model, zoo.tokens()).adaptive(Fixed())
    assert count(file, "If") == 0
    assert_same(file, model, Fixed(), {name: value.repeat(1, 3) for name, value in zoo.tokens().items()})


def cost_aware(seen):
    chances = CostAware(1, [1, 1]).break_even(seen).detach()
    return CostAware(1, [between(chance, 50) for chance in chances.T])


def learned(seen):
    torch.manual_seed(0)
    policy = LearnedPolicy.for_trace(seen, width=8)
    return policy.using("threshold", between(policy.logit(0, seen.features[0]).detach().sigmoid(), 50))


@pytest.mark.parametrize(
    "make",
    [
        lambda seen: Entropy([between(normalised_entropy(logits), 30) for logits in seen.features]),
        lambda seen: Patience(2),
        cost_aware,
        learned,
    ],
    ids=["entropy", "patience", "cost-aware", "learned"],
)
def test_each_policy_stops_as_in_torch(make):
    model, _ = prepared("folded")
    inputs = {"x": 5 * torch.randn(100, 8, generator=torch.Generator().manual_seed(0))}
    policy = make(trace(model, inputs))
    assert len(assert_same(graph_of("folded").adaptive(policy), model, policy, inputs).unique()) > 1


@pytest.mark.parametrize(("policy", "exit"), [(Fixed(0), 0), (Fixed(), 2)])
def test_all_rows_or_none_may_leave(policy, exit, tmp_path):
    model, inputs = prepared("bert")
    file = graph_of("bert").adaptive(policy)
    assert assert_same(file, model, policy, inputs).tolist() == [exit] * zoo.ROWS
    assert any(name.startswith("stage1/") for name, *_ in profile(file, inputs, tmp_path)) == (exit > 0)


def test_later_stages_see_only_survivors_and_the_tokens_they_need(tmp_path):
    (_, inputs), (_, file) = prepared("bert"), converted("bert")
    inputs = {name: F.pad(value, (0, 5)) for name, value in inputs.items()}
    _, exits = TensorSession(file)(inputs)
    for t in (1, 2):
        lengths = zoo.LENGTHS[exits >= t]
        assert 0 < len(lengths) < zoo.ROWS
        assert attended(file, inputs, tmp_path, t) == [(len(lengths), lengths.max())]


def of_lengths(lengths):
    """Tokens for rows of these lengths, padded to the longest."""
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    ids = torch.randint(3, zoo.VOCABULARY, mask.shape, generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids * mask, "attention_mask": mask}


def attended(file, inputs, folder, t=0):
    """The rows and the length of each group that the first attention before exit `t` got its keys from."""
    ran = profile(file, inputs, folder, "input", 1)
    ran = [each for each in ran if each[1] == "MultiHeadAttention" and f"stage{t}/" in each[0]]
    return [tuple(shape[:2]) for name, _, shape in ran if name == ran[0][0]]


@pytest.fixture
def small_groups(monkeypatch):
    monkeypatch.setattr(groups, "GROUP_TOKENS", 24)
    monkeypatch.setattr(groups, "GROUP_PADDING", 2)


def test_texts_run_in_groups_of_like_length_and_of_bounded_size(small_groups, tmp_path):
    file = graph_of("bert").adaptive(Fixed())
    inputs = of_lengths([3, 20, 3, 8, 7, *[3] * 10])
    assert is_grouped(TensorSession(file).session)
    for t in (1, 2):
        assert attended(file, inputs, tmp_path, t) == [(1, 20), (2, 8), (8, 3), (4, 3)]


def test_a_model_whose_padding_attends_everywhere_runs_in_groups_too():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.DebertaV2Config(vocab_size=zoo.VOCABULARY, pooler_hidden_size=16, **sizes)
    model = hw.attach(transformers.DebertaV2ForSequenceClassification(config).eval(), zoo.tokens())
    _, [part] = segments(Subset(model, [model.exits - 1]), zoo.tokens())
    assert part.layout.shortest


@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_a_row_s_answer_is_its_own_in_any_group(name, small_groups):
    model, _ = prepared(name)
    graph = graph_of(name)
    assert graph.entries[0].shortest
    policy = splitting(name)
    session = TensorSession(graph.adaptive(policy))
    plain = TensorSession(graph.unrolled())

    @settings(derandomize=True, deadline=None, max_examples=40)
    @given(st.lists(st.integers(2, 20), min_size=1, max_size=30))
    def check(lengths):
        inputs = of_lengths(lengths)
        output, exits = session(inputs)
        scores = plain(inputs)
        assert exits.equal(Trace(torch.zeros(len(lengths), model.exits), scores, torch.ones(3)).replay(policy))
        torch.testing.assert_close(output, torch.stack(scores)[exits, torch.arange(len(lengths))])

    check()


@pytest.mark.parametrize("int8", [False, True])
def test_the_last_layer_answers_the_same_from_its_first_token_alone(int8, tmp_path, monkeypatch):
    monkeypatch.setattr("haltwise.runtimes.onnx.int8.WORTH_COPIES", 1)
    graph = graph_of("bert").quantised([prepared("bert")[1]]) if int8 else graph_of("bert")
    *early, last = graph.stages
    assert all(for_first_token(stage) is stage for stage in early)
    values = [prepared("bert")[1][name] for name in graph.names]
    for stage in early:
        values = TensorSession(stage).positional(values)
    lean = for_first_token(last)
    torch.testing.assert_close(TensorSession(lean).positional(values), TensorSession(last).positional(values))
    ran = profile(lean, dict(zip(TensorSession(lean).inputs, values, strict=True)), tmp_path)
    assert [shape[1] for _, kind, shape in ran if kind == "MultiHeadAttention"][-1] == 1


def test_an_empty_batch_gets_no_answers():
    output, exits = TensorSession(converted("bert")[1])({name: x[:0] for name, x in prepared("bert")[1].items()})
    assert (output.shape, exits.shape) == ((0, zoo.CLASSES), (0,))


class Counting(nn.Module):
    """It takes a mask, and yet its mean counts the padding."""

    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.out = nn.Embedding(zoo.VOCABULARY, 8), nn.Linear(8, 8), nn.Linear(8, 3)

    def forward(self, input_ids, attention_mask):
        return self.out((self.mix(self.embed(input_ids)) * attention_mask[..., None]).mean(1))


def test_a_model_whose_answers_depend_on_padding_keeps_it():
    attached = hw.attach(Counting().eval(), zoo.tokens()).eval()
    model = Subset(attached, [attached.exits - 1])
    file = Graph.of(model, zoo.tokens()).adaptive(Fixed())
    assert not is_grouped(TensorSession(file).session)
    assert_same(file, model, Fixed(), of_lengths([2, 90, 3]))


class Bag(Counting):
    def forward(self, input_ids, attention_mask):
        return (self.embed(input_ids) * attention_mask[..., None]).sum(1)[:, :3]


def test_a_lone_row_skips_the_groups_of_a_light_model_whose_weights_are_stored_once(tmp_path):
    attached = hw.attach(Bag().eval(), zoo.tokens(), blocks=["embed"]).eval()
    model = Subset(attached, [1])
    file = Graph.of(model, zoo.tokens()).adaptive(Fixed())
    onnx.checker.check_model(file, full_check=True)
    assert file.SerializeToString().count(attached.model.embed.weight.detach().numpy().tobytes()) == 1
    for lengths in ([5], [5, 90, 2]):
        assert_same(file, model, Fixed(), of_lengths(lengths))
        kinds = {kind for _, kind, *_ in profile(file, of_lengths(lengths), tmp_path)}
        assert ("Loop" in kinds) == (len(lengths) > 1)


def test_a_score_that_is_not_finite_never_exits_early():
    _, inputs = prepared("folded")
    x = inputs["x"].clone()
    x[2] = torch.nan
    scores = TensorSession(graph_of("folded").unrolled())({"x": x})
    assert scores[0][2].isnan().all()
    assert TensorSession(graph_of("folded").adaptive(Fixed(0)))({"x": x})[1].tolist() == [0, 0, 2, 0, 0, 0, 0]


@pytest.mark.parametrize("name", ["bert", "cnn", "shared-weights"])
def test_int8_reaches_every_stage_and_stays_close(name, tmp_path):
    (model, inputs), (graph, _) = prepared(name), converted(name, int8=True)
    kinds = {kind for _, kind, _ in profile(graph.unrolled(), inputs, tmp_path)}
    assert not kinds & {"Conv", "FusedConv", "FusedGemm", "Gemm"}
    assert ("QLinearConv" in kinds) == (name == "cnn")
    for part in (*graph.stages, *graph.heads):
        floats = {tensor.name for tensor in part.graph.initializer if tensor.data_type == tensor.FLOAT}
        assert not [node for node in part.graph.node if node.op_type == "MatMul" and node.input[1] in floats]
        assert not [node for node in part.graph.node if node.op_type == "Transpose" and node.input[0] in floats]
    for rounded, exact in zip(TensorSession(graph.unrolled())(inputs), trace(model, inputs).features, strict=True):
        assert 0 < (rounded - exact).norm() < 0.1 * exact.norm()


@pytest.mark.parametrize("name", ["bert", "cnn"])
def test_an_int8_row_is_the_same_alone_in_a_batch_and_replayed(name):
    (_, inputs), (graph, file) = prepared(name), converted(name, int8=True)
    session, scores = TensorSession(file), TensorSession(graph.unrolled())(inputs)
    output, exits = session(inputs)
    assert exits.equal(Trace(torch.zeros(zoo.ROWS, 3), scores, torch.ones(3)).replay(splitting(name)))
    torch.testing.assert_close(output, torch.stack(scores)[exits, torch.arange(zoo.ROWS)])
    for row, length in enumerate(zoo.LENGTHS):
        alone = {key: value[[row], :length] if value.ndim == 2 else value[[row]] for key, value in inputs.items()}
        torch.testing.assert_close(session(alone), [output[[row]], exits[[row]]])


@pytest.mark.parametrize("int8", [False, True])
def test_the_share_of_stages_is_timed_on_the_very_stages_that_ran(int8, tmp_path):
    (_, inputs), (graph, file) = prepared("bert"), converted("bert", int8=True) if int8 else converted("bert")
    told = inputs | survivors(TensorSession(file)(inputs)[1], 2)

    def stages(file, inputs):
        ran = profile(file, inputs, tmp_path)
        return sorted((kind, shape) for name, kind, shape in ran if name.startswith("stage") and len(shape) == 3)

    assert stages(graph.routing_only(stages=True), told) == stages(file, inputs)
    assert not stages(graph.routing_only(stages=False), told)


def test_the_share_of_stages_leaves_out_the_policy_and_the_call(monkeypatch):
    model, inputs = prepared("bert")
    seconds = []

    class Simulated(onnxruntime.InferenceSession):
        """A call takes two seconds, and one more for each attention step and each softmax of the policy."""

        def __init__(self, source, *args, **kwargs):
            super().__init__(source, *args, **kwargs)
            file = onnx.load_from_string(source)
            self.seconds = 2 + count(file, "MultiHeadAttention") + count(file, "Softmax")

        def run(self, *args):
            seconds.append(self.seconds)
            return super().run(*args)

    monkeypatch.setattr(onnxruntime, "InferenceSession", Simulated)
    monkeypatch.setattr(time, "perf_counter", lambda: sum(seconds))
    assert runtime("bert").stage_share(model, splitting("bert"), [inputs]) == pytest.approx(3 / (2 + 3 + 2))


def test_the_profile_covers_every_exit_and_policy():
    model, inputs = prepared("one-logit")
    graph = Graph.of(Subset(model.model, range(model.model.exits)), inputs)
    profile = Sessions(graph).profile([inputs], zoo.ROWS)
    for table in (profile.stages, profile.heads, profile.leaving):
        assert table.shape == (model.model.exits, len(profile.rows))
        assert (table > 0).all()
    assert decision_seconds(Patience(2), 3, profile.rows).shape == (len(profile.rows),)


def test_the_profile_of_a_large_batch_is_that_of_its_groups(monkeypatch):
    monkeypatch.setattr("haltwise.runtimes.onnx.runtime.GROUP_TOKENS", 40)
    profile = Sessions(graph_of("bert")).profile([of_lengths([10] * 32)], 32)
    assert profile.rows == [1, 4, 32]
    np.testing.assert_allclose(profile.stages[:, 2], 8 * profile.stages[:, 1])


class Steady(Policy):
    """Stops once the score has moved by under `change` since the exit before, or at first lies that near to 0."""

    def __init__(self, change):
        super().__init__()
        self.register_buffer("change", torch.tensor(change))

    def forward(self, t, features, memory):
        moved = features if memory is None else features - memory
        return moved[:, 0].abs() < self.change, features


def test_a_model_with_one_logit_converts():
    model, inputs = prepared("one-logit")
    policy = Steady(between(trace(model, inputs).features[0][:, 0].abs(), 3))
    file = runtime("one-logit").file(model, policy)
    onnx.checker.check_model(file, full_check=True)
    assert len(assert_same(file, model, policy, inputs).unique()) > 1
    assert_same(file, model, policy, take_rows(inputs, torch.tensor([4])))
    rounded = TensorSession(graph_of("one-logit").quantised([inputs]).unrolled())(inputs)
    torch.testing.assert_close(rounded, model(inputs), atol=0.02, rtol=0)


def other_device():
    """Without a GPU, torch's lazy device also holds tensors that do not mix with the CPU's."""
    if torch.cuda.is_available():
        return "cuda"
    ts_backend.init()
    return "lazy"


def test_a_model_on_another_device_is_converted_and_stays_there():
    model, inputs = prepared("one-logit")
    device = other_device()
    policy = Steady(between(trace(model, inputs).features[0][:, 0].abs(), 3))
    moved = deepcopy(model).to(device)
    moved_policy = deepcopy(policy).to(device)
    batch = {name: value.to(device) for name, value in inputs.items()}
    result = runner_of(Graph.of(moved, batch).quantised([batch]).adaptive(moved_policy), moved.costs)(batch)
    assert len(result.exit.unique()) > 1
    scores = TensorSession(graph_of("one-logit").quantised([inputs]).unrolled())(inputs)
    torch.testing.assert_close(result.output, torch.stack(scores)[result.exit, torch.arange(zoo.ROWS)])
    assert {tensor.device.type for tensor in (*moved.state_dict().values(), moved_policy.change)} == {device}


def test_the_file_does_not_depend_on_numpys_default_integer(monkeypatch):
    _, inputs = prepared("bert")
    _, expected = converted("bert", int8=True)
    array = np.array

    def as_on_windows(values, dtype=None, **options):
        made = array(values, dtype, **options)
        from_python = dtype is None and isinstance(values, int | list | tuple)
        return made.astype(np.int32) if from_python and made.dtype == np.int64 else made

    monkeypatch.setattr(np, "array", as_on_windows)
    assert np.array([0]).dtype == np.int32
    file = graph_of("bert").quantised([inputs]).adaptive(splitting("bert"))
    onnx.checker.check_model(file, full_check=True)
    ids = {name: value.int() for name, value in inputs.items()}
    torch.testing.assert_close(TensorSession(file)(ids), TensorSession(expected)(inputs))


def test_an_inlined_branch_still_finds_its_weights():
    part = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 20]>
        part (float[1] x) => (float[1] y) <float[1] weight = {3}> {
            large = Greater(x, weight)
            y = If(large) <
                then_branch = less () => (float[1] a) { a = Sub(x, weight) },
                else_branch = more () => (float[1] b) { b = Add(x, weight) }
            >
        }
    """)
    file = new_model()
    file.graph.input.extend(part.graph.input)
    writer = Writer(file.graph, "twice")
    once = writer.inline(part, ["x"], "first/")
    writer.finish(writer.inline(part, once, "second/"), part.graph.output)
    assert TensorSession(file)({"x": torch.tensor([10.0])})[0].item() == 4


class Zeta(nn.Module):
    def forward(self, x):
        return torch.special.zeta(x.abs() + 2, 1.0)


def test_an_operator_without_a_translation_is_named():
    model = nn.Sequential(nn.Linear(8, 8), Zeta(), nn.Linear(8, 3)).eval()
    with pytest.raises(HaltwiseError, match=r"operator \w+\.(special_)?zeta"):
        Graph.of(*subset(model, torch.randn(4, 8), kept=[0, 1]))


def test_a_model_that_cannot_be_cut_says_why():
    with pytest.warns(HaltwiseWarning), pytest.raises(HaltwiseError, match=r"torch\.export cannot follow it"):
        Graph.of(*prepared("branching"))


def test_random_stopping_is_refused():
    with pytest.raises(HaltwiseError, match="draws at random"):
        graph_of("folded").adaptive(LearnedPolicy(nn.Linear(zoo.CLASSES, 1), "draw"))


def test_wrong_inputs_are_explained():
    with pytest.raises(HaltwiseError, match=r"takes .*attention_mask.* failed on"):
        TensorSession(converted("bert")[1])({"input_ids": prepared("bert")[1]["input_ids"]})


def test_a_reranker_s_pairs_run_in_groups_across_queries(reranker, small_groups, tmp_path):
    model = reranker.model
    feed = model.backbone.feed
    documents = ("hello", "a card lost", "loan rate debt the pin thanks a card")
    queries = [Query("my card", documents, ()), Query("my loan", documents[::-1], ())]
    [(_, arrays)] = feed.preprocessor.pooled(queries, 1)
    inputs = feed.place(arrays)
    staged = Subset(model.exiting, [0, model.reference - 1, model.reference])
    runtime = Onnx(model.backbone.example)
    file = runtime.file(staged, Fixed())

    assert_same(file, staged, Fixed(), inputs)
    assert attended(file, inputs, tmp_path, 2) == [(2, 13), (3, 8), (1, 6)]
    assert 0 < runtime.stage_share(staged, Fixed(), [inputs]) <= 1


def test_a_tagger_runs_in_groups_and_answers_at_the_length_of_the_batch(tagger, small_groups, tmp_path):
    model = tagger.model
    feed = model.backbone.feed
    texts = feed.preprocessor.prepared([" ".join(row["tokens"]) for row in listing.tagged(20)])
    [(_, arrays)] = feed.preprocessor.pooled(texts, 1)
    inputs = feed.place(arrays)
    staged, policy = model.staged(tagger.rule)
    file = Onnx(model.backbone.example).file(staged, policy)

    (output, exits), expected = TensorSession(file)(inputs), run(staged, policy, inputs)
    assert exits.tolist() == expected.exit.tolist()
    words = inputs[WORD_MASK] == 1
    torch.testing.assert_close(output[words], expected.output[words], atol=1e-4, rtol=1e-4)
    normalised = [shape for name, kind, shape in profile(file, inputs, tmp_path) if kind == "LayerNormalization"]
    assert min(length for _, length, _ in normalised) < words.shape[1]
