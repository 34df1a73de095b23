"""Small problems to fit on."""

import csv
import random
from dataclasses import replace

import numpy as np
import torch
import transformers
from PIL import Image
from torch import nn

import haltwise as hw
from haltwise.selection.speedup import Speedup
from haltwise.stopping.rules import Rule, top_probability

TOPICS = {"cards": ["card", "pin", "lost"], "loans": ["loan", "rate", "debt"], "NA": ["hello", "thanks", "bye"]}
FILLER = ["my", "the", "is", "a", "please"]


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


def save_bert(folder, kind=transformers.BertModel, **settings):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *FILLER, *(word for row in TOPICS.values() for word in row)]
    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 64}
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(words), max_position_embeddings=24, **sizes, **settings)
    kind(config).save_pretrained(folder)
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


def with_rule(fitted, policy, kept=None):
    """`fitted` with a rule of the test's choosing, since tiny models rarely gain from exits by the clock."""
    model = replace(fitted.model, reference=fitted.model.exiting.exits - 1)
    rule = Rule(tuple(kept or range(model.exiting.exits)), policy)
    shares = [1 / len(rule.kept)] * len(rule.kept)
    decision = replace(fitted.record.decision, rule=rule, exit_shares=shares, speedups={rule: Speedup.estimated(1.0)})
    return type(fitted)(model, replace(fitted.record, decision=decision))


def with_exits(fitted, data):
    """`fitted` with a confidence rule under which about half of `data` leave at the first exit."""
    first = with_rule(fitted, hw.policies.Fixed(0)).predict(data).output
    top = top_probability(first).sort().values[len(first) // 4 : -len(first) // 4]
    widest = int(top.diff().argmax())
    return with_rule(fitted, hw.policies.Confidence(float(top[widest : widest + 2].mean())))
