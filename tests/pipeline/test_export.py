import errno
import json
import shutil

import fitting
import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from torch import nn

import haltwise as hw
from haltwise.fitting.export import check_file
from haltwise.runtimes.onnx.runtime import Onnx

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")
TEXTS = fitting.texts(60, seed=1)[0]


def test_a_stock_session_needs_only_the_files_written(text_model, tmp_path):
    text_model.save(tmp_path / "run")
    assert (
        "checked against PyTorch"
        in fitting.haltwise("export", tmp_path / "run", "--onnx", tmp_path / "fast.onnx").stdout
    )

    session = onnxruntime.InferenceSession(tmp_path / "fast.onnx")
    tokens = transformers.AutoTokenizer.from_pretrained(tmp_path / "fast.preprocessor")(TEXTS, padding=True)
    output, exits = session.run(["output", "exit"], {name: np.array(value) for name, value in tokens.items()})
    metadata = session.get_modelmeta().custom_metadata_map
    expected = text_model.predict(TEXTS)
    assert [json.loads(metadata["classes"])[index] for index in output.argmax(1)] == expected.label
    assert exits.tolist() == expected.exit.tolist()
    assert len(set(exits)) > 1
    assert json.loads(metadata["certificate"])["samples"] == text_model.certificate.samples


def test_fitting_for_onnx_is_remembered_and_the_runtime_changes_no_exit(tmp_path):
    inputs, labels = fitting.parity_data(150)
    fitted = hw.fit(fitting.small(), (inputs, labels), tolerance=0.2, blocks=["0"], runtime="onnx")
    fitted.save(tmp_path)
    in_torch = hw.load(tmp_path, fitting.small(), runtime="torch")
    assert in_torch.model.runtime.name == "torch"
    in_torch = fitting.with_exits(in_torch, inputs)
    served = fitting.with_rule(hw.load(tmp_path, fitting.small()), in_torch.rule.policy)
    assert len(served(inputs).exit.unique()) == 2
    for full in (False, True):
        fitting.assert_same(served.predict(inputs, full=full), in_torch.predict(inputs, full=full), atol=1e-3)
    [timing] = hw.evaluate(served, inputs, batch_size=8)["timing"]
    assert timing["runtime"] == "onnx"
    assert timing["speedup"] == pytest.approx(timing["reference_mean_ms"] / timing["mean_ms"])


def test_an_int8_file_is_certified_itself_and_never_on_training_rows(parity_model, tmp_path):
    fitted = fitting.fresh(parity_model)
    trained_on = fitting.parity_data(250)
    fresh = fitting.parity_data(500, seed=5)
    both = tuple(torch.cat(pair) for pair in zip(trained_on, fresh, strict=True))
    certificate = hw.export(fitted, tmp_path / "int8.onnx", int8=True, calibration=both)["certificate"]
    assert (certificate["certified"], certificate["samples"]) == (True, 500)
    output, exits = onnxruntime.InferenceSession(tmp_path / "int8.onnx").run(None, {"x": fresh[0].numpy()})
    assert certificate["risk"] == pytest.approx((output.argmax(1) != fresh[1].numpy()).mean())
    assert set(exits) == {0, 1}
    with pytest.raises(hw.HaltwiseError, match=r"Too few samples to certify on: .* 0 of the 186"):
        hw.export(fitted, tmp_path / "other.onnx", int8=True, calibration=trained_on)


def test_the_command_records_an_int8_attempt_even_if_it_fails(parity_model, tmp_path):
    fitting.fresh(parity_model).save(tmp_path / "run")
    fitting.write_arrays(tmp_path / "few.npz", 350)
    options = ["--model", "fitting:parity", "--int8", "--calibration", tmp_path / "few.npz"]
    fitting.haltwise("export", tmp_path / "run", "--onnx", tmp_path / "int8.onnx", *options)
    attempts = hw.load(tmp_path / "run", fitting.parity()).record.ledger.attempts
    assert len(attempts) == len(parity_model.record.ledger.attempts) + 1


def test_an_int8_file_that_cannot_be_certified_is_not_written(parity_model, tmp_path):
    with pytest.raises(hw.HaltwiseError, match="No int8 model could be certified"):
        hw.export(
            fitting.fresh(parity_model), tmp_path / "int8.onnx", int8=True, calibration=fitting.parity_data(100, seed=5)
        )
    with pytest.raises(hw.HaltwiseError, match="--int8 and --calibration"):
        hw.export(parity_model, tmp_path / "int8.onnx", int8=True)
    assert not list(tmp_path.iterdir())


def test_the_check_catches_a_file_with_other_exits(parity_model, tmp_path):
    runtime = Onnx(parity_model.model.backbone.example)
    staged, _ = parity_model.model.staged(parity_model.rule)
    runtime.export(tmp_path / "wrong.onnx", staged, hw.policies.Fixed(1), [], {})
    with pytest.raises(hw.HaltwiseError, match="does not match PyTorch"):
        check_file(tmp_path / "wrong.onnx", fitting.with_rule(parity_model, hw.policies.Fixed(0)))


def test_an_operator_that_onnx_lacks_is_named_and_the_earlier_file_stays(tmp_path):
    class Bessel(nn.Module):
        def forward(self, x):
            return torch.special.bessel_j0(x)

    model = nn.Sequential(nn.Linear(2, 8), Bessel(), nn.Linear(8, 8), nn.Linear(8, 2))
    (tmp_path / "model.onnx").write_text("earlier")
    with pytest.raises(hw.HaltwiseError, match="bessel_j0"):
        hw.export(hw.fit(model, fitting.parity_data(100)), tmp_path / "model.onnx")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"model.onnx": "earlier"}


def test_a_file_takes_only_the_folder_that_it_was_exported_with(text_model, tmp_path):
    hw.export(text_model, tmp_path / "fast.onnx")
    expected = hw.load(tmp_path / "fast.onnx").predict(TEXTS).label
    file = tmp_path / "fast.preprocessor" / "tokenizer.json"
    file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    (file.parent / "notes.txt").touch()
    assert hw.load(tmp_path / "fast.onnx").predict(TEXTS).label == expected
    tokenizer = json.loads(file.read_bytes())
    words = tokenizer["model"]["vocab"]
    words["card"], words["loan"] = words["loan"], words["card"]
    file.write_text(json.dumps(tokenizer))
    with pytest.raises(hw.HaltwiseError, match=r"another or no tokenizer\.json"):
        hw.load(tmp_path / "fast.onnx")


@pytest.mark.parametrize("room", [0, 1, 2])
def test_a_disk_that_fills_leaves_the_earlier_export_whole(text_model, tmp_path, monkeypatch, room):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    (tmp_path / "fast.preprocessor").mkdir()
    for name in ("onnx", "preprocessor/tokenizer.json", "preprocessor/preprocessing.json"):
        (tmp_path / f"fast.{name}").write_text("earlier")
    earlier = contents()
    copies = [shutil.copyfile] * room

    def copy_until_full(source, target):
        if copies:
            return copies.pop()(source, target)
        target.write_bytes(source.read_bytes()[:5])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(shutil, "copyfile", copy_until_full)
    with pytest.raises(hw.HaltwiseError, match="No space left on device"):
        hw.export(text_model, tmp_path / "fast.onnx")
    assert contents() == earlier
