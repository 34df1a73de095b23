"""Which students suit the user's model, and the weights that they start from."""

from itertools import islice
from typing import cast

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from haltwise.data.samples import Samples
from haltwise.inference.errors import HaltwiseError, first_line, warn
from haltwise.inference.preprocessing import TextPreprocessor
from haltwise.inference.progress import log
from haltwise.inference.ranking import Candidates
from haltwise.models.attached import Attached
from haltwise.models.backbone import Backbone
from haltwise.models.heads import Head
from haltwise.models.inputs import UNNAMED
from haltwise.outputs.base import Output
from haltwise.students import mobilenet
from haltwise.students.encoders import (
    CPU_DEPTH,
    MAX_DEPTH,
    RERANKER_WORK,
    depth_within,
    encoder_for,
    load_encoder,
    load_reranker,
    suits,
    vocabulary_size,
)
from haltwise.students.networks import Downsized, MobileNet, NGrams, Student, cuts_quietly, network_of
from haltwise.students.pretrained import MOBILENET, RERANKER, with_terms
from haltwise.students.ranking import Overlap

#: An image student's side, as a share of the reference's. Below the least side, little is left to see.
SIDE_SHARE = 0.625
LEAST_SIDE = 56
#: A small network's arithmetic is slow for its amount, so it pays only before a model with this many times as much.
LEAST_WORK_RATIO = 8
NGRAM_WIDTH = 128
#: An encoder of fewer layers learns too little.
LEAST_DEPTH = 2
#: A student needs a vector for every token, so a model with a larger vocabulary gets none.
MOST_TOKENS = 300_000
#: How rare a token is, is counted in this many documents.
MOST_COUNTED = 20_000
#: The width of the word vectors by which a query's tokens are matched with a document's.
MATCHING_WIDTH = 96


def choose_students(
    backbone: Backbone, output: Output, training: Samples, name: str, work: float | None = None
) -> list[Attached]:
    """Make the untrained students that suit a model, cheapest first.

    `name` is "auto", "none" or that of a pretrained encoder. `work` is the reference's for one token, if that is not
    the model in `backbone`.
    """
    preprocessor = backbone.feed.preprocessor
    outputs = output.decoder.width
    networks: list[Student] = []
    downsized = []
    if isinstance(preprocessor, TextPreprocessor) and "input_ids" in backbone.example:
        work = work or backbone.attached.taps[-1].work / backbone.example["input_ids"].shape[1]
        networks = [] if name == "none" else _text_students(backbone, preprocessor, training, name, work)
        if preprocessor.context:  # N-grams answer for a whole text, and cannot compare two.
            networks = [each for each in networks if not isinstance(each, NGrams)]
        if isinstance(preprocessor, Candidates):  # The overlap is free, and so is there even with no student.
            small = _small_reranker(preprocessor, training, work) if name == "auto" else []
            networks = [_overlap(backbone, preprocessor, training), *small, *networks]
    elif name == "none":
        return []
    elif name != "auto":
        raise HaltwiseError(f"--student {name} names an encoder for texts, but the data are {training.kind}s. Drop it.")
    elif preprocessor.takes == "image" and len(backbone.example) == 1:
        networks = _mobilenet(backbone)
        downsized = _downsized(backbone, outputs)
    students = [each.to(backbone.feed.device).with_exits(backbone, outputs) for each in networks] + downsized
    for head in (head for student in students if not network_of(student).is_frozen for head in student.heads):
        cast(Head, head).rescale(*output.logit_scale())
    return [student for student in students if cuts_quietly(student, backbone.example) or backbone.attached.obstacle]


def _text_students(
    backbone: Backbone, preprocessor: TextPreprocessor, training: Samples, name: str, work: float
) -> list[Student]:
    """Make the text students. Only a large reranker gets any, as few layers cannot learn to rank in minutes."""
    compares = isinstance(preprocessor, Candidates) or not isinstance(training.items[0], str)
    most = CPU_DEPTH if backbone.feed.device.type == "cpu" and not compares else MAX_DEPTH
    if name != "auto":
        encoder = load_encoder(name, preprocessor, work)
    elif (
        depth_within(work) < (MAX_DEPTH if isinstance(preprocessor, Candidates) else LEAST_DEPTH)
        or len(preprocessor.tokenizer) > MOST_TOKENS
    ):
        return []
    else:
        try:
            name = encoder_for(preprocessor.tokenizer, preprocessor.plain(training.items[:200])[1])
            log.info("A student starts from %s, which is downloaded unless it is in the cache.", name)
            encoder = load_encoder(name, preprocessor, work, most)
        except HaltwiseError as error:
            warn(f"There is no encoder among the students, since no pretrained encoder could be had: {error}")
            return [_ngrams(_own_vectors(backbone, vocabulary_size(preprocessor)))]
    return [_ngrams(encoder.tokens.weight, name), encoder]


def _small_reranker(preprocessor: Candidates, training: Samples, work: float) -> list[Student]:
    """Make the pretrained reranker, if pairs are laid out as it knows them and it can read their language."""
    tokenizer = preprocessor.tokenizer
    is_laid_out = preprocessor.padding == "right" and None not in (tokenizer.cls_token_id, tokenizer.sep_token_id)
    if not is_laid_out or work < LEAST_WORK_RATIO * RERANKER_WORK or len(tokenizer) > MOST_TOKENS:
        return []
    try:
        if not suits(RERANKER, tokenizer, preprocessor.plain(training.items[:200])[1]):
            log.info("There is no small reranker among the students, since it reads only English.")
            return []
        log.info("A student starts from %s, which is downloaded unless it is in the cache.", with_terms(RERANKER))
        return [load_reranker(preprocessor, work)]
    except HaltwiseError as error:
        cause = first_line(error.__cause__ or error)
        warn(f"There is no small reranker among the students, since {RERANKER} could not be had: {cause}")
        return []


@torch.no_grad()
def _overlap(backbone: Backbone, preprocessor: Candidates, training: Samples) -> Overlap:
    tokenizer = preprocessor.tokenizer
    separator = tokenizer.sep_token_id if tokenizer.sep_token_id is not None else tokenizer.eos_token_id
    vectors = _principal_components(_own_vectors(backbone, vocabulary_size(preprocessor)), MATCHING_WIDTH)
    network = Overlap(len(vectors), vectors.shape[1], -1 if separator is None else separator)
    network.vectors.copy_(F.normalize(vectors))
    documents = list(islice(dict.fromkeys(each for query in training.items for each in query.documents), MOST_COUNTED))
    ids = tokenizer(documents, truncation=True, max_length=preprocessor.max_length)["input_ids"]
    counts = torch.tensor([each for row in ids for each in set(row)]).bincount(minlength=len(network.rarity))
    network.rarity.copy_(((len(documents) + 1) / (counts + 1)).log())
    return network


def _own_vectors(backbone: Backbone, vocabulary: int) -> Tensor:
    tables = [module.weight for module in backbone.attached.model.modules() if isinstance(module, nn.Embedding)]
    fitting = [table[:vocabulary].float().cpu() for table in tables if len(table) >= vocabulary]
    return fitting[0] if fitting else torch.randn(vocabulary, NGRAM_WIDTH)


@torch.no_grad()
def _ngrams(vectors: Tensor, origin: str | None = None) -> NGrams:
    """Make n-grams from the principal components of pretrained `vectors`, so that unseen words mean something too."""
    components = _principal_components(vectors, NGRAM_WIDTH)
    network = NGrams(len(components), components.shape[1], origin)
    network.tokens.weight.copy_(components / components.std())
    return network


def _principal_components(vectors: Tensor, most: int) -> Tensor:
    centred = vectors - vectors.mean(0)
    _, directions = torch.linalg.eigh(centred.T @ centred)
    return centred.mm(directions[:, -most:])


def _mobilenet(backbone: Backbone) -> list[Student]:
    [images] = backbone.example.values()
    if images.ndim != 4 or images.shape[1] != 3:
        return []
    shrinking = min(mobilenet.SIDE / min(images.shape[2:]), 1)
    height, width = (round(shrinking * side) for side in images.shape[2:])
    least_work = LEAST_WORK_RATIO * mobilenet.PIXEL_WORK * height * width
    if min(height, width) < LEAST_SIDE or backbone.attached.taps[-1].work < least_work:
        return []
    network = MobileNet(height, width)
    log.info("A student starts from %s, which is downloaded unless it is in the cache.", with_terms(MOBILENET))
    try:
        mobilenet.load_imagenet_weights(network)
    except Exception as error:  # The hub's client and the file's reader each have their own.
        warn(f"There is no MobileNet among the students, since its weights could not be had: {first_line(error)}")
        return []
    black, white = (_as_input(backbone, colour) for colour in ("black", "white"))
    mean, spread = torch.tensor([mobilenet.MEAN, mobilenet.SPREAD])[..., None, None]
    network.scale.copy_(1 / (white - black) / spread)
    network.shift.copy_(-black * network.scale - mean / spread)
    return [network]


def _as_input(backbone: Backbone, colour: str) -> Tensor:
    """Find the values (3, 1, 1) that the preprocessor gives that colour, in the middle and away from any margin."""
    [images] = backbone.feed.example(Samples("image", [Image.new("RGB", (64, 64), colour)])).values()
    return images[0, :, images.shape[2] // 2, images.shape[3] // 2, None, None].float().cpu()


def _downsized(backbone: Backbone, outputs: int) -> list[Attached]:
    [(name, images)] = backbone.example.items()
    if images.ndim != 4 or name.startswith(UNNAMED):
        return []
    # The first convolution of a vision transformer cuts the image into patches, of which none may be left over.
    strides = [module.stride[0] for module in backbone.attached.model.modules() if isinstance(module, nn.Conv2d)]
    step = strides[0] if strides and strides[0] > 4 else 16
    height, width = (round(SIDE_SHARE * side / step) * step for side in images.shape[2:])
    if min(height, width) < LEAST_SIDE:
        return []
    try:
        return [Downsized(backbone.attached.model, height, width).with_exits(backbone, outputs)]
    except HaltwiseError as error:
        log.info("The model is not its own student, since it takes no smaller image (%s).", first_line(error))
        return []
