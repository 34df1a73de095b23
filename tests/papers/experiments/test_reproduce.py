import json
import logging
import math
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from scipy import integrate, stats

from haltwise import HaltwiseError
from haltwise.papers.experiments import (
    denoise_mixed,
    dsn_depth,
    dsn_nin,
    optimal_stopping,
    recognition,
    saving,
    sparse,
    sparse_mixed,
)
from haltwise.papers.experiments.reproduce import EXPERIMENTS, reproduce
from haltwise.papers.experiments.workspace import Workspace
from haltwise.papers.sparse.problems import paper_matrix


def skip_rendering(monkeypatch):
    """Rendering a figure takes longer than a smoke run, so each experiment renders only one."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, path, dpi: path.touch())


def test_optimal_stopping_lies_between_its_bounds_and_is_recorded_without_paths(tmp_path, monkeypatch):
    monkeypatch.setitem(optimal_stopping.PRESETS, "smoke", optimal_stopping.PRESETS["smoke"]._replace(steps=1))
    monkeypatch.setattr(optimal_stopping, "BETAS", (0.3, 3.0))
    monkeypatch.setattr(optimal_stopping, "THRESHOLDS", (0.3, 0.7))
    result = reproduce("optimal-stopping", "smoke", data=tmp_path, out=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["optimal-stopping.json"]
    text = (tmp_path / "optimal-stopping.json").read_text()
    assert json.loads(text) == result
    assert str(tmp_path) not in text
    assert list(result) == ["command", "commit", "hardware", "seconds", "table"]
    value = {row: columns["value"] for row, columns in result["table"].items()}
    assert value["fixed-date"] < value["max-call"] < value["hindsight"]
    assert value["max-call"] == pytest.approx(value["max-call (published)"], abs=0.6)


def test_simulated_paths_give_the_european_price():
    price = stats.lognorm(0.2 * math.sqrt(3), scale=100 * math.exp((0.05 - 0.1 - 0.02) * 3))
    exact = math.exp(-0.15) * integrate.quad(lambda level: 1 - price.cdf(level) ** 2, 100, 2000)[0]
    assert -optimal_stopping.simulate(200_000, 0).losses[:, -1].mean().item() == pytest.approx(exact, abs=0.15)


class Interrupter(logging.Handler):
    """Presses Ctrl-C when the note `at` is logged."""

    def __init__(self, at):
        super().__init__()
        self.at = at

    def emit(self, record):
        if record.getMessage() == self.at:
            raise KeyboardInterrupt


def test_dsn_depth_resumes_and_shows_the_gradient_vanish(tmp_path, caplog, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setitem(dsn_depth.PRESETS, "smoke", dsn_depth.PRESETS["smoke"]._replace(depths=(24,)))
    caplog.set_level(logging.INFO, "haltwise")
    logger = logging.getLogger("haltwise")
    interrupter = Interrupter("dsn-depth: dsn-0")
    logger.addHandler(interrupter)
    try:
        with pytest.raises(KeyboardInterrupt):
            reproduce("dsn-depth", "smoke", out=tmp_path)
    finally:
        logger.removeHandler(interrupter)
    caplog.clear()
    table = reproduce("dsn-depth", "smoke", out=tmp_path)["table"]
    assert caplog.messages[0] == "dsn-depth: dsn-0"
    skip_rendering(monkeypatch)
    assert table == reproduce("dsn-depth", "smoke", out=tmp_path / "unbroken")["table"]
    assert table["dsn"]["first_layer_gradient"] > 100 * table["plain"]["first_layer_gradient"]
    assert table["plain-he"] == table["depth-24-plain"]
    gain = table["plain-he"]["error"] - table["depth-24-distilled"]["error"]
    assert table["depth-24-distilled"]["gain"] == pytest.approx(gain, abs=0.01)
    assert (tmp_path / "dsn-depth.png").read_bytes().startswith(b"\x89PNG")


def test_workers_give_the_table_of_one_process(tmp_path):
    alone = reproduce("dsn-cifar100", "smoke", out=tmp_path / "alone")
    shared = reproduce("dsn-cifar100", "smoke", out=tmp_path / "shared", workers=2)
    assert shared["table"] == alone["table"]
    assert shared["command"].endswith("--workers 2")


def test_a_worker_takes_a_free_part_before_it_waits(tmp_path):
    first, second = (Workspace("name", "cpu", None, tmp_path, "commit") for _ in range(2))
    holding = threading.Event()
    helped = threading.Event()

    def slow(folder):
        holding.set()
        return "first" if helped.wait(20) else "left waiting"

    with ThreadPoolExecutor() as pool:
        pool.submit(first.once, "a", slow)
        holding.wait(20)
        assert second.each({"a": lambda _: "second", "b": lambda _: helped.set()}) == {"a": "first", "b": None}


def test_a_time_limit_stops_a_run_that_the_same_call_finishes(tmp_path, monkeypatch):
    def endless(folder):
        while True:
            time.sleep(0.01)

    def experiment(first, second):
        parts = {"first": first, "second": second}
        monkeypatch.setitem(EXPERIMENTS, "dsn-cifar100", (lambda workspace: {"row": workspace.each(parts)}, {}))

    experiment(lambda _: 1, endless)
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)  # As in a shell's background job.
    try:
        with pytest.raises(HaltwiseError, match="Run the same command again"):
            reproduce("dsn-cifar100", "smoke", out=tmp_path, time_limit=0.02)
    finally:
        signal.signal(signal.SIGINT, before)
    experiment(lambda _: 1, lambda _: 2)
    assert reproduce("dsn-cifar100", "smoke", out=tmp_path, time_limit=60)["table"] == {
        "row": {"first": 1, "second": 2}
    }


def test_a_rate_that_diverges_loses_the_sweep(tmp_path, monkeypatch):
    preset = dsn_nin.CIFAR100_PRESETS["smoke"]._replace(rates=(1e30, 0.01), trial=2, seeds=1)
    monkeypatch.setitem(dsn_nin.CIFAR100_PRESETS, "smoke", preset)
    row = reproduce("dsn-cifar100", "smoke", out=tmp_path)["table"]["cnn"]
    assert row["lr=1e+30"] == 100
    assert row["lr"] <= 0.01


def test_rows_are_compared_seed_by_seed_at_the_rate_that_validates_best(tmp_path):
    errors = {"cnn": [10.0, 14.0, 12.0], "dsn": [9.5, 12.0, 11.0]}
    best = {"cnn": 0.1, "dsn": 0.3}

    def fit(name, is_trial, rate, seed, folder):
        return {"error": abs(rate - best[name]) + (50 if is_trial else errors[name][seed])}

    workspace = Workspace("name", "cpu", None, tmp_path, "commit")
    tried = recognition.sweep(workspace, fit, errors, (0.1, 0.3, 1.0))
    rates = {name: recognition.best_rate(tried[name]) for name in errors}
    table, _ = recognition.compare(workspace, fit, rates, {"dsn": "cnn"}, 3)
    low, high = stats.ttest_rel(errors["cnn"], errors["dsn"]).confidence_interval()
    assert table["cnn"] == {"error": 12, "error_std": 2, "lr": 0.1}
    assert table["dsn"]["lr"] == 0.3
    assert table["dsn"]["gain"] == pytest.approx((high + low) / 2, abs=1e-3)
    assert table["dsn"]["gain_interval"] == pytest.approx((high - low) / 2, abs=1e-3)


def test_unfinished_work_remembers_its_commits_and_its_data(tmp_path):
    Workspace("name", "cpu", None, tmp_path, "old").once("part", lambda folder: 1)
    resumed = Workspace("name", "cpu", None, tmp_path, "new")
    assert resumed.once("part", lambda folder: 2) == 1
    assert resumed.commits == ["old", "new"]
    with pytest.raises(HaltwiseError, match="same --data"):
        Workspace("name", "cpu", tmp_path, tmp_path, "new")


@pytest.mark.parametrize(
    ("name", "preset", "data", "message"),
    [
        ("dsn_depth", "cpu", ".", "Did you mean 'dsn-depth'"),
        ("dsn-depth", "tpu", ".", "preset among"),
        ("dsn-depth", "cpu", "absent", "be a folder"),
        ("dsn-depth", "cpu", ".", "four IDX files in"),
    ],
)
def test_mistakes_are_named_and_leave_nothing_behind(tmp_path, name, preset, data, message):
    with pytest.raises(HaltwiseError, match=message):
        reproduce(name, preset, tmp_path / data, tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")
@pytest.mark.parametrize("networks", ["smoke", "gpu"])
def test_sparse_orders_its_rows_as_it_must(tmp_path, monkeypatch, networks):
    pytest.importorskip("matplotlib")
    monkeypatch.setitem(sparse.PRESETS, "gpu", sparse.PRESETS["smoke"])  # The published networks, at a tiny size.
    if networks == "gpu":
        skip_rendering(monkeypatch)
    table = reproduce("sparse", networks, out=tmp_path)["table"]
    mixed = {row: columns["mixed"] for row, columns in table.items()}
    assert mixed["support-oracle"] < mixed["fista-100"] < mixed["ista-20"]
    assert mixed["lista-stop-hindsight"] <= min(mixed["lista-stop"], mixed["lista-stop-fixed"])
    for name in ("lista-stop", "lista-stop-aevb", "lista-stop-reverse-kl", "lista-stop-tuned", "vamp-stop"):
        assert abs(table[name]["steps"] - table[f"{name}-equal-cost"]["steps"]) < 1
    if networks == "smoke":
        assert (tmp_path / "sparse.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")
def test_denoise_has_its_rows(tmp_path):
    table = reproduce("denoise", "smoke", out=tmp_path)["table"]
    for row in ("dncnn", "dncnn-stop", "dncnn-stop-fixed", "denoiser", "denoiser-stop"):
        assert table[row]["35"] > table[row]["55"] > table[row]["75"]
    assert table["denoiser-stop-equal-cost"]["cost"] == min(table["denoiser-stop"]["cost"], 1)
    with pytest.raises(HaltwiseError, match=r"Expected Train400 .* github\.com"):
        reproduce("denoise", "cpu", tmp_path, tmp_path)
    (tmp_path / "Train400.zip").write_bytes(b"PK\x03\x04 cut short")
    with pytest.raises(HaltwiseError, match=r"Could not read .*Train400\.zip"):
        reproduce("denoise", "cpu", tmp_path, tmp_path)


@pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")
@pytest.mark.parametrize("name", ["sparse-mixed", "denoise-mixed", "fewshot-cifar-fs"])
def test_a_mixed_workload_reports_its_saving(tmp_path, monkeypatch, name):
    pytest.importorskip("matplotlib")
    skip_rendering(monkeypatch)
    monkeypatch.setattr(saving, "RESAMPLES", 50)
    monkeypatch.setattr(sparse_mixed, "SOLVERS", {"": "vamp"})
    table = reproduce(name, "smoke", out=tmp_path)["table"]
    row = table["stop"]
    assert 0 < row["saving_low"] <= row["saving"]
    assert row["clock"] > 0
    if name == "fewshot-cifar-fs":
        assert table["hindsight"]["accuracy"] == max(
            each.get("accuracy", 0) for key, each in table.items() if "maml" not in key
        )


def test_the_mixed_workloads_span_their_ranges():
    torch.manual_seed(0)
    matrix = paper_matrix()
    b, x = sparse_mixed.problems(matrix, 2000)
    clean = x @ matrix.T
    snrs = 20 * (clean.norm(dim=1) / (b - clean).norm(dim=1)).log10()
    assert [float(each) for each in (x != 0).double().mean(1).aminmax()] == pytest.approx([0.02, 0.22], abs=0.003)
    assert snrs.quantile(torch.tensor([0.0, 0.5, 1])).tolist() == pytest.approx([15, 32.5, 50], abs=1.2)
    sigmas = denoise_mixed.varying(torch.zeros(9, 1, 20, 30)).flatten(1)
    torch.testing.assert_close(torch.stack(sigmas.aminmax(dim=1), 1), torch.tensor([5.0, 75]).expand(9, 2))
