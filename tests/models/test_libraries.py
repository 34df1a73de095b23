"""The reference is what the user's library makes of raw texts, or the model is refused by name."""

import json

import fitting
import listing
import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

import haltwise as hw
from haltwise.data.samples import Samples
from haltwise.fitting.options import PretrainedOptions
from haltwise.fitting.reference import attach
from haltwise.inference.ragged import values_of
from haltwise.inference.ranking import Query
from haltwise.models.backbone import open_feed, own_outputs
from haltwise.models.libraries import check_library
from haltwise.models.sources import open_model

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")
CPU = torch.device("cpu")
DOCUMENTS = ("a loan rate", "the pin is lost please", "hello " * 20 + "card " * 20)
QUERIES = Samples("text", [Query("my card", DOCUMENTS), Query("debt " * 30, DOCUMENTS)])
PAIRS = [(query.text, document) for query in QUERIES.items for document in DOCUMENTS]
TEMPLATE = "{% for each in messages %}{{ each.role }} {{ each.content }} {% endfor %}"
PROMPT = {"prompts": {"rank": "please "}, "default_prompt_name": "rank"}


@pytest.fixture
def folder(tmp_path):
    return str(listing.save_reranker(tmp_path / "plain"))


def saved(encoder, tmp_path):
    encoder.save_pretrained(str(tmp_path / "saved"), create_model_card=False)
    return str(tmp_path / "saved")


def scores(model, **options):
    """The reference's scores of `PAIRS`, as a ranking gives them."""
    source = open_model(model)
    backbone, output = attach(source, "ranking", QUERIES, PretrainedOptions(**options), CPU)
    return output.decoder.scores(values_of(own_outputs(source, backbone.feed, QUERIES)).numpy())


def test_a_folder_that_names_no_activation_gets_the_sigmoid_of_cross_encoder(folder):
    np.testing.assert_allclose(scores(folder), CrossEncoder(folder).predict(PAIRS), atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"activation_fn": torch.nn.Identity(), "max_length": 9},
        {"activation_fn": torch.nn.Sigmoid(), **PROMPT},
    ],
)
def test_a_saved_cross_encoder_scores_as_it_does_itself(folder, tmp_path, options):
    name = saved(CrossEncoder(folder, **options), tmp_path)
    np.testing.assert_allclose(scores(name), CrossEncoder(name).predict(PAIRS), atol=1e-5)


def test_an_object_s_own_settings_go_before_those_of_its_folder(folder, tmp_path):
    name = saved(CrossEncoder(folder, max_length=9), tmp_path)
    encoder = CrossEncoder(name, activation_fn=lambda logits: logits, max_length=14, **PROMPT)
    np.testing.assert_allclose(scores(encoder), encoder.predict(PAIRS), atol=1e-5)


def test_a_scorer_of_pairs_keeps_the_sigmoid(folder, tmp_path):
    name = saved(CrossEncoder(folder), tmp_path)
    pairs = Samples("text", PAIRS)
    source = open_model(name)
    backbone, output = attach(source, None, pairs, PretrainedOptions(), CPU)
    logits = own_outputs(source, backbone.feed, pairs).numpy()
    np.testing.assert_allclose(output.decoder.scores(logits), CrossEncoder(name).predict(PAIRS), atol=1e-5)


def test_several_logits_under_a_sigmoid_are_labels_of_their_own(tmp_path):
    encoder = CrossEncoder(str(listing.save_reranker(tmp_path, num_labels=3)), activation_fn=torch.nn.Sigmoid())
    pairs = Samples("text", PAIRS)
    source = open_model(encoder)
    backbone, output = attach(source, None, pairs, PretrainedOptions(), CPU)
    logits = own_outputs(source, backbone.feed, pairs).numpy()
    np.testing.assert_allclose(output.decoder.probabilities(logits), encoder.predict(PAIRS), atol=1e-5)


def test_an_activation_that_is_not_followed_is_named(folder, tmp_path):
    encoder = CrossEncoder(folder, activation_fn=torch.nn.Tanh())
    for model in (encoder, saved(encoder, tmp_path)):
        with pytest.raises(hw.HaltwiseError, match="is Tanh"):
            hw.fit(model, "never-read.jsonl")


def test_a_further_module_is_named_and_gets_no_new_head(tmp_path):
    folder = fitting.save_bert(tmp_path / "plain")
    config = transformers.GPT2Config(vocab_size=19, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"architectures": ["GPT2ForCausalLM"]}))
    encoder = CrossEncoder(str(folder))
    for model in (folder, encoder, saved(encoder, tmp_path)):
        with pytest.raises(hw.HaltwiseError, match="LogitScore"):
            hw.fit(model, listing.queries(60))


def test_a_chat_template_is_named_unless_the_user_tokenises_without_it(folder, tmp_path):
    plain = scores(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)
    encoder = CrossEncoder(folder)
    for model in (folder, encoder, saved(encoder, tmp_path)):
        with pytest.raises(hw.HaltwiseError, match="chat template"):
            scores(model)
    np.testing.assert_allclose(scores(folder, tokenizer=folder), plain)


def test_a_way_of_cutting_that_is_not_followed_is_named(folder):
    encoder = CrossEncoder(folder)
    encoder[0].processing_kwargs = {"text": {"truncation": "only_second"}}
    with pytest.raises(hw.HaltwiseError, match="truncation='only_second'"):
        hw.fit(encoder, "never-read.jsonl")


def test_a_cross_encoder_that_reads_only_long_texts_otherwise_is_refused(folder):
    class KeepsTheEnd(CrossEncoder):
        def predict(self, pairs, **options):
            return super().predict([(query, document[-60:]) for query, document in pairs], **options)

    short = Samples("text", [Query("my card", DOCUMENTS[:2])])
    with pytest.raises(hw.HaltwiseError, match=r"CrossEncoder's score for .* away"):
        attach(open_model(KeepsTheEnd(folder)), "ranking", short, PretrainedOptions(), CPU)


def test_texts_that_are_cut_otherwise_than_by_the_tokenizer_are_refused(folder):
    texts = Samples("text", ["my card", "a loan"])
    source = open_model(folder)
    feed = open_feed(source, texts, None, None, CPU)
    check_library(source, feed, texts, None, ranks=False)
    feed.preprocessor.tokenizer.truncation_side = "left"
    with pytest.raises(hw.HaltwiseError, match="gives other input_ids"):
        check_library(source, feed, texts, None, ranks=False)


def test_an_embedding_object_is_fed_as_it_feeds_itself(bert):
    encoder = SentenceTransformer(str(bert), **PROMPT)
    encoder.max_seq_length = 6
    texts = Samples("text", ["my card is lost thanks"])
    feed = open_feed(open_model(encoder), texts, None, None, CPU)
    expected = encoder.encode(texts.items[0], output_value=None)["input_ids"]
    assert feed.example(texts)["input_ids"][0].tolist() == expected.tolist()


def test_an_embedding_model_without_labels_is_refused_by_name(bert, tmp_path):
    encoder = SentenceTransformer(str(bert))
    for model in (bert, encoder, saved(encoder, tmp_path), transformers.AutoModel.from_pretrained(bert)):
        with pytest.raises(hw.HaltwiseError, match="is an embedding model"):
            hw.fit(model, ["too few", "to fit on"])


def test_a_question_answering_model_is_refused_before_the_data_are_read(tmp_path):
    folder = fitting.save_bert(tmp_path, transformers.BertForQuestionAnswering)
    for model in (folder, transformers.BertForQuestionAnswering.from_pretrained(folder)):
        with pytest.raises(hw.HaltwiseError, match="is a question-answering model"):
            hw.fit(model, "never-read.csv")
