"""The cases of speed.py: each one's model, options and data. Every split is the same for every seed."""

import csv
import json
import random
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import transformers
from cases import DINOV2, MINILM_L6, SST2
from scipy import sparse

MINILM_L12 = "sentence-transformers/all-MiniLM-L12-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SMALLER_RERANKER = ("cross-encoder/ms-marco-MiniLM-L4-v2",)
NLI = "cross-encoder/nli-MiniLM2-L6-H768"
#: The classes of AG News, in words that fit "This example is {}."
TOPICS = "world news,sports,business,science and technology"
RESNET = "microsoft/resnet-50"
CANDIDATES = 30


@dataclass(frozen=True)
class Case:
    #: A name, or a function from the case's paths and its work folder to one.
    model: str | Callable
    #: From the folder of data and the work folder to paths by role: train, calibration, test and perhaps unlabelled.
    #: Where there are `logs`, they hold train and calibration together, and our fit gets them alone.
    paths: Callable
    tolerance: float
    #: How many test samples are timed. Quality is measured on all of them.
    timed: int
    has_labels: bool = True
    #: The options that define the reference, for our fit and for that of the rivals' heads.
    options: tuple[str, ...] = ()
    #: How many training samples the rivals' heads learn from, if not from all.
    for_heads: int | None = None
    #: The cheaper model that a user might take, or give a new head, instead; and the options of that `fit`.
    smaller: tuple[str, ...] = ()
    #: Another case of the same model, whose rivals' heads and converted files this one uses.
    shares: str | None = None
    #: Another case without labels, whose fit this one certifies again with them. `--cold` leaves that fit as it is.
    fitted_as: str | None = None

    def source(self, paths, work):
        return self.model(paths, work) if callable(self.model) else self.model


def written(work, name, parts):
    """Each part's records as a file of JSON Lines."""
    for role, records in parts.items():
        (work / f"{name}-{role}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    return {role: work / f"{name}-{role}.jsonl" for role in parts}


def lines(path):
    return path.read_text(encoding="utf-8").splitlines()


def shuffled(rows):
    return random.Random(0).sample(rows, len(rows))


def first(path, count, work):
    """A copy in `work` of a file's first `count` lines, or of as many photos from all the classes of a folder."""
    copy = work / f"first-{count}-{path.name}"
    if path.is_file():
        copy.write_text("\n".join(lines(path)[:count]) + "\n", encoding="utf-8")
        return copy
    classes = sorted(path.iterdir())
    for folder in classes:
        copied(sorted(folder.iterdir())[: count // len(classes)], copy / folder.name)
    return copy


def copied(files, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for file in files:
        if not (folder / file.name).exists():  # Another run may be reading it.
            shutil.copy(file, folder)


def review_sentences(data):
    """Sentences of film reviews, none of which is in SST-2's dev or test set."""

    def letters(text):
        return re.sub("[^a-z]", "", text.lower())

    held = {letters(row) for split in ("dev", "test_labeled") for row in lines(data / f"SST-2/{split}.tsv")}
    rows = {letters(row): row for row in lines(data / "review_sentences/sentences.txt") if 5 < len(row.split()) < 45}
    return shuffled([row for key, row in rows.items() if key not in held])


def reviews(name, count, calibrating, data, work):
    """`count` of those sentences as logs."""
    rows = review_sentences(data)
    test, logs = rows[:2000], rows[2000:][:count]
    # Both cases' training rows start with the same 2,000, so that they can share heads.
    train = logs[:2000] + logs[2000 + calibrating :]
    parts = {"logs": logs, "train": train, "calibration": logs[2000 : 2000 + calibrating], "test": test}
    for role, texts in parts.items():
        (work / f"{name}-{role}.txt").write_text("\n".join(texts) + "\n", encoding="utf-8")
    return {role: work / f"{name}-{role}.txt" for role in parts}


def treebank(data, work):
    """SST-2's own splits, less the shortest fragments, with the other reviews as further inputs.

    Plans are ranked on those, so they hold no row that the model was trained on.
    """
    header, *rows = lines(data / "SST-2/train.tsv")
    rows = shuffled([row for row in rows if len(row.split()) > 6])
    train = work / "treebank-train.tsv"
    train.write_text("\n".join([header, *rows]) + "\n", encoding="utf-8")
    paths = {"train": train, "calibration": data / "SST-2/dev.tsv", "test": data / "SST-2/test_labeled.tsv"}
    return paths | written(work, "treebank", {"unlabelled": [{"text": text} for text in review_sentences(data)]})


def news(data):
    """The training sample without what the test set holds too, and the test set."""
    with (data / "ag_news/test.csv").open(encoding="utf-8") as file:
        test = [{"text": text, "label": int(label) - 1} for label, _, text in csv.reader(file)]
    with (data / "ag_news/train_sample.csv").open(encoding="utf-8") as file:
        sample = {row["content"]: int(row["label"]) - 1 for row in csv.DictReader(file)}
    held = {row["text"] for row in test}
    return shuffled([{"text": text, "label": label} for text, label in sample.items() if text not in held]), test


def ag_news(data, work):
    rows, test = news(data)
    parts = {"fine-tuning": rows[:4000], "train": rows[:-2500], "calibration": rows[-2500:]}
    return written(work, "ag-news", parts | {"test": shuffled(test)[:2000]})


@torch.enable_grad()
def fine_tuned(paths, work):
    """DistilBERT after two epochs, as its owner would train it."""
    folder = work / "distilbert-ag-news"
    if (folder / "config.json").exists():
        return folder
    torch.manual_seed(0)
    name = "distilbert/distilbert-base-uncased"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=4).train()
    rows = sorted(map(json.loads, lines(paths["fine-tuning"])), key=lambda row: len(row["text"]))
    batches = 2 * shuffled([rows[start : start + 16] for start in range(0, len(rows), 16)])
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, len(batches) // 10, len(batches))
    has_bfloat16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    for batch in batches:
        inputs = tokenizer([row["text"] for row in batch], padding=True, return_tensors="pt")
        with torch.autocast("cpu", torch.bfloat16, enabled=has_bfloat16):
            loss = model(**inputs, labels=torch.tensor([row["label"] for row in batch])).loss
        loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    return folder


def banking77(data, work):
    with (data / "banking_data/train.csv").open(encoding="utf-8") as file:
        rows = shuffled(list(csv.DictReader(file)))
    parts = {"train": rows[2500:], "calibration": rows[:2500]}
    return written(work, "banking77", parts) | {"test": data / "banking_data/test.csv"}


def photos(name, each):
    """`each` photos of every class test, as many calibrate, and the rest train."""

    def paths(data, work):
        for folder in sorted(path for path in (data / name).iterdir() if path.is_dir()):
            files = shuffled(sorted(folder.iterdir()))
            for role, part in (
                ("test", files[:each]),
                ("calibration", files[each : 2 * each]),
                ("train", files[2 * each :]),
            ):
                copied(part, work / name / role / folder.name)
        return {role: work / name / role for role in ("train", "calibration", "test")}

    return paths


def retrieved(data, split, count):
    """SQuAD's questions, each with BM25's best sentences of that split. The one that answers it is relevant."""
    answers, questions = (lines(data / f"squad_sentences/{side}-{split}.txt") for side in ("src", "tgt"))
    sentences = list(dict.fromkeys(answers))
    columns = {}
    cells = [
        (row, columns.setdefault(word, len(columns)))
        for row, sentence in enumerate(sentences)
        for word in re.findall(r"\w+", sentence)
    ]
    counts = sparse.csr_array((np.ones(len(cells)), np.transpose(cells))).tocoo()
    lengths = counts.sum(1)
    holders = np.bincount(counts.col)
    rarity = np.log(1 + (len(sentences) - holders + 0.5) / (holders + 0.5))
    saturation = counts.data + 1.2 * (0.25 + 0.75 * lengths[counts.row] / lengths.mean())
    counts.data = rarity[counts.col] * 2.2 * counts.data / saturation
    weights = counts.tocsc()
    for question in random.Random(0).sample(range(len(questions)), count):
        words = {columns[word] for word in re.findall(r"\w+", questions[question]) if word in columns}
        scores = weights[:, sorted(words)].sum(1)
        best = np.argsort(-scores, kind="stable")[:CANDIDATES]
        yield {
            "query": questions[question],
            "documents": [sentences[row] for row in best],
            "relevance": [int(sentences[row] == answers[question]) for row in best],
            "retriever_scores": scores[best].round(4).tolist(),
        }


def squad(data, work):
    """The thousand queries in between chose the free stage's features, so they cannot certify it."""
    rows = list(retrieved(data, "dev", 2500))
    parts = {"train": rows[:500], "calibration": rows[1500:], "test": retrieved(data, "test", 200)}
    return written(work, "squad", parts)


def news_texts(data, work):
    """The texts of the test file that are not tested on are the further inputs."""
    rows, test = ([{"text": row["text"]} for row in part] for part in news(data))
    test = shuffled(test)
    parts = {"train": rows[2000:], "calibration": rows[:2000], "test": test[:500], "unlabelled": test[500:]}
    return written(work, "news", parts)


CASES = {
    "sst2-few": Case(SST2, partial(reviews, "sst2-few", 3000, 1000), 0.01, 256, has_labels=False),
    "sst2": Case(SST2, partial(reviews, "sst2", None, 2500), 0.02, 256, has_labels=False, shares="sst2-few"),
    "treebank": Case(SST2, treebank, 0.02, 256, has_labels=False),
    "treebank-labels": Case(SST2, treebank, 0.02, 256, shares="treebank", fitted_as="treebank"),
    "ag-news": Case(fine_tuned, ag_news, 0.01, 192),
    "banking77": Case(MINILM_L12, banking77, 0.01, 512, smaller=MINILM_L6),
    "ner": Case("dslim/bert-base-NER", news_texts, 0.03, 64, has_labels=False, for_heads=250),
    "flowers": Case(
        DINOV2,
        photos("flower_photos", 100),
        0.02,
        128,
        options=("--image-size", "112"),
        smaller=(DINOV2, "--image-size", "84", "--blocks", "encoder.layer.10"),
    ),
    "imagenette": Case(RESNET, photos("imagenette", 50), 0.02, 96, has_labels=False, for_heads=100),
    "reranker": Case(RERANKER, squad, 0.01, 20, for_heads=300, smaller=SMALLER_RERANKER),
    "reranker-unlabelled": Case(
        RERANKER, squad, 0.01, 20, has_labels=False, smaller=SMALLER_RERANKER, shares="reranker"
    ),
    "zero-shot": Case(
        NLI, news_texts, 0.03, 128, has_labels=False, options=("--candidate-labels", TOPICS), for_heads=100
    ),
}
