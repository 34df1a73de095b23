"""A model as one ONNX file, checked before it is put in place, and certified afresh if it is quantised."""

import random
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import torch

from haltwise.core.staged import take_rows
from haltwise.core.trace import Trace
from haltwise.data.samples import Samples
from haltwise.fitting.quantisation import batches_for_scales, samples_for_scales
from haltwise.fitting.rows import HeldOutRows
from haltwise.fitting.split import draw_units, is_known, learned_hashes
from haltwise.inference.certificate import Json
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.files import replacing
from haltwise.inference.progress import Steps, log
from haltwise.inference.ragged import PerSample
from haltwise.models.feed import collect
from haltwise.plans.fast import FastModel
from haltwise.prediction.exported import beside
from haltwise.runtimes.base import Runner
from haltwise.runtimes.onnx.graph import STEERING
from haltwise.runtimes.onnx.runtime import Onnx, TensorSession
from haltwise.selection.calibration import short_hashes
from haltwise.selection.decision import select
from haltwise.selection.shortlist import Candidate
from haltwise.stopping.rules import Fixed, Rule
from haltwise.tasks.evaluation import warn_of_shares

#: How far a float file's logits may be from PyTorch's, and the share of exits that may differ, as rounding explains.
ROUNDING = 2e-3
BORDERLINE = 0.05


def export_onnx(fitted: FastModel, path: Path, calibration: Samples | None) -> Json:
    """Write `path` and, beside it, the preprocessing. With `calibration` data the file is int8."""
    backbone = fitted.model.backbone
    steps = Steps(2 if calibration is None else 4)
    with replacing(path) as scratch:
        scratch.touch()  # A place that cannot be written is refused before the long work.
        runtime: Onnx = (fitted.rule and fitted.model.int8_for(fitted.kept)) or Onnx(backbone.example)
        if calibration is not None:
            runtime, fitted = _quantised(fitted, calibration, steps)
        steps.begin("writing the ONNX file")
        model, policy = fitted.model.staged(fitted.rule)
        is_int8 = runtime.graph(model).is_int8
        with tempfile.TemporaryDirectory() as folder:  # What lies beside an earlier file stays until this one is sound.
            facts = fitted.file_facts(is_int8, Path(folder))
            runtime.export(scratch, model, policy, fitted.model.optional_inputs(), facts)
            del runtime
            steps.begin("checking it against PyTorch")
            check_file(TensorSession(scratch), is_int8, fitted)
            beside(path).mkdir(exist_ok=True)
            for file in Path(folder).iterdir():
                shutil.copyfile(file, beside(path) / file.name)
    timing = {} if calibration is None else {"calibration_timing": fitted.timing}
    return {"onnx": str(path), "preprocessor": str(beside(path)), "bytes": path.stat().st_size, **facts, **timing}


@torch.no_grad()
def check_file(file: TensorSession, is_int8: bool, fitted: FastModel) -> None:
    """Every exit's logits against PyTorch's, and the file's choice among them against the policy's."""
    model, policy = fitted.model.staged(fitted.rule)
    batch = fitted.model.backbone.synthetic(rows=24)
    steering = [dict.fromkeys(STEERING, torch.tensor(t)) for t in range(model.exits)] if model.exits > 1 else [{}]
    logits = torch.stack([file(batch | each)[0] for each in steering])
    output, exits = file(batch)
    alone, exit_alone = file(take_rows(batch, torch.tensor([1], device=fitted.device)))
    if is_int8:
        # An int8 file is not meant to equal PyTorch, and has its own certificate; rounding also moves its logits more.
        exact = logits
        rounding = 50 * ROUNDING
    else:
        exact = torch.stack(model(batch)).cpu()
        rounding = ROUNDING
    context = policy.first_memory({name: value.cpu() for name, value in batch.items()})
    chosen = Trace(torch.zeros(len(exits), model.exits), list(exact), torch.tensor(model.costs)).replay(policy, context)
    pairs = [(logits, exact), (output, exact[exits, torch.arange(len(exits))]), (alone, exact[exit_alone, 1])]
    size = exact.square().mean().sqrt()  # Of all logits, since a single one may be near zero.
    gap = max(float((found - expected).square().mean().sqrt() / size) for found, expected in pairs)
    if not gap <= rounding or (exits != chosen).double().mean() > BORDERLINE:
        raise HaltwiseError(
            f"The ONNX file does not match PyTorch: logits are {gap:.2%} apart and {int((exits != chosen).sum())} of "
            f"{len(exits)} exits differ. No file was written. Use the torch runtime."
        )


@dataclass(eq=False, kw_only=True)
class _Int8Rows(HeldOutRows):
    """Rules run in int8, and the reference in float."""

    int8: Onnx = field(init=False)

    def logits(self, kept: Sequence[int]) -> list[PerSample]:
        graph = self.int8.graph(self.model.staged(Rule(tuple(kept), Fixed()))[0])
        return collect(TensorSession(graph.unrolled()), self.model.backbone.feed, self.samples, "Running in int8")

    @cached_property
    def reference(self) -> PerSample:
        return self.collect(self.model.cut_at(self.model.reference)[0], "Running the reference")[0]

    def runner(self, rule: Rule) -> Runner:
        return self.int8.runner(*self.model.staged(rule))


def _quantised(fitted: FastModel, data: Samples, steps: Steps) -> tuple[Onnx, FastModel]:
    """Select among the rules that `fit` ranked, now in int8 and still against the float reference.

    That list was fixed before any calibration data were seen, so they may be the same data as then.
    """
    model = fitted.model
    record = fitted.record
    seed = fitted.certificate.seed
    # Scales are learned too, so they come from rows that take no part in the test: old ones if there are any.
    group = model.group_in(data)
    shuffled = data.take(random.Random(seed).sample(range(len(data)), len(data)))
    old_first = (~is_known(shuffled, record.ledger, group)).argsort(stable=True)
    count = samples_for_scales(model.backbone.feed, data)
    scales = shuffled.take(old_first[:count])
    learned = torch.cat([record.ledger.trained_on, short_hashes(learned_hashes(scales, group))])
    log.info("%d rows set the scales, and count as learned from.", len(scales))
    rest = shuffled.take(old_first[count:])
    units = draw_units(rest, replace(record.ledger, trained_on=learned), seed, group)
    held_out = _Int8Rows.of(model, units, record)
    held_out.int8 = Onnx(model.backbone.example, batches_for_scales(model.backbone.feed, scales))

    steps.begin("quantising, and trying the stop rules in int8")
    candidates = _int8_candidates(fitted, held_out.distinct)
    calibration = held_out.calibration(held_out.trace([each.rule for each in candidates]), seed)
    steps.begin("certifying and timing them")
    latency = held_out.latency(record.shortlist.batch_size)
    decision = select(candidates, calibration, latency, record.limit, record.ledger, may_keep=False)
    if decision.rule is None:
        raise HaltwiseError(
            f"No int8 model could be certified, so none was written. {decision.certificate.advice} Or export without "
            "--int8."
        )
    warn_of_shares(decision.exit_shares)
    return held_out.int8, FastModel(model, replace(record, decision=decision, calibration=calibration))


def _int8_candidates(fitted: FastModel, samples: int) -> list[Candidate]:
    """The whole model first, since quantising costs something even with no exit taken.

    Every other fixed exit would take a conversion of its own, so only the fastest that is likely to pass stays.
    """
    limit = fitted.record.limit
    shortlist = fitted.record.shortlist
    sequence = shortlist.sequence(limit, samples)
    likely = [each for each in sequence if each.is_fixed and each.margin(limit, samples) > 0]
    return [shortlist.fixed[-1], *(each for each in sequence if not each.is_fixed or each in likely[-1:])]
