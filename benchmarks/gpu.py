"""How much of the skipped work a GPU turns into time: python benchmarks/gpu.py [--device cpu --toy]

The models have random weights, so nothing is downloaded and nothing is said about accuracy. Thresholds are set so that
half of the rows leave after a quarter of the blocks, and half of the rest after half of them.
"""

import argparse

import torch
import transformers
from cases import record

import haltwise as hw
from haltwise.core.staged import Subset, take_rows
from haltwise.runtimes.base import Torch
from haltwise.runtimes.timing import benchmark

CLASSES = 100
TOKENS = 128
BATCH_SIZES = (1, 32, 256)
BATCHES = 24
TOY = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "intermediate_size": 16}


def bert(rows, **sizes):
    config = transformers.BertConfig(num_labels=CLASSES, **sizes)
    inputs = {"input_ids": torch.randint(config.vocab_size, (rows, TOKENS))}
    return transformers.BertForSequenceClassification(config), inputs


def vit(rows, **sizes):
    config = transformers.ViTConfig(num_labels=CLASSES, image_size=32 if sizes else 224, **sizes)
    inputs = {"pixel_values": torch.randn(rows, 3, config.image_size, config.image_size)}
    return transformers.ViTForImageClassification(config), inputs


def halving(model, inputs):
    """A policy that stops half of the rows that reach each exit."""
    trace = hw.Trace.record(model, [(inputs, None)], lambda scores, _: scores.sum(1))
    going = torch.ones(len(trace), dtype=torch.bool)
    thresholds = []
    for scores in trace.features[:-1]:
        confidence = scores.float().softmax(1).amax(1)
        thresholds.append(float(confidence[going].median()))
        going &= confidence < thresholds[-1]
    return hw.policies.Confidence(thresholds)


def measure(model, inputs, runtime, batch_sizes):
    """`ideal` is the speed-up if time went as the blocks that were run. `pooled` shares survivors among 8 batches."""
    staged = hw.attach(model, take_rows(inputs, torch.arange(2, device=runtime.device)))
    subset = Subset(staged, [staged.exits // 4 - 1, staged.exits // 2 - 1, staged.exits - 1])
    with runtime.autocast():
        policy = halving(subset, inputs)
    stopping = runtime.runner(subset, policy)
    rows = len(next(iter(inputs.values())))

    def whole(batch):
        with torch.inference_mode(), runtime.autocast():
            return model(**batch)

    def drawn(size, count):
        return [take_rows(inputs, torch.randint(rows, (size,), device=runtime.device)) for _ in range(count)]

    row = {}
    for size in batch_sizes:
        batches = drawn(size, BATCHES * (4 if size == 1 else 1))
        blocks = torch.tensor(subset.kept)[torch.cat([stopping(batch).exit.cpu() for batch in batches])] + 1
        seconds = benchmark({"whole": whole, "stopping": stopping}, batches, runtime.device)
        row[f"reference_ms_{size}"] = 1000 * sum(seconds["whole"]) / len(batches)
        row[f"ideal_{size}"] = staged.exits / float(blocks.float().mean())
        row[f"speedup_{size}"] = sum(seconds["whole"]) / sum(seconds["stopping"])
    size = batch_sizes[1]

    def in_batches(pool):
        return [whole(take_rows(pool, part)) for part in torch.arange(8 * size, device=runtime.device).split(size)]

    contenders = {"whole": in_batches, "pooled": runtime.runner(subset, policy, pooled=size)}
    seconds = benchmark(contenders, drawn(8 * size, BATCHES // 3), runtime.device)
    return row | {f"pooled_{size}": sum(seconds["whole"]) / sum(seconds["pooled"])}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--toy", action="store_true", help="Tiny models, to try the code. Nothing is recorded.")
    options = parser.parse_args()
    sizes, batch_sizes = (TOY, (1, 4)) if options.toy else ({}, BATCH_SIZES)
    table = {}
    for name, build in {"bert-base": bert, "vit-base": vit}.items():
        torch.manual_seed(0)
        model, inputs = build(2 * batch_sizes[-1], **sizes)
        model.eval().to(options.device)
        inputs = {key: value.to(options.device) for key, value in inputs.items()}
        for precision in ("no", "bf16"):
            row = measure(model, inputs, Torch(options.device, precision), batch_sizes)
            table[f"{name}-{'fp32' if precision == 'no' else precision}"] = row
    if options.toy:
        print(table)
    else:
        record("gpu", "make test-gpu", table, options.device)


if __name__ == "__main__":
    main()
