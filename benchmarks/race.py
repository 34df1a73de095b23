"""haltwise against what a user would do instead: python benchmarks/race.py --data DIR --cases NAME ... --seeds 0 1 2

Each seed is one `fit --runtime onnx --int8`. Its rivals are the static choices, which go through the same certificate.
All then take turns on the same test samples. Finished steps are kept, and seeds add up over several runs.
"""

import argparse
import json
import random
import time
from functools import partial
from pathlib import Path
from statistics import median

import rivals
import torch
from cases import haltwise, once, rounded
from race_cases import CASES

import haltwise as hw
from haltwise.data.sources import read_samples
from haltwise.experiments.reproduce import commit
from haltwise.inference.predictor import in_windows
from haltwise.outputs.base import as_tensors
from haltwise.runtimes.onnx.runtime import TensorSession
from haltwise.runtimes.timing import benchmark, hardware

BATCH_SIZES = (1, 32)
#: Contenders take turns, each on this many parts of its batches.
TURNS = 8
#: A static choice that loses no more on the test set is shown too, whether or not it is certified.
POINT = 0.01


def fit(name, paths, seed, minutes, work):
    case = CASES[name]
    model = case.model(paths, work) if callable(case.model) else case.model
    out = work / name / f"seed-{seed}"
    options = ["--runtime", "onnx", "--int8", "--tolerance", case.tolerance, "--seed", seed, "--time-limit", minutes]
    options += [*case.options, "--calibration", paths["calibration"], "--out", out]
    options += ["--unlabelled", paths["unlabelled"]] if "unlabelled" in paths else []
    options += [] if case.has_labels else ["--no-labels"]
    conditions = {"time_limit": minutes, "commit": commit()}
    return once(out.with_suffix(".json"), lambda: haltwise("fit", model, paths["train"], *options) | conditions)


def ours(fitted):
    session = TensorSession(fitted.model.saved_graph(fitted.rule))
    feed = fitted.model.backbone.feed

    def batches(samples, size):
        return [feed.place(inputs) for _, inputs in in_windows(feed.preprocessor.served, samples.items, size)]

    return rivals.Contender(batches, session)


def milliseconds(contenders, samples, size):
    """For each sample: in the model, and in preparing its inputs."""
    batches = {}
    preparing = {}
    for name, contender in contenders.items():
        start = time.perf_counter()
        batches[name] = contender.batches(samples, size)
        preparing[name] = time.perf_counter() - start

    def run(name, turn):
        for batch in batches[name][turn::TURNS]:
            contenders[name].run(batch)

    seconds = benchmark({name: partial(run, name) for name in contenders}, range(TURNS), torch.device("cpu"))
    scale = 1000 / len(samples)
    return {
        name: {f"ms_{size}": scale * sum(seconds[name]), f"preparing_ms_{size}": scale * preparing[name]}
        for name in contenders
    }


def fastest(table, names, size):
    return min(names, key=lambda name: table[name][f"ms_{size}"])


def ratios(table, precision, size):
    """haltwise's speed over that of the reference, in its precision and in float32, and of the static choices."""
    others = {name: row for name, row in table.items() if name != "haltwise"}
    against = {
        "reference": f"reference {precision}",
        "float_reference": "reference float32",
        "static": fastest(table, [name for name, row in others.items() if row["certified"]], size),
        "within_a_point": fastest(table, [name for name, row in others.items() if row["lost"] <= POINT], size),
    }
    found = {}
    for role, name in against.items():
        theirs, own = ([table[each][f"{part}ms_{size}"] for part in ("", "preparing_")] for each in (name, "haltwise"))
        found[f"over_{role}_{size}"] = theirs[0] / own[0]
        found[f"over_{role}_{size}_with_preparing"] = sum(theirs) / sum(own)
    return found, {f"{role}_{size}": name for role, name in against.items()}


@torch.no_grad()
def measure(name, paths, report, first_seed, work, is_timed):
    case = CASES[name]
    fitted = hw.load(report["out"])
    fitted.complete()
    kind = fitted.decoder.kind
    need = "required" if case.has_labels else "ignored"
    data = {role: read_samples(paths[role], labels=need, output=kind) for role in ("train", "calibration", "test")}
    # The static choices hardly depend on the seed, so the first one's heads serve for all.
    first = fitted if first_seed["out"] == report["out"] else hw.load(first_seed["out"])
    first.complete()
    statics = rivals.Statics(first, data, work / name)
    table = once(work / name / "statics.json", statics.judged)
    if not is_timed:
        return None

    test = data["test"]
    output = fitted.model.output
    reference = statics.logits("test", "float32")[-1] if output.own or first is fitted else None
    reference = as_tensors(fitted.answer(test, full=True).output) if reference is None else reference
    targets = output.targets(test.labels, test.items) if case.has_labels else None
    row = rivals.quality(output, as_tensors(fitted.answer(test).output), reference, targets)
    table["haltwise"] = row | {"certified": fitted.certificate.certified}

    contenders = {"haltwise": ours(fitted)} | statics.contenders(table, POINT)
    timed = test.take(random.Random(0).sample(range(len(test)), case.timed))
    times = [milliseconds(contenders, timed, size) for size in BATCH_SIZES]
    table = {each: table[each] | times[0][each] | times[1][each] for each in contenders}
    figures = {"points_lost": 100 * row["lost"], "fit_seconds": report["seconds"], "fit_peak_mb": report["peak_mb"]}
    beaten = {}
    for size in BATCH_SIZES:
        found, names = ratios(table, fitted.facts["precision"], size)
        figures |= found
        beaten |= names
    chosen = {key: report[key] for key in ("commit", "time_limit", "verdict", "exits", "exit_shares", "exit_costs")}
    conditions = {"fit_hardware": report["hardware"], "hardware": hardware(), "precision": fitted.facts["precision"]}
    sizes = {f"{role}_samples": len(samples) for role, samples in data.items()}
    return chosen | conditions | sizes | {"figures": figures, "against": beaten, "contenders": table}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="The folder that docs/speed.md describes.")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, default=range(3))
    parser.add_argument("--time-limit", type=float, default=10, help="That of each fit.")
    parser.add_argument("--untimed", action="store_true", help="Only fit and score, which may share the machine.")
    parser.add_argument("--work", type=Path, default=Path("build/race"))
    parser.add_argument("--out", type=Path, default=Path("results/speed.json"))
    options = parser.parse_args()
    for name in options.cases:
        (options.work / name).mkdir(parents=True, exist_ok=True)
        paths = CASES[name].paths(options.data, options.work)
        reports = {seed: fit(name, paths, seed, options.time_limit, options.work) for seed in options.seeds}
        for seed, report in reports.items():
            row = measure(name, paths, report, reports[options.seeds[0]], options.work, not options.untimed)
            if row is None:
                continue
            result = json.loads(options.out.read_text())
            seeds = result.get(name, {}).get("seeds", {}) | {str(seed): row}
            result[name] = {
                "command": f"python benchmarks/race.py --data DIR --cases {name} --seeds {' '.join(sorted(seeds))}",
                "tolerance": CASES[name].tolerance,
                "timed_samples": CASES[name].timed,
                "median": {key: median(each["figures"][key] for each in seeds.values()) for key in row["figures"]},
                "seeds": seeds,
            }
            options.out.write_text(json.dumps(rounded(result, 4), indent=1) + "\n")
            print(name, json.dumps(rounded(row, 4), indent=1), flush=True)


if __name__ == "__main__":
    main()
