"""How often the promise is broken when the truth is known: python benchmarks/guarantee.py [plans | thresholds]

Each run draws data, sets calibration data aside by `fit`'s own split, and lets `select` choose among nested rules.
Beside it stands the same choice with the safeguard in question taken out.
"""

import sys
from dataclasses import replace
from functools import cache

import numpy as np
import torch

import haltwise as hw
from haltwise.data.samples import Samples
from haltwise.fitting.split import set_aside, split_tuning, tuning_size
from haltwise.inference.decoding import ScoreDecoder
from haltwise.inference.metrics import ACCURACY, ACCURACY_DROP, CHANGED
from haltwise.inference.ragged import Ragged, laid_out, values_of
from haltwise.inference.ranking import RankingDecoder
from haltwise.outputs.base import Groups
from haltwise.outputs.classes import Classes
from haltwise.outputs.multi_label import MultiLabel
from haltwise.outputs.ranking import Ranking
from haltwise.outputs.score import YesNo
from haltwise.outputs.single_label import SingleLabel
from haltwise.outputs.tokens import Tokens
from haltwise.runtimes.profile import LatencyProfile
from haltwise.selection.bounds import RiskLimit
from haltwise.selection.calibration import Calibration, Design, Ledger, Tally, short_hashes
from haltwise.selection.decision import estimated, select
from haltwise.selection.search import Search
from haltwise.selection.shortlist import Candidate
from haltwise.stopping.rules import Rule

RUNS = 500
#: Each of these runs searches three times.
PLAN_RUNS = 200
RULES = 20
THRESHOLD = 0.95
CANDIDATES = [Candidate(Rule((0, 1), hw.policies.Fixed()), cost) for cost in np.linspace(0.7, 0.2, RULES)]


def calibrate(inputs, losses, limit, seed, classes=None):
    """`inputs` (rows,) are numbers of inputs, of which `losses` (rules, inputs) and `classes` (inputs,) are known."""
    _, (samples, design) = set_aside(Samples("text", list(map(str, inputs))), None, limit, seed)
    units = np.array(list(map(int, samples.items)))
    tallies = {
        candidate.rule: Tally(torch.tensor(row[units], dtype=torch.float32), torch.ones(2))
        for candidate, row in zip(CANDIDATES, losses, strict=True)
    }
    groups = None if classes is None else Groups("class", ["common", "rare"], torch.tensor(classes[units]), True)
    return Calibration(tallies=tallies, design=design, loss=limit.loss, metric=ACCURACY, reference=1.0, classes=groups)


def chosen(calibration, limit):
    """The number of the rule that is selected, from 1, or 0 for the reference."""
    rule = select(CANDIDATES, calibration, estimated, limit, Ledger(short_hashes([]))).rule
    return [None, *(candidate.rule for candidate in CANDIDATES)].index(rule)


def repeats(seed, rows=12_000, population=50_000, tolerance=0.02):
    """Inputs come as often as Zipf's law says."""
    chance = np.random.default_rng(seed)
    frequencies = 1 / np.arange(1, population + 1)
    frequencies /= frequencies.sum()
    rates = np.linspace(0.05, 1.6, RULES) * tolerance
    # One of the ten most frequent inputs is hard.
    hardness = chance.random(population)
    hardness[chance.integers(10)] = chance.random() * tolerance
    losses = hardness < rates[:, None]
    limit = RiskLimit(ACCURACY_DROP, tolerance)
    calibration = calibrate(chance.choice(population, rows, p=frequencies), losses, limit, seed)
    on_rows = np.r_[0, losses @ frequencies]
    on_distinct = np.r_[0, rates]
    ours = chosen(calibration, limit)
    blind = chosen(replace(calibration, design=Design(calibration.design.distinct)), limit)
    return {
        "broken": max(on_rows[ours], on_distinct[ours]) > tolerance,
        "certified": ours > 0,
        "broken_by_distinct_inputs_alone": on_rows[blind] > tolerance,
    }


def rare_class(seed, rows=6000, tolerance=0.01, per_class_tolerance=0.25):
    """One row in a hundred is of a class that the reference recalls with 0.9, and that bolder rules lose first."""
    chance = np.random.default_rng(seed)
    is_rare = np.arange(rows) % 100 == 0
    common_rates = np.linspace(0, 0.5, RULES) * tolerance
    rare_rates = np.linspace(0, 0.9, RULES)
    rates = np.where(is_rare, rare_rates[:, None], common_rates[:, None])
    losses = chance.random(rows) < rates
    limit = RiskLimit(ACCURACY_DROP, tolerance)
    calibration = calibrate(np.arange(rows), losses, limit, seed, is_rare.astype(int))
    overall = np.r_[0, 0.99 * common_rates + 0.01 * rare_rates]
    recall = 0.9 - np.r_[0, rare_rates]
    ours = chosen(calibration, limit)
    each = chosen(calibration, replace(limit, tolerance=per_class_tolerance, per_class=True))
    return {
        "rare_calibration_rows": int(calibration.classes.index.sum()),
        "broken": overall[ours] > tolerance,
        "certified": ours > 0,
        "recall_under_half": recall[ours] < 0.5,
        "recall_under_half_without_the_guard": recall[chosen(replace(calibration, classes=None), limit)] < 0.5,
        "per_class_broken": 0.9 - recall[each] > per_class_tolerance,
        "per_class_certified": each > 0,
    }


def partial_labels(seed, rows=6000, tolerance=0.01):
    """Four in ten changed answers are for the better. All rows have labels, or half, those asked for, or none."""
    chance = np.random.default_rng(seed)
    changing = np.linspace(0.2, 8, RULES) * tolerance
    changed = chance.random(rows) < changing[:, None]
    true = changed * np.where(chance.random(rows) < 0.4, -1, 1)
    risks = np.r_[0, 0.2 * changing]
    limit = RiskLimit(ACCURACY_DROP, tolerance)
    labelled = {"all": True, "half": chance.random(rows) < 0.5, "asked": changed.any(0), "no": False}
    figures = {"share_asked": changed.any(0).mean()}
    for name, has_label in labelled.items():
        rule = chosen(calibrate(np.arange(rows), np.where(has_label, true, changed), limit, seed), limit)
        figures[f"broken_with_{name}_labels"] = risks[rule] > tolerance
        figures[f"changed_with_{name}_labels"] = np.r_[0, changing][rule]
    return figures


def _noisy_outputs(chance, samples):
    """For each kind of output: itself, the reference's logits, and targets that the reference often gets right."""
    sets = MultiLabel(Classes(list("abcdef"), own=True))
    logits = torch.tensor(chance.normal(-2, 3, (samples, 6)), dtype=torch.float32)
    yield sets, logits, sets.answers(logits + torch.randn_like(logits))

    tagger = Tokens(["O", "B-X", "I-X", "B-Y", "I-Y"], own=True)
    words = Ragged.of_rows([[size] for size in chance.integers(3, 15, samples)])
    logits = 3 * torch.randn(len(words.values), 5) + torch.tensor([7, 0, 0, 0, 0])
    yield tagger, words.holding(logits), tagger.answers(words.holding(logits + torch.randn_like(logits)))

    ranker = Ranking(RankingDecoder(), own=True, spread=1, centre=0)
    lists = Ragged.of_rows([[1] * size for size in chance.integers(2, 25, samples)])
    logits = 3 * torch.randn(len(lists.values), 1)
    yield ranker, lists.holding(logits), ranker.answers(lists.holding(5 * (logits + torch.randn_like(logits))))


@cache
def _populations(samples):
    """Each rule's loss on a whole population (rules, samples). Bolder rules add more noise to the logits."""
    torch.manual_seed(0)
    found = {}
    for output, reference, targets in _noisy_outputs(np.random.default_rng(0), samples):
        noise = torch.randn_like(values_of(reference))
        for labelled in (True, False):
            scales = np.geomspace(0.02, 1.5, RULES)
            rules = [laid_out(values_of(reference) + scale * noise, reference) for scale in scales]
            losses = torch.stack([output.losses(each, reference, targets if labelled else None) for each in rules])
            found[f"{output.name}_{'with' if labelled else 'without'}_labels"] = output.measures(labelled)[1], losses
    return found


def kinds_of_output(seed, samples=2000, population=30_000):
    """The tolerance lies just under one rule's true risk, where it is easiest to break."""
    figures = {}
    for name, (loss, losses) in _populations(population).items():
        risks = np.r_[0, losses.double().mean(1)]
        limit = RiskLimit(loss, 0.999 * risks[risks > 0.01][0])
        drawn = losses[:, np.random.default_rng(seed).integers(losses.shape[1], size=samples)]
        tallies = {each.rule: Tally(row, torch.ones(2)) for each, row in zip(CANDIDATES, drawn, strict=True)}
        rule = chosen(
            Calibration(tallies=tallies, design=Design(samples), loss=loss, metric=ACCURACY, reference=1), limit
        )
        figures |= {f"{name}_broken": risks[rule] > limit.tolerance, f"{name}_certified": rule > 0}
    return figures


@cache
def _decision_populations(samples):
    """By kind of output: its loss, each rule's losses with the threshold and without, and each rule's true rate.

    That is the greater of the rates that are promised: of changed decisions, and of the quality lost. The reference is
    mostly sure, so noise changes far more decisions than answers, and the decisions are what is near the boundary.
    """
    torch.manual_seed(0)
    kinds = [
        (SingleLabel(Classes(list("abc"), own=True)), 3, lambda logits: logits.softmax(1)),
        (MultiLabel(Classes(list("abc"), own=True)), 3, torch.sigmoid),
        (YesNo(ScoreDecoder(sigmoid=True, names=[0, 1]), own=True), 1, lambda x: torch.cat([-x, x], 1).sigmoid()),
    ]
    found = {}
    for output, width, probabilities in kinds:
        signs = 2 * torch.nn.functional.one_hot(torch.randint(3, (samples,)))[:, :width] - 1
        reference = signs * (2.2 if isinstance(output, SingleLabel) else 4.0) + torch.randn(samples, width)
        targets = output.answers(reference + 2 * torch.randn_like(reference))
        noise = torch.randn_like(reference)
        rules = [reference + scale * noise for scale in np.geomspace(0.004, 1, RULES)]
        above = probabilities(reference) > THRESHOLD
        decisions = torch.stack([((probabilities(each) > THRESHOLD) != above).any(1) for each in rules])
        for name, labels in (("with", targets), ("without", None)):
            output.thresholds = ()
            blind = torch.stack([output.losses(each, reference, labels) for each in rules])
            output.thresholds = (THRESHOLD,)
            losses = torch.stack([output.losses(each, reference, labels) for each in rules])
            rates = np.r_[0, decisions.double().mean(1).maximum(blind.double().mean(1))]
            found[f"{output.name}_{name}_labels"] = output.measures(labels is not None)[1], losses, blind, rates
    return found


def thresholds(seed, samples=2000, population=40_000):
    """Certify the decision "above 0.95", at a tolerance just under one rule's true rate of changed decisions."""
    drawn = np.random.default_rng(seed).integers(population, size=samples)
    figures = {}
    for name, (loss, losses, blind, rates) in _decision_populations(population).items():
        limit = RiskLimit(loss, 0.999 * rates[rates > 0.02][0])
        for title, own in ((name, losses), (f"{name}_and_no_threshold", blind)):
            tallies = {
                each.rule: Tally(row, torch.ones(2)) for each, row in zip(CANDIDATES, own[:, drawn], strict=True)
            }
            tested = Calibration(tallies=tallies, design=Design(samples), loss=loss, metric=ACCURACY, reference=1)
            rule = chosen(tested, limit)
            figures[f"{title}_broken"] = rates[rule] > limit.tolerance
            if own is losses:
                figures[f"{title}_share_of_tolerance"] = rates[rule] / limit.tolerance
    return figures


def _plan_population(chance, samples):
    """The logits (samples, 2) of a student, of the reference in int8, and of the reference."""
    margin = torch.tensor(chance.normal(0, 4, samples), dtype=torch.float32)
    margins = [margin + spread * torch.tensor(chance.normal(0, 1, samples)).float() for spread in (2.0, 0.15, 0)]
    return [torch.stack([-each, each], 1) / 2 for each in margins]


def plans_and_attempts(seed, rows=3000, population=40_000, tolerance=0.01):
    """Three fits in a row, by `fit`'s own split, search and test, on a student, int8 and float32.

    The second has the same data and a wider tolerance, and the third three times the data. Each is judged against the
    confidence that its certificate states, as served and with every stage in float32. Once the plans are in order, the
    tolerance is moved to just under the true risk of the first one that exceeds it, where it is easiest to break.
    """
    chance = np.random.default_rng(seed)
    student, rounded, exact = _plan_population(chance, population)
    output = SingleLabel(Classes(["no", "yes"], own=True))
    seconds = np.array([[0.05], [0.4], [1.0]])
    profile = LatencyProfile([1], seconds, 0 * seconds, 0 * seconds, {hw.policies.Confidence: np.zeros(1)}, [0, 1, 2])

    def traces(units):
        versions = ([student, rounded, exact], [student, exact, exact])
        return [output.trace([each[units] for each in own], exact[units], None, [0.05, 0.4, 1]) for own in versions]

    everyone = traces(slice(None))

    def true_risk(rule):
        return max(float(rule.replay(each)[1].mean()) for each in everyone)

    def numbers(samples):
        return np.array(list(map(int, samples.items)))

    ledger = Ledger(short_hashes([]))
    figures = {}
    for name, count, factor in (("first", rows, 1), ("same_data", rows, 1.5), ("more_data", 3 * rows, 1)):
        limit = RiskLimit(CHANGED, factor * tolerance)
        rest, (held, design) = set_aside(Samples("text", list(map(str, range(count)))), None, limit, seed, None, ledger)
        tuning, _ = split_tuning(rest, tuning_size(len(rest), False), None, ledger)
        ledger = ledger.merged(Ledger(short_hashes(rest.hashes()), tuned_on=short_hashes(tuning.hashes())))
        trace, _ = traces(numbers(tuning))
        shortlist = Search(trace, profile, limit, design.distinct, static=[1, 2]).shortlist([], trace, output)
        candidates = shortlist.sequence(limit, design.distinct)
        boundary = next((risk for each in candidates if (risk := true_risk(each.rule)) > limit.tolerance), None)
        limit = replace(limit, tolerance=0.999 * boundary) if boundary else limit
        served, in_float = traces(numbers(held))
        tallies = {}
        for rule in (each.rule for each in candidates):
            tallies[rule] = Tally(rule.replay(served)[1], torch.ones(len(rule.kept)), 0, rule.replay(in_float)[1])
        hashes = short_hashes(held.hashes()).unique()
        tested = Calibration(tallies=tallies, design=design, loss=CHANGED, metric=ACCURACY, reference=1, hashes=hashes)
        decision = select(candidates, tested, estimated, limit, ledger)
        risk = true_risk(decision.rule) if decision.rule else 0
        figures[f"{name}_at_the_boundary"] = boundary is not None
        figures[f"{name}_broken"] = risk > limit.tolerance
        figures[f"{name}_share_of_tolerance"] = risk / limit.tolerance
        figures[f"{name}_stated_confidence"] = decision.certificate.overall_confidence
        figures[f"{name}_speedup"] = decision.speedup.value
    return figures | {"either_on_the_same_data_broken": figures["first_broken"] or figures["same_data_broken"]}


def means(simulation, runs):
    results = [simulation(seed) for seed in range(runs)]
    return {name: float(np.mean([result[name] for result in results])) for name in results[0]}


if __name__ == "__main__":
    from cases import record

    if sys.argv[1:] == ["plans"]:
        record(
            "plans", "python benchmarks/guarantee.py plans", {"runs": PLAN_RUNS, **means(plans_and_attempts, PLAN_RUNS)}
        )
    elif sys.argv[1:] == ["thresholds"]:
        record("thresholds", "python benchmarks/guarantee.py thresholds", {"runs": RUNS, **means(thresholds, RUNS)})
    else:
        simulations = (repeats, rare_class, partial_labels, kinds_of_output)
        table = {simulation.__name__: {"runs": RUNS, **means(simulation, RUNS)} for simulation in simulations}
        record("guarantee", "python benchmarks/guarantee.py", table)
