"""`fit`, for a model that the user brings."""

import pickle
from copy import deepcopy

import fitting
import numpy as np
import pytest
import torch
import transformers
import zoo
from fitting import assert_same
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import haltwise as hw
from haltwise.cli import summary
from haltwise.core.staged import take_rows
from haltwise.fitting import heads

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning", "ignore:The PyTorch API of nested tensors")


@torch.no_grad()
def lopsided_bert():
    """Its answer is its first token: plain to see in the tokens 1 and 2, and too faint for an exit in 3 and 4.

    The layers change nothing, and the second does a thousand times the arithmetic of the first.
    """
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=64, **sizes))
    layers = model.bert.encoder.layer
    layers[1].intermediate.dense = nn.Linear(8, 16384)
    layers[1].output.dense = nn.Linear(16384, 8)
    for layer in layers:
        for parameter in (*layer.attention.output.dense.parameters(), *layer.output.dense.parameters()):
            parameter.zero_()
    embeddings = model.bert.embeddings
    embeddings.position_embeddings.weight.zero_()
    embeddings.token_type_embeddings.weight.zero_()
    words = embeddings.word_embeddings.weight
    words[1:5] = torch.eye(8)[2]
    words[1:5, 0] = torch.tensor([1, -1, 1e-4, -1e-4])
    nn.init.eye_(model.bert.pooler.dense.weight)
    model.classifier.weight.copy_(5 * torch.eye(2, 8))
    return model.eval()


def test_exits_pay_by_the_clock_on_a_transformer_whose_deep_layer_is_slow():
    def data(samples):
        labels = torch.randint(2, (samples,))
        is_faint = torch.rand(samples) < 0.15
        ids = torch.randint(5, 64, (samples, 8))
        ids[:, 0] = 1 + labels + 2 * is_faint
        return {"input_ids": ids}, labels

    torch.manual_seed(0)
    options = {"tolerance": 0.02, "batch_size": 16, "blocks": ["bert.encoder.layer.0"]}
    fitted = hw.fit(lopsided_bert(), data(250), calibration=data(400), **options)
    assert (fitted.verdict, fitted.certificate.certified) == ("exits", True)
    assert "p50_ms" in fitted.timing


def test_without_labels_changed_answers_are_certified(tmp_path):
    with pytest.warns(hw.HaltwiseWarning, match="If the model was trained on those"):
        fitted = hw.fit(fitting.parity(), fitting.parity_data(380)[0], tolerance=0.04, blocks=["first"])
    fitted = fitting.by_estimate(fitted)
    assert (fitted.certificate.certified, fitted.certificate.loss) == (True, "share of changed answers")
    assert len(fitted.certificate.caveats) == 1
    inputs, answers = fitting.parity_data(1000, seed=2)
    assert (fitted(inputs).output.argmax(1) != answers).float().mean() <= 0.04

    # Changed answers then count against it, even where they happen to be the right ones.
    hasty = fitting.with_rule(fitted, hw.policies.Fixed(0))
    labels = hasty(inputs[:200]).output.argmax(1)
    doubts = hw.evaluate(hasty, (inputs[:200], labels))["doubts"]
    changed = (labels != answers[:200]).double().mean()
    assert f"These 200 samples lose {changed:.2%}, over the tolerance of 4%." in doubts


def many_rows(name, rows=60):
    model, inputs = zoo.build(name)
    data = take_rows(inputs, torch.arange(rows) % zoo.ROWS)
    for value in torch.utils._pytree.tree_leaves(data):
        if value.is_floating_point():
            value += torch.randn_like(value)
        elif value.max() > 1:
            value.copy_(torch.randint_like(value, 1, zoo.VOCABULARY) * (value > 0))
    return model, data, torch.arange(rows) % zoo.CLASSES


def call(fitted, inputs):
    if isinstance(inputs, dict):
        return fitted(**inputs)
    return fitted(*inputs) if isinstance(inputs, tuple) else fitted(inputs)


@pytest.mark.parametrize("name", zoo.BUILDERS)
def test_fitting_leaves_the_model_alone_and_reloading_changes_nothing(name, tmp_path, monkeypatch):
    monkeypatch.setattr(heads, "MAX_EPOCHS", 6)  # These labels are noise, from which there is nothing to learn.
    model, inputs, labels = many_rows(name)
    before = deepcopy(model.train().state_dict())
    fitted = fitting.with_exits(hw.fit(model, (inputs, labels), tolerance=0.05, batch_size=1), (inputs, None))
    assert all(module.training for module in model.modules())
    assert all(weight.requires_grad for weight in model.parameters())
    assert all(torch.equal(value, before[key]) for key, value in pickle.loads(pickle.dumps(model)).state_dict().items())

    fitted.save(tmp_path)
    loaded = hw.load(tmp_path, model=model)
    result = call(fitted, inputs)
    assert len(result.exit.unique()) > 1
    assert_same(call(loaded, inputs), result)
    assert_same(loaded.predict((inputs, None), batch_size=4), result)
    assert loaded.certificate == fitted.certificate


def test_a_folder_of_images_with_a_hugging_face_model(tmp_path):
    torch.manual_seed(0)
    config = transformers.Dinov2Config(**zoo.LAYERS | {"num_hidden_layers": 2}, image_size=32, patch_size=4)
    transformers.Dinov2Model(config).save_pretrained(tmp_path / "model")
    processor = transformers.BitImageProcessor(size={"shortest_edge": 36}, crop_size={"height": 32, "width": 32})
    processor.save_pretrained(tmp_path / "model")
    photos = fitting.write_images(tmp_path / "photos")
    hw.fit(tmp_path / "model", photos, tolerance=0.2, image_size=16).save(tmp_path / "run")
    loaded = hw.load(tmp_path / "run")
    assert loaded.model.backbone.example["pixel_values"].shape[2:] == (16, 16)
    assert loaded.predict([photos / "red/0.png", photos / "blue/0.png"]).label == ["red", "blue"]


def test_a_folder_of_images_with_the_user_s_own_model(tmp_path):
    photos = fitting.write_images(tmp_path)
    fitted = hw.fit(zoo.build("cnn")[0], photos, tolerance=0.2, image_size=16)
    assert not fitted.model.output.own  # Three outputs and three folders, but the model knows nothing of them.
    assert fitted.predict(photos / "green").label == ["green"] * 30
    with Image.open(photos / "red/0.png") as photo:
        for one in (photo, np.array(photo), [str(photos / "red/0.png")]):
            assert fitted.predict(one).label == ["red"]


def test_a_model_from_a_zoo_by_name(tmp_path):
    pytest.importorskip("timm", reason="run by `make test-zoo`")
    pytest.importorskip("torchvision", reason="run by `make test-zoo`")
    photos = fitting.write_images(tmp_path / "photos")
    hw.fit("timm:resnet18.a1_in1k", photos, tolerance=0.2, image_size=32, out=tmp_path / "run")
    assert hw.load(tmp_path / "run").predict(photos / "red").label == ["red"] * 30
    for wrong in ("timm:resnet81", "torchvision:resnet81"):
        with pytest.raises(hw.HaltwiseError, match="Did you mean"):
            hw.fit(wrong, photos)


def test_a_half_precision_checkpoint_that_pads_on_the_left_answers_alike_in_any_batch(bert, tmp_path):
    transformers.AutoModel.from_pretrained(bert).half().save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(bert, padding_side="left").save_pretrained(tmp_path)
    fitted = hw.fit(tmp_path, fitting.texts(300), tolerance=0.1)
    texts, labels = fitting.texts(20, seed=1)
    together = fitted.predict(texts)
    torch.testing.assert_close(together.output, fitted.predict(texts, batch_size=1).output, atol=1e-3, rtol=1e-3)
    assert np.mean(np.array(together.label) == labels) >= 0.8


def test_a_dataset_and_a_loader():
    data = TensorDataset(*fitting.parity_data(90))
    unseen = DataLoader(TensorDataset(*fitting.parity_data(30, seed=1)), batch_size=7, shuffle=True)
    fitted = hw.fit(fitting.small(), DataLoader(data, batch_size=7, shuffle=True), tolerance=0.2)
    assert fitted.certificate.samples == 30
    assert hw.fit(fitting.small(), data, calibration=unseen, tolerance=0.2).certificate.samples == 30


def test_features_in_shards_train_heads_as_good(monkeypatch, tmp_path):
    monkeypatch.setattr(heads, "SHARD_BYTES", 50 * 8 * 4)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    inputs, labels = fitting.parity_data(300)
    fitted = fitting.with_rule(hw.fit(fitting.parity(), (inputs, labels), blocks=["first"]), hw.policies.Fixed(0))
    plain = inputs[:, 0] != 0
    assert torch.equal(fitted(inputs[plain]).output.argmax(1), labels[plain])
    assert not list(tmp_path.glob("haltwise-*"))


def test_an_earlier_exit_that_is_clearly_better_is_the_reference(tmp_path):
    class Forgetful(nn.Sequential):
        def forward(self, x):
            return self[2](self[1](self[0](x)) * 0)

    torch.manual_seed(0)
    inputs, labels = fitting.parity_data(300)
    model = Forgetful(nn.Linear(2, 8), nn.Linear(8, 8), nn.Linear(8, 5))
    fitted = hw.fit(model, (inputs, ["ab"[label] for label in labels]), tolerance=0.1, out=tmp_path)
    assert fitted.model.reference < fitted.model.exiting.exits - 1
    told = f"A new head after {fitted.model.exit_name(fitted.model.reference)}, which beat the full depth"
    assert told in (tmp_path / "report.html").read_text()
    assert told in summary.of_fit(hw.load(tmp_path, model=model), None)["shortened"]
    answers = torch.tensor(["ab".index(label) for label in fitted.predict(inputs, full=True).label])
    assert (answers == labels).float().mean() > 0.95


@pytest.mark.parametrize("method", ["joint", "oracle"])
def test_fine_tuning_is_certified_against_the_model_that_was_given(method, tmp_path):
    model = fitting.small()
    inputs, labels = fitting.parity_data(300)
    options = {"blocks": ["0"], "tolerance": 0.2, "epochs": 1, "learning_rate": 1e-3}
    fitted = hw.fit(model, (inputs, labels), train=method, out=tmp_path, **options)
    assert not torch.equal(fitted.model.exiting.model[0].weight, model[0].weight)
    assert torch.equal(fitted.model.original.model[0].weight, model[0].weight)
    assert not (tmp_path / ".haltwise-training").exists()

    fitted = hw.calibrate(fitted, budget=0.99, out=tmp_path)
    assert fitted.certificate.certified
    loaded = hw.load(tmp_path, model=model)
    assert_same(loaded(inputs), fitted(inputs))
    assert (loaded(inputs).output.argmax(1) == labels).float().mean() >= 1 - fitted.certificate.tolerance
    torch.testing.assert_close(loaded.predict(inputs, full=True).output, model(inputs))


def test_autocast_is_part_of_what_is_saved(tmp_path):
    inputs, labels = fitting.parity_data(90)
    fitted = hw.fit(fitting.small(), (inputs, labels), tolerance=0.2, precision="bf16", out=tmp_path)
    result = hw.load(tmp_path, model=fitting.small())(inputs)
    assert result.output.dtype == torch.bfloat16
    assert torch.equal(result.output, fitted(inputs).output)


def test_a_model_that_ends_in_a_softmax_keeps_its_confidence(tmp_path):
    model = nn.Sequential(fitting.small(), nn.Softmax(1))
    inputs, labels = fitting.parity_data(100)
    hw.fit(model, (inputs, labels), blocks=["0.0"]).save(tmp_path)
    full = hw.load(tmp_path, model).predict(inputs / 20, full=True)
    torch.testing.assert_close(full.confidence, model(inputs / 20).amax(1))


def test_a_model_that_answers_otherwise_once_it_is_opened_again_stops_the_fit(tmp_path):
    class Moody(nn.Sequential):
        """It changes once it has been saved, and only on real inputs: no other is exactly zero."""

        def forward(self, x):
            is_saved = any(tmp_path.rglob("*.safetensors"))
            return super().forward(x + 5 * is_saved * (x == 0))

    with pytest.raises(hw.HaltwiseError, match="answers otherwise once it is opened again"):
        hw.fit(Moody(*fitting.small()), fitting.parity_data(90), out=tmp_path)


def test_a_single_logit_without_labels_is_a_score():
    inputs, _ = fitting.parity_data(90)
    fitted = hw.fit(fitting.small(1), inputs, blocks=["0"])
    assert fitted.certificate.loss == "absolute difference, as a share of the range"
    torch.testing.assert_close(fitted.predict(inputs, full=True).score, fitting.small(1)(inputs)[:, 0])


class Ending(nn.Sequential):
    def __init__(self, finish):
        super().__init__(*fitting.small())
        self.finish = finish

    def forward(self, x):
        return self.finish(super().forward(x))


@pytest.mark.parametrize(
    ("finish", "message"),
    [
        (lambda x: (x + 9).sigmoid(), "multi-label"),
        (lambda x: x.sum(), "one row per sample"),
        (lambda x: {"embedding": 2 * x, "classes": x}, "Name that one 'logits'"),
        (lambda x: x.softmax(0), "differently alone and in a batch"),
    ],
)
def test_an_output_that_cannot_be_certified_is_refused_by_name(finish, message):
    with pytest.raises(hw.HaltwiseError, match=message):
        hw.fit(Ending(finish), fitting.parity_data(100)[0])


def test_a_single_logit_without_its_axis_is_a_score():
    model = Ending(lambda x: x[:, :1].squeeze())
    inputs = fitting.parity_data(100)[0]
    result = hw.fit(model, inputs).predict(inputs[:5], full=True)
    torch.testing.assert_close(result.score, model(inputs[:5]).detach())


@pytest.mark.parametrize("outputs", [2, 3])
def test_negative_labels_are_refused(outputs):
    inputs, labels = fitting.parity_data(100)
    labels[::10] = -1
    with pytest.raises(hw.HaltwiseError, match="the negative label -1"):
        hw.fit(fitting.small(outputs), (inputs, labels))


def test_calibration_data_of_another_shape_are_refused():
    with pytest.raises(hw.HaltwiseError, match=r"failed on input \(8, 2\).*fitted on inputs like input \(3, 8\)"):
        hw.fit(zoo.build("mlp")[0], many_rows("mlp")[1:], calibration=fitting.parity_data(100))


def test_options_of_fine_tuning_are_refused_without_it():
    with pytest.raises(hw.HaltwiseError, match="--train joint"):
        hw.fit(fitting.small(), fitting.parity_data(200), epochs=3)


def test_a_fit_that_is_short_of_time_certifies_on_the_rows_that_it_traced():
    data, calibration = fitting.parity_data(100), fitting.parity_data(300, seed=1)
    fitted = hw.fit(fitting.small(), data, calibration=calibration, tolerance=0.2, time_limit=1e-9)
    design = fitted.record.calibration.design
    assert design.distinct < 300
    assert {len(tally.losses) for tally in fitted.record.calibration.tallies.values()} == {design.distinct}
