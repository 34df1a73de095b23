import os
import pickle
import tarfile
from dataclasses import replace

import numpy as np
import pytest
import torch
from photos import drawings, write_classes

from haltwise import HaltwiseError
from haltwise.papers.experiments import fewshot, fewshot_shots, saving
from haltwise.papers.experiments.fewshot_settings import SETTINGS, read_pools
from haltwise.papers.experiments.reproduce import reproduce

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("protocol", [2, 5])
def test_mini_imagenet_is_read_from_its_archive_without_running_code(tmp_path, protocol):
    def pack(content):
        with tarfile.open(tmp_path / "mini-imagenet.tar.gz", "w:gz") as archive:
            for split in ("train", "val", "test"):
                file = tmp_path / f"mini-imagenet-cache-{split}.pkl"
                file.write_bytes(pickle.dumps(content, protocol))
                archive.add(file, file.name)

    images = np.random.default_rng(0).integers(0, 256, (75, 84, 84, 3), np.uint8)
    pack({"image_data": images, "class_dict": {f"n0{k}": list(range(15 * k, 15 * k + 15)) for k in range(5)}})
    pools = read_pools(SETTINGS["mini"], tmp_path)
    assert np.array_equal(255 - pools[2].items.permute(0, 2, 3, 1), images)
    pack({"image_data": Trap(tmp_path / "ran")})
    with pytest.raises(HaltwiseError, match="code is never run"):
        read_pools(SETTINGS["mini"], tmp_path)
    assert not (tmp_path / "ran").exists()


def test_fewshot_has_its_rows_and_settings(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    table = reproduce("fewshot", "smoke", out=tmp_path)["table"]
    for row in ("maml", "maml-stop", "maml-stop-fixed", "prototypes", "fewshot-stop"):
        assert list(table[row])[:3] == ["accuracy", "interval", "steps"]
    assert table["fewshot-stop"]["accuracy"] > 50
    assert table["maml-stop"]["steps"] == table["maml-stop-equal-cost"]["steps"]
    with pytest.raises(HaltwiseError, match="Did you mean 'mini'"):
        reproduce("fewshot", "smoke", out=tmp_path, setting="mimi")

    # The published recipe, at a tiny size, on Omniglot's layout.
    monkeypatch.setitem(fewshot.PRESETS, "paper", replace(fewshot.PRESETS["smoke"], warm=0))
    for name, characters in (("images_background", range(50)), ("images_evaluation", range(50, 85))):
        write_classes(tmp_path / name / "alphabet", drawings(characters, 2))
    result = reproduce("fewshot", "paper", tmp_path, tmp_path, "omniglot-5way-1shot")
    assert result["table"]["maml-stop (published)"] == {"accuracy": 99.62}
    assert (tmp_path / "fewshot-omniglot-5way-1shot.png").exists()


@pytest.mark.parametrize(("one_shot", "steps", "lead"), [([0.4, 0.5, 0.6], 2, 10), ([0.6, 0.5, 0.4], 3, 0)])
def test_the_shots_tell_when_to_stop_only_if_few_of_them_overfit(monkeypatch, one_shot, steps, lead):
    monkeypatch.setattr(saving, "RESAMPLES", 20)
    shots = torch.tensor([1, 5]).repeat(20)
    errors = torch.tensor([one_shot, [0.5, 0.3, 0.1]]).repeat(20, 1)
    fixed = saving.Account(errors, shots[:, None] * torch.arange(1.0, 4))
    table = fewshot_shots.rows(fixed, shots, fixed, shots)
    assert table["by-shots"] == table["hindsight"]
    assert (table["by-shots"]["steps"], table["by-shots"]["over_best_depth"]) == (steps, lead)
    assert table["by-shots"]["saving"] == (18 / 16 if lead else 1)
    assert (table["shots-1"]["overfit"], table["shots-5"]["overfit"]) == (2 * lead, 0)


def test_accuracy_is_plotted_for_each_number_of_shots(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(saving, "RESAMPLES", 20)
    table = reproduce("fewshot-shots", "smoke", out=tmp_path)["table"]
    curves = [row for name, row in table.items() if name.startswith("shots-")]
    assert min(row["10"] for row in curves) <= table["fixed-10"]["accuracy"] <= max(row["10"] for row in curves)
    assert table["hindsight"]["accuracy"] >= table["by-shots-hindsight"]["accuracy"]
    assert (tmp_path / "fewshot-shots.png").read_bytes().startswith(b"\x89PNG")
