"""Starting a student from a pretrained text encoder, so that it reads the tokens of the user's model."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from haltwise.inference.errors import HaltwiseError, first_line
from haltwise.inference.huggingface import HuggingFace, load_pretrained
from haltwise.inference.preprocessing import SAMPLED, TEXTS, TextPreprocessor
from haltwise.models.cut import difference
from haltwise.models.sources import open_model
from haltwise.students.networks import Encoder
from haltwise.students.pretrained import ENGLISH, MULTILINGUAL, RERANKER, REVISIONS
from haltwise.students.ranking import Reranker

#: The hidden size of both default encoders, and the multiply-adds for one token in one of their layers.
WIDTH = 384
LAYER_WORK = 12 * WIDTH**2
#: The multiply-adds for one token in all of the small reranker.
RERANKER_WORK = 2 * 12 * 128**2
#: A student has at most this many layers, and this share of the reference's work.
MAX_DEPTH = 6
MAX_SHARE = 0.55
#: In the minutes that a CPU has, more texts gain more than further layers do, unless two texts must be compared.
CPU_DEPTH = 3
#: A pretrained encoder suits texts for which it needs at most this many tokens for each of the reference's.
MAX_TOKEN_RATIO = 1.2
MAX_UNKNOWN = 0.01
#: The size of the mark on a capitalised token, beside that of its vector.
CAPITAL = 0.4
ROLES = {"bos": "cls", "eos": "sep", "cls": "cls", "sep": "sep", "pad": "pad", "unk": "unk", "mask": "mask"}


def depth_within(reference_work: float, layer_work: float = LAYER_WORK) -> int:
    """Count the layers that a student may have, given the multiply-adds for one token."""
    return min(int(MAX_SHARE * reference_work / layer_work), MAX_DEPTH)


def encoder_for(tokenizer: HuggingFace | None, items: Sequence[str | Sequence[str]]) -> str:
    """Name the encoder that suits the language of these texts or pairs, going by a `tokenizer` that does."""
    return ENGLISH if suits(ENGLISH, tokenizer or _tokenizer_of(MULTILINGUAL), items) else MULTILINGUAL


def suits(name: str, tokenizer: HuggingFace, items: Sequence[str | Sequence[str]]) -> bool:
    """Check that the pretrained `name` knows the words of these texts or pairs about as well as `tokenizer` does."""
    texts = [item if isinstance(item, str) else " ".join(item) for item in items[:: len(items) // SAMPLED + 1]]
    theirs = _tokenizer_of(name)
    ids = [each for row in theirs(texts, verbose=False)["input_ids"] for each in row]
    own = sum(map(len, tokenizer(texts, verbose=False)["input_ids"]))
    return len(ids) <= MAX_TOKEN_RATIO * own and ids.count(theirs.unk_token_id) <= MAX_UNKNOWN * len(ids)


def load_reranker(preprocessor: TextPreprocessor, reference_work: float) -> Reranker:
    """Copy the small pretrained reranker, with a vector for each of the `preprocessor`'s tokens."""
    encoder = load_encoder(RERANKER, preprocessor, reference_work, learns=False)
    reranker = Reranker(preprocessor.tokenizer.sep_token_id, **encoder.arguments)
    reranker.encoder = encoder
    return reranker


@torch.no_grad()
def load_encoder(
    name: str, preprocessor: TextPreprocessor, reference_work: float, most: int = MAX_DEPTH, learns: bool = True
) -> Encoder:
    """Copy at `most` so many layers of the pretrained `name`, with a vector for each of the `preprocessor`'s tokens.

    If the copy `learns` and ignores case, capitals are marked, since the reference may go by them.
    """
    model: HuggingFace = open_model(name, REVISIONS.get(name)).model.float()
    tokenizer = _tokenizer_of(name)
    try:
        encoder = _copied(name, model.base_model, reference_work, most)
        tokens = tokenizer(TEXTS[1], return_tensors="pt")
        expected = model.base_model(**tokens, output_hidden_states=True).hidden_states[len(encoder.layers)]
        if difference(expected, encoder(**tokens)) > 1e-3:
            raise ValueError("its layers compute something else")
    except (AttributeError, StopIteration, RuntimeError, TypeError, ValueError) as error:
        raise HaltwiseError(
            f"Expected a student laid out as BERT, RoBERTa or DistilBERT is, but {name} is a {type(model).__name__} "
            f"({first_line(error)}). Name another, such as {ENGLISH}."
        ) from error
    table = _translated(encoder.tokens.weight, tokenizer, preprocessor)
    if learns and tokenizer("A")["input_ids"] == tokenizer("a")["input_ids"]:
        direction = torch.randn(table.shape[1], generator=torch.Generator().manual_seed(0))
        table[_capitals(preprocessor.tokenizer)] += CAPITAL * encoder.tokens.weight.std() * direction
    encoder.tokens = nn.Embedding.from_pretrained(table)
    encoder.arguments["vocabulary"] = len(table)
    return encoder


def vocabulary_size(preprocessor: TextPreprocessor) -> int:
    return int(max(*preprocessor.tokenizer.get_vocab().values(), preprocessor.pad_id or 0)) + 1


def _tokenizer_of(name: str) -> HuggingFace:
    return load_pretrained("AutoTokenizer", name, REVISIONS.get(name))


def _copied(name: str, model: HuggingFace, reference_work: float, most: int) -> Encoder:
    embeddings = model.embeddings
    layers = next(module for module in model.modules() if isinstance(module, nn.ModuleList))
    matrices = [weight for weight in layers[0].parameters() if weight.ndim == 2]
    depth = depth_within(reference_work, sum(weight.numel() for weight in matrices))
    tokens = embeddings.word_embeddings.weight
    padding = embeddings.position_embeddings.padding_idx
    positions = embeddings.position_embeddings.weight[0 if padding is None else padding + 1 :]
    encoder = Encoder(
        origin=name,
        vocabulary=len(tokens),
        positions=len(positions),
        width=tokens.shape[1],
        heads=model.config.num_attention_heads,
        inner=matrices[-1].shape[1],
        depth=min(max(depth, 1), len(layers), most),
        eps=embeddings.LayerNorm.eps,
    )
    encoder.tokens.weight.copy_(tokens)
    encoder.positions.weight.copy_(positions)
    # DistilBERT has no vectors for the two texts of a pair, and RoBERTa one for both.
    encoder.types.weight.zero_()
    if hasattr(embeddings, "token_type_embeddings"):
        encoder.types.weight.copy_(embeddings.token_type_embeddings.weight[:2])
    encoder.norm.load_state_dict(embeddings.LayerNorm.state_dict())
    for ours, theirs in zip(encoder.layers, layers, strict=False):
        ours.load_state_dict(dict(zip(ours.state_dict(), theirs.parameters(), strict=True)))
    return encoder


def _translated(vectors: Tensor, tokenizer: HuggingFace, preprocessor: TextPreprocessor) -> Tensor:
    """Give each of the `preprocessor`'s tokens the mean of the `vectors` of the pieces that `tokenizer` makes of it."""
    theirs = tokenizer.get_vocab()
    ours = preprocessor.tokenizer.get_vocab()
    for role, their_role in ROLES.items():
        token = getattr(preprocessor.tokenizer, f"{role}_token")
        their_id = getattr(tokenizer, f"{their_role}_token_id")
        if token is not None and their_id is not None:
            theirs[token] = their_id
    pieces = {index: [theirs[token]] for token, index in ours.items() if token in theirs}
    if others := [index for index in ours.values() if index not in pieces]:
        texts = preprocessor.tokenizer.batch_decode([[index] for index in others])
        pieces |= dict(zip(others, tokenizer(texts, add_special_tokens=False)["input_ids"], strict=True))
    table = torch.zeros(vocabulary_size(preprocessor), vectors.shape[1])
    for index, ids in pieces.items():
        if ids:
            table[index] = vectors[ids].mean(0)
    return table


def _capitals(tokenizer: HuggingFace) -> list[int]:
    """List the ids of the tokens that start with a capital letter."""
    special = set(tokenizer.all_special_ids)
    words = {index: token.lstrip("#▁Ġ") for token, index in tokenizer.get_vocab().items() if index not in special}
    return [index for index, word in words.items() if word[:1].isupper() and word[:1].isascii()]
