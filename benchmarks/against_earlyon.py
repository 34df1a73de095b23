"""haltwise against earlyon, on the demo's CNN and Fashion-MNIST images.

    make .venv-zoo/installed && .venv-zoo/bin/pip install earlyon==0.3.0 fvcore
    .venv-zoo/bin/python benchmarks/against_earlyon.py

Both get the same frozen network, the same images to train, calibrate and test on, and the same tolerance.
"""

import copy
from collections import defaultdict

import torch
import torch.nn.functional as F
from cases import record
from earlyon.core.thresholds import calibrate_thresholds
from earlyon.models import custom_ee
from earlyon.training.two_stage_trainer import stage2_train_exits
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch.utils.data import DataLoader, TensorDataset

import haltwise as hw
from haltwise.models.networks import DemoCNN
from haltwise.papers.experiments import demo
from haltwise.runtimes.timing import benchmark

TOLERANCE = 0.01
BATCH_SIZES = (1, 64)


def read(name):
    images, labels = demo._read(name, None)
    return torch.from_numpy(images)[:, None] / 255, torch.from_numpy(labels).long()


def trained(training):
    """Plainly, as a model that a user brings would be."""
    model = DemoCNN()
    recipe = hw.Recipe(epochs=4, lr=3e-3, schedule=CosineAnnealingLR)
    hw.train(model, lambda batch, _: F.cross_entropy(model(batch[0]), batch[1]), training, recipe)
    return model.eval()


def with_earlyon(model, training, calibration):
    """earlyon with an exit after each early block, its default twenty epochs, and fitted temperatures."""
    blocks = [f"block{depth}" for depth in range(1, 6)]
    wrapped = custom_ee(copy.deepcopy(model), blocks, 10, input_shape=(1, 1, 28, 28))
    stage2_train_exits(wrapped, DataLoader(TensorDataset(*training), 64, shuffle=True), on_epoch_end=lambda _: None)
    loader = DataLoader(TensorDataset(*calibration), 64)
    calibrate_thresholds(wrapped.eval(), loader, TOLERANCE, fit_temperature=True, temperature_loader=loader)
    wrapped.eval()

    def logits(x):
        if len(x) == 1:
            return wrapped(x, mode="inference").prediction
        return wrapped.forward_inference_batched(x).predictions

    return logits


def main():
    torch.manual_seed(0)
    training = read("train")
    calibration = read("calibration")
    images, labels = read("test")
    model = trained(training)
    fast = hw.fit(
        model, training, runtime="torch", calibration=calibration, tolerance=TOLERANCE, batch_size=max(BATCH_SIZES)
    )
    methods = {
        "reference": model,
        "earlyon": with_earlyon(model, training, calibration),
        "haltwise": lambda x: fast(x).output,
    }
    table = defaultdict(dict)
    with torch.no_grad():
        for size in BATCH_SIZES:
            times = benchmark(methods, images.split(size), torch.device("cpu"))
            for name, run in methods.items():
                answers = torch.cat([run(x) for x in images.split(size)]).argmax(1)
                table[name][f"accuracy_{size}"] = 100 * float((answers == labels).double().mean())
                table[name][f"speedup_{size}"] = sum(times["reference"]) / sum(times[name])
    table["haltwise"] |= {"verdict": fast.verdict, "exits": fast.exit_names}
    record("earlyon", "python benchmarks/against_earlyon.py", table)


if __name__ == "__main__":
    main()
