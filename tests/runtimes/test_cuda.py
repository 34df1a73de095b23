"""All that the CUDA runtime decides, on a CPU. tests/test_gpu.py runs it with real graphs."""

import json
import logging
import runpy
from copy import deepcopy
from functools import partial
from pathlib import Path

import emulated
import numpy as np
import pytest
import torch
import transformers
import zoo
from hypothesis import given, settings
from hypothesis import strategies as st

import haltwise as hw
from haltwise.core.staged import Subset, take_rows
from haltwise.models.cascade import Cascade, Member
from haltwise.models.inputs import name_inputs
from haltwise.models.packing import Packing
from haltwise.runtimes.cuda import buckets
from haltwise.runtimes.cuda.buckets import bucket

SIZES = {**zoo.TEXT, **zoo.LAYERS, "num_hidden_layers": 2, "intermediate_size": 32, "pad_token_id": 0}
OTHERS = {
    "roberta": lambda: transformers.RobertaConfig(**SIZES),
    "modernbert": lambda: transformers.ModernBertConfig(
        **SIZES,
        local_attention=24,
        classifier_pooling="mean",
        bos_token_id=1,
        eos_token_id=2,
        cls_token_id=1,
        sep_token_id=2,
    ),
    "mpnet": lambda: transformers.MPNetConfig(**SIZES),
}


@pytest.fixture(autouse=True)
def _on_a_gpu():
    with emulated.gpu():
        yield


@pytest.fixture(scope="module")
def attached():
    made = {}

    def attach(name):
        if name not in made:
            if name in OTHERS:
                torch.manual_seed(0)
                model = transformers.AutoModelForSequenceClassification.from_config(OTHERS[name]()).eval()
                inputs = zoo.tokens()
                inputs["input_ids"] += inputs["input_ids"] == 1  # MPNet takes this one for padding.
            else:
                model, inputs = zoo.build(name)
            staged = hw.attach(model, inputs)
            made[name] = staged, name_inputs(inputs, staged.names)
        return made[name]

    return attach


def texts(lengths, seed=0):
    real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    ids = torch.randint(2, zoo.VOCABULARY, real.shape, generator=torch.Generator().manual_seed(seed))
    return {"input_ids": ids * real, "attention_mask": real.long()}


def assert_like_torch(runtime, subset, inputs, atol=0.02):
    policy = emulated.ByRow(torch.arange(len(next(iter(inputs.values())))) % subset.exits)
    found = runtime.runner(subset, policy)(inputs)
    expected = hw.run(subset, policy, inputs)
    assert torch.equal(found.exit, expected.exit)
    torch.testing.assert_close(found.cost, expected.cost)
    torch.testing.assert_close(found.output, expected.output, atol=atol, rtol=atol)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=6),
    st.integers(0, 12),
    st.integers(0, 3),
    st.sampled_from([None, 2]),
)
def test_packed_attention_is_each_row_s_own(lengths, spare, repeats, reach):
    mask = texts(lengths + lengths[:1] * repeats)["attention_mask"]
    packing = Packing.of(mask, sum(lengths) + spare)
    query, key, value = torch.randn(3, *mask.shape, 2, 4)
    packed = packing.attend(*(packing.pack(each).transpose(1, 2) for each in (query, key, value)), reach)
    found = packing.unpack(packed.transpose(1, 2))
    assert found.isfinite().all()
    assert packing.offsets.tolist()[: len(lengths) + 1] == [0, *np.cumsum(lengths)]
    assert packing.offsets[-1] <= sum(lengths) + spare
    for row, length in enumerate(lengths):
        near = (torch.arange(length)[:, None] - torch.arange(length)).abs() <= (reach or length)
        alone = (each[row, :length].transpose(0, 1) for each in (query, key, value))
        expected = torch.nn.functional.scaled_dot_product_attention(*alone, near)
        torch.testing.assert_close(found[row, :length], expected.transpose(0, 1))


def test_buckets_are_few_and_waste_little():
    sizes = np.arange(1, 2**16 + 1)
    rounded = np.array([bucket(size, 64, 8) for size in sizes.tolist()])
    assert (rounded >= sizes).all()
    assert (rounded - sizes < np.maximum(64, sizes / 8)).all()
    assert len(set(rounded)) == 8 + 7 * 8
    assert [bucket(rows, 1, 4) for rows in (1, 2, 7, 9, 32, 33, 255)] == [1, 2, 7, 10, 32, 40, 256]


@pytest.mark.parametrize(
    ("name", "packs"),
    [("bert", True), ("distilbert", True), ("roberta", True), ("modernbert", True), ("mpnet", False), ("llama", False)],
)
def test_texts_get_the_original_s_answers_packed_or_padded(attached, name, packs):
    staged, example = attached(name)
    runtime = emulated.runtime_for(example)
    assert runtime.compiled(staged).buckets.packs == packs
    assert runtime.halves(staged)
    assert all(weight.dtype == torch.float32 for weight in staged.parameters())
    subset = Subset(staged, range(staged.exits))
    for seed, lengths in enumerate([[5, 40, 2, 17, 9], [6, 39, 3, 15, 10], [7]]):
        assert_like_torch(runtime, subset, texts(lengths, seed))
    assert runtime.graphs.replays
    assert not runtime.graphs.failed


@pytest.mark.parametrize("name", ["cnn", "skips", "length-first"])
def test_other_inputs_run_in_buckets_of_rows(attached, name):
    staged, example = attached(name)
    runtime = emulated.runtime_for(example)
    for rows in (9, 10):
        assert_like_torch(runtime, Subset(staged, [0, staged.exits - 1]), take_rows(example, torch.arange(rows) % 7))
    first = [key for key in runtime.graphs.replays if key[0].first == 0]
    assert [key[2][0] for key in first] == [10]


def test_a_cascade_in_groups_waits_once_for_each_decision(attached, monkeypatch):
    monkeypatch.setattr(buckets, "MOST_TOKENS", 120)
    (student, example), (reference, _) = attached("llama"), attached("bert")
    runtime = emulated.runtime_for(example, unrounded=[student, reference])
    members = [Member(each, [1, each.exits - 1]) for each in (student, reference)]
    subset = Cascade(members).only(range(4))
    assert_like_torch(runtime, subset, texts([3, 40, 5, 9, 33, 2, 12, 38, 4, 20, 6, 7, 30, 8, 9, 25]), atol=1e-4)
    assert runtime.graphs.waits == subset.exits == 4
    assert max(key[2][0] for key in runtime.graphs.replays if not key[0].compiled.buckets.packs) == 3


def test_a_resumed_stage_does_not_run_the_earlier_layers_again(attached):
    staged, example = attached("bert")
    runtime = emulated.runtime_for(example)
    runtime.graphs.room = 0
    calls = []
    for index, layer in enumerate(runtime.compiled(staged).blocks.layers):
        layer.attention.register_forward_hook(partial(lambda index, *_: calls.append(index), index))
    runtime.runner(Subset(staged, range(staged.exits)), hw.policies.Fixed())(example)
    assert calls == [0, 1, 2]


def test_inputs_that_packing_would_misread_run_in_torch(attached):
    staged, example = attached("bert")
    runtime = emulated.runtime_for(example)
    subset = Subset(staged, [1, staged.exits - 1])
    assert_like_torch(runtime, subset, {name: value.flip(1) for name, value in example.items()}, atol=0)
    assert_like_torch(runtime, subset, {"input_ids": example["input_ids"]}, atol=0)
    assert not runtime.graphs.waits


@torch.no_grad()
def test_tracing_reads_inputs_in_any_order_and_with_any_padding(attached):
    staged, example = attached("bert")
    every_exit = emulated.runtime_for(example).compiled(staged).every_exit
    torch.testing.assert_close(every_exit(dict(reversed(example.items()))), every_exit(example))
    left = {name: value.flip(1) for name, value in example.items()}
    torch.testing.assert_close(every_exit(left), staged(left))


def test_a_batch_that_overflows_in_float16_runs_again_in_float32(attached):
    staged, example = attached("mlp")
    runtime = emulated.runtime_for(example)
    assert runtime.halves(staged)
    assert_like_torch(runtime, Subset(staged, [staged.exits - 1]), {"input": 1e6 * example["input"]}, atol=0)


def test_a_model_that_overflows_in_float16_stays_in_float32():
    model, inputs = zoo.build("mlp")
    with torch.no_grad():
        model[0].weight *= 1e6
    staged = hw.attach(model, inputs)
    runtime = emulated.runtime_for({"input": inputs})
    assert not runtime.halves(staged)
    assert_like_torch(runtime, Subset(staged, [staged.exits - 1]), {"input": inputs}, atol=1e-3)


@pytest.mark.parametrize("fault", ["waits", "counts"])
def test_a_stage_that_cannot_be_captured_runs_eagerly_and_says_so(fault, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("haltwise"), "propagate", True)
    calls = []

    def work(values):
        calls.append(1)
        return [values[0] * (float(values[0].sum()) if fault == "waits" else len(calls))]

    graphs = emulated.RecordedGraphs(torch.device("cpu"))
    with caplog.at_level(logging.INFO, "haltwise"):
        results = [graphs.run("The stage", 0, work, [torch.ones(rows)])[0] for rows in (2, 3)]
    assert results[1].tolist() == [3 if fault == "waits" else len(calls)] * 3
    assert not graphs.replays
    assert len({id(each) for each in caplog.records if "The stage runs eagerly" in each.message}) == 1


def test_a_bucket_that_runs_out_of_memory_leaves_the_others_their_graphs(monkeypatch):
    graphs = emulated.RecordedGraphs(torch.device("cpu"))
    capture = graphs._capture
    tried = []

    def capture_small(work, inputs):
        tried.append(len(inputs[0]))
        if tried[-1] > 2:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return capture(work, inputs)

    monkeypatch.setattr(graphs, "_capture", capture_small)
    for rows in (3, 2, 3, 2):
        assert graphs.run("double", 0, lambda values: [2 * values[0]], [torch.ones(rows)])[0].tolist() == [2] * rows
    assert (tried, len(graphs.replays)) == ([3, 2], 1)


def test_past_their_memory_graphs_are_kept_and_other_sizes_run_eagerly():
    graphs = emulated.RecordedGraphs(torch.device("cpu"))
    graphs.room = 3 * 2**20
    results = [
        graphs.run("double", 0, lambda values: [2 * values[0]], [torch.ones(n) * n])[0] for n in (*range(1, 7), 1)
    ]
    assert [each.tolist() for each in results] == [[2 * n] * n for n in (*range(1, 7), 1)]
    assert len(graphs.replays) == 3


def test_warming_captures_every_stage_and_a_copy_starts_afresh(attached):
    staged, example = attached("bert")
    runtime = emulated.runtime_for(example)
    subset = Subset(staged, [1, staged.exits - 1])
    runtime.warm(subset, 10)
    captured = set(runtime.graphs.replays)
    for rows in (1, 4, 10):
        assert_like_torch(runtime, subset, take_rows(example, torch.arange(rows) % 7))
    assert set(runtime.graphs.replays) == captured
    assert not deepcopy(runtime).graphs.replays


def test_the_benchmark_runs_tiny(monkeypatch, capsys):
    folder = Path(__file__).parents[2] / "benchmarks"
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr("sys.argv", ["gpu.py", "--device", "cpu", "--toy"])
    runpy.run_path(str(folder / "gpu.py"), run_name="__main__")
    table = json.loads(capsys.readouterr().out)
    assert {"bert-base-static", "bert-base-cascade", "bert-large-cascade", "vit-base-static"} <= table.keys()
    assert table["bert-base-static"]["packed"]
    assert all(
        row["halved"] and row["graphs"] and not row["eager_stages"] and row["gap"] < 0.01 for row in table.values()
    )
