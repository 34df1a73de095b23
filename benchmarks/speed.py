"""Benchmark haltwise against its alternatives: python benchmarks/speed.py --data DIR

Each case is fitted once per seed. All seeds and all baselines then run interleaved on the same test samples, sorted by
length for all, with tokenising and image decoding left out.
"""

import argparse
import json
import random
import time
from collections import defaultdict
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median

import torch
import variants
from cases import CASES, DATA_HELP, fit, once, rounded, splits

import haltwise as hw
from haltwise.data.sources import read_samples
from haltwise.experiments.reproduce import commit
from haltwise.models.feed import collect
from haltwise.runtimes.onnx.runtime import Onnx
from haltwise.runtimes.timing import benchmark, hardware

BATCH_SIZES = (1, 32)
#: The reference in each runtime is the faster of these.
SAME_RUNTIME = {"torch": ("reference-eager", "reference-torch"), "onnx": ("reference-onnx-stock", "reference-onnx")}
#: Ours and the baselines are compared only where they lose at most this many points of accuracy.
CLOSE_ENOUGH = 1.0


def export_int8(run, paths, file):
    fitted = hw.load(run)
    try:
        return hw.export(fitted, file, int8=True, calibration=paths.get("calibration", paths["train"]))
    except hw.HaltwiseError as error:
        return {"error": str(error)}


def prepare(case, paths, seeds, quantised, work):
    """Fit and export each seed, and fit the smaller model."""
    for seed in seeds:
        fit(case, paths, seed, work / f"seed-{seed}")
    for seed in seeds[:quantised]:
        once(work / f"int8-{seed}.json", partial(export_int8, work / f"seed-{seed}", paths, work / f"int8-{seed}.onnx"))
    fit(case, paths, seeds[0], work / "smaller", smaller=True)


def answers(variant, samples):
    [logits] = collect(lambda inputs: [variant.logits(inputs)], variant.feed, samples, "Scoring")
    return logits.argmax(1)


def batches_of(feed, samples, batch_size):
    return [inputs for _, inputs in feed.batches(samples, batch_size)]


def milliseconds(compared, samples, batch_size):
    """Each variant's mean time per batch."""
    feeds = {id(variant.feed): variant.feed for variant in compared.values()}
    batches = {key: batches_of(feed, samples, batch_size) for key, feed in feeds.items()}
    count = len(next(iter(batches.values())))

    def run(variant, index):
        variant.logits(batches[id(variant.feed)][index])

    runs = {name: partial(run, variant) for name, variant in compared.items()}
    times = benchmark(runs, random.Random(0).sample(range(count), count), torch.device("cpu"))
    return {name: 1000 * sum(seconds) / len(seconds) for name, seconds in times.items()}


def quality(given, reference, labels):
    accuracy = 100 * float((given == labels).double().mean())
    return {
        "accuracy": accuracy,
        "drop": 100 * float((reference == labels).double().mean()) - accuracy,
        "changed": 100 * float((given != reference).double().mean()),
    }


def table_of(compared, prefix, score, times):
    """The quality and the times of the variants named `prefix`-WAY, by their way."""
    # Every float runtime gives the same answers, as the tests show, so one of them is scored.
    in_float = score(compared[f"{prefix}-onnx"])
    table = {}
    for name, variant in compared.items():
        if name.startswith(f"{prefix}-"):
            scores = score(variant) if "int8" in name else in_float
            table[name.removeprefix(f"{prefix}-")] = scores | {f"ms_{size}": times[size][name] for size in times}
    return table


def fastest_within_a_point(table, batch_size):
    close = [name for name, row in table.items() if row["drop"] <= CLOSE_ENOUGH]
    return min(close, key=lambda name: table[name][f"ms_{batch_size}"], default=None)


def reference_ms(baselines, runtime, batch_size):
    return min(baselines[name][f"ms_{batch_size}"] for name in SAME_RUNTIME[runtime])


def ratios(ours, baselines, batch_size, tried_int8):
    """How many times as fast `ours`, a row for each runtime, are as the `baselines`."""
    ms = f"ms_{batch_size}"
    found = {}
    for runtime in SAME_RUNTIME:
        found[f"{runtime}_speedup_{batch_size}"] = reference_ms(baselines, runtime, batch_size) / ours[runtime][ms]
    if not tried_int8:  # The baselines have int8, so the comparison would not be like for like.
        return found
    best = min(row[ms] for row in ours.values())
    found[f"best_over_eager_{batch_size}"] = baselines["reference-eager"][ms] / best
    close = fastest_within_a_point(ours, batch_size)
    if close:
        baseline = baselines[fastest_within_a_point(baselines, batch_size)]
        found[f"best_over_fastest_baseline_{batch_size}"] = baseline[ms] / ours[close][ms]
    return found


def ceiling_shares(fitted, runtimes, samples):
    """The percentage of the time that goes to the model's own stages."""
    shares = {}
    for size in BATCH_SIZES:
        batches = batches_of(fitted.model.backbone.feed, samples, size)[:512]
        for runtime in runtimes:
            share = runtime.stage_share(*fitted.model.staged(fitted.rule), batches)
            shares[f"{runtime.name}_ceiling_share_{size}"] = 100 * share
    return shares


def seed_row(seed, ours, baselines, shares, work):
    report = json.loads((work / f"seed-{seed}.json").read_text())
    tried_int8 = (work / f"int8-{seed}.json").exists()
    figures = {"reference_accuracy": ours["torch"]["accuracy"] + ours["torch"]["drop"]}
    for runtime, row in ours.items():
        figures |= {f"{runtime}_{column}": value for column, value in row.items()}
    for size in BATCH_SIZES:
        figures |= ratios(ours, baselines, size, tried_int8)
    figures |= shares | {"fit_seconds": report["seconds"], "fit_peak_mb": report["peak_mb"]}
    int8 = "not tried"
    if tried_int8:
        int8 = "certified" if "int8" in ours else "failed"
    chosen = {key: report[key] for key in ("verdict", "exits", "exit_shares")}
    return chosen | {"policy": report["policy"]["kind"], "int8": int8, "figures": figures}


def medians_of(rows):
    """Of each figure, over the seeds that have it."""
    columns = defaultdict(list)
    for row in rows.values():
        for column, value in row["figures"].items():
            columns[column].append(value)
    return {column: median(values) for column, values in columns.items()}


@torch.no_grad()
def measure(case, paths, seeds, work):
    training = read_samples(paths["train"], labels="required")
    test = read_samples(paths["test"], labels="required")
    fits = {seed: hw.load(work / f"seed-{seed}") for seed in seeds}
    runtimes = {seed: (fitted.model.runtime, Onnx(fitted.model.backbone.example)) for seed, fitted in fits.items()}
    # A baseline's time does not depend on the seed, except for where the truncation falls: the median seed stands in.
    typical = sorted(fits.values(), key=lambda fitted: fitted.record.shortlist.truncation)[len(seeds) // 2]
    most_exits = max(seeds, key=lambda seed: len(fits[seed].kept))

    compared = variants.whole("reference", typical.model, training)
    compared |= variants.truncated(typical, training)
    compared |= variants.whole("smaller", hw.load(work / "smaller").model, training, slow_too=False)
    for runtime in runtimes[most_exits]:
        compared[f"no-exit-{runtime.name}"] = variants.never_exiting(fits[most_exits], runtime)
    for seed, fitted in fits.items():
        model = fitted.model
        for runtime in runtimes[seed]:
            compared[f"seed-{seed}-{runtime.name}"] = variants.served(model, runtime, *model.staged(fitted.rule))
        if (work / f"int8-{seed}.onnx").exists():
            compared[f"seed-{seed}-int8"] = variants.in_session(model, work / f"int8-{seed}.onnx")

    timed = test.take(random.Random(0).sample(range(len(test)), case.timed))
    times = {size: milliseconds(compared, timed, size) for size in BATCH_SIZES}
    labels = typical.model.output.targets(test.labels)

    def scorer(model):
        reference = answers(variants.served(model, model.runtime, *model.staged(None)), test)
        return lambda variant: quality(answers(variant, test), reference, labels)

    typical_score = scorer(typical.model)
    baselines = {}
    for prefix in ("reference", "truncated", "smaller"):
        table = table_of(compared, prefix, typical_score, times)
        baselines |= {f"{prefix}-{way}": row for way, row in table.items()}

    rows = {}
    for seed, fitted in fits.items():
        # A new head makes each seed's reference another model.
        score = typical_score if fitted is typical or fitted.model.output.own else scorer(fitted.model)
        ours = table_of(compared, f"seed-{seed}", score, times)
        rows[seed] = seed_row(seed, ours, baselines, ceiling_shares(fitted, runtimes[seed], timed), work)

    extra = {}
    for runtime, size in product(SAME_RUNTIME, BATCH_SIZES):
        ratio = times[size][f"no-exit-{runtime}"] / reference_ms(baselines, runtime, size)
        extra[f"{runtime}_{size}"] = 100 * (ratio - 1)
    return {
        "commit": commit(),
        "test_samples": len(test),
        "timed_samples": case.timed,
        "tolerance": case.tolerance,
        "baselines": baselines,
        "truncation": typical.model.exit_name(typical.record.shortlist.truncation),
        "fastest_baseline_within_a_point": {size: fastest_within_a_point(baselines, size) for size in BATCH_SIZES},
        "extra_percent_when_nothing_exits": extra,
        "median": medians_of(rows),
        "seeds": rows,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help=DATA_HELP)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
    parser.add_argument("--quantised", type=int, default=5, help="How many of the seeds get an int8 file.")
    parser.add_argument("--work", type=Path, default=Path("build/speed"), help="Finished steps are kept here.")
    parser.add_argument("--out", type=Path, default=Path("results/speed.json"))
    options = parser.parse_args()
    result = json.loads(options.out.read_text()) if options.out.exists() else {}
    flags = f"--seeds {' '.join(map(str, options.seeds))} --quantised {options.quantised}"
    for name in options.cases:
        start = time.monotonic()
        case = CASES[name]
        work = options.work / name
        work.mkdir(parents=True, exist_ok=True)
        paths = splits(case.data, options.data, options.work)
        prepare(case, paths, list(options.seeds), options.quantised, work)
        conditions = {
            "command": f"python benchmarks/speed.py --data DIR --cases {name} {flags}",
            "hardware": hardware(),
        }
        result[name] = conditions | measure(case, paths, list(options.seeds), work)
        options.out.write_text(json.dumps(rounded(result), indent=1) + "\n")
        medians = json.dumps(rounded(result[name]["median"]), indent=1)
        print(name, f"{time.monotonic() - start:.0f} s", medians, flush=True)


if __name__ == "__main__":
    main()
