"""Tiny NLI models, one for each way in which tokenizers lay out a pair."""

import string

import torch
import transformers
from fitting import FILLER, TOPICS

WORDS = [*FILLER, *(word for row in TOPICS.values() for word in row), "this", "example", "about", ",", "."]
SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
LIMIT = 40
MNLI = ("contradiction", "neutral", "entailment")


def _numbered(tokens):
    return {token: index for index, token in enumerate(dict.fromkeys(tokens))}


def _word_pieces(kind=transformers.BertTokenizer, **options):
    return kind(vocab=_numbered(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]), **options)


def _byte_pairs(**options):
    """Each word is merged letter by letter, after its space."""
    merges = list(dict.fromkeys((f"Ġ{word[:end]}", word[end]) for word in WORDS for end in range(len(word))))
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "Ġ", *string.ascii_letters, ",", ".", *map("".join, merges)]
    return transformers.RobertaTokenizer(vocab=_numbered(tokens), merges=merges, **options)


def _unigrams(**options):
    tokens = ["<unk>", "<s>", "</s>", "<cls>", "<sep>", "<pad>", "<mask>", "<eod>", "<eop>", "▁"]
    vocabulary = [(token, -1.0) for token in [*tokens, *(f"▁{word}" for word in WORDS)]]
    return transformers.XLNetTokenizer(vocab=vocabulary, **options)


BART = {"d_model": 32, "max_position_embeddings": LIMIT, "init_std": 0.2}
for side in ("encoder", "decoder"):
    BART |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 64}
#: By model type, its tokenizer and its settings.
FAMILIES = {
    "bert": (_word_pieces, SIZES | {"max_position_embeddings": LIMIT}),
    "deberta-v2": (_word_pieces, SIZES | {"relative_attention": True, "pooler_hidden_size": 32, "position_buckets": 8}),
    "roberta": (_byte_pairs, SIZES | {"max_position_embeddings": LIMIT + 2}),
    "bart": (_byte_pairs, BART),
    "xlnet": (_unigrams, {"d_model": 32, "n_layer": 1, "n_head": 2, "d_inner": 64}),
}


def save_nli(folder, family="bert", names=MNLI, sizes=None, **tokenizing):
    make_tokenizer, settings = FAMILIES[family]
    tokenizer = make_tokenizer(**{"model_max_length": LIMIT} | tokenizing)
    labels = {"id2label": dict(enumerate(names)), "label2id": _numbered(names)}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=len(tokenizer), initializer_range=0.2, **labels, **settings | (sizes or {})
    )
    torch.manual_seed(0)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
