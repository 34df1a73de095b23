"""The audit's false alarms, how soon it notices film reviews, and what calibrate takes.

python benchmarks/audit.py RUN DATA, where RUN is a model fitted on Banking77 and DATA is as for speed.py.
"""

import random
import shutil
import sys
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from cases import haltwise, record

import haltwise as hw
from haltwise.data.sources import read_samples
from haltwise.fitting.rows import HeldOutRows
from haltwise.selection.calibration import Design, Ledger, Tally, short_hashes
from haltwise.selection.decision import estimated, select

SHARE = 0.02
BATCH = 32
TRIALS = 1000
UPDATES = 200
ROWS_PER_UPDATE = 5000


def certified_on(fitted, candidates, outcomes, drawn):
    """`fitted`, as it would be had the rows `drawn` been its calibration data."""
    tallies = {}
    for rule, outcome in outcomes.items():
        exits = outcome.exits[drawn].bincount(minlength=len(rule.kept))
        tallies[rule] = Tally(outcome.losses[drawn], exits, int(outcome.changed[drawn].sum()))
    calibration = replace(fitted.record.calibration, tallies=tallies, design=Design(len(drawn)), classes=None)
    ledger = Ledger(short_hashes([]))
    decision = select(candidates, calibration, estimated, fitted.record.limit, ledger, may_keep=False)
    return replace(fitted, record=replace(fitted.record, decision=decision, calibration=calibration))


def false_alarms(fitted, population):
    """Each trial draws its calibration data afresh from `population`, certifies on them, and watches a million rows."""
    chance = np.random.default_rng(0)
    size = fitted.certificate.samples
    candidates = fitted.record.shortlist.sequence(fitted.record.limit, size)
    outcomes = HeldOutRows(model=fitted.model, samples=population).trace([each.rule for each in candidates]).outcomes
    fired = []
    while len(fired) < TRIALS:
        drawn = torch.from_numpy(chance.integers(len(population), size=size))
        certified = certified_on(fitted, candidates, outcomes, drawn)
        if certified.rule is None:
            continue
        exits = outcomes[certified.rule].exits.numpy()
        changed = outcomes[certified.rule].changed.numpy()
        for rows in chance.integers(len(population), size=(UPDATES, ROWS_PER_UPDATE)):
            audited = rows[: round(SHARE * len(rows))]
            left_early = audited[exits[audited] < certified.early_exits]
            certified.auditor.update(exits[rows], changed[left_early])
        fired.append(bool(certified.audit["alarms"]))
    return {"trials": TRIALS, "rows": UPDATES * ROWS_PER_UPDATE, "false_alarms": sum(fired)}


def rows_until(fitted, texts):
    """How many of `texts`, in random order, it takes for each kind of alarm."""
    fitted = replace(fitted)  # A copy, whose audit starts afresh.
    texts = random.Random(0).sample(list(texts), len(texts))
    first = {}
    for start in range(0, len(texts), BATCH):
        fitted.predict(texts[start : start + BATCH], audit=SHARE)
        for alarm in fitted.audit["alarms"]:
            first.setdefault("shares_alarm" if "leave after" in alarm else "answers_alarm", start + BATCH)
        if len(first) == 2:
            break
    return first | {name: fitted.audit[name] for name in ("samples", "audited", "changed", "exit_shares")}


def calibrating(run):
    table = {}
    for flag, value in (("--tolerance", 0.005), ("--tolerance", 0.03), ("--budget", 0.15)):
        with tempfile.TemporaryDirectory() as folder:
            report = haltwise("calibrate", shutil.copytree(run, Path(folder, "run")), flag, value)
        table[f"calibrate {flag} {value}"] = {
            "seconds": report["seconds"],
            "speedup": report["calibration_timing"]["speedup"],
            "tolerance_percent": 100 * report["certificate"]["tolerance"],
        }
    return table


def main(run, data):
    warnings.simplefilter("ignore", hw.HaltwiseWarning)
    fitted = hw.load(run)
    banking = read_samples(data / "banking_data/test.csv", labels="required")
    reviews = read_samples(data / "SST-2/train.tsv", labels="ignored").items[:20_000]
    shares = fitted.record.decision.exit_shares
    table = {
        "banking77": rows_until(fitted, banking.items),
        "reviews": rows_until(fitted, reviews),
        "calibration": {"exit_shares": shares, "changed_limit": fitted.audit["changed_limit"]},
        "simulation": false_alarms(fitted, banking),
    }
    record("audit", "python benchmarks/audit.py RUN DATA", table | calibrating(run))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
