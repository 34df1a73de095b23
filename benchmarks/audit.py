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
from cases import haltwise, record

import haltwise as hw
from haltwise.data.sources import read_samples
from haltwise.inference.audit import Audit
from haltwise.selection.bounds import Budget
from haltwise.tasks.classify.trial import HeldOut

SHARE, BATCH, TRIALS, LOOKS, ROWS_A_LOOK = 0.02, 32, 1000, 200, 5000


def false_alarms(model, population):
    """Each trial draws its calibration data afresh from `population`, certifies on them, and watches a million rows."""
    certificate, shortlist, chance = model.certificate, model.plan.shortlist, np.random.default_rng(0)
    budget, size = Budget.of(certificate.loss, certificate.tolerance, certificate.confidence), certificate.samples
    ladder = [candidate.rule for candidate in shortlist.ladder(budget, size)]
    outcomes, fired = HeldOut(model=model, samples=population).run(ladder).outcomes, []
    while len(fired) < TRIALS:
        drawn = chance.integers(len(population), size=size)
        if not (passed := budget.test((outcomes[rule].losses[drawn] for rule in ladder), size)[0]):
            continue
        rule = ladder[len(passed) - 1]
        exits, changed = outcomes[rule].exits.numpy(), outcomes[rule].changed.numpy()
        counts, early = np.bincount(exits[drawn], minlength=len(rule.kept)).tolist(), model.following(rule).early_exits
        audit = Audit(rule.kept, counts, int(changed[drawn].sum()), early, len(shortlist.candidates))
        for rows in chance.integers(len(population), size=(LOOKS, ROWS_A_LOOK)):
            audited = rows[: round(SHARE * len(rows))]
            audit.update(exits[rows], changed[audited[exits[audited] < early]])
        fired.append(bool(audit.alarms))
    return {"trials": TRIALS, "rows": LOOKS * ROWS_A_LOOK, "false_alarms": sum(fired)}


def rows_until(model, texts):
    """How many of `texts`, in random order, it takes for each kind of alarm."""
    texts, first = random.Random(0).sample(list(texts), len(texts)), {}
    for start in range(0, len(texts), BATCH):
        model.predict(texts[start : start + BATCH], audit=SHARE)
        for alarm in model.audit["alarms"]:
            first.setdefault("shares_alarm" if "leave after" in alarm else "answers_alarm", start + BATCH)
        if len(first) == 2:
            break
    return first | {name: model.audit[name] for name in ("samples", "audited", "changed", "exit_shares")}


def calibrating(run):
    table = {}
    for aim in (("--tolerance", 0.005), ("--tolerance", 0.03), ("--budget", 0.15)):
        with tempfile.TemporaryDirectory() as folder:
            report = haltwise("calibrate", shutil.copytree(run, Path(folder, "run")), *aim)
        table["calibrate {} {}".format(*aim)] = {
            "seconds": report["seconds"],
            "speedup": report["calibration_timing"]["speedup"],
            "tolerance_percent": 100 * report["certificate"]["tolerance"],
        }
    return table


if __name__ == "__main__":
    run, data = map(Path, sys.argv[1:])
    warnings.simplefilter("ignore", hw.HaltwiseWarning)
    model, banking = hw.load(run), read_samples(data / "banking_data/test.csv", labels="required")
    reviews = read_samples(data / "SST-2/train.tsv", labels="ignored").items[:20_000]
    table = {"banking77": rows_until(replace(model), banking.items), "reviews": rows_until(replace(model), reviews)}
    table["calibration"] = {"exit_shares": model.plan.exit_shares, "changed_limit": model.audit["changed_limit"]}
    table |= {"simulation": false_alarms(model, banking), **calibrating(run)}
    record("audit", "python benchmarks/audit.py RUN DATA", table)
