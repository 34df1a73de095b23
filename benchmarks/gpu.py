"""The CUDA runtime against eager float16 and torch.compile: python benchmarks/gpu.py [--device cpu --toy]

Times run from token ids or pixels on the host to logits on the host. The rivals get the same texts sorted by length.
The models have random weights, so nothing is downloaded and nothing is said about accuracy. In a cascade, a student of
six MiniLM layers passes a fifth of the rows on.
"""

import argparse
import json
from copy import deepcopy
from functools import partial

import torch
import transformers
from cases import record

import haltwise as hw
from haltwise.core.staged import Subset
from haltwise.inference.preprocessing import TextPreprocessor
from haltwise.models.cascade import Cascade, Member
from haltwise.models.cut import difference
from haltwise.models.feed import Rows
from haltwise.runtimes.cuda.runtime import Cuda
from haltwise.runtimes.timing import benchmark
from haltwise.students.networks import Encoder

PASSED_ON = 0.2
LARGE = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 4096}
TOY = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
#: Each model's sizes, its texts' mean and greatest length, and the batch sizes.
TEXT_MODELS = {"bert-base": ({}, 45, 128, (1, 32, 2048)), "bert-large": (LARGE, 190, 512, (1, 32, 256))}
#: The speed-ups over eager float16 that the runtime is meant to reach at those batch sizes.
FLOORS = {"bert-base-static": (4, 4, 1.1), "bert-base-cascade": (8, 4, 2), "bert-large-cascade": (10, 3, 3)}


class PassesOn(hw.Policy):
    """Goes by late digits of a logit, which are as good as random, and the same in every pass."""

    def forward(self, t, features, memory):
        return features[:, 0] * 1000 % 1 >= PASSED_ON, None


def texts(lengths):
    real = torch.arange(int(lengths.max())) < lengths[:, None]
    return {"input_ids": torch.randint(1, 1000, real.shape) * real, "attention_mask": real.long()}


def text_batches(mean, longest, size, count):
    """Batches as they arrive, and as many of the same lengths sorted."""
    lengths = torch.distributions.Gamma(4.0, 4 / mean).sample([count * size]).round().clamp(3, longest).long()
    return [list(map(texts, each.split(size))) for each in (lengths, lengths.sort().values)]


def image_batches(side, size, count):
    return [[{"pixel_values": torch.randn(size, 3, side, side)}] * count] * 2


def rivals_of(model, device):
    """Compiling layer by layer takes seconds, where the whole model would take minutes."""
    half = deepcopy(model).half()
    compiled = deepcopy(half)
    torch.compiler.reset()
    for layer in compiled.modules():
        if isinstance(layer, transformers.GradientCheckpointingLayer):
            layer.compile(dynamic=True, backend="inductor" if device.type == "cuda" else "eager")

    @torch.inference_mode()
    def answer(rival, inputs):
        return rival(**{name: value.to(device) for name, value in inputs.items()}).logits.float().cpu()

    return {"eager": partial(answer, half), "compiled": partial(answer, compiled)}


def measure(name, model, student, draw, preprocessor, batch_sizes, device, toy):
    """One row for each plan, with each time in milliseconds and each speed-up over eager float16."""
    model.eval().to(device)
    example = {key: value.to(device) for key, value in draw(3, 1)[0][0].items()}
    reference = hw.attach(model, example)
    runtime = Cuda(example, preprocessor)
    last = Member(reference, [reference.exits - 1])
    plans = {"static": runtime.runner(last, hw.policies.Fixed())}
    if student:
        student = hw.attach(student.eval().to(device), example, 2, blocks=["layers.0"])
        plans["cascade"] = runtime.runner(Subset(Cascade([Member(student, [1]), last]), [0, 1]), PassesOn())
    rivals = rivals_of(model, device)
    with torch.no_grad():
        gap = difference(model(**example).logits.cpu(), plans["static"](example).output)

    table = {f"{name}-{plan}": {"gap": gap} for plan in plans}
    for place, size in enumerate(batch_sizes):
        count = 2 if toy else 40 if size <= 32 else 6
        arriving, in_order = draw(size, count)
        contenders = {key: lambda at, run=run, own=arriving: run(own[at]) for key, run in plans.items()}
        contenders |= {key: lambda at, run=run, own=in_order: run(own[at]) for key, run in rivals.items()}
        seconds = benchmark(contenders, range(count), device)
        ms = {key: 1000 * sum(each) / count for key, each in seconds.items()}
        for plan in plans:
            row = table[f"{name}-{plan}"]
            row |= {f"{key}_ms_{size}": ms[key] for key in rivals}
            row |= {f"ms_{size}": ms[plan], f"speedup_{size}": ms["eager"] / ms[plan]}
            if floors := FLOORS.get(f"{name}-{plan}"):
                row[f"floor_{size}"] = floors[place]
    graphs = runtime.graphs
    facts = {
        "packed": all(each.buckets.packs for each in runtime.models.values()),
        "halved": all(map(runtime.halves, runtime.models)),
        "graphs": len(graphs.replays),
        "eager_stages": len(graphs.failed),
    }
    return {key: row | facts for key, row in table.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--toy", action="store_true", help="Tiny models, to try the code. Nothing is recorded.")
    options = parser.parse_args()
    device, toy = options.device, options.toy
    torch.manual_seed(0)
    table = {}
    for name, (sizes, mean, longest, batch_sizes) in TEXT_MODELS.items():
        if toy:
            sizes, mean, longest, batch_sizes = TOY, 6, 16, (4,)
        model = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes))
        student = Encoder("", 1000, 512, *((16, 2, 16, 2) if toy else (384, 12, 1536, 6)), 1e-12)
        preprocessor = TextPreprocessor(transformers.BertTokenizer(), longest)
        draw = partial(text_batches, mean, longest)
        table |= measure(name, model, student, draw, preprocessor, batch_sizes, device, toy)
    side = 32 if toy else 224
    model = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=side, **TOY if toy else {}))
    batch_sizes = (4,) if toy else (1, 32, 256)
    table |= measure("vit-base", model, None, partial(image_batches, side), Rows(), batch_sizes, device, toy)
    if toy:
        print(json.dumps(table))
    else:
        record("cuda", "make test-gpu", table, device)


if __name__ == "__main__":
    main()
