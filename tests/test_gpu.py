import json
import warnings
from concurrent.futures import ThreadPoolExecutor

import emulated
import fitting
import pytest
import streamed
import torch
import zoo
from fastapi.testclient import TestClient
from torch import nn
from training import captured

import haltwise as hw
from haltwise.core.staged import Subset, take_rows
from haltwise.prediction.tables import PredictOptions
from haltwise.runtimes.cuda.graphs import Graphs
from haltwise.server.app import make_app
from haltwise.server.gate import Limits

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning"),
]
TEXTS = fitting.texts(60, seed=1)[0]


def on_gpu(name):
    model, inputs = zoo.build(name)
    inputs = torch.utils._pytree.tree_map(torch.Tensor.cuda, inputs)
    staged = hw.attach(model.cuda(), inputs)
    trace = hw.Trace.record(staged, [(inputs, None)], lambda output, _: output.sum(1))
    middles = [float(logits.softmax(1).amax(1).sort().values[4:6].mean()) for logits in trace.features[:-1]]
    return staged, inputs, trace, hw.policies.Confidence(middles)


@pytest.mark.parametrize("name", ["cnn", "bert", "distilbert", "vit", "llama"])
def test_an_exit_waits_for_the_device_at_most_once(name):
    staged, inputs, trace, confidence = on_gpu(name)
    learned = hw.policies.CostAware.fit(trace, price=1e-9).cuda()
    for policy in (confidence, learned):
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with warnings.catch_warnings(record=True, action="always") as waits:
                result = hw.run(staged, policy, inputs)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert 0 < sum("synchronizing" in str(wait.message) for wait in waits) <= staged.exits - 1
        assert result.exit.max() == staged.exits - 1
    assert staged.cuts
    assert torch.equal(hw.run(staged, confidence, inputs).exit.cpu(), trace.replay(confidence))


def test_compiled_stages_give_the_same_exits():
    staged, inputs, _, policy = on_gpu("bert")
    batches = [inputs, take_rows(inputs, torch.tensor([0, 2, 5], device="cuda"))]
    expected = [hw.run(staged, policy, batch) for batch in batches]
    staged.cuts[0].compile(fullgraph=True)
    for batch, before in zip(batches, expected, strict=True):
        after = hw.run(staged, policy, batch)
        assert torch.equal(after.exit, before.exit)
        torch.testing.assert_close(after.output, before.output, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["cnn", "bert", "distilbert", "vit", "llama"])
def test_graphs_that_share_a_pool_give_the_original_s_logits_with_one_wait_for_each_exit(name):
    staged, inputs, _, _ = on_gpu(name)
    inputs = inputs if isinstance(inputs, dict) else {"input": inputs}
    runtime = emulated.runtime_for(inputs)
    assert runtime.halves(staged)
    assert runtime.compiled(staged).buckets.packs == ("bert" in name)
    subset = Subset(staged, [0, 1, staged.exits - 1])
    batches = [take_rows(inputs, torch.randint(zoo.ROWS, (rows,), device="cuda")) for rows in (1, 70, 5, 70, 1)]
    for batch in batches * 2:
        policy = emulated.ByRow(torch.arange(len(next(iter(batch.values())))) % 3)
        found = runtime.runner(subset, policy)(batch)
        expected = torch.stack(torch.no_grad()(subset)(batch)).cpu()[policy.exits, torch.arange(len(policy.exits))]
        torch.testing.assert_close(found.output, expected, atol=0.03, rtol=0.03)
    assert runtime.graphs.replays
    assert not runtime.graphs.failed

    if "input_ids" in inputs:
        runner = runtime.runner(subset, hw.policies.Fixed())
        batch = {key: value.cpu() for key, value in inputs.items()}
        runner(batch)
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with warnings.catch_warnings(record=True, action="always") as waits:
                runner(batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert sum("synchronizing" in str(wait.message) for wait in waits) <= subset.exits


def test_threads_may_capture_while_another_uses_the_gpu():
    staged, inputs, _, _ = on_gpu("bert")
    subset = Subset(staged, [staged.exits - 1])
    runner = emulated.runtime_for(inputs).runner(subset, hw.policies.Fixed())

    def gap(rows):
        batch = take_rows(inputs, torch.arange(rows, device="cuda") % zoo.ROWS)
        return float((runner(batch).output - zoo.call(staged.model, batch).cpu()).abs().max())

    with ThreadPoolExecutor(4) as threads:
        assert max(threads.map(gap, range(1, 60))) < 0.05


def test_a_model_fitted_on_the_cpu_gives_the_same_exits(text_model, tmp_path):
    text_model.save(tmp_path)
    moved = hw.load(tmp_path, device="cuda").predict(TEXTS)
    expected = text_model.predict(TEXTS)
    assert (moved.label, moved.exit.tolist()) == (expected.label, expected.exit.tolist())


@pytest.mark.parametrize(
    ("train", "precision"), [("heads", "no"), ("heads", "fp16"), ("joint", "bf16"), ("oracle", "no")]
)
def test_fitting_on_the_gpu(bert, tmp_path, train, precision):
    data = fitting.texts(600)
    texts, labels = fitting.texts(100, seed=3)
    options = {"train": train, "precision": precision, "tolerance": 0.05}
    fitted = hw.fit(bert, data, test=(texts, labels), device="cuda", out=tmp_path, **options)
    assert fitted.evaluation["quality"]["adaptive"] >= 0.9
    assert fitted.model.runtime.name == ("cuda" if precision == "no" else "torch")
    assert hw.load(tmp_path, device="cpu").predict(texts).label == fitted.predict(texts).label


def test_a_file_and_the_server_get_the_answers_of_predict(bert, tmp_path):
    fitted = hw.fit(bert, fitting.texts(300), tolerance=0.05, device="cuda")
    texts = fitting.texts(3000, seed=3)[0]
    expected = fitted.predict(texts).label
    (tmp_path / "in.txt").write_text("\n".join(texts))
    fitted.predict_file(tmp_path / "in.txt", PredictOptions(out=tmp_path / "out.jsonl"))
    assert [json.loads(line)["prediction"] for line in (tmp_path / "out.jsonl").read_text().splitlines()] == expected
    with TestClient(make_app(fitted, "model", Limits(10**6, 100, 100, 10**5, 1), None, 0)) as client:
        assert client.post("/predict", json={"inputs": texts[0]}).json()[0]["label"] == expected[0]


@pytest.mark.parametrize(("runtime", "device"), [("auto", "cuda"), ("onnx", "auto")])
@pytest.mark.parametrize("case", streamed.CASES)
def test_an_encoder_learns_in_captured_steps_wherever_it_is_to_serve(case, runtime, device, bert, tmp_path, logged):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("ACCELERATE_USE_CPU")
        patch.setattr("haltwise.students.stream.MOST_DRAWS", 32)
        options = {"student": bert, "runtime": runtime, "device": device}
        fitted, training = streamed.fit_and_check(case, tmp_path, patch, logged, **options)
    assert training.examples.stream.teacher.device.type == "cuda"
    assert fitted.device.type == ("cpu" if runtime == "onnx" else "cuda")


def test_results_come_back_to_where_the_inputs_were():
    inputs, labels = fitting.parity_data(300)
    fitted = hw.fit(fitting.parity(), (inputs, labels), device="cuda", blocks=["first"])
    assert fitted(inputs).output.is_cpu
    assert fitted(inputs.cuda()).output.is_cuda


@pytest.mark.parametrize("precision", ["no", "bf16", "fp16"])
def test_the_trainer_learns_in_each_precision(precision):
    inputs, labels = fitting.parity_data(512)
    staged = hw.attach(
        nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 2)), inputs
    )
    recipe = hw.Recipe(steps=200, lr=1e-2, device="cuda", precision=precision)
    hw.methods.train_exits(staged, hw.objectives.DeepSupervision(), hw.losses.cross_entropy, (inputs, labels), recipe)
    assert all((output.argmax(1).cpu() == labels).float().mean() > 0.95 for output in staged(inputs.cuda()))


@pytest.mark.parametrize("precision", ["no", "bf16", "fp16"])
def test_captured_steps_train_as_eager_ones_do(precision, logged):
    found, expected = (captured.trained(captured=each, device="cuda", precision=precision) for each in (True, False))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-2)
    assert not any("eagerly" in line for line in logged)


@pytest.mark.parametrize("fault", captured.FAULTS)
def test_training_goes_on_after_a_step_could_not_be_captured(fault, logged):
    found, expected = (captured.trained(fault=fault, captured=each, device="cuda") for each in (True, False))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-2)
    assert any("The training step runs eagerly" in line for line in logged)


def test_timing_a_learned_policy_leaves_it_fit_to_replay(text_model, tmp_path):
    fitting.with_rule(text_model, hw.policies.CostAware(0.1, [1.0] * 2)).save(tmp_path)
    loaded = hw.load(tmp_path, device="cuda")
    loaded.predict(TEXTS)
    assert all(weight.is_cpu for weight in loaded.rule.policy.parameters())


@pytest.mark.parametrize("name", ["vamp", "lista"])
def test_a_sparse_solver_fitted_on_the_gpu_serves_on_either(name, tmp_path):
    torch.manual_seed(0)
    matrix = torch.randn(60, 100)
    x = torch.randn(600, 100) * (torch.rand(600, 100) < 0.08)
    options = {"snr": 30, "epochs": 0.3, "test": {"x": x[:50]}, "out": tmp_path}
    fitted = hw.fit(name, {"A": matrix, "x": x[50:]}, device="cuda", **options)
    assert fitted.evaluation["quality"]["adaptive"] < -12
    b = x[:50] @ matrix.T
    there = fitted.predict(b.cuda(), full=True).output
    here = hw.load(tmp_path, device="cpu").predict(b, full=True).output
    torch.testing.assert_close(there.cpu(), here, atol=1e-2, rtol=1e-2)


def test_the_gpu_goes_on_working_after_a_capture_has_failed():
    graphs = Graphs(torch.device("cuda", 0))
    ones = [torch.ones(3)]
    assert graphs.run("waits", 0, lambda values: [values[0] * float(values[0].sum())], ones)[0].tolist() == [3] * 3
    assert torch.rand(3, device="cuda").isfinite().all()
    assert graphs.run("doubles", 0, lambda values: [2 * values[0]], ones)[0].tolist() == [2] * 3
    assert (graphs.failed, len(graphs.replays)) == ({"waits"}, 1)
