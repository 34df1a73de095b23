import json
import random
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, MultiStepLR, ReduceLROnPlateau
from torch.utils.data import DataLoader, Dataset
from training.toys import Chain, mean_loss, points, weights

import haltwise as hw

SHORT = hw.Recipe(steps=12, batch_size=10, lr=0.02, every=4, device="cpu")


class Jittered(Dataset):
    """Augments with all three global generators."""

    x, y = points(50)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + 0.1 * (torch.randn(4) + random.random() + np.random.rand()), self.y[index]  # noqa: NPY002


def fresh(step):
    x = torch.randn(10, 4)
    return x, (x[:, 0] > 0).long()


DATA = {
    "tensors": lambda: points(55),
    "dataset": Jittered,
    "loader": lambda: DataLoader(Jittered(), 8, shuffle=True, generator=torch.Generator().manual_seed(1)),
    "workers": lambda: DataLoader(Jittered(), 8, shuffle=True, num_workers=2),
    "list": lambda: [points(10, seed) for seed in range(3)],
    "function": lambda: fresh,
    "generator": lambda: map(fresh, range(100)),
}


def test_takes_the_steps_of_a_plain_loop():
    ours = Chain()
    plain = Chain()
    batches = DATA["list"]()
    history = hw.train(ours, mean_loss(ours), batches, replace(SHORT, schedule=CosineAnnealingLR, clip=0.5))
    optimizer = torch.optim.Adam(plain.parameters(), 0.02)
    values = []
    scheduler = CosineAnnealingLR(optimizer, 12)
    for batch in batches * 4:
        optimizer.zero_grad()
        values.append(mean_loss(plain)(batch, 0))
        values[-1].backward()
        size = torch.cat([p.grad.flatten() for p in plain.heads[0].parameters()]).square().mean().sqrt().item()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
    assert torch.equal(weights(ours), weights(plain))
    assert history[-1]["loss"] == pytest.approx(torch.stack(values[-4:]).mean().item())
    assert history[-1]["gradient/heads.0"] == pytest.approx(size)


def test_an_epoch_shows_every_row_once_in_a_new_order():
    model = nn.Linear(1, 1)
    seen = []
    progresses = []

    def loss(batch, progress):
        seen.extend(batch[0].tolist())
        progresses.append(progress)
        return model.weight.sum()

    hw.train(model, loss, (torch.arange(18),), hw.Recipe(epochs=2, batch_size=10))
    assert sorted(seen[:18]) == sorted(seen[18:]) == list(range(18))
    assert seen[:18] != seen[18:]
    assert progresses == [0, 0.25, 0.5, 0.75]


def two_optimizers(named, lr):
    matrices, rest = ([p for _, p in named if (p.ndim == 2) == wanted] for wanted in (True, False))
    return torch.optim.Muon(matrices, lr), torch.optim.AdamW(rest, lr)


@pytest.mark.parametrize(
    ("data", "changes"),
    [
        *((name, {"schedule": CosineAnnealingLR}) for name in DATA),
        ("tensors", {"optimizer": two_optimizers, "schedule": lambda optimizer, steps: MultiStepLR(optimizer, [6])}),
        ("tensors", {"precision": "fp16", "optimizer": partial(torch.optim.SGD, momentum=0.9)}),
        ("tensors", {"schedule": lambda optimizer, steps: ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)}),
    ],
)
def test_an_interrupted_run_resumes_exactly(tmp_path, data, changes):
    def attempt(folder, stop_at=1.0):
        model = Chain(dropout=0.2)

        def loss(batch, progress):
            if progress >= stop_at:
                raise KeyboardInterrupt
            return mean_loss(model)(batch, progress)

        validate = partial(mean_loss(model), points(seed=9), 0)
        history = hw.train(model, loss, DATA[data](), replace(SHORT, **changes), validate=validate, folder=folder)
        return history, weights(model).tolist(), (folder / "log.jsonl").read_text()

    with pytest.raises(KeyboardInterrupt):
        attempt(tmp_path / "broken", stop_at=0.5)
    unbroken = attempt(tmp_path / "whole")
    assert attempt(tmp_path / "broken") == unbroken
    assert attempt(tmp_path / "whole", stop_at=0) == unbroken  # A finished run takes no more steps.


def test_the_best_weights_are_kept():
    model = Chain()
    scores = iter([2.0, 1.0, float("nan")])
    seen = []

    def validate():
        assert not model.training
        seen.append(weights(model))
        return {"error": next(scores), "other": -len(seen)}

    history = hw.train(model, mean_loss(model), points(), SHORT, validate=validate)
    assert torch.equal(weights(model), seen[1])
    assert history[1]["validation/error"] == 1


@pytest.mark.parametrize(
    ("poison", "message"),
    [
        (lambda loss: loss * torch.inf, "loss is inf at step 8"),
        (lambda loss: (loss * 0).sqrt(), "weights are not finite after step 8"),
    ],
)
def test_divergence_stops_and_leaves_the_last_good_checkpoint(tmp_path, poison, message):
    model = Chain()
    healthy = Chain()

    def loss(batch, progress):
        value = mean_loss(model)(batch, progress)
        return poison(value) if progress >= 7 / 12 else value

    with pytest.raises(hw.HaltwiseError, match=f"{message}.*from step 4"):
        hw.train(model, loss, points(), SHORT, folder=tmp_path)
    hw.train(model, mean_loss(model), points(), SHORT, folder=tmp_path)
    hw.train(healthy, mean_loss(healthy), points(), SHORT)
    assert torch.equal(weights(model), weights(healthy))


def test_one_run_leaves_nothing_behind_for_the_next():
    model = Chain().eval()
    dtypes = []

    def loss(batch, progress):
        dtypes.append(model(batch[0])[0].dtype)
        return mean_loss(model)(batch, progress)

    before = torch.get_rng_state(), random.getstate()
    for precision in ("bf16", "no", "fp16"):
        hw.train(model, loss, points(), hw.Recipe(steps=1, precision=precision, device="cpu"))
    assert dtypes == [torch.bfloat16, torch.float32, torch.float16]
    assert torch.equal(torch.get_rng_state(), before[0])
    assert random.getstate() == before[1]
    assert not model.training


def test_both_logs_hold_the_history(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    model = Chain()
    history = hw.train(model, mean_loss(model), points(), replace(SHORT, tensorboard=True), folder=tmp_path)
    assert [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()] == history
    scalars = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("gradient/blocks.0.0")
    assert {s.step: s.value for s in scalars} == pytest.approx({r["step"]: r["gradient/blocks.0.0"] for r in history})


def test_a_foreign_or_damaged_checkpoint_is_refused(tmp_path):
    model = Chain()
    smaller = Chain(exits=2)
    hw.train(model, mean_loss(model), points(), SHORT, folder=tmp_path)
    with pytest.raises(hw.HaltwiseError, match="its seed is 0, and this run's is 1"):
        hw.train(model, mean_loss(model), points(), replace(SHORT, seed=1), folder=tmp_path)
    with pytest.raises(hw.HaltwiseError, match=r"shape of blocks\.2"):
        hw.train(smaller, mean_loss(smaller), points(), SHORT, folder=tmp_path)
    (tmp_path / "checkpoint.safetensors").write_bytes(b"cut short")
    with pytest.raises(hw.HaltwiseError, match="Delete the file"):
        hw.train(model, mean_loss(model), points(), SHORT, folder=tmp_path)


@pytest.mark.parametrize(
    ("data", "changes", "message"),
    [
        (points(), {"epochs": 1}, "either steps or epochs"),
        (points(), {"batch_size": 0}, "positive whole number"),
        (points(), {"optimizer": torch.optim.SGD(Chain().parameters())}, "finished object"),
        (points(), {"device": "abacus"}, "device 'abacus'"),
        (points(), {"precision": "fp4"}, "precision among"),
        (points(), {"tensorboard": True}, "needs a folder"),
        (fresh, {"steps": None, "epochs": 1}, "data with a length"),
        (points(0), {}, "empty"),
        ((torch.ones(2), torch.ones(3)), {}, r"\[2, 3\] rows"),
        (torch.ones(3), {}, "got a Tensor"),
        (iter([points()]), {}, "ran out after 1"),
    ],
)
def test_mistakes_in_data_and_recipe_are_named(data, changes, message):
    model = Chain()
    with pytest.raises(hw.HaltwiseError, match=message):
        hw.train(model, mean_loss(model), data, replace(SHORT, **changes))


@pytest.mark.parametrize(("value", "message"), [(torch.ones(2), "one number"), (torch.ones(()), "no trainable")])
def test_mistakes_in_the_loss_are_named(value, message):
    with pytest.raises(hw.HaltwiseError, match=message):
        hw.train(Chain(), lambda batch, progress: value, points(), SHORT)


def test_training_stops_once_validation_stops_improving():
    model = torch.nn.Linear(1, 1)
    scores = iter([3.0, 1.0, 2.0, 1.0, 0.0])
    recipe = hw.Recipe(steps=10, every=1, patience=2)
    reports = hw.train(
        model, lambda batch, _: model(batch).sum(), lambda step: torch.ones(2, 1), recipe, validate=scores.__next__
    )
    assert [report["step"] for report in reports] == [1, 2, 3, 4]


@pytest.mark.parametrize(("share_of_a_step", "steps_run"), [(0.001, 100), (0.1, 11), (1, 2)])
def test_a_pace_fits_the_whole_schedule_into_the_time(share_of_a_step, steps_run):
    model = torch.nn.Linear(2, 1)
    seen = []

    def loss(batch, progress):
        seen.append(progress)
        return model(batch[0]).square().mean()

    recipe = hw.Recipe(steps=100, lr=1.0, schedule=torch.optim.lr_scheduler.CosineAnnealingLR)
    history = hw.train(model, loss, (torch.randn(8, 2),), recipe, pace=lambda: len(seen) * share_of_a_step)
    assert len(seen) == steps_run
    assert history[-1]["step"] == 100
    assert history[-1]["lr"] < 1e-3
