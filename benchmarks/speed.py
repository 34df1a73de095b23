"""Race haltwise against its alternatives: python benchmarks/speed.py --data DIR

Each case is fitted once per seed. All seeds and all baselines then run interleaved on the same test samples, sorted by
length for everyone, with tokenising and image decoding left out.
"""

import argparse
import json
import random
import time
from pathlib import Path
from statistics import median

import contenders
import torch
from cases import CASES, DATA_HELP, fit, once, rounded, splits

import haltwise as hw
from haltwise.data.sources import read_samples
from haltwise.experiments.reproduce import commit
from haltwise.models.feed import collect
from haltwise.runtimes.onnx.runtime import Onnx
from haltwise.runtimes.timing import benchmark, hardware

BATCH_SIZES = (1, 32)
RUNTIMES = ("torch", "onnx", "int8")
#: A contender's reference in its own runtime is the faster of these.
SAME_RUNTIME = {"torch": ("reference-eager", "reference-torch"), "onnx": ("reference-onnx-stock", "reference-onnx")}
CLOSE_ENOUGH = 1.0  # Points of accuracy.


def export_int8(fitted, paths, file):
    try:
        return hw.export(fitted, file, int8=True, calibration=paths.get("calibration", paths["train"]))
    except hw.HaltwiseError as error:
        return {"error": str(error)}


def prepare(case, paths, seeds, quantised, work):
    """Fit and export each seed, and fit the smaller model."""
    for seed in seeds:
        fit(case, paths, seed, work / f"seed-{seed}")
    for seed in seeds[:quantised]:
        once(
            work / f"int8-{seed}.json",
            lambda seed=seed: export_int8(hw.load(work / f"seed-{seed}"), paths, work / f"int8-{seed}.onnx"),
        )
    fit(case, paths, seeds[0], work / "smaller", smaller=True)


def answers(contender, samples):
    owner = contender.owner
    [logits] = collect(lambda inputs: [contender.logits(inputs)], owner.feed, samples, "Scoring")
    return logits.argmax(1)


def milliseconds(field, samples, batch_size):
    """Each contender's mean time per batch, and the batches of the first."""
    owners = {id(contender.owner): contender.owner for contender in field.values()}
    batches = {key: [inputs for _, inputs in each.feed.batches(samples, batch_size)] for key, each in owners.items()}
    first = next(iter(batches.values()))
    order = random.Random(0).sample(range(len(first)), len(first))
    runs = {name: lambda k, c=contender: c.logits(batches[id(c.owner)][k]) for name, contender in field.items()}
    times = benchmark(runs, order, torch.device("cpu"))
    return {name: 1000 * sum(seconds) / len(seconds) for name, seconds in times.items()}, first


@torch.no_grad()
def measure(case, paths, seeds, work):
    training, test = (read_samples(paths[role], labels="required") for role in ("train", "test"))
    fits = {seed: hw.load(work / f"seed-{seed}") for seed in seeds}
    onnx = {seed: Onnx(fitted.probe) for seed, fitted in fits.items()}
    # A baseline's time does not depend on the seed, except for where the truncation falls: the median seed stands in.
    typical = sorted(seeds, key=lambda seed: fits[seed].plan.truncation)[len(seeds) // 2]
    most_exits = max(seeds, key=lambda seed: len(fits[seed].plan.kept))
    field = contenders.whole("reference", fits[typical], training)
    field |= contenders.truncated(fits[typical], training)
    field |= contenders.whole("smaller", hw.load(work / "smaller"), training, slow_too=False)
    baselines = list(field)
    field |= contenders.never_exiting(fits[most_exits], onnx[most_exits])
    for seed, fitted in fits.items():
        field[f"torch-{seed}"] = contenders.served(fitted, fitted.runtime, *fitted.adaptive())
        field[f"onnx-{seed}"] = contenders.served(fitted, onnx[seed], *fitted.adaptive())
        if (work / f"int8-{seed}.onnx").exists():
            field[f"int8-{seed}"] = contenders.in_session(fitted, work / f"int8-{seed}.onnx")

    timed = test.take(random.Random(0).sample(range(len(test)), case.timed))
    times, shares = {}, {}
    for size in BATCH_SIZES:
        times[size], batches = milliseconds(field, timed, size)
        for seed, fitted in fits.items():
            for runtime in (fitted.runtime, onnx[seed]):
                shares[runtime.name, seed, size] = 100 * runtime.stage_share(*fitted.adaptive(), batches[:512])

    labels = fits[typical].classes.indices(test.labels)
    references = {
        seed: answers(contenders.served(fitted, fitted.runtime, *fitted.cut_at(fitted.plan.reference)), test)
        for seed, fitted in fits.items()
        if seed == typical or not fitted.classes.own
    }
    scored = {"reference-onnx": references[typical]}

    def row(name, seed):
        # Every float runtime gives the same answers, as the tests show, so one of them is scored.
        same = (
            name
            if "int8" in name
            else "-".join(["onnx", str(seed)] if name not in baselines else [name.split("-")[0], "onnx"])
        )
        if same not in scored:
            scored[same] = answers(field[same], test)
        given, reference = scored[same], references.get(seed, references[typical])
        accuracy, full = (100 * float((each == labels).double().mean()) for each in (given, reference))
        quality = {
            "accuracy": accuracy,
            "drop": full - accuracy,
            "changed": 100 * float((given != reference).double().mean()),
        }
        return quality | {f"ms_{size}": times[size][name] for size in BATCH_SIZES}

    table = {name: row(name, typical) for name in baselines}
    close = [name for name in baselines if table[name]["drop"] <= CLOSE_ENOUGH]
    rivals = {size: min(close, key=times[size].get) for size in BATCH_SIZES}
    rows = {}
    for seed in seeds:
        ours = {runtime: row(f"{runtime}-{seed}", seed) for runtime in RUNTIMES if f"{runtime}-{seed}" in field}
        report = json.loads((work / f"seed-{seed}.json").read_text())
        figures = {"reference_accuracy": ours["torch"]["accuracy"] + ours["torch"]["drop"]}
        figures |= {f"{runtime}_{column}": value for runtime, each in ours.items() for column, value in each.items()}
        for size, ms in times.items():
            best = min(each[f"ms_{size}"] for each in ours.values())
            for runtime, names in SAME_RUNTIME.items():
                figures[f"{runtime}_speedup_{size}"] = min(map(ms.get, names)) / ms[f"{runtime}-{seed}"]
                figures[f"{runtime}_ceiling_share_{size}"] = shares[runtime, seed, size]
            if (work / f"int8-{seed}.json").exists():
                figures[f"best_over_fastest_baseline_{size}"] = ms[rivals[size]] / best
                figures[f"best_over_eager_{size}"] = ms["reference-eager"] / best
        figures |= {"fit_seconds": report["seconds"], "fit_peak_mb": report["peak_mb"]}
        chosen = {key: report[key] for key in ("verdict", "exits", "exit_shares")}
        rows[seed] = {
            **chosen,
            "policy": report["policy"]["kind"],
            "int8": "certified"
            if "int8" in ours
            else "failed"
            if (work / f"int8-{seed}.json").exists()
            else "not tried",
            "figures": figures,
        }
    columns = dict.fromkeys(column for each in rows.values() for column in each["figures"])
    return {
        "commit": commit(),
        "test_samples": len(test),
        "timed_samples": case.timed,
        "tolerance": case.tolerance,
        "baselines": table,
        "truncation": fits[typical].original.taps[fits[typical].plan.truncation].path,
        "fastest_baseline_within_a_point": rivals,
        "extra_percent_when_nothing_exits": {
            f"{runtime}_{size}": 100 * (ms[f"no-exit-{runtime}"] / min(map(ms.get, names)) - 1)
            for runtime, names in SAME_RUNTIME.items()
            for size, ms in times.items()
        },
        "median": {c: median(r["figures"][c] for r in rows.values() if c in r["figures"]) for c in columns},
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
        case, work, start = CASES[name], options.work / name, time.monotonic()
        work.mkdir(parents=True, exist_ok=True)
        paths = splits(case.data, options.data, options.work)
        prepare(case, paths, list(options.seeds), options.quantised, work)
        conditions = {
            "command": f"python benchmarks/speed.py --data DIR --cases {name} {flags}",
            "hardware": hardware(),
        }
        result[name] = conditions | measure(case, paths, list(options.seeds), work)
        options.out.write_text(json.dumps(rounded(result), indent=1) + "\n")
        print(
            name, f"{time.monotonic() - start:.0f} s", json.dumps(rounded(result[name]["median"]), indent=1), flush=True
        )


if __name__ == "__main__":
    main()
