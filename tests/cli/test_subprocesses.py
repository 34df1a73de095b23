"""What only a process of its own can show. Each takes seconds to start, and so checks several things."""

import csv
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import fitting
import pytest
from PIL import Image

import haltwise as hw

TESTS = Path(fitting.__file__).parent
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join([str(TESTS), *sys.path])}

#: Answers with a saved model of every task, and then runs `python -m haltwise`.
SERVING = """
import runpy, sys
from pathlib import Path
import haltwise.cli.main
assert "torch" not in sys.modules, "--help waits for torch"

import haltwise as hw
from safetensors.torch import load_file
for folder in Path(sys.argv.pop(1)).iterdir():
    fitted = hw.load(folder)
    inputs = load_file(folder / "expected.safetensors")["inputs"]
    options = {"support": (inputs[:4], [0, 0, 1, 1])} if fitted.task == "fewshot" else {}
    fitted.predict(inputs, **options)
    assert not [name for name in sys.modules if name.startswith("haltwise.training")], f"{folder.name} imports training"
runpy.run_module("haltwise", run_name="__main__")
"""

#: Runs a list of commands, each once all processes have finished the one before.
COMMANDS = """
import json, sys
import torch.distributed
from haltwise.cli.main import app
for command in json.loads(sys.argv[1]):
    assert not app(command, standalone_mode=False)
    torch.distributed.barrier()
"""


def test_serving_imports_no_training_code_and_redirected_output_is_utf_8(tmp_path):
    Image.new("L", (16, 16)).save(tmp_path / "猫.png")
    released = TESTS / "saved" / "format-1"
    command = [sys.executable, "-c", SERVING, released, "predict", released / "classify", tmp_path]
    environment = os.environ | ENVIRONMENT | {"PYTHONIOENCODING": "cp1252"}
    done = subprocess.run(command, env=environment, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    assert "猫.png" in done.stdout


def in_two_processes(*commands):
    """As `accelerate launch` would start them. Gives the summary of each command."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    shared |= ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": ""}
    listed = json.dumps([[*map(str, command), "--json"] for command in commands])
    processes = []
    for rank in "01":
        environment = os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank}
        command = [sys.executable, "-c", COMMANDS, listed]
        processes.append(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True))
    try:
        printed = [process.communicate(timeout=240)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    assert "{" not in printed[1]
    return [json.loads(line) for line in printed[0].splitlines() if line.startswith("{")]


def read(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_two_processes_fine_tune_one_model_and_write_what_one_does(tmp_path):
    run = tmp_path / "run"
    data = fitting.write_arrays(tmp_path / "data.npz", 301)
    fit = "fit", "fitting:small", data, "--blocks", 0, "--train", "joint", "--epochs", 1, "--out", run
    calibrate = "calibrate", run, "--model", "fitting:small", "--budget", 0.99
    predict = "predict", run, data, "--model", "fitting:small", "--out"
    _, calibrated, predicted = in_two_processes(fit, calibrate, (*predict, tmp_path / "two.csv"))
    assert calibrated["certificate"]["certified"]
    assert hw.load(run, fitting.small()).certificate == hw.Certificate.from_json(calibrated["certificate"])

    assert predicted["samples"] == 301
    fitting.haltwise(*predict, tmp_path / "one.csv")
    for one, two in zip(read(tmp_path / "one.csv"), read(tmp_path / "two.csv"), strict=True):
        assert float(one.pop("confidence")) == pytest.approx(float(two.pop("confidence")), abs=1e-4)
        assert one == two
