"""A user's own sparse problem, from Python and from the shell."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from matrices import MATRICES
from photos import haltwise
from scipy import io, sparse

import haltwise as hw
from haltwise.papers.experiments.sparse_mixed import problems
from haltwise.papers.sparse.problems import decibels, measure, nmse, paper_signals
from haltwise.papers.sparse.task import HeldOutSignals
from haltwise.papers.sparse.training import SparseOptions, gaps, record, stop_rules, tune_by_oracle
from haltwise.selection.shortlist import Candidate
from haltwise.selection.speedup import Speedup
from haltwise.stopping.rules import Rule

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")
QUICK = {"epochs": 0.2, "steps": 10, "batch_size": 8}
M = 60
N = 100
MATRIX = torch.randn(M, N, generator=torch.Generator().manual_seed(0))


def problem(rows, seed=0):
    torch.manual_seed(seed)
    x = paper_signals(rows, N, 0.08)
    x[:, 0] += ~x.any(1)
    return {"A": MATRIX.numpy(), "x": x.numpy(), "b": measure(MATRIX, x, [20, 40]).numpy()}


def pairs(rows, seed=0):
    arrays = problem(rows, seed)
    return torch.from_numpy(arrays["b"]), torch.from_numpy(arrays["x"])


@pytest.fixture(scope="module")
def fitted():
    return hw.fit("vamp", problem(1500), epochs=0.4, tolerance=0.3, batch_size=128)


@pytest.fixture(scope="module")
def solver(fitted):
    """With a policy whatever the clock said of this small problem."""
    kept = (4, 7, fitted.model.reference)
    held_out = HeldOutSignals(model=fitted.model, pairs=pairs(500, seed=5))
    trace = record(fitted.model.original, held_out.pairs).subset(kept)
    policy = hw.policies.LearnedPolicy.for_trace(trace)
    objective = hw.objectives.ForwardKL(0.1, hw.objectives.cost_prior(trace.costs, 3, 0.1))
    hw.methods.imitate(policy, objective, trace, hw.Recipe(steps=100, lr=3e-3))
    rules = [Rule(kept, policy.using("cumulative", threshold)) for threshold in (0.9, 0.5)]
    shortlist = replace(fitted.record.shortlist, families=[[Candidate(rule, 0.5, 0.01, 0.01) for rule in rules]])
    calibration = held_out.calibration(held_out.trace(shortlist.rules), seed=0)
    speedups = {rules[1]: Speedup.estimated(2.0)}
    decision = replace(fitted.record.decision, rule=rules[1], exit_shares=[0.5, 0.25, 0.25], speedups=speedups)
    changed = replace(fitted.record, decision=decision, shortlist=shortlist, calibration=calibration)
    return replace(fitted, record=changed)


@pytest.fixture
def run(solver, tmp_path):
    solver.save(tmp_path / "run")
    return tmp_path / "run"


def test_signals_of_mixed_density_and_noise_are_recovered():
    torch.manual_seed(0)
    b, x = problems(MATRIX, 1000)
    fitted = hw.fit("vamp", {"A": MATRIX, "x": x[:800], "b": b[:800]}, epochs=0.3, steps=12, tolerance=0.3)
    errors = decibels(fitted.predict(b[800:]).output, x[800:])
    is_dense = x[800:].count_nonzero(1) > 12
    assert errors[~is_dense].mean() < errors[is_dense].mean() < -22


def test_vamp_recovers_within_its_tolerance(fitted):
    b, x = pairs(600, seed=1)
    result = fitted.predict(b)
    full = fitted.predict(b, full=True)
    assert nmse(result.output, x) < -22
    assert (decibels(result.output, x) - decibels(full.output, x)).clamp(max=1).mean() <= 0.3
    assert (fitted.certificate.samples, fitted.certificate.caveats) == (500, ())
    assert fitted.certificate.certified  # A third of the steps do, which any clock can tell.
    assert result.steps.float().mean() < 0.7 * full.steps.float().mean()
    assert result.doubtful.sum() <= 3


@pytest.mark.parametrize("method", ["joint", "oracle"])
def test_lista_with_simulated_noise_survives_saving(method, tmp_path):
    arrays = problem(300)
    b, x = pairs(50, seed=1)
    del arrays["b"]
    fitted = hw.fit("lista", arrays, snr=[20, 40], train=method, tolerance=0.5, out=tmp_path, **QUICK)
    result = hw.load(tmp_path)(b)
    assert torch.equal(result.output, fitted.predict(b).output)
    assert nmse(result.output, x) < -10
    assert "simulated" in fitted.certificate.caveats[0]


def test_the_learned_stop_beats_every_fixed_depth_that_keeps_the_tolerance(fitted):
    network = fitted.model.original
    rules = stop_rules(gaps(network, network, 19, pairs(1500, seed=2)), SparseOptions(epochs=2))
    calibration = gaps(network, network, 19, pairs(1500, seed=3))
    subset = calibration.subset(rules[0].kept)
    policy, certificate = hw.certify(subset, [rule.policy for rule in rules], 0.1)
    _, fixed = hw.certify(calibration, [hw.policies.Fixed(t) for t in range(19, -1, -1)], 0.1)
    depth = int((calibration.losses.clamp(max=1).mean(0) - fixed.risk).abs().argmin())
    assert certificate.uncapped_risk > certificate.risk
    assert subset.costs[subset.replay(policy)].mean() < calibration.costs[depth]


@pytest.mark.parametrize("name", ["vamp", "lista"])
@pytest.mark.parametrize("matrix", ["partial-dct", "ill-conditioned", "unequal-columns"])
def test_other_matrices_and_signals(name, matrix):
    torch.manual_seed(0)
    matrix = MATRICES[matrix]()
    x = 1e4 * paper_signals(160, 200, 0.06).abs()
    fitted = hw.fit(name, {"A": matrix, "x": x[:120]}, snr=50, epochs=0.1, steps=12, tolerance=0.5, batch_size=8)
    assert nmse(fitted.predict(measure(matrix, x[120:], [50])).output, x[120:]) < (-25 if name == "vamp" else -10)


def test_a_tuned_copy_is_saved_beside_its_reference(solver, tmp_path):
    tuned = tune_by_oracle(solver.model.original, pairs, SparseOptions(epochs=0.05))
    replace(solver, model=replace(solver.model, exiting=tuned)).save(tmp_path)
    loaded = hw.load(tmp_path)
    b, _ = pairs(20, seed=1)
    assert torch.equal(loaded.model.exiting.damping, tuned.damping)
    assert not torch.equal(loaded.predict(b).output, solver.predict(b).output)
    assert torch.equal(loaded.predict(b, full=True).output, solver.predict(b, full=True).output)


def test_saving_keeps_the_stops_and_each_policy_once(solver, run):
    b = problem(200, seed=1)["b"]
    loaded = hw.load(run)
    expected = solver.predict(b)
    assert len(expected.steps.unique()) > 1
    assert set(expected.steps.tolist()) <= {5, 8, solver.model.reference + 1}
    assert torch.equal(loaded.predict(b).steps, expected.steps)
    assert torch.equal(loaded.predict(b).output, expected.output)
    assert [rule.policy.threshold for rule in loaded.record.shortlist.rules[-2:]] == [0.9, 0.5]
    _, parts = loaded.record.state()
    assert len(parts["policy"]) == len(solver.rule.policy.state_dict())


def test_zero_and_empty_measurements(solver):
    result = solver.predict(np.vstack([np.zeros(M), problem(1)["b"]]))
    assert result.output.any(1).tolist() == [False, True]
    assert not result.doubtful.any()
    assert solver.predict(np.zeros((0, M))).output.shape == (0, N)


def test_measurements_of_dense_signals_are_doubted(solver):
    b = torch.cat([torch.from_numpy(problem(20, seed=1)["b"]), torch.randn(20, N) @ MATRIX.T])
    with pytest.warns(hw.HaltwiseWarning, match="answers are doubtful"):
        doubtful = solver(b).doubtful
    assert doubtful[:20].sum() == 0
    assert doubtful[20:].sum() >= 18


def test_a_folder_of_arrays_is_one_problem_and_a_diverged_answer_is_not_returned(tmp_path):
    (tmp_path / "test").mkdir()
    for name, array in problem(90).items():
        np.save(tmp_path / f"{name}.npy", array)
        np.save(tmp_path / "test" / f"{name}.npy", array if name == "A" else array[:45])
    fitted = hw.fit("lista", tmp_path, **QUICK)
    assert fitted.certificate.samples == 30
    fitted.model.original.pace.add_(3)
    with pytest.warns(hw.HaltwiseWarning, match="5 diverged"):
        assert fitted.predict(problem(5)["b"], full=True).output.isnan().all()


@pytest.mark.parametrize("name", ["vamp", "lista"])
def test_a_hopeless_problem_is_refused(name):
    with pytest.raises(hw.HaltwiseError, match=f"{name} cannot cope.*60 measurements for 100"):
        hw.fit(name, {"A": MATRIX, "x": torch.randn(100, N)}, snr=30, **QUICK)


def test_fit_from_matlab_in_the_shell(tmp_path):
    arrays = problem(150)
    io.savemat(tmp_path / "problem.mat", {"A": sparse.csc_array(arrays["A"].astype(float)), "X": arrays["x"]})
    np.savez(tmp_path / "test.npz", x=problem(40, seed=1)["x"])
    options = ["--snr", 30, "--epochs", 0.1, "--steps", 6, "--test", tmp_path / "test.npz", "--out", tmp_path / "run"]
    done = haltwise("fit", "vamp", tmp_path / "problem.mat", *options)
    assert done.exit_code == 0
    assert re.search(r"NMSE -[\d.]+ dB.* over 40 signals.*speed-up", " ".join(done.stdout.split()))


def test_predict_and_evaluate_in_the_shell(solver, run, tmp_path):
    arrays = problem(30, seed=1)
    expected = solver.predict(arrays["b"])
    np.save(tmp_path / "b.npy", np.asfortranarray(arrays["b"], dtype=np.float64))
    np.savez(tmp_path / "test.npz", **arrays)
    report = json.loads(haltwise("predict", run, tmp_path / "b.npy", "--out", tmp_path / "x.npy", "--json").stdout)
    assert report["steps"] == expected.steps.tolist()
    assert np.array_equal(np.load(tmp_path / "x.npy"), expected.output)
    assert "steps on average" in haltwise("predict", run, tmp_path / "test.npz", "--out", tmp_path / "x.mat").stderr
    assert io.loadmat(tmp_path / "x.mat")["steps"].tolist() == [report["steps"]]
    printed = haltwise("predict", run, tmp_path / "b.npy").stdout
    assert np.allclose(np.loadtxt(printed.splitlines(), delimiter=","), expected.output)

    np.save(tmp_path / "one.npy", arrays["b"][0])
    haltwise("predict", run, tmp_path / "one.npy", "--out", tmp_path / "x.npz")
    assert np.load(tmp_path / "x.npz")["x"].shape == (N,)

    report = json.loads(haltwise("evaluate", run, tmp_path / "test.npz", "--batch-size", 8, "--json").stdout)
    assert report["quality"]["adaptive"] == pytest.approx(nmse(expected.output, torch.from_numpy(arrays["x"])))
    assert (report["samples"], report["timing"][0]["batch_size"]) == (30, 8)


def spoiled(array, place, value):
    array = array.copy()
    array[place] = value
    return array


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda p: p | {"A": p["A"].T}, [], "Is A transposed"),
        (lambda p: p | {"x": p["x"].T}, [], "Is x transposed"),
        (lambda p: p | {"b": p["b"].T}, [], "Is b transposed"),
        (lambda p: p | {"b": p["b"][:-1]}, [], "a row of b for each of the 80 rows of x"),
        (lambda p: p | {"b": p["b"][::-1]}, [], "Expected b = A x + noise"),
        (lambda p: p | {"x": p["x"] * 1j}, [], "in x, but they are complex"),
        (lambda p: p | {"b": spoiled(p["b"], (3, 4), np.nan)}, [], "b[3, 4] is nan"),
        (lambda p: p | {"A": spoiled(p["A"], np.s_[:, 7], 0)}, [], "column of A to measure something, but column 7"),
        (lambda p: p | {"x": p["x"][:, :, None]}, [], "Expected x to be a vector or matrix"),
        (lambda p: {"x": p["x"], "b": p["b"]}, [], "A is not among"),
        (lambda p: {"A": p["A"], "x": p["x"]}, [], "--snr 30"),
        (lambda p: {"A": p["A"], "x": p["x"][:9].repeat(9, 0)}, ["--snr", 30], "Too few signals"),
        (lambda p: p, ["--snr", 30], "but got both"),
        (lambda p: p, ["--tolerance", 1], "It is in dB"),
        (lambda p: p, ["--blocks", "layer"], "--blocks does not apply to a sparse solver"),
    ],
)
def test_bad_problems_are_named(tmp_path, change, options, message):
    np.savez(tmp_path / "problem.npz", **change(problem(80)))
    done = haltwise("fit", "vamp", tmp_path / "problem.npz", "--out", tmp_path / "run", *options)
    assert done.exit_code == 2
    assert message in done.stderr
    assert not (tmp_path / "run").exists()


def test_bad_predictions_are_named(solver, run, tmp_path):
    arrays = problem(5)
    b = tmp_path / "b.npy"
    np.save(b, arrays["b"])
    (tmp_path / "cut.mat").write_bytes(b"MATLAB 5.0")
    for arguments, message in [
        (("predict", run, b, "--out", b), "is the input"),
        (("predict", run, b, "--out", tmp_path / "x.csv"), "to end in one of"),
        (("predict", run, tmp_path / "cut.mat"), "Expected a MATLAB file"),
        (("predict", run, b, "--runtime", "onnx"), "--runtime does not apply"),
        (("export", run, "--onnx", tmp_path / "a.onnx"), "to export, but got a sparse solver"),
    ]:
        assert message in haltwise(*arguments).stderr
    with pytest.raises(hw.HaltwiseError, match="Is b transposed"):
        solver.predict(arrays["b"].T)
    with pytest.raises(hw.HaltwiseError, match="this A differs"):
        solver.predict(arrays | {"A": arrays["A"][::-1]})


def test_new_signals_certify_again_and_are_drawn_in_the_report(solver, tmp_path):
    fitted = hw.calibrate(solver, problem(200, seed=8), tolerance=0.5, out=tmp_path / "run")
    assert (fitted.certificate.samples, fitted.certificate.attempts) == (200, 1)
    hw.evaluate(solver, problem(50, seed=9), report=tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text().count("<title>recovered</title>") >= 7


def test_a_long_file_is_recovered_a_window_at_a_time_and_audited(solver, run, tmp_path, monkeypatch):
    monkeypatch.setattr("haltwise.papers.sparse.solver.BATCH_ENTRIES", 1)
    b, _ = problems(MATRIX, 1100)
    np.save(tmp_path / "b.npy", b.numpy())
    done = haltwise("predict", run, tmp_path / "b.npy", "--out", tmp_path / "x.npy", "--audit", 0.1, "--json")
    np.testing.assert_allclose(np.load(tmp_path / "x.npy"), solver.predict(b).output, atol=1e-4)
    audit = json.loads(done.stdout)["audit"]
    assert audit["samples"] == 1100
    assert 0 < audit["audited"] < 300
