"""haltwise against earlyon, on one ResNet-18 and the flower photos.

    make .venv-zoo/installed && .venv-zoo/bin/pip install earlyon==0.3.0
    .venv-zoo/bin/python benchmarks/against_earlyon.py --data DIR

Both get the same frozen network, the same photos to train, calibrate and test on, and the same tolerance.
"""

import argparse
import copy
from pathlib import Path
from statistics import median

import timm
import torch
import torch.nn.functional as F
from cases import DATA_HELP, record, splits
from earlyon.core.thresholds import calibrate_thresholds
from earlyon.models import custom_ee
from earlyon.training.two_stage_trainer import stage2_train_exits
from torch.utils.data import DataLoader, TensorDataset

import haltwise as hw
from haltwise.data.reading import read_samples
from haltwise.deploy.timing import race
from haltwise.tasks.classify.encoders import Pixels

SIDE, TOLERANCE, BATCH_SIZES = 128, 0.02, (1, 64)


def photos(folder):
    samples = read_samples(folder, labels="required")
    encoder = Pixels(SIDE, SIDE, mean=timm.data.IMAGENET_DEFAULT_MEAN, std=timm.data.IMAGENET_DEFAULT_STD)
    [(_, images)] = encoder.batches(samples.items, len(samples))
    names, order = sorted(set(samples.labels)), torch.randperm(len(samples), generator=torch.Generator().manual_seed(0))
    return images[order], torch.tensor([names.index(label) for label in samples.labels])[order]


def classifier(images, labels):
    """A pretrained ResNet-18 whose last layer is a logistic regression fitted on the flowers."""
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=5).eval()
    with torch.no_grad():
        features = torch.cat([model.forward_head(model.forward_features(x), pre_logits=True) for x in images.split(64)])
    solver = torch.optim.LBFGS(model.fc.parameters(), max_iter=200, line_search_fn="strong_wolfe")

    def loss():
        solver.zero_grad()
        value = F.cross_entropy(model.fc(features), labels) + 1e-3 * model.fc.weight.square().sum()
        value.backward()
        return value

    solver.step(loss)
    return model


def rival(model, training, calibration):
    """earlyon with an exit after each of the first three stages, and its default twenty epochs and temperatures."""
    wrapped = custom_ee(model, ["layer1", "layer2", "layer3"], 5, input_shape=(1, 3, SIDE, SIDE))
    stage2_train_exits(wrapped, DataLoader(TensorDataset(*training), 32, shuffle=True), on_epoch_end=lambda _: None)
    loader = DataLoader(TensorDataset(*calibration), 64)
    calibrate_thresholds(wrapped.eval(), loader, TOLERANCE, fit_temperature=True, temperature_loader=loader)
    wrapped.eval()
    return lambda x: (
        wrapped(x, mode="inference").prediction if len(x) == 1 else wrapped.forward_inference_batched(x).predictions
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help=DATA_HELP)
    parser.add_argument("--work", type=Path, default=Path("build/speed"))
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    paths = splits("flowers", options.data, options.work)
    (images, labels), (test, truth) = photos(paths["train"]), photos(paths["test"])
    training, calibration = (images[500:], labels[500:]), (images[:500], labels[:500])
    model = classifier(*training)

    field = {"reference": model}
    for seed in range(options.seeds):
        torch.manual_seed(seed)
        fast = hw.fit(model, training, calibration=calibration, tolerance=TOLERANCE, seed=seed)
        field[f"haltwise-{seed}"] = lambda x, fast=fast: fast(x).output
        field[f"earlyon-{seed}"] = rival(copy.deepcopy(model), training, calibration)

    table = {name: {} for name in field}
    with torch.no_grad():
        for size in BATCH_SIZES:
            times = race(field, test.split(size), torch.device("cpu"))
            for name, run in field.items():
                answers = torch.cat([run(x) for x in test.split(size)]).argmax(1)
                table[name][f"accuracy_{size}"] = 100 * float((answers == truth).double().mean())
                table[name][f"speedup_{size}"] = sum(times["reference"]) / sum(times[name])
    for tool in ("haltwise", "earlyon"):
        rows = [table[f"{tool}-{seed}"] for seed in range(options.seeds)]
        table[f"{tool}-median"] = {column: median(row[column] for row in rows) for column in rows[0]}
    record("earlyon", f"python benchmarks/against_earlyon.py --data DIR --seeds {options.seeds}", table)


if __name__ == "__main__":
    main()
