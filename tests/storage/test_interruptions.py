"""Kills, and runs that meet in one folder."""

import logging
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import fitting
import pytest

import haltwise as hw
from haltwise.fitting.cache import Cache
from haltwise.storage import folder

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")

#: Each fit is a fork, which kills itself just before one of its dealings with the folder.
KILLED_FITS = """
import os, random, signal, sys, warnings
import torch
import haltwise as hw

warnings.simplefilter("ignore")
torch.set_num_threads(1)
torch.manual_seed(0)
out = sys.argv[1]
matrix = torch.randn(15, 20)
x = torch.randn(120, 20) * (torch.rand(120, 20) < 0.1)
dealings = []
fatal = None

def watch(event, arguments):
    if event in ("open", "os.rename", "os.remove", "os.mkdir", "shutil.rmtree") and out in str(arguments[0]):
        if len(dealings) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)
        dealings.append(str(arguments[0]))

def fit(seed, folder):
    return hw.fit("vamp", {"A": matrix, "x": x}, snr=40, epochs=0.05, steps=2, batch_size=1, seed=seed, out=folder)

def answers(solver):
    return solver.model.original(x[:5] @ matrix.T)[-1]

old = fit(0, None)
old.save(out)
sys.addaudithook(watch)
new = fit(1, out)
files = len(os.listdir(out))
saving = next(k for k, path in enumerate(dealings) if os.path.basename(path).startswith("haltwise-"))
chance = random.Random(0)
count = len(dealings)
for moment in chance.sample(range(saving), 3) + chance.sample(range(saving, count), 7):
    old.save(out)
    if os.fork() == 0:
        dealings = []
        fatal = moment
        fit(1, out)
        os._exit(0)
    killed = os.WIFSIGNALED(os.wait()[1])
    found = answers(hw.load(out))
    state = "old" if torch.equal(found, answers(old)) else "new" if torch.equal(found, answers(new)) else "lost"
    print(killed, state, torch.equal(answers(fit(1, out)), answers(new)), len(os.listdir(out)) == files)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fit_killed_at_ten_moments_loses_nothing_and_resumes(tmp_path):
    done = subprocess.run([sys.executable, "-c", KILLED_FITS, tmp_path / "run"], capture_output=True, text=True)
    lines = done.stdout.splitlines()
    assert len(lines) == 10, done.stderr
    assert set(lines) == {"True old True True", "True new True True"}


def test_an_interrupted_fit_keeps_its_features_even_if_the_lock_file_is_deleted(tmp_path, monkeypatch, caplog):
    answered = []
    answer = Cache._answer
    monkeypatch.setattr(Cache, "_answer", lambda *arguments: answered.append(1) or answer(*arguments))
    monkeypatch.setenv("HALTWISE_CACHE", str(tmp_path / "cache"))
    data = fitting.parity_data(200)
    options = {"blocks": ["0"], "out": tmp_path / "run", "tolerance": 0.2}

    class Interrupter(logging.Handler):
        def emit(self, record):
            if "certifying on" in record.getMessage().lower():
                raise KeyboardInterrupt

    caplog.set_level(logging.INFO, "haltwise")
    monkeypatch.setattr(logging.getLogger("haltwise"), "handlers", [Interrupter()])
    counts = []
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            hw.fit(fitting.small(), data, **options)
        (tmp_path / "run" / folder.LOCK).unlink(missing_ok=True)
        counts.append(len(answered))
    assert 0 < counts[0] == counts[1]
    with pytest.raises(hw.HaltwiseError, match="does not exist"):
        hw.load(tmp_path / "run")


def test_a_second_run_is_kept_out_and_a_refused_one_leaves_no_folder(tmp_path):
    data = fitting.parity_data(20)
    with folder.reserved(tmp_path / "run"), ThreadPoolExecutor(1) as other:
        refusal = other.submit(hw.fit, fitting.parity(), data, out=tmp_path / "run").exception()
    assert "Another run is writing" in str(refusal)
    with pytest.raises(hw.HaltwiseError, match="Too few samples"):
        hw.fit(fitting.parity(), data, out=tmp_path / "run")
    assert not list(tmp_path.iterdir())
