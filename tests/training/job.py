"""Training runs for the tests that need processes of their own: accelerate launch -m training.job FOLDER."""

import multiprocessing
import os
import signal
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from training.toys import Chain, mean_loss, points, weights

import haltwise as hw

# Weight decay would move a parameter that got a zero gradient where it should have got none.
RECIPE = hw.Recipe(steps=12, batch_size=9, lr=0.1, every=4, device="cpu")
RECIPE = replace(RECIPE, optimizer=partial(torch.optim.SGD, momentum=0.9, weight_decay=0.1))


def uneven(data, seed=0, local=False):
    """Exit 0 never gets a gradient, and exit 1 only from rare rows, so often in one process only."""
    model = Chain(seed=seed)

    def loss(batch, progress):
        x, y = batch
        outputs = model(x)
        value = hw.losses.cross_entropy(outputs[2], y)
        rare = x[:, 0] > 1
        return (value + rare * hw.losses.cross_entropy(outputs[1], y) if rare.any() else value).mean()

    hw.train(model, loss, data, replace(RECIPE, local=local), validate=partial(loss, points(seed=5), 0))
    return weights(model)


def shared_runs(seed=0):
    return {
        "tensors": uneven(points(40), seed),
        "generated": uneven(lambda step: (torch.randn(7, 4), torch.randint(2, (7,))), seed),
        "lone rows": uneven([points(1, 3), points(6)], seed),
    }


def noisy(folder, at_step_seven=lambda: None):
    model = Chain(dropout=0.2)

    def loss(batch, progress):
        if progress == 0.5:
            at_step_seven()
        return mean_loss(model)(batch, progress)

    hw.train(model, loss, points(40), RECIPE, folder=folder)
    return weights(model)


def interrupt():
    raise InterruptedError


def killed(folder):
    os.environ["WORLD_SIZE"] = "1"
    noisy(folder, lambda: os.kill(os.getpid(), signal.SIGKILL))


def main(folder):
    rank = int(os.environ["RANK"])
    results = {}
    if rank == 0:
        RECIPE.optimizer(Chain().parameters())  # The first optimiser imports much, which the child then shares.
        child = multiprocessing.get_context("fork").Process(target=killed, args=[folder / "killed"])
        child.start()
        child.join()
        results["exit code"] = torch.tensor(child.exitcode)
    else:
        results["local"] = uneven(points(40), local=True)
    results |= shared_runs(seed=rank)
    own = folder / f"machine-{rank}"  # As on machines that share no disk.
    try:
        noisy(own, interrupt)
    except InterruptedError:
        results |= {"resumed": noisy(own), "unbroken": noisy(None)}
    save_file(results, folder / f"{rank}.safetensors")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
