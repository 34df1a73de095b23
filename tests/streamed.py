"""Fits whose encoder learns as it does on a GPU, for each kind of output."""

import fitting
import listing
import torch
import transformers

import haltwise as hw
from haltwise.fitting import heads
from haltwise.fitting.searching import Plans
from haltwise.models.feed import collect
from haltwise.students.training import StudentTraining


def scorer(folder):
    settings = {"num_hidden_layers": 2, "num_labels": 1, "problem_type": "regression", "initializer_range": 0.3}
    return fitting.save_bert(folder, transformers.BertForSequenceClassification, **settings)


CASES = {
    "classes": lambda folder: (fitting.save_bert(folder, num_hidden_layers=2), fitting.texts(200)),
    "labels": lambda folder: (fitting.save_bert(folder, num_hidden_layers=2), listing.label_sets(200)),
    "score": lambda folder: (scorer(folder), fitting.texts(200)[0]),
    "tags": lambda folder: (listing.save_tagger(folder), [" ".join(row["tokens"]) for row in listing.tagged(120)]),
    "ranking": lambda folder: (listing.save_reranker(folder), listing.queries(120)),
}


def hurry(monkeypatch):
    """Shorten all but the encoder's training, and let that seem to pay whatever the clock says."""
    monkeypatch.setattr(heads, "STEPS", 50)
    monkeypatch.setattr("haltwise.fitting.teaching.MOST_AUGMENTED", 0)
    monkeypatch.setattr("haltwise.students.training.FEWEST_STEPS", 20)
    monkeypatch.setattr(Plans, "least_cost", lambda *_: 0)


def fit_and_check(case, folder, monkeypatch, logged, **options):
    """Check that every step could be captured and that all of the encoder learned. Gives the fit and that training."""
    hurry(monkeypatch)
    runs = []
    run = StudentTraining.run
    monkeypatch.setattr(StudentTraining, "run", lambda *a: runs.append((*a[:2], run(*a))) or runs[-1][2])
    fitted = hw.fit(*CASES[case](folder), tolerance=0.2, **options)
    assert not [line for line in logged if "step runs eagerly" in line or "cannot teach" in line]
    training, start, trained = runs[-1]
    before = collect(start, training.backbone.feed, training.held_out.inputs, "")
    losses = [training._held_out_loss(each[-1], has_rival=True) for each in (trained.logits, before)]
    assert losses[0] < losses[1]
    assert all(not torch.equal(a, b) for a, b in zip(start.parameters(), trained.student.parameters(), strict=True))
    return fitted, training
