"""haltwise against earlyon, on a small CNN for Fashion-MNIST and a ResNet-18 for flower photos.

    make .venv-zoo/installed && .venv-zoo/bin/pip install earlyon==0.3.0
    .venv-zoo/bin/python benchmarks/against_earlyon.py --data DIR

Both get the same frozen network, the same images to train, calibrate and test on, and the same tolerance.
"""

import argparse
import copy
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import timm
import torch
import torch.nn.functional as F
from cases import DATA_HELP, record, splits
from earlyon.core.thresholds import calibrate_thresholds
from earlyon.models import custom_ee
from earlyon.training.two_stage_trainer import stage2_train_exits
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch.utils.data import DataLoader, TensorDataset

import haltwise as hw
from haltwise.data.reading import read_samples
from haltwise.deploy.timing import race
from haltwise.pipeline import demo
from haltwise.tasks.classify.encoders import Pixels
from haltwise.tasks.classify.networks import DemoCNN

SIDE, BATCH_SIZES = 128, (1, 64)


class Case(NamedTuple):
    model: torch.nn.Module
    #: Where earlyon is told to put its exits. haltwise finds its own.
    layers: list[str]
    tolerance: float
    training: tuple
    calibration: tuple
    test: tuple


def fashion(options):
    """The demo's CNN and images, but trained plainly, as a model that a user brings would be."""
    arrays = (demo._read(name, None) for name in ("train", "calibration", "test"))
    training, *others = ((torch.from_numpy(x)[:, None] / 255, torch.from_numpy(y).long()) for x, y in arrays)
    torch.manual_seed(0)
    model, recipe = DemoCNN(), hw.Recipe(epochs=6, lr=3e-3, schedule=CosineAnnealingLR)
    hw.train(model, lambda batch, _: F.cross_entropy(model(batch[0]), batch[1]), training, recipe)
    return Case(model.eval(), [f"block{depth}" for depth in range(1, 6)], 0.01, training, *others)


def flowers(options):
    paths = splits("flowers", options.data, options.work)
    images, labels = photos(paths["train"])
    training, calibration = (images[500:], labels[500:]), (images[:500], labels[:500])
    return Case(
        classifier(*training), ["layer1", "layer2", "layer3"], 0.02, training, calibration, photos(paths["test"])
    )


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


def rival(case):
    """earlyon with its default twenty epochs, and fitted temperatures."""
    images, labels = case.training
    wrapped = custom_ee(copy.deepcopy(case.model), case.layers, int(labels.max()) + 1, input_shape=images[:1].shape)
    stage2_train_exits(
        wrapped, DataLoader(TensorDataset(images, labels), 32, shuffle=True), on_epoch_end=lambda _: None
    )
    loader = DataLoader(TensorDataset(*case.calibration), 64)
    calibrate_thresholds(wrapped.eval(), loader, case.tolerance, fit_temperature=True, temperature_loader=loader)
    wrapped.eval()
    return lambda x: (
        wrapped(x, mode="inference").prediction if len(x) == 1 else wrapped.forward_inference_batched(x).predictions
    )


def compare(case):
    torch.manual_seed(0)
    field, table = {"reference": case.model, "earlyon": rival(case)}, defaultdict(dict)
    images, labels = case.test
    for size in BATCH_SIZES:
        # haltwise is told the batch size at which it will serve. earlyon has no such setting.
        fast = hw.fit(
            case.model, case.training, calibration=case.calibration, tolerance=case.tolerance, batch_size=size
        )
        field["haltwise"], table["haltwise"][f"verdict_{size}"] = lambda x, fast=fast: fast(x).output, fast.verdict
        with torch.no_grad():
            times = race(field, images.split(size), torch.device("cpu"))
            for name, run in field.items():
                answers = torch.cat([run(x) for x in images.split(size)]).argmax(1)
                table[name][f"accuracy_{size}"] = 100 * float((answers == labels).double().mean())
                table[name][f"speedup_{size}"] = sum(times["reference"]) / sum(times[name])
    return table


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help=DATA_HELP)
    parser.add_argument("--work", type=Path, default=Path("build/speed"))
    options, table = parser.parse_args(), {}
    for make in (fashion, flowers):
        table |= {f"{make.__name__}-{name}": row for name, row in compare(make(options)).items()}
        record("earlyon", "python benchmarks/against_earlyon.py --data DIR", table)


if __name__ == "__main__":
    main()
