"""Small problems whose answers are lists: sets of labels, entities and rankings."""

import random

import fitting
import torch
import transformers
from fitting import FILLER, TOPICS

from haltwise.inference.ragged import values_of

TAGS = ["O", "B-cards", "I-cards", "B-loans", "I-loans"]
WORDS = [*FILLER, *(word for words in TOPICS.values() for word in words)]


def label_sets(samples, seed=0):
    chance = random.Random(seed)
    labels = [chance.sample(list(TOPICS), chance.choice([0, 1, 1, 2])) for _ in range(samples)]
    words = [chance.choices(FILLER, k=6) + [chance.choice(TOPICS[name]) for name in names] for names in labels]
    return [" ".join(chance.sample(row, len(row))) for row in words], labels


def tagged(samples, seed=0, longest=40):
    """Some texts are longer than the tiny model's 24 positions."""
    chance = random.Random(seed)
    rows = []
    for _ in range(samples):
        words = chance.choices(WORDS, k=chance.choice([4, 7, 11, longest]))
        types = [next((name for name in ("cards", "loans") if word in TOPICS[name]), None) for word in words]
        rows.append({"tokens": words, "ner_tags": [f"B-{name}" if name else "O" for name in types]})
    return rows


def queries(samples, seed=0, scored=False):
    """The relevant document shares the query's topic, and the retriever tends to put it early."""
    chance = random.Random(seed)
    rows = []
    for _ in range(samples):
        topic, *others = chance.sample(list(TOPICS), 3)
        count = chance.randint(3, 7)
        place = min(chance.randrange(count), chance.randrange(count))
        topics = [topic if at == place else chance.choice(others) for at in range(count)]
        documents = [" ".join(chance.choices(FILLER, k=chance.randint(1, 5)) + TOPICS[name]) for name in topics]
        query = " ".join(chance.choices(FILLER, k=4) + chance.choices(TOPICS[topic], k=2))
        row = {"query": query, "documents": documents, "relevance": [int(name == topic) for name in topics]}
        rows.append(row | ({"retriever_scores": [9.0 - at for at in range(count)]} if scored else {}))
    return rows


def save_tagger(folder, tags=TAGS):
    kind = transformers.BertForTokenClassification
    return fitting.save_bert(folder, kind, num_hidden_layers=2, id2label=dict(enumerate(tags)), initializer_range=0.3)


def save_reranker(folder, **settings):
    settings = {"num_hidden_layers": 2, "num_labels": 1, "initializer_range": 0.3} | settings
    return fitting.save_bert(folder, transformers.BertForSequenceClassification, **settings)


def flat(output):
    return torch.as_tensor(values_of(output))
