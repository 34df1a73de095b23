"""`fewshot` on DINOv2 against nearest prototype and logistic regression, and what fitting and adapting take.

pip install scikit-learn && python benchmarks/few_examples.py DATA

DATA holds Omniglot's two archives; flower_photos_2000.tar.gz, the flowers of speed.py; and
tiny-imagenet-200-sample.zip, ten training images a class of Tiny ImageNet in its published layout. The learner is
fitted on Tiny ImageNet's classes, so it meets flowers only in the test.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from cases import DINOV2, haltwise, record
from sklearn.linear_model import LogisticRegression

import haltwise as hw
from haltwise.inference.images import open_image
from haltwise.papers.experiments.datasets import read_tiny_imagenet
from haltwise.papers.fewshot.adapter import nearest_prototype
from haltwise.papers.fewshot.episodes import Shape, interval, mistakes
from haltwise.papers.fewshot.folders import read_classes
from haltwise.papers.fewshot.training import draws

SHAPE = Shape(5, (1, 10), "class", queries=15)
TASKS = 600
TUNING_TASKS = 60
PHOTOS = 100
SOURCE_CLASSES = 60
CPU = torch.device("cpu")


def euclidean(episodes):
    members = (episodes.labels[:, None] == torch.arange(SHAPE.ways)[:, None]).float()
    return -torch.cdist(members @ episodes.support / members.sum(2, keepdim=True), episodes.queries)


def logistic(strength, unit):
    def scores(episodes):
        rows = []
        for support, labels, queries in zip(*episodes, strict=True):
            if unit:
                support = F.normalize(support)
                queries = F.normalize(queries)
            model = LogisticRegression(C=strength, class_weight="balanced", max_iter=500)
            model.fit(support[labels >= 0], labels[labels >= 0])
            rows.append(torch.from_numpy(model.decision_function(queries).T))
        return torch.stack(rows)

    return scores


def accuracies(method, pool, tasks, role):
    errors = [mistakes(method(episodes), truth) for episodes, truth in draws(pool, SHAPE, tasks, CPU, role)]
    return 100 - 100 * torch.cat(errors)


def flowers(data):
    tiny, _ = read_tiny_imagenet(data / "tiny-imagenet-200-sample.zip")
    source = {k: list(map(tiny.fetch, tiny.places[tiny.labels == k].tolist())) for k in range(SOURCE_CLASSES)}
    learner = hw.fit("fewshot", source, backbone=DINOV2, image_size=112, shots=(1, 8))
    classes = read_classes(data / "flower_photos_2000.tar.gz")
    embedder = learner.model.embedder
    tuning = embedder.pool({name: images[:30] for name, images in classes.items()})
    test = embedder.pool({name: images[30 : 30 + PHOTOS] for name, images in classes.items()})
    # The baseline is tuned on other photos of the very same flowers, which the learner never sees.
    grid = [(10.0**power, unit) for power in range(-3, 4) for unit in (False, True)]
    best = max(grid, key=lambda setting: accuracies(logistic(*setting), tuning, TUNING_TASKS, "tuning").mean())
    steps = []

    def ours(episodes):
        result = learner.runner()(episodes)
        steps.extend(learner.steps(result.exit).tolist())
        return result.output

    methods = {
        "fewshot": ours,
        "fewshot-full": lambda episodes: learner.runner(full=True)(episodes).output,
        "prototype-cosine": nearest_prototype,
        "prototype-euclidean": euclidean,
        "logistic": logistic(*best),
    }
    found = {name: accuracies(method, test, TASKS, "test") for name, method in methods.items()}
    table = {
        name: {
            "accuracy": float(each.mean()),
            "interval": interval(each),
            "behind": float((found["fewshot"] - each).mean()),
            "paired_interval": interval(found["fewshot"] - each),
        }
        for name, each in found.items()
    }
    table["fewshot"] |= {"steps": np.mean(steps), "verdict": learner.verdict}
    table["logistic"] |= {"C": best[0], "unit_length": best[1]}
    return table


def omniglot(data):
    """Adapting is timed from the 100 decoded examples to the answers for 20 queries, with no step left out."""
    new = list(read_classes(data / "images_evaluation.zip").items())[::30][:20]
    support = {name: [open_image(image, "L") for image in images[:5]] for name, images in new}
    queries = [open_image(images[5], "L") for _, images in new]
    table = {}
    # MAML's batches are cut short: its memory is that of one task, however many there are.
    for name, options in (
        ("fewshot", ("--epochs", 0.4)),
        ("maml", ("--epochs", 0.02, "--tolerance", 0.4, "--shots", 5)),
    ):
        with tempfile.TemporaryDirectory() as folder:
            report = haltwise("fit", name, data / "images_background.zip", "--ways", 20, "--out", folder, *options)
            learner = hw.load(folder, device="cpu")
        seconds = []
        for _ in range(4):
            start = time.perf_counter()
            answers = learner.predict(queries, support=support, full=True)
            seconds.append(time.perf_counter() - start)
        table[f"omniglot-{name}"] = {
            "fit_seconds": report["seconds"],
            "fit_peak_mb": report["peak_mb"],
            "adapt_seconds": np.median(seconds),
            "steps": int(answers.steps[0]),
        }
    return table


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    record("few-examples", "python benchmarks/few_examples.py DATA", omniglot(folder) | flowers(folder))
