"""The reference is the user's model: as it is opened, fed, saved and restored."""

import json
import shutil
import sys
from pathlib import Path

import fitting
import numpy as np
import peft
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from torch import nn

import haltwise as hw
from haltwise.data.samples import Samples
from haltwise.inference.pixels import PixelPreprocessor
from haltwise.models.backbone import Backbone, open_feed, own_outputs, own_width
from haltwise.models.sources import Source, open_model, restore_source

sys.path.append(str(Path(__file__).parents[2] / "tools"))
import sweep_architectures as sweep

CPU = torch.device("cpu")
TEXTS = Samples("text", ["a b c d e f", "g h", "i j k l", "m n", "o p q r s t u"])
PIXELS = np.random.default_rng(0).integers(0, 256, (4, 36, 40, 3), dtype=np.uint8)
IMAGES = Samples("image", [Image.fromarray(each) for each in PIXELS])
SAVED_UNDER_5_0 = Path(__file__).parent / "transformers-5.0"


def save(folder, name, model_type, **settings):
    """Save a tiny model of the class `name`, with a tokenizer and an image processor."""
    default = transformers.AutoConfig.for_model(model_type)
    torch.manual_seed(0)
    config = type(default)(**{"num_labels": 3} | sweep.tiny_settings(default) | settings)
    model = getattr(transformers, name)(config).eval()
    model.save_pretrained(folder)
    sweep.tiny_tokenizer().save_pretrained(folder)
    sweep.tiny_processor(model_type).save_pretrained(folder)
    return model


def opened(model, samples=TEXTS, tokenizer=None, image_size=None):
    source = open_model(model)
    return source, open_feed(source, samples, tokenizer, image_size, CPU)


@torch.no_grad()
def one_at_a_time(model):
    return torch.cat([model(**sweep.tiny_tokenizer()(text, return_tensors="pt"))[0] for text in TEXTS.items])


def restored(backbone, folder, change=lambda folder: None):
    settings, parts = backbone.state()
    backbone.feed.preprocessor.write(folder)
    change(folder)
    tensors = {f"{part}.{name}": value for part, named in parts.items() for name, value in named.items()}
    new_head = 3 if backbone.source.headless else None
    return Backbone.restore(json.loads(json.dumps(settings)), tensors, folder, folder, None, CPU, new_head)


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("name", "model_type", "settings", "padding"),
    [
        ("GPT2ForSequenceClassification", "gpt2", {"pad_token_id": 40}, "right"),
        ("GPT2ForSequenceClassification", "gpt2", {"pad_token_id": None}, "right"),
        ("XLNetForSequenceClassification", "xlnet", {}, "left"),
        ("FNetForSequenceClassification", "fnet", {}, "none"),
    ],
)
def test_batches_are_padded_as_the_model_needs(tmp_path, name, model_type, settings, padding):
    model = save(tmp_path, name, model_type, **settings)
    source, feed = opened(tmp_path)
    assert feed.preprocessor.padding == padding
    torch.testing.assert_close(own_outputs(source, feed, TEXTS), one_at_a_time(model))


def test_a_decoder_is_not_padded_with_the_token_that_ends_its_texts(tmp_path):
    model = save(tmp_path, "GPT2ForSequenceClassification", "gpt2", pad_token_id=None)
    tokenizer = sweep.tiny_tokenizer()
    tokenizer.pad_token = None
    source, feed = opened(tmp_path, tokenizer=tokenizer)
    torch.testing.assert_close(own_outputs(source, feed, TEXTS), one_at_a_time(model))


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    """A decoder that states no padding id."""
    folder = tmp_path_factory.mktemp("decoder")
    save(folder, "GPT2ForSequenceClassification", "gpt2", pad_token_id=None, n_layer=1)
    return Backbone.attach(*opened(folder), TEXTS, 3, False, None)


def test_a_decoder_without_a_padding_id_is_restored(decoder, tmp_path):
    again = restored(decoder, tmp_path)
    assert torch.equal(own_outputs(again.source, again.feed, TEXTS), own_outputs(decoder.source, decoder.feed, TEXTS))


def test_a_tokenizer_that_has_changed_is_refused(decoder, tmp_path):
    def swap_ids(folder):
        tokenizer = json.loads((folder / "tokenizer.json").read_text())
        tokenizer["post_processor"]["special_tokens"]["</s>"]["ids"] = [7]
        write_json(folder / "tokenizer.json", tokenizer)

    with pytest.raises(hw.HaltwiseError, match="preprocessor gives other input_ids"):
        restored(decoder, tmp_path, swap_ids)


def test_synthetic_inputs_keep_the_special_tokens_and_not_the_words(decoder):
    real = decoder.feed.example(TEXTS)["input_ids"][:3]
    made = decoder.synthetic(3)["input_ids"]
    special = len(sweep.SPECIAL)
    assert torch.equal(made.clamp(max=special), real.clamp(max=special))
    assert (made == real)[real >= special].float().mean() < 0.5


def test_a_reference_that_differs_from_the_model_is_refused(tmp_path):
    save(tmp_path, "FNetForSequenceClassification", "fnet", num_hidden_layers=1)
    source, feed = opened(tmp_path)
    feed.preprocessor.padding = "right"
    with pytest.raises(hw.HaltwiseError, match="away from those for one input at a time"):
        Backbone.attach(source, feed, TEXTS, 3, False, None)


def test_the_class_in_the_configuration_is_loaded_unless_another_was_certified(tmp_path):
    save(tmp_path, "ASTForAudioClassification", "audio-spectrogram-transformer", max_length=24, num_mel_bins=24)
    assert type(open_model(tmp_path).model) is transformers.ASTForAudioClassification
    body = transformers.AutoModel.from_pretrained(tmp_path)
    body.layernorm.bias.data += 1
    with pytest.warns(hw.HaltwiseWarning, match="not those of"):
        assert open_model(body).state()["name"] is None
    state = open_model(transformers.AutoModel.from_pretrained(tmp_path)).state()
    assert type(restore_source(state).model) is transformers.ASTModel


@pytest.mark.parametrize(
    ("name", "model_type", "samples", "part"),
    [
        ("T5ForConditionalGeneration", "t5", TEXTS, "encoder"),
        ("T5EncoderModel", "t5", TEXTS, ""),
        ("CLIPModel", "clip", TEXTS, "text_model"),
        ("CLIPModel", "clip", IMAGES, "vision_model"),
    ],
)
def test_the_part_that_encodes_the_data_is_fed(tmp_path, name, model_type, samples, part):
    save(tmp_path, name, model_type)
    source, feed = opened(tmp_path, samples)
    assert feed.part == part
    assert own_width(source, feed, samples, None) is None
    assert source.model.get_submodule(part)(**feed.example(samples))[0].shape[::2] == (len(samples), 32)


def test_a_part_with_another_image_size_is_restored(tmp_path):
    save(tmp_path / "model", "CLIPModel", "clip")
    source, feed = opened(tmp_path / "model", IMAGES, image_size=16)
    again = restored(Backbone.attach(source, feed, IMAGES, 3, True, None), tmp_path / "saved")
    assert again.feed.example(IMAGES)["pixel_values"].shape == (4, 3, 16, 16)
    assert again.attached.model is again.source.model.vision_model


def test_a_vision_transformer_interpolates_its_positions_for_another_size(tmp_path):
    model = save(tmp_path, "ViTForImageClassification", "vit")
    source, feed = opened(tmp_path, IMAGES, image_size=48)
    expected = model(**feed.example(IMAGES), interpolate_pos_encoding=True).logits
    torch.testing.assert_close(own_outputs(source, feed, IMAGES), expected)


def test_a_model_is_opened_in_the_type_that_it_was_saved_or_passed_in(tmp_path):
    save(tmp_path, "BertForSequenceClassification", "bert").bfloat16().save_pretrained(tmp_path)
    passed = open_model(transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path))
    again = restore_source(passed.state())
    again.move_to(CPU)
    assert again.model.dtype == torch.bfloat16
    assert open_model(tmp_path).model.dtype == torch.bfloat16
    widened, feed = opened(tmp_path)
    assert feed.dtype == torch.float32
    assert restore_source(widened.state()).name == str(tmp_path)


def test_an_adapter_is_merged_with_its_head(tmp_path):
    save(tmp_path / "base", "BertModel", "bert", num_labels=2)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=4)
    adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False)).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    source, feed = opened(tmp_path / "adapter")
    assert type(source.model) is transformers.BertForSequenceClassification
    torch.testing.assert_close(own_outputs(source, feed, TEXTS), one_at_a_time(adapted))
    assert torch.equal(restore_source(source.state()).model.classifier.weight, source.model.classifier.weight)

    file = tmp_path / "adapter" / "adapter_model.safetensors"
    save_file({name: value.clone() for name, value in load_file(file).items() if "lora" not in name}, file)
    with pytest.raises(hw.HaltwiseError, match=r"an adapter for .*missing adapter keys"):
        open_model(tmp_path / "adapter")


def test_a_head_that_is_not_read_is_not_replaced(bert, tmp_path):
    class Own(transformers.BertPreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.bert = transformers.BertModel(config)
            self.classifier = nn.Linear(config.hidden_size, 3)
            self.post_init()

        def forward(self, input_ids, attention_mask, token_type_ids):
            return self.classifier(self.bert(input_ids, attention_mask).pooler_output)

    own = Own.from_pretrained(bert)
    assert own_width(*opened(own), TEXTS, None) == 3
    own.save_pretrained(tmp_path / "own")
    with pytest.raises(hw.HaltwiseError, match=r"does not read \(classifier.weight, of the class Own\)"):
        opened(tmp_path / "own")
    shutil.copytree(bert, tmp_path / "setfit")
    write_json(tmp_path / "setfit" / "config_setfit.json", {"labels": ["a", "b"]})
    with pytest.raises(hw.HaltwiseError, match=r"model_head.pkl, a pickle.* In Python"):
        opened(tmp_path / "setfit")


def test_the_settings_of_sentence_transformers_are_followed_and_exported(tmp_path):
    folder = fitting.save_bert(tmp_path / "model")
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 6})
    write_json(folder / "1_Pooling" / "config.json", {"pooling_mode_lasttoken": True, "pooling_mode_max_tokens": False})
    prompts = {"prompts": {"query": "please "}, "default_prompt_name": "query"}
    write_json(folder / "config_sentence_transformers.json", prompts)
    texts = Samples("text", ["my card", "hello"])
    source, feed = opened(folder, texts)
    tokenizer = feed.preprocessor.tokenizer
    assert tokenizer.decode(feed.example(texts)["input_ids"][0]) == "[CLS] please my card [SEP]"

    again = restored(Backbone.attach(source, feed, texts, 3, True, ["embeddings"]), tmp_path / "saved")
    assert [head.pooling for head in again.attached.heads] == ["last", "last"]
    assert again.feed.preprocessor.prompt == "please "
    long = "my card " * 9
    assert len(transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")(long, truncation=True)["input_ids"]) == 6
    assert len(Tokenizer.from_file(str(tmp_path / "saved" / "tokenizer.json")).encode(long)) == 6


def test_a_missing_package_is_named(tmp_path):
    if transformers.utils.is_natten_available():
        pytest.skip("natten is installed")
    transformers.DinatConfig(architectures=["DinatForImageClassification"]).save_pretrained(tmp_path)
    save_file({}, tmp_path / "model.safetensors")
    with pytest.raises(hw.HaltwiseError, match=r"needs a package that is missing .*natten"):
        open_model(tmp_path)


def test_a_vit_saved_under_transformers_5_0_opens():
    """The released code made it with `train="joint"`, so it holds weights under the names of that time too."""
    expected = load_file(SAVED_UNDER_5_0 / "expected.safetensors")
    settings = json.loads((SAVED_UNDER_5_0 / "fitted" / "haltwise.json").read_text())
    tensors = load_file(SAVED_UNDER_5_0 / "fitted" / settings["folder"] / "weights.safetensors")
    folder = SAVED_UNDER_5_0
    backbone = Backbone.restore(settings, tensors, folder, folder, folder / "model", CPU, None)
    with torch.no_grad():
        torch.testing.assert_close(backbone.attached.eager()(expected["inputs"])[-1], expected["reference"])
        torch.testing.assert_close(torch.stack(backbone.tuned(expected["inputs"])), expected["tuned"])

    backbone.source.model.classifier.bias.data += 1e-6
    with pytest.raises(hw.HaltwiseError, match="not those of"):
        restore_source(settings["base"], backbone.source.model)


@pytest.mark.parametrize(
    ("crop_mode", "columns"),
    [("center", [100] * 4), ("squash", [0, 100, 100, 200]), ("border", [0, 100, 100, 200])],
)
def test_each_crop_mode_keeps_its_part_of_a_wide_image(crop_mode, columns):
    wide = Image.fromarray(np.tile(np.array([0, 0, 100, 100, 100, 100, 200, 200], dtype=np.uint8), (4, 1)))
    pixels = np.asarray(PixelPreprocessor(4, 4, "L", 1.0, "nearest", (1.0,), crop_mode=crop_mode).fitted(wide))
    assert pixels[1].tolist() == columns
    assert pixels[0].tolist() == ([255] * 4 if crop_mode == "border" else columns)


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_images_for_timm_are_those_of_its_own_transform(crop_mode):
    timm = pytest.importorskip("timm", reason="run by `make test-zoo`")
    model = timm.create_model("vit_tiny_patch16_224", depth=2, pretrained_cfg_overlay={"crop_mode": crop_mode}).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images = Samples("image", [IMAGES.items[0].resize(size) for size in [(301, 200), (97, 411), (224, 224)]])
    source, feed = opened(model, images)
    torch.testing.assert_close(feed.example(images)["x"], torch.stack([transform(image) for image in images.items]))
    source, feed = opened(model, images, image_size=64)
    assert own_outputs(source, feed, images).shape == (3, 1000)


@pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")
@pytest.mark.parametrize("name", ["BartForSequenceClassification", "SqueezeBertForSequenceClassification"])
def test_a_sample_of_the_sweep(name, tmp_path, monkeypatch):
    monkeypatch.setitem(sweep.OWN_SETTINGS, "bart", {"encoder_layers": 1, "decoder_layers": 1})
    outcome = sweep.sweep(name, tmp_path)
    assert outcome["result"] == "fitted", outcome


def test_a_head_whose_configuration_names_no_classes():
    config = transformers.PvtConfig(**sweep.STAGES | {"sequence_reduction_ratios": [1] * 4})
    model = transformers.PvtForImageClassification(config)
    model.config.id2label = None
    assert Source(model).class_names is None


def test_the_manual_lists_the_results_of_the_sweep():
    page = sweep.PAGE.read_text(encoding="utf-8")
    assert sweep.with_list(page) == page
