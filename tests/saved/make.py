"""Save a tiny model of each kind in the present format, with what it answers. Those that exist stay.

PYTHONPATH=tests python tests/saved/make.py
"""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

import fitting
import listing
import nli
import torch
from safetensors.torch import save_file

import haltwise as hw
from haltwise.inference.manifest import FORMAT
from haltwise.models.networks import MnistCnn
from haltwise.papers.denoise.networks import TwoScales
from haltwise.papers.fewshot.backbones import ConvNet
from haltwise.papers.fewshot.maml import Maml
from haltwise.plans.model import networks
from haltwise.selection.shortlist import Candidate
from haltwise.selection.speedup import Speedup
from haltwise.stopping.cost_aware import CostAwareScore
from haltwise.stopping.rules import Rule
from haltwise.storage.folder import LOCK
from haltwise.students.networks import Encoder, NGrams
from haltwise.students.ranking import Overlap, Reranker


def answer(fitted, inputs, full=False, support=None):
    """A few-shot learner's four examples are by default the first of the `inputs`."""
    if fitted.task == "fewshot":
        examples = inputs[:4] if support is None else support
        return fitted.predict(inputs, support=(examples, [0, 0, 1, 1]), full=full)
    return fitted(inputs, full=full) if fitted.task == "denoise" else fitted.predict(inputs, full=full)


def following(fitted, rule):
    shares = [1 / len(rule.kept)] * len(rule.kept)
    decision = replace(fitted.record.decision, rule=rule, exit_shares=shares, speedups={rule: Speedup.estimated(1.0)})
    return type(fitted)(fitted.model, replace(fitted.record, decision=decision))


def exits_by_rule(fitted, inputs):
    return torch.stack([answer(following(fitted, rule), inputs).exit for rule in fitted.record.shortlist.rules[-4:]])


def images(samples):
    return torch.randint(256, (samples, 16, 16), dtype=torch.uint8)


def with_policies(fitted, policies, data):
    """With these on its shortlist, and calibrated on `data`. It still counts one attempt on those."""
    kept = tuple(range(fitted.model.reference + 1))
    family = [Candidate(Rule(kept, policy), 0.5, 0.1, 0.1) for policy in policies]
    shortlist = replace(fitted.record.shortlist, families=[family])
    return hw.calibrate(type(fitted)(fitted.model, replace(fitted.record, shortlist=shortlist)), data)


def with_network(fitted, network, **changes):
    """With a smaller network, which takes less room in the repository."""
    network.eval().requires_grad_(False)
    return type(fitted)(replace(fitted.model, original=network, exiting=network, **changes), fitted.record)


def classifier():
    fitted = hw.fit(MnistCnn("012345", 1, 16, 0.05), (images(90), torch.arange(90) % 6), tolerance=0.5, runtime="torch")
    policies = [hw.policies.Confidence(0.2), hw.policies.Entropy(0.99), hw.policies.Patience(2)]
    policies.append(hw.policies.CostAware(0.5, [1.0] * fitted.model.reference))
    repeats = torch.arange(45) % 30
    return with_policies(fitted, policies, (images(30)[repeats], repeats % 6))


def scorer(label):
    """With a new head, for what `label` makes of an image's brightness."""

    def data(samples):
        brightness = torch.rand(samples)
        return (images(samples) * brightness[:, None, None]).byte(), list(map(label, brightness.tolist()))

    fitted = hw.fit(MnistCnn("012", 1, 16, 0.05), data(90), output="score", tolerance=0.5, runtime="torch")
    return with_policies(fitted, [CostAwareScore(0.5, [1.0] * fitted.model.reference)], data(30))


def tiny_models():
    """Each with inputs for it, and the number of features that a learned policy reads of it."""
    yield "classify", classifier(), images(8), 6
    yield "score", scorer(lambda brightness: 100 + 50 * brightness), images(8), 1
    yield "yes-no", scorer(lambda brightness: "light" if brightness > 0.5 else "dark"), images(8), 1

    student = MnistCnn("01", 1, 16, 0.05)
    logged = hw.fit("logged", (images(90), torch.arange(90) % 6), student=student, tolerance=0.5, runtime="torch")
    yield "deferring", logged, images(8), 6

    matrix = torch.randn(15, 20)
    x = torch.randn(300, 20) * (torch.rand(300, 20) < 0.1)
    for name in ("vamp", "lista"):
        solver = hw.fit(name, {"A": matrix, "x": x}, snr=40, epochs=0.5, steps=6)
        yield name, solver, x[:8] @ matrix.T, solver.model.original.features

    denoiser = hw.fit(TwoScales(4, 3), images(6)[:, None], epochs=0.01)
    yield "denoiser", denoiser, torch.rand(4, 3, 10, 13), denoiser.model.original.features

    learner = hw.fit("fewshot", (images(90), torch.arange(90) % 6), epochs=0.01, steps=2, image_size=16)
    adapter = learner.model.original
    embedder = replace(learner.model.embedder, backbone=ConvNet(1, 2).eval())
    yield "fewshot", with_network(learner, adapter, embedder=embedder), images(8), adapter.features
    maml = Maml(2, 1, 16, 3, 0.1, width=4)
    yield "maml", with_network(learner, maml, embedder=replace(embedder, backbone=None)), images(8), maml.features


def save(folder, fitted, inputs, features):
    last = max(fitted.model.exiting.exits - 1, fitted.model.reference)
    trace = hw.Trace(torch.zeros(9, 2), [torch.randn(9, features)] * 2, torch.ones(2))
    rule = Rule((0, last), hw.policies.LearnedPolicy.for_trace(trace).using("cumulative"))
    fitted = following(type(fitted)(fitting.to_the_end(fitted.model, last), fitted.record), rule)
    fitted.save(folder)
    (folder / LOCK).unlink(missing_ok=True)

    result = answer(fitted, inputs)
    expected = {"inputs": inputs, "output": result.output, "exit": result.exit}
    expected["exits_by_rule"] = exits_by_rule(fitted, inputs)
    if hasattr(result, "score"):
        expected["score"] = result.score
    save_file({key: value.contiguous().clone() for key, value in expected.items()}, folder / "expected.safetensors")


def with_students(fitted, *untrained):
    backbone = fitted.model.backbone
    students = [
        network.with_exits(backbone, fitted.decoder.width).eval().requires_grad_(False) for network in untrained
    ]
    cascade, _ = networks(backbone, students)
    costs = [0.1] * (cascade.exits - backbone.attached.exits) + [
        *fitting.to_the_end(fitted.model, backbone.attached.exits - 1).costs
    ]
    model = replace(fitted.model, original=cascade, exiting=cascade, reference=cascade.exits - 1, costs=costs)
    return type(fitted)(model, fitted.record)


def text_models(scratch):
    """Each with inputs for it."""
    small = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    body = fitting.save_bert(scratch / "body", **small)
    texts = fitting.texts(30, seed=1)[0]
    words = len(listing.WORDS) + 5
    yield (
        "multi-label",
        fitting.with_exits(hw.fit(body, listing.label_sets(120), tolerance=0.5, runtime="torch"), texts),
        texts,
    )

    rows = listing.tagged(90)
    yield "tokens", fitting.with_exits(hw.fit(body, rows, tolerance=0.5, runtime="torch"), rows), rows[:6]

    rows = listing.queries(90, scored=True)
    ranking = hw.fit(listing.save_reranker(scratch / "reranker", **small), rows, tolerance=0.5, runtime="torch")
    yield "ranking", fitting.with_exits(with_students(ranking, Overlap(words, 2, 3)), rows), rows[:6]

    sizes = Encoder("none", words, 24, 8, 2, 8, 1, 1e-6).arguments
    yield "small-reranker", fitting.with_exits(with_students(ranking, Reranker(3, **sizes)), rows), rows[:6]

    asking = {"candidate_labels": ["card", "loan"], "student": "none", "tolerance": 0.5, "runtime": "torch"}
    fitted = with_students(hw.fit(nli.save_nli(scratch / "nli"), fitting.texts(90)[0], **asking), NGrams(words, 1))
    yield "zero-shot", fitting.with_exits(fitted, texts), texts

    fitted = hw.fit(body, fitting.texts(120), tolerance=0.5, runtime="onnx", int8=False)
    fitted = with_students(fitted, NGrams(words, 1), Encoder("none", words, 24, 8, 2, 8, 2, 1e-6))
    fitted = fitting.with_int8(fitted, fitted.model.members[1:])
    # The n-grams, the encoder in int8, the reference in int8, and the reference.
    yield "students-int8", fitting.with_rule(fitted, hw.policies.Confidence(0.999), [0, 2, 6, 8]), texts


def save_with_texts(folder, fitted, inputs):
    backbone = fitted.model.backbone
    backbone.source = replace(backbone.source, name="tiny-bert")  # Not the path of this machine.
    if backbone.source.zero_shot:
        backbone.source = replace(backbone.source, nli=replace(backbone.source.nli, name="tiny-nli"))
    fitted.save(folder, self_contained=True)
    (folder / LOCK).unlink(missing_ok=True)
    result = fitted.predict(inputs)
    expected = {"inputs": inputs, "output": listing.flat(result.output).tolist(), "exit": result.exit.tolist()}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    torch.manual_seed(0)
    present = Path(__file__).with_name(f"format-{FORMAT}")
    with tempfile.TemporaryDirectory() as scratch:
        for models, write in ((text_models(Path(scratch)), save_with_texts), (tiny_models(), save)):
            for name, *made in models:
                if not (present / name).exists():
                    write(present / name, *made)
