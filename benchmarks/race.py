"""haltwise against what a user would do instead: python benchmarks/race.py --data DIR --cases NAME ... --seeds 0 1 2

Each seed is one `fit`. Its rivals are the static choices, which go through the same certificate.
All then take turns on the same test samples. Finished steps are kept. other_tools.py says what to install.
"""

import argparse
import json
import random
import time
from functools import partial
from pathlib import Path
from statistics import median

import onnx
import other_tools
import rivals
import torch
from cases import haltwise, once, rounded
from race_cases import CASES
from rivals import FLOAT, INT8, JUDGED, POINT, STOCK

import haltwise as hw
from haltwise.data.sources import read_samples
from haltwise.inference.manifest import SERVED, read_manifest
from haltwise.inference.predictor import in_windows
from haltwise.models.feed import collect
from haltwise.outputs.base import as_tensors
from haltwise.papers.experiments.reproduce import commit
from haltwise.prediction.exported import GRAPH
from haltwise.runtimes.onnx.runtime import Onnx, TensorSession
from haltwise.runtimes.timing import benchmark, hardware

BATCH_SIZES = (1, 32)
#: Contenders take turns, each on this many parts of its batches.
TURNS = 8
OURS = "haltwise"
#: It is shown for the first seed, and is no rival.
ALONE = "last student alone"
#: Where the fit was in float32: the first seed after `export --int8`, which certifies it afresh.
EXPORTED = "haltwise, exported in int8"
#: The same file in the other runtime. It is only timed: the certificate does not cover it.
IN_OPENVINO = "haltwise in OpenVINO"


def fit(name, paths, seed, minutes, work):
    case = CASES[name]
    model = case.source(paths, work)
    out = work / name / f"seed-{seed}"
    out.parent.mkdir(exist_ok=True)
    if case.fitted_as:
        report = fit(case.fitted_as, paths, seed, minutes, work)
        return once(out.with_suffix(".json"), lambda: with_labels(report, paths["calibration"], out))
    options = ["--tolerance", case.tolerance, "--seed", seed, "--time-limit", minutes]
    options += ["--runtime", "onnx", "--int8"] if case.int8 else []
    options += [*case.options, "--calibration", paths["calibration"], "--out", out]
    options += ["--unlabelled", paths["unlabelled"]] if "unlabelled" in paths else []
    options += [] if case.has_labels else ["--no-labels"]
    conditions = {"time_limit": minutes, "commit": commit()}
    return once(out.with_suffix(".json"), lambda: haltwise("fit", model, paths["train"], *options) | conditions)


def with_labels(report, calibration, out):
    """That fit, certified again. Its time and memory are those of both steps."""
    again = haltwise("calibrate", report["out"], calibration, "--label", "label", "--out", out)
    totals = {"seconds": report["seconds"] + again["seconds"], "peak_mb": max(report["peak_mb"], again["peak_mb"])}
    return report | again | totals


def fit_smaller(name, paths, work):
    model, *options = CASES[name].smaller
    out = work / name / "smaller"
    options += ["--student", "none", "--calibration", paths["calibration"], "--out", out]
    return once(out.with_suffix(".json"), lambda: haltwise("fit", model, paths["train"], *options))


def opened(report):
    fitted = hw.load(report["out"])
    fitted.complete()
    return fitted


class Race:
    """The static choices hardly depend on the seed, so the first one's heads serve for all of them."""

    def __init__(self, name, paths, first, work):
        self.case = CASES[name]
        self.work = work / name
        self.first = first
        self.calibration = paths["calibration"]
        fitted = opened(first)
        need = "required" if self.case.has_labels else "ignored"
        self.data = {
            role: read_samples(path, labels="ignored" if role == "unlabelled" else need, output=fitted.decoder.kind)
            for role, path in paths.items()
        }
        folder = work / (self.case.fitted_as or name) / "reference"
        self.models = [rivals.Cuts("reference", fitted.model, self.data, folder)]
        if self.case.smaller:
            smaller = opened(fit_smaller(name, paths, work)).model
            self.models.append(rivals.Cuts("smaller model", smaller, self.data, self.work / "smaller-model"))
        self.bags = rivals.Bags(self.models[0])
        references = {role: self.models[0].logits(role, FLOAT, -1) for role in JUDGED}
        self.judge = rivals.Judge(fitted, self.data, references)
        self.statics = once(self.work / "statics.json", self._statics)

    def scores(self, report):
        """Of one seed's model on the test set. The first seed has further rows."""
        rows = once(Path(f"{report['out']}-scores.json"), lambda: self._scores(report))
        if report == self.first and not self.case.int8:
            rows[EXPORTED] = once(Path(f"{report['out']}-int8.json"), lambda: self._exported(report))
        return rows

    def times(self, reports):
        """Of the static choices, by name, and of each seed's models, by the seed and the name."""
        contenders = self.bags.contenders()
        for cuts in self.models:
            contenders |= cuts.contenders(self.statics)
        batches = partial(served_batches, self.models[0].feed)
        for seed, report in reports.items():
            for name in self.scores(report):
                contenders[seed, name] = rivals.Contender(batches, TensorSession(graph_of(self.case, report, name)))
            if self.models[0].model.output.name != "ranking":  # OpenVINO fails on its loop over the pairs.
                elsewhere = other_tools.open_openvino(graph_of(self.case, report, OURS))
                contenders[seed, IN_OPENVINO] = rivals.Contender(batches, elsewhere)
            contenders |= {(seed, name): each for name, each in self._other_reference(report).items()}
        test = self.data["test"]
        timed = test.take(random.Random(0).sample(range(len(test)), self.case.timed))
        times = [milliseconds(contenders, timed, size) for size in BATCH_SIZES]
        return {name: times[0][name] | times[1][name] for name in contenders}

    def _other_reference(self, report):
        """A new head's reference is the best exit, which for this seed may be another than for the first."""
        if self.scores(report)[OURS]["reference"] == self.scores(self.first)[OURS]["reference"]:
            return {}
        cuts = rivals.Cuts("reference", opened(report).model, self.data, Path(f"{report['out']}-reference"))
        row = {"model": cuts.name, "exit": cuts.last, "top": None}
        return cuts.contenders({f"reference, {engine}": row | {"engine": engine} for engine in (FLOAT, INT8)})

    def _statics(self):
        return {name: row for each in (*self.models, self.bags) for name, row in each.finalists(self.judge).items()}

    def _scores(self, report):
        fitted = opened(report)
        model = fitted.model
        judge = self.judge
        if not model.output.own and report != self.first:  # A new head makes each seed's reference another model.
            references = {role: as_tensors(fitted.answer(self.data[role], full=True).output) for role in JUDGED}
            judge = rivals.Judge(fitted, self.data, references)
        row = judge.quality(as_tensors(fitted.answer(self.data["test"]).output))
        rows = {OURS: row | {"certified": fitted.certificate.certified, "engine": fitted.facts["precision"]}}
        rows[OURS]["reference"] = model.exit_name(model.reference)
        if not self.case.int8:
            hw.export(fitted, graph_of(self.case, report, OURS))
        last_student = model.reference - model.own_reference - 1
        if last_student >= 0 and report == self.first:
            feed = model.backbone.feed
            runtime = Onnx(model.backbone.example, rivals.scale_batches(feed, self.data["train"]))
            onnx.save(runtime.file(*model.cut_at(last_student)), graph_of(self.case, report, ALONE))
            session = TensorSession(graph_of(self.case, report, ALONE))
            logits = {role: collect(rivals.first_output(session), feed, self.data[role], ALONE)[0] for role in JUDGED}
            rows[ALONE] = judge.row(logits) | {"engine": INT8}
        return rows

    def _exported(self, report):
        graph = graph_of(self.case, report, EXPORTED)
        export = haltwise("export", report["out"], "--int8", "--calibration", self.calibration, "--onnx", graph)
        exported = hw.load(graph)
        row = self.judge.quality(as_tensors(exported.answer(self.data["test"]).output))
        row |= {key: export[key] for key in ("seconds", "peak_mb", "exits")}
        return row | {"certified": exported.certificate.certified, "engine": INT8}


def graph_of(case, report, name):
    if name == EXPORTED:
        return Path(f"{report['out']}-int8.onnx")
    if name == ALONE:
        return Path(f"{report['out']}-alone.onnx")
    if not case.int8:
        return Path(f"{report['out']}.onnx")
    _, payload = read_manifest(Path(report["out"]), SERVED)
    return payload / SERVED / GRAPH


def served_batches(feed, samples, size):
    return [feed.place(inputs) for _, inputs in in_windows(feed.preprocessor.served, samples.items, size)]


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


def ratios(ours, statics, size):
    """haltwise's speed over the reference's and the static choices', and the names of those."""

    def fastest(is_good):
        return min((name for name, row in statics.items() if is_good(row)), key=lambda n: statics[n][f"ms_{size}"])

    against = {
        "reference": f"reference, {ours['engine']}",
        "float_reference": f"reference, {FLOAT}",
        "static": fastest(lambda row: row["certified"]),
        "static_in_onnx": fastest(lambda row: row["certified"] and row.get("engine") in (FLOAT, INT8, STOCK)),
        "within_a_point": fastest(lambda row: row["lost"] <= POINT),
    }
    found = {}
    for role, name in against.items():
        theirs, own = ([row[f"{part}ms_{size}"] for part in ("", "preparing_")] for row in (statics[name], ours))
        found[f"over_{role}_{size}"] = theirs[0] / own[0]
        found[f"over_{role}_{size}_with_preparing"] = sum(theirs) / sum(own)
    return found, {f"{role}_{size}": name for role, name in against.items()}


def seed_row(report, own, statics):
    figures = {
        "points_lost": 100 * own[OURS]["lost"],
        "fit_seconds": report["seconds"],
        "fit_peak_mb": report["peak_mb"],
    }
    beaten = {}
    for size in BATCH_SIZES:
        found, names = ratios(own[OURS], statics, size)
        figures |= found
        beaten |= names
    chosen = {key: report[key] for key in ("commit", "time_limit", "verdict", "exits", "exit_shares", "exit_costs")}
    return chosen | {"fit_hardware": report["hardware"], **own, "figures": figures, "against": beaten}


def result_of(name, race, reports):
    times = race.times(reports)
    statics = {each: row | times[each] for each, row in race.statics.items()}
    seeds = {}
    for seed, report in reports.items():
        own = {each: row | times[seed, each] for each, row in race.scores(report).items()}
        if (seed, IN_OPENVINO) in times:
            own[IN_OPENVINO] = times[seed, IN_OPENVINO]
        references = {each: row | times[seed, each] for each, row in statics.items() if (seed, each) in times}
        seeds[seed] = seed_row(report, own, statics | references)
    figures = [row["figures"] for row in seeds.values()]
    options = f"--cases {name} --seeds {' '.join(map(str, seeds))} --time-limit {race.first['time_limit']:g}"
    return {
        "command": f"python benchmarks/race.py --data DIR {options}",
        "commit": commit(),
        "hardware": hardware(),
        "tolerance": race.case.tolerance,
        "samples": {role: len(samples) for role, samples in race.data.items()} | {"timed": race.case.timed},
        "median": {key: median(each[key] for each in figures) for key in figures[0]},
        "statics": statics,
        "seeds": seeds,
    }


@torch.no_grad()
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
    options.work.mkdir(parents=True, exist_ok=True)
    for name in options.cases:
        paths = CASES[name].paths(options.data, options.work)
        reports = {seed: fit(name, paths, seed, options.time_limit, options.work) for seed in options.seeds}
        race = Race(name, paths, reports[options.seeds[0]], options.work)
        print(name, json.dumps(rounded([race.statics, *map(race.scores, reports.values())], 4)), flush=True)
        if not options.untimed:
            row = result_of(name, race, reports)
            result = json.loads(options.out.read_text()) | {name: row}
            options.out.write_text(json.dumps(rounded(result, 4), indent=1) + "\n")
            print(name, json.dumps(rounded(row["median"])), flush=True)


if __name__ == "__main__":
    main()
