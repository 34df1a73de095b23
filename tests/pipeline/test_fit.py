import pickle
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import fitting
import numpy as np
import pytest
import torch
import transformers
import zoo
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import haltwise as hw
from haltwise.core.staged import take_rows
from haltwise.tasks.classify import features

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning", "ignore:The PyTorch API of nested tensors")


def test_easy_rows_leave_early_and_the_tolerance_holds(parity_model):
    inputs, labels = fitting.parity_data(1000, seed=2)
    result, certificate = parity_model(inputs), parity_model.certificate
    assert parity_model.verdict == "exits"
    assert (certificate.certified, certificate.samples, certificate.loss) == (True, 400, "accuracy drop")
    assert certificate.risk <= certificate.tolerance == 0.02
    assert certificate.caveats == ()
    assert (result.exit[inputs[:, 0] != 0] == 0).float().mean() > 0.8
    assert (result.output.argmax(1) == labels).float().mean() >= 0.98
    assert set(result.cost[result.exit == 1].tolist()) == {1}
    assert (result.cost[result.exit == 0] < 1).all()


def test_full_is_the_original_model(parity_model):
    inputs, _ = fitting.parity_data(50, seed=2)
    full = parity_model.predict(inputs, full=True)
    torch.testing.assert_close(full.output, zoo.call(fitting.parity(), inputs))
    assert set(full.exit.tolist()) == {1}


def test_evaluate_reports_what_predict_gives(parity_model):
    inputs, labels = fitting.parity_data(100, seed=2)
    report, result = hw.evaluate(parity_model, (inputs, labels), batch_size=[1, 32]), parity_model.predict(inputs)
    accuracy = (torch.tensor(result.label) == labels).double().mean().item()
    assert (report["samples"], report["verdict"]) == (100, "exits")
    assert report["quality"]["adaptive"] == pytest.approx(accuracy)
    assert report["quality"]["reference"] == 1
    assert report["quality"]["changed"] == pytest.approx(1 - accuracy)
    assert report["exit_shares"] == pytest.approx((result.exit.bincount() / 100).tolist())
    assert [(row["runtime"], row["batch_size"]) for row in report["timing"]] == [("torch", 1), ("torch", 32)]
    for row in report["timing"]:
        assert row["ceiling"] >= row["speedup"] > 0
        assert row["p95_ms"] >= row["p50_ms"] > 0
        assert row["truncated_speedup"] == 1


@pytest.mark.parametrize(("hard", "message"), [(True, "No input left early"), (False, "Every input left early")])
def test_exits_that_make_no_choice_get_a_warning(parity_model, hard, message):
    inputs, _ = fitting.parity_data(100, seed=2)
    with pytest.warns(hw.HaltwiseWarning, match=message):
        hw.evaluate(parity_model, inputs[parity_model(inputs).exit == hard])


def test_without_labels_changed_answers_are_certified():
    with pytest.warns(hw.HaltwiseWarning, match="If the model was trained on those"):
        fitted = hw.fit(fitting.parity(), fitting.parity_data(900)[0], tolerance=0.03, blocks=["first"])
    assert (fitted.certificate.certified, fitted.certificate.loss) == (True, "share of changed answers")
    assert len(fitted.certificate.caveats) == 1
    inputs, answers = fitting.parity_data(1000, seed=2)
    assert (fitted(inputs).output.argmax(1) != answers).float().mean() <= 0.03


def test_when_truncating_is_as_good_the_model_is_cut():
    inputs, labels = fitting.parity_data(1200)
    plain = inputs[:, 0] != 0
    with pytest.warns(hw.HaltwiseWarning, match="Every input leaves after first"):
        fitted = hw.fit(fitting.parity(), (inputs[plain], labels[plain]), tolerance=0.03, blocks=["first"])
    assert (fitted.verdict, fitted.exit_names, fitted.certificate.certified) == ("truncate", ["first"], True)
    assert fitted.predict(inputs[:3], full=True).exit.tolist() == [1, 1, 1]


def test_too_little_to_certify_keeps_the_reference_and_says_what_would_do():
    inputs, labels = fitting.parity_data(150)
    with pytest.warns(hw.HaltwiseWarning, match="reference model is kept"):
        fitted = hw.fit(fitting.parity(), (inputs, labels), blocks=["first"])
    assert (fitted.verdict, fitted.certificate.certified) == ("keep", False)
    assert "calibration samples or a tolerance of" in fitted.certificate.advice
    torch.testing.assert_close(fitted(inputs).output, zoo.call(fitting.parity(), inputs))


def many_rows(name, rows=90):
    model, inputs = zoo.build(name)
    data = take_rows(inputs, torch.arange(rows) % zoo.ROWS)
    for value in data.values() if isinstance(data, dict) else data if isinstance(data, tuple) else [data]:
        if value.is_floating_point():
            value += torch.randn_like(value)
        elif value.max() > 1:
            value.copy_(torch.randint_like(value, 1, zoo.VOCABULARY) * (value > 0))
    return model, data, torch.arange(rows) % zoo.CLASSES


def same(a, b):
    assert torch.equal(a.exit, b.exit)
    torch.testing.assert_close(a.output, b.output, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(a.cost, b.cost)


@pytest.mark.parametrize("name", zoo.BUILDERS)
def test_fitting_leaves_the_model_alone_and_reloading_changes_nothing(name, tmp_path):
    model, inputs, labels = many_rows(name)
    before = deepcopy(model.train().state_dict())
    fitted = fitting.with_exits(hw.fit(model, (inputs, labels), tolerance=0.2, batch_size=8), (inputs, None))
    assert all(module.training for module in model.modules())
    assert all(weight.requires_grad for weight in model.parameters())
    assert all(torch.equal(value, before[key]) for key, value in pickle.loads(pickle.dumps(model)).state_dict().items())

    fitted.save(tmp_path)
    loaded = hw.load(tmp_path, model=model)
    args, kwargs = ((), inputs) if isinstance(inputs, dict) else (inputs if isinstance(inputs, tuple) else [inputs], {})
    result = fitted(*args, **kwargs)
    assert len(result.exit.unique()) > 1
    same(loaded(*args, **kwargs), result)
    same(loaded.predict((inputs, None), batch_size=4), result)
    assert loaded.certificate == fitted.certificate


def test_texts_get_a_new_head_and_the_user_s_own_class_names(text_model):
    texts, labels = fitting.texts(100, seed=3)
    prediction = text_model.predict(texts)
    assert sum(a == b for a, b in zip(prediction.label, labels, strict=True)) >= 90
    assert [text_model.predict([text]).exit.item() for text in texts[:20]] == prediction.exit[:20].tolist()
    torch.testing.assert_close(prediction.confidence, prediction.output.softmax(1).amax(1))


def test_tokens_give_what_texts_give(text_model, bert):
    texts, _ = fitting.texts(20, seed=3)
    tokens = transformers.AutoTokenizer.from_pretrained(bert)(texts, padding=True, return_tensors="pt")
    same(text_model(**tokens), text_model.predict(texts))
    same(text_model(tokens["input_ids"], attention_mask=tokens["attention_mask"]), text_model.predict(texts))


def test_long_and_empty_input(text_model):
    with pytest.warns(hw.HaltwiseWarning, match="1 of 2 texts reach the model's limit of 24 tokens"):
        assert text_model.predict(["card pin lost " * 40, ""]).label[0] == "cards"
    assert text_model.predict([]).label == []
    assert text_model(input_ids=torch.zeros(0, 4, dtype=torch.long)).output.shape == (0, 3)
    with pytest.raises(hw.HaltwiseError, match=r"failed on .*\(1, 99\)"):
        text_model(input_ids=torch.ones(1, 99, dtype=torch.long))


def test_several_threads_get_right_answers(text_model):
    batches = [fitting.texts(16, seed)[0] for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        for together, alone in zip(
            pool.map(text_model.predict, batches), map(text_model.predict, batches), strict=True
        ):
            same(together, alone)


def test_a_folder_of_images_with_a_hugging_face_model(tmp_path):
    zoo.build("dinov2-headless")[0].save_pretrained(tmp_path / "model")
    processor = transformers.BitImageProcessorPil(size={"shortest_edge": 36}, crop_size={"height": 32, "width": 32})
    processor.save_pretrained(tmp_path / "model")
    photos = fitting.write_images(tmp_path / "photos")
    hw.fit(tmp_path / "model", photos, tolerance=0.2, image_size=16, out=tmp_path / "run")
    loaded = hw.load(tmp_path / "run")
    assert loaded.probe["pixel_values"].shape[2:] == (16, 16)
    assert loaded.predict([photos / "red/0.png", photos / "blue/0.png"]).label == ["red", "blue"]


def test_a_folder_of_images_with_the_user_s_own_model(tmp_path):
    photos = fitting.write_images(tmp_path)
    fitted = hw.fit(zoo.build("cnn")[0], photos, tolerance=0.2, image_size=16)
    assert not fitted.classes.own  # Three outputs and three folders, but the model knows nothing of them.
    assert fitted.predict(photos / "green").label == ["green"] * 30
    with Image.open(photos / "red/0.png") as photo:
        for one in (photo, np.array(photo), [str(photos / "red/0.png")]):
            assert fitted.predict(one).label == ["red"]


def test_a_model_from_a_zoo_by_name(tmp_path):
    pytest.importorskip("timm", reason="run by `make test-zoo`")
    photos = fitting.write_images(tmp_path / "photos")
    hw.fit("timm:resnet18.a1_in1k", photos, tolerance=0.2, image_size=32, out=tmp_path / "run")
    assert hw.load(tmp_path / "run").predict(photos / "red").label == ["red"] * 30
    for wrong in ("timm:resnet81", "torchvision:resnet81"):
        with pytest.raises(hw.HaltwiseError, match="Did you mean"):
            hw.fit(wrong, photos)


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: DataLoader(data, batch_size=7, shuffle=True)])
def test_datasets_and_loaders(wrap):
    model, inputs, labels = many_rows("mlp")
    assert hw.fit(model, wrap(TensorDataset(inputs, labels)), tolerance=0.2).certificate.samples == 30


def test_features_on_disk_train_heads_as_good(monkeypatch, tmp_path):
    monkeypatch.setattr(features, "MAX_SHARD_ROWS", 150)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    inputs, labels = fitting.parity_data(900)
    fitted = fitting.with_rule(hw.fit(fitting.parity(), (inputs, labels), blocks=["first"]), hw.policies.Fixed(0))
    plain = inputs[:, 0] != 0
    assert torch.equal(fitted(inputs[plain]).output.argmax(1), labels[plain])
    assert not list(tmp_path.glob("haltwise-*"))


def test_an_earlier_exit_that_is_clearly_better_is_the_reference():
    class Forgetful(nn.Sequential):
        def forward(self, x):
            return self[2](self[1](self[0](x)) * 0)

    inputs, labels = fitting.parity_data(300)
    model = Forgetful(nn.Linear(2, 8), nn.Linear(8, 8), nn.Linear(8, 5))
    fitted = hw.fit(model, (inputs, ["ab"[label] for label in labels]), tolerance=0.1)
    assert fitted.plan.reference < fitted.exiting.exits - 1
    answers = torch.tensor(["ab".index(label) for label in fitted.predict(inputs, full=True).label])
    assert (answers == labels).float().mean() > 0.95


@pytest.mark.parametrize("method", ["joint", "oracle"])
def test_fine_tuning_is_certified_against_the_model_that_was_given(method, tmp_path):
    model, (inputs, labels) = fitting.parity(), fitting.parity_data(900)
    options = {"blocks": ["first"], "tolerance": 0.05, "epochs": 1, "learning_rate": 1e-3}
    fitted = hw.fit(model, (inputs, labels), train=method, out=tmp_path, **options)
    assert fitted.certificate.certified
    assert not torch.equal(fitted.exiting.model.first.weight.cpu(), model.first.weight)
    assert torch.equal(fitted.original.model.first.weight.cpu(), model.first.weight)
    assert not (tmp_path / ".haltwise-training").exists()
    loaded = hw.load(tmp_path, model=model)
    same(loaded(inputs), fitted(inputs))
    assert (loaded(inputs).output.argmax(1) == labels).float().mean() >= 0.95
    torch.testing.assert_close(loaded.predict(inputs, full=True).output, zoo.call(model, inputs))


def test_autocast_is_part_of_what_is_saved(tmp_path):
    model, inputs, labels = many_rows("mlp")
    fitted = hw.fit(model, (inputs, labels), tolerance=0.2, precision="bf16", out=tmp_path)
    result = hw.load(tmp_path, model=model)(inputs)
    assert result.output.dtype == torch.bfloat16
    assert torch.equal(result.output, fitted(inputs).output)


def test_a_model_that_ends_in_a_softmax_keeps_its_confidence(tmp_path):
    model, (inputs, labels) = nn.Sequential(fitting.parity(), nn.Softmax(1)), fitting.parity_data(100)
    hw.fit(model, (inputs, labels), blocks=["0.first"], out=tmp_path)
    full = hw.load(tmp_path, model).predict(inputs / 20, full=True)
    torch.testing.assert_close(full.confidence, zoo.call(model, inputs / 20).amax(1))


def test_an_ambiguous_output_is_refused():
    class Both(nn.Sequential):
        def forward(self, x):
            return {"embedding": self[0](x), "classes": super().forward(x)}

    with pytest.raises(hw.HaltwiseError, match="Name that one 'logits'"):
        hw.fit(Both(nn.Linear(2, 8), nn.Linear(8, 2)), fitting.parity_data(100))


def test_calibration_data_of_another_shape_are_refused():
    inputs, labels = fitting.parity_data(100)
    with pytest.raises(hw.HaltwiseError, match=r"failed on input \(8, 2\).*fitted on inputs like input \(3, 8\)"):
        hw.fit(zoo.build("mlp")[0], many_rows("mlp")[1:], calibration=(inputs, labels))


def test_a_copy_of_a_fitted_model_stands_alone(parity_model):
    inputs, _ = fitting.parity_data(20)
    expected, copy = parity_model(inputs), pickle.loads(pickle.dumps(parity_model))
    same(copy(inputs), expected)
    copy = deepcopy(parity_model)
    copy.exiting.heads[0].classifier.weight.neg_()
    assert not torch.equal(copy(inputs).output, expected.output)
    same(parity_model(inputs), expected)


def test_a_model_that_couples_rows_gets_no_certificate():
    model = nn.Sequential(nn.Linear(2, 8), nn.Softmax(dim=0), nn.Linear(8, 8), nn.Linear(8, 2))
    with pytest.raises(hw.HaltwiseError, match="differently alone and in a batch"):
        hw.fit(model, fitting.parity_data(100))


def test_options_of_fine_tuning_are_refused_without_it():
    with pytest.raises(hw.HaltwiseError, match="--train joint"):
        hw.fit(fitting.parity(), fitting.parity_data(200), epochs=3)
