import csv
import json
import shutil
import sys
from importlib.metadata import version
from pathlib import Path

import fitting
import numpy as np
import pytest
from filelock import FileLock
from fitting import haltwise

import haltwise as hw
from haltwise.cli import summary
from haltwise.cli.main import main
from haltwise.papers.experiments.demo import run_demo
from haltwise.prediction.tables import PredictOptions
from haltwise.storage import folder
from haltwise.storage.records import Record

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")
OWN = "--model", "fitting:parity"


@pytest.fixture
def run(parity_model, tmp_path):
    parity_model.save(tmp_path / "run")
    return tmp_path / "run"


def words(result):
    return " ".join(result.stdout.split())


def write_tickets(path, customers, seed):
    """Four rows for each customer, in Shift JIS, under names that say nothing of the columns."""
    rows = zip(*fitting.texts(4 * len(customers), seed), [*customers] * 4, strict=True)
    lines = ["顧客,分類,本文", *(f"c{customer},{label},{text}" for text, label, customer in rows)]
    path.write_text("\n".join(lines), encoding="shift_jis")
    return path


@pytest.mark.filterwarnings("default::haltwise.HaltwiseWarning")
def test_from_a_table_to_answers(bert, tmp_path):
    train = write_tickets(tmp_path / "train.csv", range(90), seed=0)
    test = write_tickets(tmp_path / "test.csv", range(80, 100), seed=1)
    run = tmp_path / "run"
    texts = "--encoding", "shift_jis", "--text", 3
    table = *texts, "--label", 2
    fitted = haltwise("fit", bert, train, *table, "--group", "顧客", "--test", test, "--out", run, "--tolerance", 0.2)
    assert fitted.exit_code == 0, fitted.stderr
    assert "a new final head" in fitted.stderr
    assert all(word in fitted.stdout for word in ("Verdict", "Quality", "Certificate", "speed-up"))
    assert fitted.stdout.splitlines()[-1].startswith("Next: haltwise ")

    haltwise("predict", run, test, *texts, "--out", tmp_path / "answers.csv")
    rows = list(csv.DictReader((tmp_path / "answers.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert list(rows[0]) == ["顧客", "分類", "本文", "prediction", "confidence", "exit"]
    assert [row["本文"] for row in rows] == fitting.texts(80, seed=1)[0]

    report = json.loads(haltwise("evaluate", run, test, *table, "--batch-size", 1, "--batch-size", 32, "--json").stdout)
    assert report["quality"]["adaptive"] == np.mean([row["prediction"] == row["分類"] for row in rows]) >= 0.9
    assert [row["batch_size"] for row in report["timing"]] == [1, 32]

    # The groups of fit stay together and out: 30 customers were held out, and 20 are new.
    more = write_tickets(tmp_path / "more.csv", range(110), seed=2)
    again = json.loads(haltwise("calibrate", run, more, *table, "--json").stdout)
    assert again["certificate"]["samples"] == pytest.approx(30 + 20, abs=1)


def test_a_model_from_the_user_s_own_code_certified_within_every_class(tmp_path):
    data = fitting.write_arrays(tmp_path / "data.npz", 380)
    run = tmp_path / "run"
    options = "--out", run, "--tolerance", 0.5, "--per-class", "--blocks", "first", "--json"
    report = json.loads(haltwise("fit", "fitting:parity", data, *options).stdout)
    assert (report["certificate"]["certified"], report["certificate"]["per_class"]) == (True, True)
    assert report["next"].endswith(" TEST_DATA --model fitting:parity")
    assert "--model" in haltwise("predict", run, data).stderr
    rows = json.loads(haltwise("predict", run, data, *OWN, "--full", "--json").stdout)["rows"]
    assert [row["prediction"] for row in rows] == fitting.parity_data(380)[1].tolist()


def test_whole_numbers_are_regressed_when_the_output_is_said_to_be_a_score(tmp_path):
    data = fitting.write_arrays(
        tmp_path / "stars.npz", 150, lambda x, y: (x, 3 + (x[:, 0] + x[:, 1]).round().astype(int))
    )
    fitted = haltwise("fit", "fitting:small", data, "--output", "score", "--out", tmp_path / "run", "--tolerance", 0.1)
    assert "at 10% of the range" in words(fitted)
    lines = haltwise("predict", tmp_path / "run", data, "--model", "fitting:small").stdout.splitlines()
    assert lines[0].endswith("prediction,exit")
    assert len({row["prediction"] for row in csv.DictReader(lines)}) > 100


def test_logits_that_are_not_finite_give_no_class_and_status_2(run, tmp_path):
    np.save(tmp_path / "in.npy", np.array([[1, 1], [3e38, 3e38]], np.float32))
    result = haltwise("predict", run, tmp_path / "in.npy", "--model", "fitting:parity", "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["unanswered"]) == (2, 1)
    assert [row["prediction"] for row in report["rows"]] == [1, None]


def test_an_input_column_called_prediction_is_not_lost(text_model, tmp_path):
    (tmp_path / "in.csv").write_text("text,prediction\nmy card pin is lost,mine\n")
    text_model.predict_file(tmp_path / "in.csv", PredictOptions(out=tmp_path / "out.csv"))
    lines = (tmp_path / "out.csv").read_text(encoding="utf-8-sig").splitlines()
    assert lines[0] == "text,input_prediction,prediction,confidence,exit"
    assert lines[1].startswith("my card pin is lost,mine,cards,")


def test_calibrate_saves_in_place_or_beside_and_counts_either(run, tmp_path):
    def saved(path):
        decision = Record.restore(folder.read(path)).decision
        return decision.verdict, decision.certificate.tolerance

    assert json.loads(haltwise("calibrate", run, "--tolerance", 0.03, *OWN, "--json").stdout)["verdict"] == "exits"
    haltwise("calibrate", run, "--tolerance", 0.3, "--out", tmp_path / "bold", *OWN)
    assert [saved(run), saved(tmp_path / "bold")] == [("exits", 0.03), ("truncate", 0.3)]
    assert "at most 3 points" in (run / "report.html").read_text()
    last = words(haltwise("calibrate", run, "--budget", 0.9, *OWN))
    assert all(part in last for part in ("tried 4 times", "With 60% confidence", "estimated"))
    assert "90%" not in last.partition("Certificate")[2].partition("Leave after")[0]


def test_calibrate_alone_shows_other_tolerances_and_changes_nothing(run):
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    done = haltwise("calibrate", run, *OWN)
    assert all(f"x at {points}" in words(done) for points in ("1 point", "2 points", "20 points"))
    assert done.stdout.splitlines()[-1].startswith("Next: haltwise evaluate ")
    assert {path: path.read_bytes() for path in run.rglob("*") if path.is_file()} == before


def test_a_folder_that_another_run_is_writing_to_is_left_alone(run, tmp_path):
    with FileLock(run / folder.LOCK):
        assert "Another run" in haltwise("calibrate", run, "--tolerance", 0.1, "--out", tmp_path / "new", *OWN).stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--tolerance", 0.1, "--budget", 0.5], "both"),
        (["--tolerance", 2], "below 1"),
        (["--budget", 2], "such as 0.5"),
        (["--tolerance", 0.1, "--snr", 30], "is for new data"),
        (["--tolerance", 0.1, "--sigma", 5], "does not apply"),
    ],
)
def test_a_mistake_in_calibrate_leaves_the_model_as_it_was(options, message, tmp_path):
    run = shutil.copytree(Path(fitting.__file__).parent / "saved/format-1/vamp", tmp_path / "run")
    before = (run / "haltwise.json").read_bytes()
    assert message in json.loads(haltwise("calibrate", run, *options, "--json").stdout)["error"]
    assert (run / "haltwise.json").read_bytes() == before


def test_the_shipped_denoiser_is_calibrated_into_a_folder_of_the_user_s(tmp_path):
    assert "--out" in haltwise("calibrate", "denoiser", "--tolerance", 0.5).stderr
    haltwise("calibrate", "denoiser", "--tolerance", 0.5, "--out", tmp_path / "quick")
    quick = hw.load(tmp_path / "quick")
    shipped = hw.load("denoiser")
    assert quick.speedup > shipped.speedup
    assert shipped.certificate.risk < quick.certificate.risk < 0.5


def with_nan(x, y):
    x[7, 1] = np.nan
    return x, y


@pytest.mark.parametrize(
    ("model", "samples", "change", "options", "message"),
    [
        ("fitting:parity", 100, with_nan, [], "NaN"),
        ("fitting:small", 100, lambda x, y: (x, np.eye(2)[y]), [], "one-hot"),
        ("fitting:small", 100, lambda x, y: (x, y[:90]), [], "90"),
        ("fitting:small", 100, lambda x, y: (x, y - 1), [], "negative label -1"),
        ("fitting:small", 100, lambda x, y: (x, 7 * y), [], "range 0 to 1"),
        ("fitting:small", 100, lambda x, y: (x, 0 * y), [], "two classes"),
        ("fitting:parity", 20, None, [], "Too few samples"),
        ("fitting:parity", 100, None, ["--tolerance", 1], "tolerance above 0 and below 1"),
        ("fitting:parity", 100, None, ["--blocks", "frist"], "Did you mean 'first'"),
        ("fitting:parity", 100, None, ["--train", "jiont"], "Did you mean 'joint'"),
        ("fitting:parity", 100, None, ["--batch-size", 0], "positive batch size"),
        ("fitting:parity", 100, None, ["--device", "abacus"], "abacus"),
        ("fitting:parity", 100, None, ["--test", "absent.npz"], "does not exist"),
        ("fitting:parity", 100, None, ["--output", "scroe"], "Did you mean 'score'"),
        ("fitting:small", 100, None, ["--per-class"], "calibration samples of every class"),
        ("fitting:partiy", 100, None, [], "Did you mean 'parity'"),
        ("absent:parity", 100, None, [], "No module named 'absent'"),
        ("./absent", 100, None, [], "missing"),
    ],
)
def test_bad_input_ends_with_status_2_and_its_cause(model, samples, change, options, message, tmp_path):
    data = fitting.write_arrays(tmp_path / "data.npz", samples, change or (lambda x, y: (x, y)))
    result = haltwise("fit", model, data, "--out", tmp_path / "run", *options)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr.split("Error: ", 1)[1]
    assert "exits;" not in result.stderr  # Said when the long work begins.
    assert not (tmp_path / "run").exists()


def test_a_missing_column_gets_a_suggestion(bert, tmp_path):
    data = fitting.write_texts(tmp_path / "data.csv", 100)
    result = haltwise("fit", bert, data, "--out", tmp_path / "run", "--label", "categroy", "--json")
    assert result.exit_code == 2
    assert "Did you mean 'category'" in json.loads(result.stdout)["error"]


def test_an_unknown_model_gets_a_suggestion(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    data = fitting.write_texts(tmp_path / "data.csv", 100)
    result = haltwise("fit", "facebook/dinov2-smal", data, "--out", tmp_path / "run")
    assert result.exit_code == 2
    assert "Did you mean 'facebook/dinov2-small'" in result.stderr


def test_a_malformed_command_answers_in_json_too(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["haltwise", "fit", "a", "b", "--json"])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert "--out" in json.loads(capsys.readouterr().out)["error"]


def test_the_version_is_the_package_s():
    assert haltwise("--version").stdout == f"haltwise {version('haltwise')}\n"


def test_the_summary_says_how_often_decisions_change(parity_model, capsys):
    report = summary.of_fit(parity_model, None) | {"next": "haltwise fit"}
    report["certificate"] |= {"changed_decisions": {"0.9": 0.0125, "0.99": 0.04}}
    summary.print_fit(report)
    assert "above 0.9 and 0.99 changed for 1.25% and 4.00%" in " ".join(capsys.readouterr().out.split())


def test_the_demo_saves_a_model_that_loads_by_itself(tmp_path, capsys):
    fitted = run_demo(tmp_path, samples=100, epochs=1)
    summary.print_fit(summary.of_fit(fitted, tmp_path) | {"next": "haltwise fit"})
    assert "Verdict" in capsys.readouterr().out
    assert "100 test samples" in (tmp_path / "report.html").read_text()
    images = np.random.default_rng(0).integers(0, 256, (5, 28, 28), dtype=np.uint8)
    np.testing.assert_allclose(hw.load(tmp_path).predict(images).output, fitted.predict(images).output, atol=1e-5)


def test_reproduce_prints_its_table(tmp_path):
    assert "max-call" in haltwise("reproduce", "optimal-stopping", "--preset", "smoke", "--out", tmp_path).stdout
