import csv
import json
import os
import socket
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import fitting
import numpy as np
import pytest
from typer.testing import CliRunner

import haltwise as hw
from haltwise.cli import summary
from haltwise.cli.main import app
from haltwise.pipeline.demo import run_demo

TESTS = str(Path(fitting.__file__).parent)


def haltwise(*args):
    return CliRunner().invoke(app, [str(arg) for arg in args], catch_exceptions=False)


def read(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_fit_predict_and_evaluate(bert, tmp_path):
    train, test = fitting.write_texts(tmp_path / "train.csv", 300), fitting.write_texts(tmp_path / "test.csv", 50, 1)
    run, answers = tmp_path / "run", tmp_path / "answers.csv"
    fitted = haltwise("fit", bert, train, "--test", test, "--out", run, "--tolerance", 0.05)
    assert fitted.exit_code == 0
    assert "a new final head is fitted" in fitted.stderr
    assert all(word in fitted.stdout for word in ("Verdict", "Quality", "Certificate", "speed-up"))

    subprocess.run([sys.executable, "-m", "haltwise", "predict", run, test, "--out", answers], check=True)
    rows = read(answers)
    assert list(rows[0]) == ["text", "category", "prediction", "confidence", "exit"]
    assert [row["text"] for row in rows] == fitting.texts(50, 1)[0]

    report = json.loads(haltwise("evaluate", run, test, "--batch-size", 1, "--batch-size", 32, "--json").stdout)
    assert report["quality"]["adaptive"] == np.mean([row["prediction"] == row["category"] for row in rows]) >= 0.9
    assert [row["batch_size"] for row in report["timing"]] == [1, 32]


def test_a_model_from_the_user_s_own_code(tmp_path):
    data, run = fitting.write_arrays(tmp_path / "data.npz", 900), tmp_path / "run"
    options = ["--out", run, "--tolerance", 0.03, "--blocks", "first", "--json"]
    assert json.loads(haltwise("fit", "fitting:parity", data, *options).stdout)["certificate"]["certified"]
    assert "--model" in haltwise("predict", run, data).stderr
    rows = json.loads(haltwise("predict", run, data, "--model", "fitting:parity", "--full", "--json").stdout)["rows"]
    assert [row["prediction"] for row in rows] == fitting.parity_data(900)[1].tolist()


def test_an_input_column_called_prediction_is_not_lost(text_model, tmp_path):
    text_model.save(tmp_path / "run")
    (tmp_path / "in.csv").write_text("text,prediction\nmy card pin is lost,mine\n")
    lines = haltwise("predict", tmp_path / "run", tmp_path / "in.csv").stdout.splitlines()
    assert lines[0] == "text,input_prediction,prediction,confidence,exit"
    assert lines[1].startswith("my card pin is lost,mine,cards,")


def in_two_processes(*args):
    """As `accelerate launch` would start them."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join([TESTS, *sys.path]), "CUDA_VISIBLE_DEVICES": ""}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "haltwise", *map(str, args)],
            env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        printed = [process.communicate(timeout=240)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    assert "{" not in printed[1]
    return json.loads(printed[0].splitlines()[-1])


def test_two_processes_write_what_one_does(text_model, tmp_path):
    text_model.save(tmp_path / "run")
    command = ("predict", tmp_path / "run", fitting.write_texts(tmp_path / "in.csv", 61, seed=1), "--json", "--out")
    haltwise(*command, tmp_path / "one.csv")
    assert in_two_processes(*command, tmp_path / "two.csv")["samples"] == 61
    for one, two in zip(read(tmp_path / "one.csv"), read(tmp_path / "two.csv"), strict=True):
        assert float(one.pop("confidence")) == pytest.approx(float(two.pop("confidence")), abs=1e-4)
        assert one == two


def test_two_processes_fine_tune_one_model(tmp_path):
    options = ["--blocks", "first", "--tolerance", 0.05, "--train", "joint", "--epochs", 1, "--out", tmp_path / "run"]
    report = in_two_processes(
        "fit", "fitting:parity", fitting.write_arrays(tmp_path / "data.npz", 900), *options, "--json"
    )
    assert report["certificate"]["certified"]
    assert hw.load(tmp_path / "run", model=fitting.parity()).certificate.risk == report["certificate"]["risk"]


def with_nan(x, y):
    x[7, 1] = np.nan
    return x, y


@pytest.mark.parametrize(
    ("model", "samples", "change", "options", "message"),
    [
        ("fitting:parity", 100, with_nan, [], "NaN"),
        ("fitting:parity", 100, lambda x, y: (x, np.eye(2)[y]), [], "one-hot"),
        ("fitting:parity", 100, lambda x, y: (x, y[:90]), [], "90"),
        ("fitting:parity", 100, lambda x, y: (x, y - 1), [], "-1"),
        ("fitting:parity", 100, lambda x, y: (x, 7 * y), [], "range 0 to 1"),
        ("fitting:parity", 100, lambda x, y: (x, 0 * y), [], "two classes"),
        ("fitting:parity", 20, None, [], "Too few samples"),
        ("fitting:parity", 100, None, ["--tolerance", 1], "tolerance above 0 and below 1"),
        ("fitting:parity", 100, None, ["--blocks", "frist"], "Did you mean 'first'"),
        ("fitting:parity", 100, None, ["--train", "jiont"], "Did you mean 'joint'"),
        ("fitting:parity", 100, None, ["--batch-size", 0], "positive batch size"),
        ("fitting:parity", 100, None, ["--device", "abacus"], "abacus"),
        ("fitting:parity", 100, None, ["--test", "absent.npz"], "does not exist"),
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


def test_an_unknown_model_gets_a_suggestion(tmp_path):
    data = fitting.write_texts(tmp_path / "data.csv", 100)
    command = [sys.executable, "-m", "haltwise", "fit", "facebook/dinov2-smal", data, "--out", tmp_path / "run"]
    result = subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True)
    assert result.returncode == 2
    assert "Did you mean 'facebook/dinov2-small'" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_malformed_command_answers_in_json_too():
    done = subprocess.run([sys.executable, "-m", "haltwise", "fit", "a", "b", "--json"], capture_output=True)
    assert done.returncode == 2
    assert "--out" in json.loads(done.stdout)["error"]


def test_the_version_is_the_package_s():
    assert haltwise("--version").stdout == f"haltwise {version('haltwise')}\n"


def test_help_does_not_import_torch():
    code = "import sys, haltwise.cli.main; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")
def test_the_demo_saves_a_model_that_loads_by_itself(tmp_path, capsys):
    fitted = run_demo(tmp_path, samples=300, epochs=1)
    summary.print_fit(summary.of_fit(fitted, tmp_path))
    assert "Verdict" in capsys.readouterr().out
    assert "300 test samples" in (tmp_path / "report.html").read_text()
    images = np.random.default_rng(0).integers(0, 256, (5, 28, 28), dtype=np.uint8)
    np.testing.assert_allclose(hw.load(tmp_path).predict(images).output, fitted.predict(images).output, atol=1e-5)


def test_reproduce_prints_its_table(tmp_path):
    assert "max-call" in haltwise("reproduce", "optimal-stopping", "--preset", "smoke", "--out", tmp_path).stdout
