import hashlib
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import replace
from unittest.mock import patch

import emulated
import fitting
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image

import haltwise as hw
from haltwise.cli import summary
from haltwise.data.samples import Samples
from haltwise.fitting.earlier import Earlier
from haltwise.models.inputs import UNNAMED, call
from haltwise.outputs.single_label import SingleLabel
from haltwise.runtimes.cuda.runtime import Cuda
from haltwise.runtimes.onnx.runtime import Onnx
from haltwise.storage.folder import read
from haltwise.students import mobilenet, training
from haltwise.students.choice import choose_students
from haltwise.students.networks import Downsized, MobileNet
from haltwise.students.pretrained import MOBILENET, REVISIONS
from haltwise.students.teacher import Teacher
from haltwise.students.views import views_of
from haltwise.training.trainer import train

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return sorted(fitting.write_images(tmp_path_factory.mktemp("photos"), 20).rglob("*.png"))


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    """With just enough work for a MobileNet to pay, and other colours than that one was trained on."""
    folder = tmp_path_factory.mktemp("vit")
    sizes = {"hidden_size": 64, "intermediate_size": 10_000, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.ViTConfig(**sizes, image_size=96, patch_size=8, num_labels=3, initializer_range=0.2)
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    colours = {"image_mean": [0.5, 0.1, 0.0], "image_std": [0.5, 2.0, 1.0]}
    transformers.ViTImageProcessor(size={"height": 96, "width": 96}, **colours).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def plain(vit, photos):
    return hw.fit(vit, photos, blocks=["vit.embeddings"], student="none")


def students_of(fitted, photos):
    return choose_students(fitted.model.backbone, fitted.model.output, Samples("image", photos), "auto")


@pytest.fixture(scope="module")
def students(plain, photos):
    try:
        hf_hub_download(MOBILENET, "model.safetensors", revision=REVISIONS[MOBILENET])
    except OSError:
        pytest.skip(f"{MOBILENET} could not be downloaded.")
    return [each.requires_grad_(False) for each in students_of(plain, photos)]


@pytest.fixture
def student(students):
    return students[0]


@pytest.mark.usefixtures("students")
@pytest.mark.parametrize("has_gpu", [False, True])
def test_a_fit_trains_both_image_students_and_then_the_mobilenet_s_last_layers(
    vit, photos, has_gpu, caplog, monkeypatch
):
    monkeypatch.setattr("haltwise.fitting.searching.Plans.least_cost", lambda *arguments: 0)
    monkeypatch.setattr(training, "MOST_VIEWS", 1)
    monkeypatch.setattr(training, "FEWEST_TUNING_STEPS", 3)
    moved = []

    def watched(model, *arguments, **options):
        before = deepcopy(model.student.model.layers)
        history = train(model, *arguments, **options)
        for old, new in zip(before, model.student.model.layers, strict=True):
            moved.append(not all(map(torch.equal, old.parameters(), new.parameters())))
        return history

    monkeypatch.setattr(training, "train", watched)
    with (
        emulated.gpu_to_learn_on() if has_gpu else nullcontext(),
        patch.object(Teacher, "__call__", autospec=True, side_effect=Teacher.__call__) as asked,
        caplog.at_level("INFO", "haltwise"),
        pytest.warns(hw.HaltwiseWarning) as warned,
    ):
        hw.fit(vit, photos, blocks=["vit.embeddings"])
    assert asked.called == has_gpu
    assert not [each for each in warned if "student" in str(each.message)]
    assert "exits of the mobilenet student" in caplog.text
    assert "exits of the downsized student" in caplog.text
    assert moved.index(True) == mobilenet.FIRST_TUNED


def test_views_are_crops_and_blends_of_their_images():
    torch.manual_seed(0)
    ramps = torch.linspace(0, 1, 32).expand(200, 3, 24, 32)
    views = views_of(ramps)
    rises = views[:, 0, 12, -1] - views[:, 0, 12, 0]
    assert views.shape == ramps.shape
    assert 0 <= views.min() < views.max() <= 1
    assert 0.3 < (rises > 0).float().mean() < 0.7
    assert 0.4 < rises.abs().median() < 0.9


def test_it_takes_the_input_of_a_module_that_does_not_name_it():
    images = torch.rand(2, 3, 64, 64)
    network = MobileNet(64, 64)
    assert torch.equal(call(network, {f"{UNNAMED}0": images}), network(pixel_values=images))


def test_it_sees_an_image_as_timm_s_network_does_whatever_the_user_s_normalisation(plain, student):
    inputs = plain.model.backbone.feed.example(Samples("image", [Image.new("RGB", (64, 64), (200, 120, 40))]))
    largest = student.model(**inputs)[0].topk(4)
    # From timm 1.0.32.
    assert largest.indices.tolist() == [906, 177, 482, 110]
    assert largest.values.tolist() == pytest.approx([2.0302, 1.3162, 1.2716, 1.2157], abs=1e-3)


def test_it_keeps_its_features_in_onnx(plain, student, photos):
    fitted = fitting.with_rule(fitting.behind([student], plain), hw.policies.Fixed(), [0])
    in_onnx = replace(fitted.model, runtime=Onnx(plain.model.backbone.example))
    fitting.assert_same(type(fitted)(in_onnx, fitted.record).predict(photos), fitted.predict(photos), atol=1e-3)


def test_if_it_answers_everything_the_user_s_model_is_not_opened(plain, students, photos, tmp_path):
    fitted = fitting.with_rule(fitting.behind(students, plain), hw.policies.Fixed(), [0])
    fitted.save(tmp_path)
    loaded = hw.load(tmp_path)
    fitting.assert_same(loaded.predict(photos), fitted.predict(photos))
    assert not loaded.model.backbone.source.is_hugging_face
    torch.testing.assert_close(loaded.predict(photos, full=True).output, plain.predict(photos, full=True).output)


def test_the_summary_names_its_terms_only_if_a_model_keeps_it(plain, students, capsys):
    for kept, expected in ((students, True), (students[1:], False)):
        fitted = fitting.with_rule(fitting.behind(kept, plain), hw.policies.Fixed(), [0])
        summary.print_fit(summary.of_fit(fitted, None) | {"next": ""})
        printed = capsys.readouterr().out
        assert ("ImageNet" in printed, "--student none" in printed) == (expected, expected)


def test_it_goes_on_from_an_earlier_fit_only_with_that_fit_s_head(plain, student, tmp_path):
    fitting.with_rule(fitting.behind([student], plain), hw.policies.Fixed(), [0]).save(tmp_path)
    earlier = Earlier(saved=read(tmp_path))
    backbone = plain.model.backbone
    assert earlier.resume(deepcopy(student), backbone, plain.model.output, tmp_path)
    assert not earlier.resume(deepcopy(student), backbone, SingleLabel.of(["x", "y", "z"], None), tmp_path)


def test_without_its_weights_the_fit_goes_on(plain, photos, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.warns(hw.HaltwiseWarning, match="no MobileNet among the students"):
        found = students_of(plain, photos)
    assert [type(each.model) for each in found] == [Downsized]


def test_its_saved_names_and_shapes_stay_those_of_format_2():
    """A saved one would be too large to keep among the tests."""
    shapes = sorted((name, *value.shape) for name, value in MobileNet(64, 64).own_weights().items())
    assert hashlib.sha256(str(shapes).encode()).hexdigest()[:12] == "4025b291d919"


def test_the_mobilenet_runs_in_half_precision_on_a_gpu(student, plain):
    backbone = plain.model.backbone
    assert Cuda(backbone.example, backbone.feed.preprocessor).halves(student)
