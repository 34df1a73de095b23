import warnings

import fitting
import pytest
import torch
import zoo
from torch import nn

import haltwise as hw
from haltwise.core.staged import take_rows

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
    assert hw.load(tmp_path, device="cpu").predict(texts).label == fitted.predict(texts).label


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
