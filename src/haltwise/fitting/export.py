"""Writing the certified plan as one ONNX file, which is checked before it is put in place."""

import random
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from haltwise.core.staged import Subset, take_rows
from haltwise.core.trace import Trace
from haltwise.data.samples import Samples
from haltwise.fitting.compiling import ROUNDING, batches_for_scales, block_seconds, samples_for_scales
from haltwise.fitting.rows import HeldOutRows
from haltwise.fitting.split import draw_units, is_known, learned_hashes
from haltwise.inference.certificate import Json
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.files import copy_files, flush, replacing
from haltwise.inference.manifest import text_checksums
from haltwise.inference.preprocessing import WORD_MASK
from haltwise.inference.progress import Steps, log
from haltwise.models.inputs import Inputs
from haltwise.plans.fast import FastModel
from haltwise.plans.model import networks
from haltwise.plans.running import open_runtime
from haltwise.prediction.exported import beside
from haltwise.runtimes.onnx.graph import STEERING, Graph
from haltwise.runtimes.onnx.runtime import TensorSession
from haltwise.selection.calibration import short_hashes
from haltwise.selection.shortlist import WORTHWHILE, Candidate
from haltwise.tasks.evaluation import warn_of_shares

#: The share of exits that may differ from PyTorch's, as rounding explains.
BORDERLINE = 0.05


def export_onnx(fitted: FastModel, path: Path, calibration: Samples | None = None) -> Json:
    """Write `path` and, beside it, the preprocessing. Given `calibration` data, it first certifies int8 on those."""
    steps = Steps(2 if calibration is None else 3)
    with replacing(path) as scratch:
        scratch.touch()  # A place that cannot be written is refused before the long work.
        if calibration is not None:
            steps.begin("certifying the plans, with int8 among them")
            fitted = _calibrated(fitted, calibration)
        steps.begin("writing the ONNX file")
        model = fitted.model
        with tempfile.TemporaryDirectory() as folder:  # What lies beside an earlier file stays until this one is sound.
            facts = fitted.file_facts(Path(folder)) | {"preprocessor_files": text_checksums(Path(folder))}
            model.in_onnx(fitted.rule).export(scratch, *model.staged(fitted.rule), model.optional_inputs(), facts)
            steps.begin("checking it against PyTorch")
            check_file(scratch, fitted)
            flush(scratch)
            copy_files(Path(folder), beside(path))
    timing = {} if calibration is None else {"calibration_timing": fitted.timing}
    return {"onnx": str(path), "preprocessor": str(beside(path)), "bytes": path.stat().st_size, **facts, **timing}


@torch.no_grad()
def check_file(path: Path, fitted: FastModel) -> None:
    """Compare a file's logits at every exit with PyTorch's, and its choice among them with the policy's."""
    file = TensorSession(path)
    model, policy = fitted.model.staged(fitted.rule)
    batch = fitted.model.backbone.synthetic(rows=24)
    steering = [dict.fromkeys(STEERING, torch.tensor(t)) for t in range(model.exits)] if model.exits > 1 else [{}]
    logits = torch.stack([file(batch | each)[0] for each in steering])
    output, exits = file(batch)
    alone, exit_alone = file(take_rows(batch, torch.tensor([1], device=fitted.device)))
    if fitted.model.has_int8_stage(fitted.rule):
        # An int8 file is not meant to equal PyTorch, and has its own certificate; rounding also moves its logits more.
        exact = logits
        rounding = 50 * ROUNDING
    else:
        exact = torch.stack(model(batch)).cpu()
        rounding = ROUNDING
    context = policy.first_memory({name: value.cpu() for name, value in batch.items()})
    chosen = Trace(torch.zeros(len(exits), model.exits), list(exact), torch.tensor(model.costs)).replay(policy, context)
    pairs = [(logits, exact), (output, exact[exits, torch.arange(len(exits))]), (alone, exact[exit_alone, 1])]
    if WORD_MASK in batch:  # The file computes no logits for padding.
        words = batch[WORD_MASK].cpu()[..., None]
        pairs = [(a * own, b * own) for (a, b), own in zip(pairs, (words, words, words[1]), strict=True)]
    size = exact.square().mean().sqrt()  # Of all logits, since a single one may be near zero.
    gap = max(float((found - expected).square().mean().sqrt() / size) for found, expected in pairs)
    if not gap <= rounding or (exits != chosen).double().mean() > BORDERLINE:
        raise HaltwiseError(
            f"The ONNX file does not match PyTorch: logits are {gap:.2%} apart and {int((exits != chosen).sum())} of "
            f"{len(exits)} exits differ. No file was written. Use the torch runtime."
        )


def _calibrated(fitted: FastModel, data: Samples) -> FastModel:
    """Certify the plans again on `data`, after quantising the model if `fit` did not."""
    has_int8 = bool(fitted.model.quantised or fitted.model.assembled)
    if not has_int8:
        fitted, data = _quantised(fitted, data)
    model, record = fitted.model, fitted.record
    seed = fitted.certificate.seed
    held_out = HeldOutRows.of(model, draw_units(data, record.ledger, seed, model.group_in(data)), record)
    fitted = FastModel(model, held_out.certify(record.shortlist, record.limit, record.ledger, seed, may_keep=False)[0])
    if fitted.rule is None or not (has_int8 or model.has_int8_stage(fitted.rule)):
        raise HaltwiseError(
            f"No int8 model could be certified, so none was written. {fitted.certificate.advice} Or export without "
            "--int8."
        )
    warn_of_shares(fitted, fitted.record.decision.exit_shares)
    return fitted


def _quantised(fitted: FastModel, data: Samples) -> tuple[FastModel, Samples]:
    """Give each model an int8 version, and move the rules onto those. Also returns the data left to test on."""
    model, record = fitted.model, fitted.record
    backbone = model.backbone
    # Scales are learned too, so they come from rows that take no part in the test: old ones if there are any.
    group = model.group_in(data)
    data = data.take(random.Random(fitted.certificate.seed).sample(range(len(data)), len(data)))
    data = data.take((~is_known(data, record.ledger, group)).argsort(stable=True))
    scales = samples_for_scales(backbone.feed, data)
    log.info("%d rows set the scales, and count as learned from.", len(scales))
    ledger = replace(
        record.ledger, trained_on=torch.cat([record.ledger.trained_on, short_hashes(learned_hashes(scales, group))])
    )

    *students, last = model.members
    counts = {each: each.exits for each in students} | {last: model.own_reference + 1}
    converted = {each: Graph.of(Subset(each, range(count)), backbone.example) for each, count in counts.items()}
    batches = batches_for_scales(backbone.feed, scales)
    quantised = {each: graph.quantised(batches) for each, graph in converted.items()}
    original, exiting = networks(backbone, students, quantised)

    # The tuning rows are gone, so every rule is taken to gain from int8 what the user's model does. That only orders
    # the rules: the clock judges the finalists.
    shares = {False: 1.0, True: _int8_share(converted[last], quantised[last], batches[0])}

    # Each model's exits now come twice. `sources` has the old exit of each new one, and whether it is in int8.
    sources: list[tuple[int, bool]] = []
    for count in counts.values():
        own = range(len(sources) // 2, len(sources) // 2 + count)
        sources += [(exit, is_int8) for is_int8 in (True, False) for exit in own]

    def moved(each: Candidate, is_int8: bool) -> Candidate:
        kept = tuple(sources.index((exit, is_int8)) for exit in each.rule.kept)
        is_static = each.rule.kept == (model.reference,) and backbone.tuned is None
        variance = each.variance or is_int8 * min(other.variance for other in fixed if other.variance)
        rule = replace(each.rule, kept=kept, is_static=is_static)
        return Candidate(rule, shares[is_int8] * each.cost, each.risk, variance)

    fixed = record.shortlist.fixed
    shortlist = replace(
        record.shortlist,
        fixed=[moved(fixed[exit], is_int8) for exit, is_int8 in sources],
        families=[[moved(each, True) for each in family] for family in record.shortlist.families],
        truncation=sources.index((record.shortlist.truncation, False)),
    )
    model = replace(
        model,
        original=original,
        exiting=exiting,
        reference=len(sources) - 1,
        costs=[shares[is_int8] * model.costs[exit] for exit, is_int8 in sources],
        runtime=open_runtime("onnx", backbone, model.precision, quantised, converted),
        quantised=quantised,
        served=None,
    )
    return FastModel(model, replace(record, shortlist=shortlist, ledger=ledger)), data.take(
        range(len(scales), len(data))
    )


def _int8_share(exact: Graph, rounded: Graph, batch: Inputs) -> float:
    """Time int8 as a share of float32. The user has asked for it, so it counts as worthwhile even if it is not."""
    slow, fast = (sum(block_seconds(each, batch)) for each in (exact, rounded))
    return min(fast / slow, WORTHWHILE**-2)
