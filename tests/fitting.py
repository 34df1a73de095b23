"""Small problems to fit on."""

import csv
import math
import random
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from torch import nn
from typer.testing import CliRunner

import haltwise as hw
from haltwise.cli.main import app
from haltwise.core.staged import Subset
from haltwise.plans.model import networks
from haltwise.plans.running import open_runtime
from haltwise.selection.decision import estimated, select
from haltwise.selection.speedup import Speedup
from haltwise.stopping.rules import Rule

TOPICS = {"cards": ["card", "pin", "lost"], "loans": ["loan", "rate", "debt"], "NA": ["hello", "thanks", "bye"]}
FILLER = ["my", "the", "is", "a", "please"]
CONVERTS = False


class Parity(nn.Module):
    """Three in four inputs show their class to the cheap first block. The rest need the deep one, which is so much
    slower that exits pay on any machine, however busy.
    """

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(1, 8)
        self.deep = nn.Sequential(*(nn.Linear(a, b) for a, b in [(8, 512), (512, 512), (512, 1)]))

    def forward(self, x):
        # Small weights used many times, so that the time goes with the number of rows.
        ballast = self.deep(self.first(x[:, :1])[:, None].repeat(1, 24, 1)).mean(1)
        score = x[:, :1] + 0.5 * x[:, 1:] + 0 * ballast
        return 10 * torch.cat([-score, score], dim=1)


def parity():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return Parity().eval()


def small(outputs=2):
    """Quick to fit, for tests that need no verdict. With one output or two, it is right on `parity_data`."""
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, outputs)).requires_grad_(False)
    for layer in model:
        nn.init.eye_(layer.weight)
        nn.init.zeros_(layer.bias)
    model[2].weight.copy_(torch.tensor([[4, 2], [-4, -2], [1, -1]])[:outputs].flip(0))
    return model.eval()


def parity_data(samples, seed=0):
    chance = torch.Generator().manual_seed(seed)
    signs = torch.randint(2, (samples, 2), generator=chance) * 2.0 - 1
    plain = torch.rand(samples, generator=chance) < 0.75
    inputs = signs + 0.05 * torch.randn(samples, 2, generator=chance)
    inputs[:, 0] *= plain
    return inputs, (inputs[:, 0] + 0.5 * inputs[:, 1] > 0).long()


def write_arrays(path, samples, change=lambda x, y: (x, y)):
    inputs, labels = change(*(tensor.numpy() for tensor in parity_data(samples)))
    np.savez(path, x=inputs, y=labels)
    return path


def texts(samples, seed=0):
    chance = random.Random(seed)
    labels = [chance.choice(list(TOPICS)) for _ in range(samples)]
    words = [chance.choices(FILLER, k=chance.randint(2, 9)) + chance.choices(TOPICS[label], k=3) for label in labels]
    return [" ".join(chance.sample(row, len(row))) for row in words], labels


def write_texts(path, samples, seed=0):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("text", "category"), *zip(*texts(samples, seed), strict=True)])
    return path


def save_bert(folder, kind=None, **settings):
    import transformers  # It takes seconds, which a subprocess that needs only `parity` is spared.

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *FILLER, *(word for row in TOPICS.values() for word in row)]
    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 64}
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(words), max_position_embeddings=24, **sizes | settings)
    (kind or transformers.BertModel)(config).save_pretrained(folder)
    transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(folder)
    return folder


def write_images(folder, per_class=30):
    chance = np.random.default_rng(0)
    for channel, name in enumerate(["red", "green", "blue"]):
        (folder / name).mkdir(parents=True)
        for index in range(per_class):
            pixels = chance.integers(0, 128, (20, 24, 3), dtype=np.uint8)
            pixels[..., channel] += 100
            Image.fromarray(pixels).save(folder / name / f"{index}.png")
    return folder


@contextmanager
def in_auto(faster=True):
    """Let `fit` choose its runtime as it does for users. Tiny models gain nothing from int8, so it is made `faster`."""
    with (
        patch(f"{__name__}.CONVERTS", True),
        patch("haltwise.fitting.compiling.is_faster", lambda *seconds: faster),
        patch("haltwise.fitting.compiling.NOTICEABLE", math.inf),
        patch("haltwise.fitting.pipeline.torch_competes", lambda job, blocks, seconds: blocks is None),
    ):
        yield


def behind(students, fitted):
    """`fitted` after untrained `students`. Every exit costs a tenth more than the one before it in its model."""
    cascade, _ = networks(fitted.model.backbone, students)
    costs = [(t + 1) / 10 for _, t in cascade.places]
    model = replace(fitted.model, original=cascade, exiting=cascade, costs=costs, reference=cascade.exits - 1)
    return type(fitted)(model, fitted.record)


def with_int8(fitted, models=None):
    """`fitted` as `auto` makes it, with an int8 version of these `models` or of all. It has to be given a rule."""
    from haltwise.runtimes.onnx.graph import Graph

    model = fitted.model
    backbone = model.backbone
    converted = {each: Graph.of(Subset(each, range(each.exits)), backbone.example) for each in model.members}
    quantised = {each: converted[each].quantised([backbone.example]) for each in models or model.members}
    original, exiting = networks(backbone, model.members[:-1], quantised)
    runtime = open_runtime("onnx", backbone, "no", quantised, converted)
    costs = [(t + 1) / 10 for _, t in exiting.places]
    changes = {"costs": costs, "reference": exiting.exits - 1, "quantised": quantised, "auto": True, "served": None}
    return type(fitted)(replace(model, original=original, exiting=exiting, runtime=runtime, **changes), fitted.record)


def to_the_end(model, last):
    """`model` with the exit `last` as its reference, though `fit` may have found an earlier one better."""
    return replace(model, reference=last, costs=[*model.costs, *[1.0] * (last + 1 - len(model.costs))])


def with_rule(fitted, policy, kept=None):
    """`fitted` with a rule of the test's choosing, since tiny models rarely gain from exits by the clock."""
    model = to_the_end(fitted.model, fitted.model.exiting.exits - 1)
    rule = Rule(tuple(kept or range(model.exiting.exits)), policy)
    shares = [1 / len(rule.kept)] * len(rule.kept)
    decision = replace(fitted.record.decision, rule=rule, exit_shares=shares, speedups={rule: Speedup.estimated(1.0)})
    return type(fitted)(model, replace(fitted.record, decision=decision))


def with_exits(fitted, data):
    """`fitted` with a rule of its output's first family, under which about half of `data` leave at the first exit."""
    whole = with_rule(fitted, hw.policies.Fixed()).model
    logits = [with_rule(fitted, hw.policies.Fixed(), [t]).predict(data).output for t in range(whole.reference + 1)]
    family = whole.output.families(whole.output.trace(logits, logits[-1], None, whole.costs))[0]
    quarter = len(family.scores) // 4
    middle = family.scores[:, 0].sort().values[quarter:-quarter]
    widest = int(middle.diff().argmax())
    return with_rule(fitted, family.policy(float(middle[widest : widest + 2].mean())))


def by_estimate(fitted):
    """`fitted`, decided by its rules' costs and not by a timing, whose interval a busy machine widens."""
    record = fitted.record
    candidates = record.shortlist.sequence(record.limit, record.calibration.design.distinct)
    decision = select(candidates, record.calibration, estimated, record.limit, record.ledger)
    return type(fitted)(fitted.model, replace(record, decision=decision))


def fresh(fitted):
    """`fitted` with a ledger and an audit of its own, so that other tests do not see this one's attempts."""
    return type(fitted)(fitted.model, replace(fitted.record, ledger=deepcopy(fitted.record.ledger)))


def assert_same(one, other, atol=1e-4):
    assert torch.equal(one.exit, other.exit)
    torch.testing.assert_close(one.output, other.output, atol=atol, rtol=atol)
    torch.testing.assert_close(one.cost, other.cost)


def haltwise(*args):
    """The command line, in this process."""
    return CliRunner().invoke(app, [str(arg) for arg in args], catch_exceptions=False)
