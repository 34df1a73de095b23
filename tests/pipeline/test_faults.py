"""Kills, and runs that meet in one folder."""

import logging
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import fitting
import numpy as np
import pytest
import torch
import transformers

import haltwise as hw
from haltwise.deploy import folder
from haltwise.tasks.classify import features
from haltwise.tasks.classify.classes import Classes, harm

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")

#: Each fit is a fork, which kills itself just before one of its dealings with the folder.
KILLED_FITS = """
import os, random, signal, sys, warnings
import numpy as np
import torch
import transformers
import haltwise as hw

warnings.simplefilter("ignore")
torch.set_num_threads(1)
torch.manual_seed(0)
out, matrix, x = sys.argv[1], torch.randn(15, 20), torch.randn(120, 20) * (torch.rand(120, 20) < 0.1)
dealings, fatal = [], None

def watch(event, arguments):
    if event in ("open", "os.rename", "os.remove", "os.mkdir", "shutil.rmtree") and out in str(arguments[0]):
        if len(dealings) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)
        dealings.append(str(arguments[0]))

def fit(seed, folder):
    return hw.fit("vamp", {"A": matrix, "x": x}, snr=40, epochs=0.05, steps=2, batch_size=1, seed=seed, out=folder)

def answers(solver):
    return solver.original(x[:5] @ matrix.T)[-1]

old, new = fit(0, None), fit(1, None)
old.save(out)
sys.addaudithook(watch)
fit(1, out)
files = len(os.listdir(out))
saving = next(k for k, path in enumerate(dealings) if os.path.basename(path).startswith("haltwise-"))
chance, count = random.Random(0), len(dealings)
for moment in chance.sample(range(saving), 3) + chance.sample(range(saving, count), 7):
    old.save(out)
    if os.fork() == 0:
        dealings, fatal = [], moment
        fit(1, out)
        os._exit(0)
    killed, found = os.WIFSIGNALED(os.wait()[1]), answers(hw.load(out))
    state = "old" if torch.equal(found, answers(old)) else "new" if torch.equal(found, answers(new)) else "lost"
    print(killed, state, torch.equal(answers(fit(1, out)), answers(new)), len(os.listdir(out)) == files)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fit_killed_at_ten_moments_loses_nothing_and_resumes(tmp_path):
    done = subprocess.run([sys.executable, "-c", KILLED_FITS, tmp_path / "run"], capture_output=True, text=True)
    assert len(lines := done.stdout.splitlines()) == 10, done.stderr
    assert set(lines) == {"True old True True", "True new True True"}


def test_an_interrupted_fit_keeps_the_features_that_it_computed(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(features, "MAX_SHARD_ROWS", 50)
    data, options = fitting.parity_data(200), {"blocks": ["first"], "out": tmp_path / "run", "tolerance": 0.2}

    class Interrupter(logging.Handler):
        def emit(self, record):
            if record.getMessage().startswith("Certified"):
                raise KeyboardInterrupt

    caplog.set_level(logging.INFO, "haltwise")
    monkeypatch.setattr(logging.getLogger("haltwise"), "handlers", [Interrupter()])
    written = []
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            hw.fit(fitting.parity(), data, **options)
        written.append({path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.npy")})
    assert len(written[0]) == 6
    assert written[0] == written[1]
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


def test_a_class_that_bears_the_loss_is_named_and_chance_is_not():
    classes, truth = Classes([f"c{k}" for k in range(50)], own=True), torch.arange(2000) % 50
    assert not harm(classes, truth, (torch.rand(2000, generator=torch.Generator().manual_seed(0)) < 0.01).float(), 0.01)
    [concern] = harm(classes, truth, ((truth == 7) & (torch.arange(2000) < 500)).float(), 0.01)
    assert concern.endswith("early exits: c7 (10 of 40).")


class Ending(torch.nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.finish, self.layers = finish, torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(3)))

    def forward(self, x):
        return self.finish(self.layers(x))


@pytest.mark.parametrize(
    ("finish", "message"),
    [
        (lambda x: (x + 5).sigmoid(), "multi-label"),
        (lambda x: x[:, :1], "single logit"),
        (lambda x: x[:, 0], "single logit"),
    ],
)
def test_heads_that_are_not_one_score_a_class_are_refused_by_name(finish, message):
    with pytest.raises(hw.HaltwiseError, match=message):
        hw.fit(Ending(finish), fitting.parity_data(200)[0])


def test_a_half_precision_checkpoint_that_pads_on_the_left_answers_alike_in_any_batch(tmp_path):
    folder = fitting.save_bert(tmp_path / "bert")
    transformers.AutoModel.from_pretrained(folder).half().save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(folder, padding_side="left").save_pretrained(folder)
    fitted, (texts, labels) = hw.fit(folder, fitting.texts(300), tolerance=0.1), fitting.texts(20, seed=1)
    together = fitted.predict(texts)
    torch.testing.assert_close(together.output, fitted.predict(texts, batch_size=1).output, atol=1e-3, rtol=1e-3)
    assert np.mean(np.array(together.label) == labels) >= 0.8


def test_an_empty_array_gives_no_rows_and_a_score_that_overflows_is_named(parity_model):
    assert parity_model.predict(np.zeros((0, 2))).label == []
    with pytest.warns(hw.HaltwiseWarning, match="scores of 1 inputs are not finite"):
        assert parity_model.predict(torch.tensor([[1, 1], [3e38, 3e38]]), full=True).confidence[1].isnan()


def test_evaluate_names_a_class_that_bears_the_loss(parity_model):
    with pytest.warns(hw.HaltwiseWarning, match="lose far more than the tolerance"):
        hw.evaluate(fitting.with_rule(parity_model, hw.policies.Fixed(0)), fitting.parity_data(400, seed=3))
