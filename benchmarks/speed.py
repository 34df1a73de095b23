"""A plain `fit` against what a user would do instead: python benchmarks/speed.py --data DIR --cases NAME ...

The rivals are static choices that pass the same certificate. They are computed once and kept in --work, while ours is
fitted again whenever src/ changes. All then take turns on the same test samples, from raw inputs to answers.
The rivals need: pip install openvino nncf scikit-learn
"""

import argparse
import hashlib
import json
import random
import shutil
import subprocess
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import rivals
import torch
from cases import haltwise, once, rounded
from rivals import FLOAT
from speed_cases import CASES, first

import haltwise as hw
from haltwise.data.sources import read_samples
from haltwise.outputs.base import as_tensors
from haltwise.papers.experiments.reproduce import commit
from haltwise.runtimes.timing import benchmark, hardware

OURS = "haltwise"
EAGER = "eager float32"
BATCH = 32
CPU = torch.device("cpu")
#: The minutes of a fit that is given no limit.
TIME_LIMIT = 10
#: Contenders take turns: one input at a time on this many parts of the inputs, and in batches this often on all.
#: Each pass in batches lasts about a second, so the median counts, which one hiccup of the machine does not move.
PARTS = 8
REPEATS = 5
#: The fit of the rivals' heads needs calibration data, but its certificate is not used.
TOKEN_CALIBRATION = 50
#: Its time limit is so long that the heads learn from all of their rows.
UNHURRIED = 600


def source_version():
    """The hash of the committed source, and of any changes to it."""

    def git(*arguments):
        return subprocess.check_output(["git", *arguments], cwd=Path(hw.__file__).parent)

    changes = git("diff", "HEAD", ".")
    tree = git("rev-parse", "HEAD:./").decode()[:10]
    return f"{tree}-{hashlib.sha256(changes).hexdigest()[:6]}" if changes else tree


def fit(name, paths, seed, work, minutes=None, cold=False):
    """The report of our fit, which gets no option but the tolerance, the data and any `minutes`.

    `cold` starts from nothing.
    """
    case = CASES[name]
    out = work / name / (f"seed-{seed}" if minutes is None else f"{minutes:g}-minutes-seed-{seed}")
    out.parent.mkdir(exist_ok=True)
    if case.fitted_as:
        return with_labels(fit(case.fitted_as, paths, seed, work, minutes), paths["calibration"], out)
    cache = work / "cache" / (name if minutes is None else f"{name}-{minutes:g}-minutes")
    kept = out.with_name(f"{out.name}-{source_version()}.json")
    options = [*case.options, "--tolerance", case.tolerance, "--seed", seed, "--out", out]
    options += ["--time-limit", minutes] if minutes else []
    if "logs" not in paths:
        options += ["--calibration", paths["calibration"]]
        options += ["--unlabelled", paths["unlabelled"]] if "unlabelled" in paths else []
        options += [] if case.has_labels else ["--no-labels"]

    def fitted():
        for report in out.parent.glob(f"{out.name}-*.json"):  # They describe the folder that is now replaced.
            report.unlink()
        shutil.rmtree(out, ignore_errors=True)
        conditions = {"commit": commit(), "cold": not cache.exists()}
        data = paths.get("logs", paths["train"])
        return haltwise("fit", case.source(paths, work), data, *options, HALTWISE_CACHE=cache.resolve()) | conditions

    if cold:
        shutil.rmtree(cache, ignore_errors=True)
        kept.unlink(missing_ok=True)
    return once(kept, fitted)


def with_labels(report, calibration, out):
    """The report of a fit once it is certified again on the labels. Its time and memory are those of both steps."""
    shutil.rmtree(out, ignore_errors=True)
    again = haltwise("calibrate", report["out"], calibration, "--label", "label", "--out", out)
    totals = {"seconds": report["seconds"] + again["seconds"], "peak_mb": max(report["peak_mb"], again["peak_mb"])}
    return report | again | totals


def with_heads(case, source, paths, out):
    """The model and options in `source`, opened with a head at each exit for the rivals to be cut at."""
    model, *options = source

    def fitted():
        shutil.rmtree(out, ignore_errors=True)
        train = first(paths["train"], case.for_heads, out.parent) if case.for_heads else paths["train"]
        options.extend(["--calibration", first(paths["calibration"], TOKEN_CALIBRATION, out.parent)])
        options.extend([] if case.has_labels else ["--no-labels"])
        return haltwise(
            "fit",
            model,
            train,
            *options,
            "--student",
            "none",
            "--runtime",
            "torch",
            "--time-limit",
            UNHURRIED,
            "--out",
            out,
        )

    out.parent.mkdir(parents=True, exist_ok=True)
    once(out.with_suffix(".json"), fitted)
    opened = hw.load(out)
    opened.complete()
    return opened


def typical(items, costs, count):
    """`count` of the `items`, among which cheap and dear ones have the shares that they have among all.

    A few that were simply drawn could cost the plan a third more or less than the average.
    """
    chance = random.Random(0)
    shuffled = torch.tensor(chance.sample(range(len(items)), len(items)))
    by_cost = shuffled[torch.as_tensor(costs)[shuffled].argsort(stable=True)]
    middles = ((torch.arange(count) + 0.5) * len(items) / count).long()
    return [items[place] for place in chance.sample(by_cost[middles].tolist(), count)]


class Race:
    """One case's data and rivals, which depend neither on our fit nor on its seed."""

    def __init__(self, name, paths, work):
        self.case = case = CASES[name]
        self.work = work / name / "rivals"
        shared = work / (case.shares or name) / "rivals"
        owner = CASES[case.shares or name]
        sources = {"reference": (case.source(paths, work), *case.options), "smaller model": case.smaller}
        fits = {
            model: with_heads(owner, source, paths, shared / model / "heads")
            for model, source in sources.items()
            if source
        }
        self.output = fits["reference"].model.output
        _, loss = self.output.measures(case.has_labels)
        self.limit = replace(fits["reference"].record.limit, tolerance=case.tolerance, loss=loss)
        read = partial(read_samples, labels="required" if case.has_labels else "ignored", output=self.output.name)
        self.data = {role: read(paths[role]) for role in ("train", "calibration", "test")}
        self.models = {
            model: rivals.Cuts(model, fitted.model, self.data, shared / model, self.work / model)
            for model, fitted in fits.items()
        }
        self.reference = self.models["reference"]
        self.models[rivals.TfIdf.name] = rivals.TfIdf(self.reference)
        self.statics = once(self.work / "judged.json", self._judged)
        #: The certified choices that may be the fastest.
        self.finalists = {name: row for name, row in self.statics.items() if row.get("finalist")}

    def reference_logits(self):
        """The float32 answers of a model with its own head to the test set."""
        return self.reference.logits("test", FLOAT, self.reference.last)

    def scores(self, fitted, answers):
        """The scores of our `answers` to the test set. Where the head is new, each fit has a reference of its own."""
        test = self.data["test"]
        if self.output.own:
            judge = rivals.Judge(self.output, test, self.reference_logits())
        else:
            fitted.complete()
            judge = rivals.Judge(fitted.model.output, test, as_tensors(fitted.answer(test, full=True).output))
        return judge.scores(as_tensors(answers.output))

    def times(self, fitted, items):
        """Each contender's milliseconds for one of the `items`, alone and in batches."""
        contenders = {EAGER: self.reference.eager(), OURS: lambda items, size: fitted.predict(items, batch_size=size)}
        contenders |= {name: self.models[row["model"]].contender(row) for name, row in self.finalists.items()}

        def singly(predict, part):
            for item in part:
                predict([item], BATCH)  # The size only bounds the rows of one input, such as a query's candidates.

        def seconds(call, parts):
            return benchmark({name: partial(call, each) for name, each in contenders.items()}, parts, CPU)

        alone = seconds(singly, [items[start::PARTS] for start in range(PARTS)])
        batched = seconds(lambda predict, part: predict(part, BATCH), [items] * REPEATS)
        each = 1000 / len(items)
        return {name: {"ms_1": each * sum(alone[name]), f"ms_{BATCH}": each * median(batched[name])} for name in alone}

    def _judged(self):
        calibration = self.data["calibration"]
        reference = self.reference.every_exit(calibration, "calibration", FLOAT)[-1]
        verdict = partial(rivals.Judge(self.output, calibration, reference).verdict, self.limit)
        return {name: row for model in self.models.values() for name, row in model.judged(verdict).items()}


def seed_row(race, report):
    fitted = hw.load(report["out"])
    answers = fitted.answer(race.data["test"])
    row = {key: report[key] for key in ("commit", "cold", "verdict", "exits", "exit_shares")}
    row |= {"fit_seconds": report["seconds"], "fit_peak_mb": report["peak_mb"]} | race.scores(fitted, answers)
    times = race.times(fitted, typical(list(race.data["test"].items), answers.cost, race.case.timed))
    for size in (1, BATCH):
        ms = {name: each[f"ms_{size}"] for name, each in times.items()}
        static = min(race.finalists, key=ms.get)
        row |= {f"over_eager_{size}": ms[EAGER] / ms[OURS], f"over_static_{size}": ms[static] / ms[OURS]}
        row[f"static_{size}"] = static
    return row | {"times": times}


def case_row(name, race, reports, minutes):
    limit = f" --time-limit {minutes:g}" if minutes else ""
    seeds = " ".join(map(str, reports))
    return {
        "command": f"python benchmarks/speed.py --data DIR --cases {name} --seeds {seeds}{limit}",
        "commit": commit(),
        "hardware": hardware(),
        "tolerance": race.case.tolerance,
        "time_limit": minutes or TIME_LIMIT,
        "samples": {role: len(samples) for role, samples in race.data.items()} | {"timed": race.case.timed},
        "statics": race.finalists,
        "seeds": {seed: seed_row(race, report) for seed, report in reports.items()},
    }


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="The folder that docs/speed.md describes.")
    parser.add_argument(
        "--cases", nargs="+", choices=CASES, default=[name for name in CASES if not CASES[name].fitted_as]
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--time-limit", type=float, help="Give each fit these minutes, and record it beside the usual.")
    parser.add_argument("--cold", action="store_true", help="Empty the case's cache before each fit, and fit again.")
    parser.add_argument("--rivals-only", action="store_true", help="Neither fit nor time, so the machine may be busy.")
    parser.add_argument("--work", type=Path, default=Path("build/speed"))
    parser.add_argument("--out", type=Path, default=Path("results/speed.json"))
    options = parser.parse_args()
    work, minutes = options.work, options.time_limit
    work.mkdir(parents=True, exist_ok=True)
    for name in options.cases:
        paths = CASES[name].paths(options.data, work)
        if options.rivals_only:
            race = Race(name, paths, work)
            row = race.finalists
            if race.output.own:
                race.reference_logits()
        else:
            reports = {seed: fit(name, paths, seed, work, minutes, options.cold) for seed in options.seeds}
            row = case_row(name, Race(name, paths, work), reports, minutes)
            key = f"{name} in {minutes:g} minutes" if minutes else name
            others = json.loads(options.out.read_text()) if options.out.exists() else {}
            options.out.write_text(json.dumps(rounded(others | {key: row}, 4), indent=1) + "\n")
        print(name, json.dumps(rounded(row.get("seeds", row), 4), indent=1), flush=True)


if __name__ == "__main__":
    main()
