"""The cases of race.py: each one's model, options and data. Every split is the same for every seed."""

import csv
import json
import random
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import transformers
from cases import DINOV2, MINILM_L6, SST2
from scipy import sparse

MINILM_L12 = "sentence-transformers/all-MiniLM-L12-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
RESNET = "microsoft/resnet-50"
CANDIDATES = 30


@dataclass(frozen=True)
class Case:
    #: A name, or a function from the case's paths and its work folder to one.
    model: str | Callable
    #: From the folder of data and the work folder to paths by role: train, calibration, test and perhaps unlabelled.
    paths: Callable
    tolerance: float
    #: How many test samples are timed. Quality is measured on all of them.
    timed: int
    has_labels: bool = True
    options: tuple[str, ...] = ()
    #: Otherwise it is fitted for torch, which takes a large model far less memory, and then exported in float32.
    int8: bool = True
    #: Where the head is new: the cheaper model that a user might give one instead, and the options of that `fit`.
    smaller: tuple[str, ...] = ()
    #: A case without labels, whose fits this one only calibrates again, with them.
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


def sst2(data, work):
    """The logs are whole sentences of other reviews, as the model will serve."""
    # Most rows of train.tsv are fragments of a few words.
    header, *rows = lines(data / "SST-2/train.tsv")
    sentences = random.Random(0).sample([row for row in rows if len(row.split()) > 10], 5000)
    paths = {"train": work / "sst2.tsv", "calibration": data / "SST-2/dev.tsv", "test": data / "SST-2/test_labeled.tsv"}
    paths["train"].write_text("\n".join([header, *sentences]), encoding="utf-8")

    def letters(text):
        return re.sub("[^a-z]", "", text.lower())

    held = {letters(row) for role in ("calibration", "test") for row in lines(paths[role])}
    logs = [row for row in shuffled(lines(data / "review_sentences/sentences.txt")) if 5 < len(row.split()) < 45]
    logs = [{"text": row} for row in logs if letters(row) not in held]
    phrases = [{"text": row.split("\t")[0]} for row in rows if len(row.split()) > 6]
    return paths | written(work, "sst2", {"unlabelled": logs[: len(phrases)] + phrases})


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
    parts = {"fine-tuning": rows[:4000], "train": rows[:-2500], "calibration": rows[-2500:], "test": test}
    return written(work, "ag-news", parts)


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
                copies = work / name / role / folder.name
                copies.mkdir(parents=True, exist_ok=True)
                for file in part:
                    if not (copies / file.name).exists():  # Another run may be reading it.
                        shutil.copy(file, copies)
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
    parts = {"train": rows[:500], "calibration": rows[1500:], "test": retrieved(data, "test", 400)}
    return written(work, "squad", parts)


def news_texts(data, work):
    """The texts of the test file that are not tested on are the further inputs."""
    rows, test = ([{"text": row["text"]} for row in part] for part in news(data))
    test = shuffled(test)
    parts = {"train": rows[2000:], "calibration": rows[:2000], "test": test[:500], "unlabelled": test[500:]}
    return written(work, "news", parts)


def wnut17(data, work):
    return {
        role: data / f"wnut17/{name}.txt"
        for role, name in (("train", "train"), ("calibration", "dev"), ("test", "test"))
    }


def goemotions(data, work):
    names = lines(data / "goemotions/emotions.txt")

    def records(split, count):
        rows = [row.split("\t") for row in shuffled(lines(data / f"goemotions/{split}.tsv"))[:count]]
        return [{"text": text, "labels": [names[int(id)] for id in ids.split(",")]} for text, ids, _ in rows]

    parts = {"train": records("train", 15_000), "calibration": records("dev", 4000), "test": records("test", 3000)}
    return written(work, "goemotions", parts)


CASES = {
    "sst2-cascade": Case(SST2, sst2, 0.02, 256, has_labels=False),
    "sst2-labels": Case(SST2, sst2, 0.02, 256, fitted_as="sst2-cascade"),
    "ag-news": Case(fine_tuned, ag_news, 0.01, 256),
    "banking77-cascade": Case(MINILM_L12, banking77, 0.01, 1024, smaller=MINILM_L6),
    "flowers-cascade": Case(
        DINOV2,
        photos("flower_photos", 100),
        0.02,
        160,
        options=("--image-size", "112"),
        smaller=(DINOV2, "--image-size", "84", "--blocks", "encoder.layer.10"),
    ),
    "imagenette": Case(RESNET, photos("imagenette", 50), 0.02, 96, has_labels=False),
    "reranker": Case(RERANKER, squad, 0.01, 64),
    "reranker-unlabelled": Case(RERANKER, squad, 0.01, 64, has_labels=False),
    "ner": Case("dslim/bert-base-NER", news_texts, 0.03, 128, has_labels=False, int8=False),
    "wnut17": Case("google-bert/bert-base-cased", wnut17, 0.03, 256, int8=False),
    "goemotions": Case(MINILM_L12, goemotions, 0.01, 512, smaller=MINILM_L6),
}
