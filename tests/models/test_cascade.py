from contextlib import suppress
from dataclasses import replace

import fitting
import pytest
import torch
import transformers

import haltwise as hw
from haltwise.data.samples import Samples
from haltwise.models.cascade import costs_along
from haltwise.runtimes.onnx.runtime import Onnx
from haltwise.students.choice import choose_students
from haltwise.students.networks import Downsized, NGrams
from haltwise.students.saving import restore_student, student_state

TEXTS = fitting.texts(40, seed=5)[0]
pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")


class EveryOther(hw.Policy):
    """Stops the rows whose first logit is above that exit's threshold."""

    def __init__(self, thresholds):
        super().__init__()
        self.thresholds = thresholds

    def forward(self, t, features, memory):
        return features[:, 0] > self.thresholds[t], memory


def with_spread_exits(fitted, data, kept):
    """A rule under which about a quarter of `data` would leave at each kept exit, and each exit's logits."""
    logits = torch.stack([fitting.with_rule(fitted, hw.policies.Fixed(), [t]).predict(data).output for t in kept])
    high = logits[..., 0].sort().values[:, len(data) * 2 // 3 : -2]
    widest = high.diff().argmax(1, keepdim=True)
    thresholds = (high.gather(1, widest) + high.gather(1, widest + 1))[:, 0] / 2
    return fitting.with_rule(fitted, EveryOther(thresholds.tolist()), kept), logits


@pytest.fixture(scope="module")
def cascade(text_model, bert):
    """Exit 0 is of n-grams, 1 of an encoder, and 2 to 4 of the model."""
    model = text_model.model
    torch.manual_seed(0)
    students = choose_students(model.backbone, model.output, Samples("text", TEXTS), str(bert))
    return fitting.behind([student.requires_grad_(False) for student in students], text_model)


@pytest.mark.parametrize("kept", [(0, 1, 3, 4), (0, 4), (0, 1)])
@pytest.mark.parametrize("batch_size", [1, 4, 64])
def test_each_row_gets_the_answer_that_its_exit_gives_alone(cascade, kept, batch_size):
    fitted, logits = with_spread_exits(cascade, TEXTS, kept)
    result = fitted.predict(TEXTS, batch_size=batch_size)
    expected = hw.Trace(torch.zeros(len(TEXTS), len(kept)), list(logits), torch.ones(len(kept))).replay(
        fitted.rule.policy
    )
    assert torch.equal(result.exit, expected)
    assert {0, len(kept) - 1} <= {*expected.tolist()}
    torch.testing.assert_close(result.output, logits[expected, range(len(TEXTS))], atol=1e-4, rtol=1e-4)


def test_the_whole_model_is_still_the_user_s(cascade, text_model):
    fitted, _ = with_spread_exits(cascade, TEXTS, (0, 1))
    whole = fitting.with_rule(text_model, hw.policies.Fixed()).predict(TEXTS, full=True)
    result = fitted.predict(TEXTS, full=True)
    torch.testing.assert_close(result.output, whole.output)
    assert result.exit.unique().tolist() == [2]


def test_a_student_that_is_not_kept_neither_runs_nor_costs(cascade):
    fitted, _ = with_spread_exits(cascade, TEXTS, (0, 4))
    staged, _ = fitted.model.staged(fitted.rule)
    assert [type(model.model) for model in staged.model.models] == [NGrams, transformers.BertModel]
    assert fitted.predict(TEXTS).cost.unique().tolist() == pytest.approx([0.1, 0.1 + 0.3])


def test_costs_add_up_over_models_and_not_within_one():
    assert costs_along([0, 2, 3, 5], [1, 10, 20, 100, 200, 300], starts=[0, 1, 3]) == [1, 21, 121, 321]


def test_students_survive_saving(cascade, tmp_path):
    fitted = fitting.with_rule(cascade, hw.policies.Confidence(0.36), (0, 1, 4))
    fitted.save(tmp_path)
    loaded = hw.load(tmp_path)
    assert loaded.exit_names == ["student: n-grams", "student: layer 1 of 1", "output"]
    fitting.assert_same(loaded.predict(TEXTS), fitted.predict(TEXTS))
    for exit in (0, 1):
        ours, theirs = (fitting.with_rule(each, hw.policies.Fixed(), [exit]) for each in (fitted, loaded))
        fitting.assert_same(ours.predict(TEXTS), theirs.predict(TEXTS))


def test_a_cascade_is_one_onnx_graph_with_the_same_answers(cascade):
    fitted, _ = with_spread_exits(cascade, TEXTS, (0, 1, 3, 4))
    model = replace(fitted.model, runtime=Onnx(fitted.model.backbone.example))
    fitting.assert_same(type(fitted)(model, fitted.record).predict(TEXTS), fitted.predict(TEXTS))


def test_a_student_that_answers_otherwise_than_when_it_was_saved_is_refused(cascade):
    model = cascade.model
    settings, tensors = student_state(model.members[0], model.backbone)
    with pytest.raises(hw.HaltwiseError, match="n-grams student gives other outputs"):
        restore_student(settings, tensors | {"expected": -tensors["expected"]}, model.backbone, 3, 1e-3)


def test_trying_a_smaller_image_leaves_a_model_that_adapts_itself_to_the_size_as_it_was():
    sizes = {"embed_dim": 8, "depths": [1], "num_heads": [1], "image_size": 28, "patch_size": 4}
    swin = transformers.SwinForImageClassification(transformers.SwinConfig(**sizes)).eval()
    images = torch.rand(2, 3, 28, 28)
    expected = swin(images).logits
    with suppress(RuntimeError):
        Downsized(swin, 20, 20)(pixel_values=images)
    assert torch.equal(swin(images).logits, expected)


def test_a_vision_transformer_is_its_own_student_on_smaller_images(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.ViTConfig(**sizes, image_size=96, patch_size=16, num_labels=3, initializer_range=0.2)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path / "vit")
    transformers.ViTImageProcessor(size={"height": 96, "width": 96}).save_pretrained(tmp_path / "vit")
    photos = sorted(fitting.write_images(tmp_path / "photos", 20).rglob("*.png"))
    plain = hw.fit(tmp_path / "vit", photos, blocks=["vit.embeddings"], student="none")
    model = plain.model
    [student] = choose_students(model.backbone, model.output, Samples("image", photos), "auto")
    assert isinstance(student.model, Downsized)

    fitted, _ = with_spread_exits(fitting.behind([student.requires_grad_(False)], plain), photos, (0, 1, 3))
    assert fitted.exit_names == ["at 64 x 64: vit.embeddings", "at 64 x 64: output", "output"]
    torch.testing.assert_close(fitted.predict(photos, full=True).output, plain.predict(photos, full=True).output)
    in_onnx = replace(fitted.model, runtime=Onnx(model.backbone.example))
    fitting.assert_same(type(fitted)(in_onnx, fitted.record).predict(photos), fitted.predict(photos), atol=1e-3)

    small = fitting.with_rule(fitted, hw.policies.Fixed(), [0])
    small.save(tmp_path / "run")
    fitting.assert_same(hw.load(tmp_path / "run").predict(photos), small.predict(photos))
