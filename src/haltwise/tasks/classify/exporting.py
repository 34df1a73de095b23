"""A classifier as one ONNX file, checked before it is put in place, and certified afresh if it is quantised."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from onnx import helper
from torch import Tensor

from haltwise.core.staged import take_rows
from haltwise.core.trace import Trace
from haltwise.data.samples import Samples
from haltwise.deploy.plan import shares_of
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.files import replacing
from haltwise.inference.progress import log
from haltwise.models.backbone import synthetic
from haltwise.models.feed import collect
from haltwise.models.inputs import Inputs
from haltwise.runtimes.onnx.runtime import Onnx, TensorSession
from haltwise.selection.bounds import Budget
from haltwise.stopping.rules import Fixed, Rule
from haltwise.tasks.classify.classifier import Classifier
from haltwise.tasks.classify.splitting import MIN_CALIBRATION, held_out
from haltwise.tasks.classify.tracing import trace_against

SAMPLES_FOR_SCALES = 64
#: How far a float file's scores may be from PyTorch's, and the share of exits that may differ, as rounding explains.
ROUNDING, BORDERLINE = 2e-3, 0.05


def export_classifier(classifier: Classifier, path: Path, calibration: Samples | None) -> dict[str, Any]:
    """Write `path` and, beside it, the preprocessing. With `calibration` data the file is int8."""
    with replacing(path) as scratch:
        scratch.touch()  # A place that cannot be written is refused before the long work.
        runtime = Onnx(classifier.probe)
        if calibration is not None:
            runtime, classifier = _quantised(classifier, calibration)
        encoder, file = classifier.feed.preprocessor, runtime.file(*classifier.adaptive())
        facts = {
            "classes": list(classifier.classes.names),
            "exits": classifier.exit_names,
            "certificate": asdict(classifier.certificate),
            "precision": "float32" if calibration is None else "int8",
            "preprocessing": {"kind": encoder.kind, **encoder.settings()},
        }
        helper.set_model_props(file, {name: json.dumps(value) for name, value in facts.items()})
        scratch.write_bytes(file.SerializeToString())
        _check(TensorSession(scratch), runtime, classifier)

        beside = path.with_suffix(".preprocessor")
        beside.mkdir(exist_ok=True)
        encoder.write(beside)
        (beside / "preprocessing.json").write_text(json.dumps(facts["preprocessing"], indent=2) + "\n")
    return {"onnx": str(path), "preprocessor": str(beside), "bytes": path.stat().st_size, **facts}


def _quantised(classifier: Classifier, data: Samples) -> tuple[Onnx, Classifier]:
    """Walk the stop rules that `fit` ranked, now on int8 scores, and keep the fastest that passes against the float
    reference. That list was fixed before any calibration data were seen, so they may be the same data as then.
    """
    data, trained_on = held_out(data, classifier.plan.ledger, classifier.certificate.seed, classifier.group)
    # Scales are learned too, so they come from rows that take no part in the test: old ones if there are any.
    order = (~trained_on).argsort(stable=True)
    scales, unseen = (
        data.take(order[:SAMPLES_FOR_SCALES]),
        data.take(order[max(SAMPLES_FOR_SCALES, int(trained_on.sum())) :]),
    )
    if trained_on.any():
        log.info("Left out %d calibration samples that the heads were trained on.", trained_on.sum())
    if len(unseen) < MIN_CALIBRATION:
        raise HaltwiseError(
            f"Too few samples to certify on: {len(unseen)} of the {len(data)} remain after leaving out those that were "
            "trained on or set the scales. Pass data that fit did not train on."
        )
    feed, plan, old = classifier.feed, classifier.plan, classifier.certificate
    runtime = Onnx(classifier.probe, [inputs for _, inputs in feed.batches(scales, 16)])
    reference = classifier.predict(unseen, full=True).output
    labels = None if unseen.labels is None else classifier.classes.indices(unseen.labels)

    def following(rule: Rule) -> Classifier:
        return replace(classifier.following(rule), runtime=runtime)

    @cache
    def trace(kept: tuple[int, ...]) -> Trace:
        session = TensorSession(runtime.graph(following(Rule(kept, Fixed())).adaptive()[0]).unrolled())
        return trace_against(reference, collect(session, feed, unseen, "Calibrating"), labels, plan.costs)

    def losses(rules: Sequence[Rule]) -> Iterator[Tensor]:
        return (trace(rule.kept).loss_at(trace(rule.kept).replay(rule.policy)) for rule in rules)

    # Quantising costs something even with no exit taken, so the whole model is a candidate too.
    budget = Budget.of(old.loss, old.tolerance, old.confidence)
    ladder = [candidate.rule for candidate in plan.shortlist.ladder(budget, len(unseen))]
    safest = ladder[0].kept if ladder and ladder[0].kept[-1] == plan.reference else (plan.reference,)
    rules = [Rule(safest, Fixed()), *ladder]
    passed, advice = budget.test(losses(rules), len(unseen), old.seed)
    if not passed:
        raise HaltwiseError(
            f"No int8 model could be certified, so none was written. {advice} Or export without --int8."
        )
    rule = rules[len(passed) - 1]
    shares_of(trace(rule.kept).replay(rule.policy).bincount(minlength=len(rule.kept)))
    caveats = plan.ledger.caveats_of(keys := unseen.hashes())
    certificate = replace(budget.certificate(passed[-1], len(unseen), old.seed), caveats=caveats)
    certificate = plan.ledger.counted(certificate, plan.ledger.place_of(keys, caveats), torch.from_numpy(passed[-1]))
    return runtime, replace(following(rule), plan=replace(plan, rule=rule, certificate=certificate))


@torch.no_grad()
def _check(file: TensorSession, runtime: Onnx, classifier: Classifier) -> None:
    """Every exit's scores against PyTorch's, and the file's choice among them against the policy's."""
    model, policy = classifier.adaptive()
    unrolled = TensorSession(runtime.graph(model).unrolled())
    batch: Inputs = synthetic(classifier.exiting, classifier.probe, rows=24)
    scores, (output, exits) = torch.stack(unrolled(batch)), file(batch)
    # An int8 file is not meant to equal PyTorch, and has its own certificate; rounding also moves its scores more.
    exact, rounding = (scores, 50 * ROUNDING) if runtime.calibration else (torch.stack(model(batch)), ROUNDING)
    chosen = Trace(torch.zeros(scores.shape[1::-1]), list(exact), torch.tensor(model.costs)).replay(policy)
    alone = file(take_rows(batch, torch.tensor([1])))
    pairs = [(scores, exact), (output, exact[exits, torch.arange(len(exits))]), (alone[0], exact[alone[1], 1])]
    gap = max(float((found - expected).norm() / expected.norm()) for found, expected in pairs)
    if not gap <= rounding or (exits != chosen).double().mean() > BORDERLINE:
        raise HaltwiseError(
            f"The ONNX file does not match PyTorch: scores are {gap:.2%} apart and {int((exits != chosen).sum())} of "
            f"{len(exits)} exits differ. No file was written. Use the torch runtime."
        )
