from unittest.mock import Mock

import fitting
import pytest
import torch
import transformers

import haltwise as hw
from haltwise.inference.preprocessing import TextPreprocessor
from haltwise.students.encoders import depth_within, load_encoder
from haltwise.students.mobilenet import load_imagenet_weights
from haltwise.students.pretrained import ENGLISH, MOBILENET, REVISIONS

SIZES = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 64}
SETTINGS = SIZES | {"initializer_range": 0.2, "pad_token_id": 0}
TEXTS = ["my card is lost please", "hello"]


def save(folder, model_type):
    tokenizer = transformers.AutoTokenizer.from_pretrained(fitting.save_bert(folder))
    config = transformers.AutoConfig.for_model(model_type, vocab_size=len(tokenizer), **SETTINGS)
    model = transformers.AutoModel.from_config(config).eval()
    model.save_pretrained(folder)
    return model, tokenizer


@pytest.mark.parametrize("model_type", ["bert", "distilbert", "roberta"])
@pytest.mark.parametrize("padding", ["right", "left"])
@torch.no_grad()
def test_a_student_starts_as_the_pretrained_encoder_on_either_side_of_its_padding(model_type, padding, tmp_path):
    model, tokenizer = save(tmp_path, model_type)
    preprocessor = TextPreprocessor(tokenizer, 24, padding=padding)
    encoder = load_encoder(str(tmp_path), preprocessor, reference_work=1e12)
    [(_, batch)] = preprocessor.batches(TEXTS, 2)
    batch = {name: torch.from_numpy(value) for name, value in batch.items()}
    expected = model(**tokenizer(TEXTS[1], return_tensors="pt")).last_hidden_state[0]
    torch.testing.assert_close(encoder(**batch)[1][batch["attention_mask"][1] == 1], expected, atol=1e-4, rtol=1e-4)


def test_the_tokens_of_another_vocabulary_get_the_vectors_of_their_pieces(tmp_path):
    model, theirs = save(tmp_path, "bert")
    words = ["<pad>", "<unk>", "</s>", "<s>", "<mask>", " card", "my card", "loan"]
    roles = {"pad_token": "<pad>", "unk_token": "<unk>", "sep_token": "</s>", "cls_token": "<s>"}
    ours = transformers.BertTokenizer({word: index for index, word in enumerate(words)}, mask_token="<mask>", **roles)
    table = load_encoder(str(tmp_path), TextPreprocessor(ours, 24), 1e12).tokens.weight
    vectors = model.embeddings.word_embeddings.weight
    for index, pieces in [(3, ["[CLS]"]), (2, ["[SEP]"]), (5, ["card"]), (6, ["my", "card"]), (7, ["loan"])]:
        torch.testing.assert_close(table[index], vectors[theirs.convert_tokens_to_ids(pieces)].mean(0))


@pytest.mark.parametrize("model_type", ["mpnet", "gpt2"])
def test_an_encoder_that_computes_otherwise_is_refused(model_type, tmp_path):
    _, tokenizer = save(tmp_path, model_type)
    with pytest.raises(hw.HaltwiseError, match="Expected a student laid out as BERT"):
        load_encoder(str(tmp_path), TextPreprocessor(tokenizer, 24), 1e12)


def test_a_student_takes_at_most_about_half_of_the_reference_s_work():
    assert [depth_within(layers * 12 * width**2) for layers, width in [(2, 128), (6, 384), (12, 384), (12, 768)]] == [
        0,
        3,
        6,
        6,
    ]


def test_the_students_download_their_pinned_revisions(monkeypatch):
    asked = Mock(side_effect=ConnectionRefusedError)
    monkeypatch.setattr("haltwise.students.encoders.open_model", asked)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", asked)
    with pytest.raises(ConnectionRefusedError):
        load_encoder(ENGLISH, Mock(), 1e9)
    assert asked.call_args.args == (ENGLISH, REVISIONS[ENGLISH])
    with pytest.raises(ConnectionRefusedError):
        load_imagenet_weights(Mock())
    assert asked.call_args.kwargs == {"revision": REVISIONS[MOBILENET]}
