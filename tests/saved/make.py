"""Save a tiny model of each task in the present format, with what it answers. Run it once for each new format.

PYTHONPATH=tests python tests/saved/make.py
"""

from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file

import haltwise as hw
from haltwise.core.processes import Processes
from haltwise.deploy.choosing import certify, gather
from haltwise.deploy.folder import FORMAT, LOCK
from haltwise.models.networks import MnistCnn
from haltwise.selection.shortlist import Candidate
from haltwise.stopping.rules import Rule
from haltwise.tasks.denoise.networks import TwoScales
from haltwise.tasks.denoise.options import Options
from haltwise.tasks.denoise.patches import Examples
from haltwise.tasks.denoise.recipe import draft_denoiser
from haltwise.tasks.fewshot.backbones import ConvNet
from haltwise.tasks.fewshot.maml import Maml


def answer(fitted, inputs):
    if fitted.task == "fewshot":
        return fitted.predict(inputs, support=(inputs[:4], [0, 0, 1, 1]))
    return fitted(inputs) if fitted.task == "denoise" else fitted.predict(inputs)


def exits_by_rule(fitted, inputs):
    return torch.stack([answer(fitted.following(rule), inputs).exit for rule in fitted.plan.shortlist.rules[-4:]])


def with_every_policy(classifier):
    """With one of each kind on its shortlist, certified on new data."""
    policies = [hw.policies.Confidence(0.2), hw.policies.Entropy(0.99), hw.policies.Patience(2)]
    kept = tuple(range(classifier.exiting.exits))
    policies.append(hw.policies.CostAware(0.5, [1.0] * kept[-1]))
    family = [Candidate(Rule(kept, policy), 0.5, 0.1, 0.1) for policy in policies]
    plan = replace(classifier.plan, shortlist=replace(classifier.plan.shortlist, families=[family]))
    data = torch.randint(256, (30, 16, 16), dtype=torch.uint8), torch.arange(30) % 6
    evidence = hw.calibrate(replace(classifier, plan=plan), data).plan.evidence
    return replace(classifier, plan=replace(plan, evidence=evidence))


def tiny_models():
    """Each with inputs for it, and the number of features that its policy reads."""
    pixels, labels = torch.randint(256, (90, 16, 16), dtype=torch.uint8), torch.arange(90) % 6
    yield "classify", hw.fit(MnistCnn("012345", 1, 16, 0.05), (pixels, labels), tolerance=0.5), pixels[:8], 6
    matrix, x = torch.randn(15, 20), torch.randn(300, 20) * (torch.rand(300, 20) < 0.1)
    for name in ("vamp", "lista"):
        solver = hw.fit(name, {"A": matrix, "x": x}, snr=40, epochs=0.5, steps=6)
        yield name, solver, x[:8] @ matrix.T, solver.original.features
    trial = draft_denoiser(TwoScales(4, 3), 0.01, Examples(pixels[:6]), None, Options(epochs=0.01), Processes.join())
    denoiser = certify(gather(trial)[0], Options().budget(), trial)
    yield "denoiser", denoiser, torch.rand(4, 3, 10, 13), denoiser.original.features
    learner = hw.fit("fewshot", (pixels, labels), epochs=0.01, steps=2, image_size=16)
    embedder = replace(learner.embedder, backbone=ConvNet(1, 2).eval())
    yield "fewshot", replace(learner, embedder=embedder), pixels[:8], learner.original.features
    maml = Maml(2, 1, 16, 3, 0.1, width=4).requires_grad_(False)
    yield (
        "maml",
        replace(learner, original=maml, exiting=maml, embedder=replace(embedder, backbone=None)),
        pixels[:8],
        maml.features,
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    for name, fitted, inputs, features in tiny_models():
        last = fitted.exiting.exits - 1
        trace = hw.Trace(torch.zeros(9, 2), [torch.randn(9, features)] * 2, torch.ones(2))
        rule = Rule((0, last), hw.policies.LearnedPolicy.for_trace(trace).using("cumulative"))
        plan = replace(fitted.plan, rule=rule, reference=last, exit_shares=[0.5, 0.5])
        fitted, folder = replace(fitted, plan=plan), Path(__file__).with_name(f"format-{FORMAT}") / name
        fitted = with_every_policy(fitted) if name == "classify" else fitted
        fitted.save(folder)
        (folder / LOCK).unlink(missing_ok=True)
        result = answer(fitted, inputs)
        expected = {"inputs": inputs, "output": result.output, "exit": result.exit}
        expected["exits_by_rule"] = exits_by_rule(fitted, inputs)
        save_file({key: value.contiguous().clone() for key, value in expected.items()}, folder / "expected.safetensors")
