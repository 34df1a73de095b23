"""The static choices that race.py sets against haltwise: int8, fewer layers, fewer candidates, and bags of words."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegressionCV
from sklearn.pipeline import make_pipeline

from haltwise.core.staged import Subset
from haltwise.data.samples import Samples
from haltwise.inference.ragged import laid_out, values_of
from haltwise.inference.ranking import Query, ranks_in
from haltwise.models.feed import collect
from haltwise.runtimes.onnx.runtime import Onnx, TensorSession
from haltwise.stopping.rules import Fixed
from haltwise.tasks.pretrained.quantisation import samples_for_scales

PRECISIONS = ("float32", "int8")
FEWER_CANDIDATES = (3, 5, 8, 10, 12, 15, 18, 20, 22, 25, 27)
#: Only the choices that seem fastest are converted and timed. For that guess, int8 takes this share of the time.
INT8_SHARE = 0.7
FINALISTS = 2
BAG = "TF-IDF"


@dataclass
class Contender:
    #: From samples and a batch size to batches, each of which `run` takes.
    batches: Callable
    run: Callable


def quality(output, logits, reference, targets):
    truth = output.answers(reference) if targets is None else targets
    return {
        "quality": output.quality(logits, truth),
        "lost": float(output.losses(logits, reference, targets).mean()),
        "changed": float(output.changed(logits, reference).double().mean()),
        **output.figures(logits, truth),
    }


class Statics:
    """Each is tested alone at the full level, though a user who tried them all would have to share it out."""

    def __init__(self, fitted, data, work):
        self.fitted = fitted
        self.model = fitted.model
        self.output = fitted.model.output
        self.feed = fitted.model.backbone.feed
        self.data = data
        self.work = work
        self.every_exit = Subset(self.model.backbone.attached, range(self.model.own_reference + 1))

    def judged(self):
        """Whether each passes the certificate, and its quality on the test set."""
        table = {}
        last = self.model.own_reference
        tops = [None, *FEWER_CANDIDATES] if self.output.name == "ranking" else [None]
        for precision, exit, top in product(PRECISIONS, range(last + 1), tops):
            path = self.model.backbone.attached.taps[exit].path
            name = f"{'reference' if exit == last else f'cut after {path},'} {precision}" + (
                f", top {top}" if top else ""
            )
            logits = {role: _first(self.logits(role, precision)[exit], top) for role in ("calibration", "test")}
            table[name] = {"precision": precision, "exit": exit, "top": top} | self._judged(logits)
        if self._bag is not None:
            table[BAG] = self._judged({role: self._bag(self.data[role].items) for role in ("calibration", "test")})
        return table

    def contenders(self, table, point):
        """The reference, and the few that seem fastest among the certified and among those within a `point`."""
        cuts = sorted((name for name, row in table.items() if "exit" in row), key=lambda name: self._guess(table[name]))
        names = [f"reference {precision}" for precision in PRECISIONS]
        names += [name for name in cuts if table[name]["certified"]][:FINALISTS]
        names += [name for name in cuts if table[name]["lost"] <= point][:1]
        sessions = {}
        found = {}
        for name in dict.fromkeys(names):
            row = table[name]
            key = row["precision"], row["exit"]
            if key not in sessions:
                graph = self._float.graph(Subset(self.every_exit.model, [row["exit"]]))
                graph = graph.quantised(self._int8.calibration) if row["precision"] == "int8" else graph
                sessions[key] = TensorSession(graph.adaptive(Fixed()))
            found[name] = Contender(self._batches(row["top"]), sessions[key])
        if BAG in table:
            found[BAG] = Contender(_text_batches, self._bag)
        return found

    def logits(self, role, precision):
        """At each of the reference's own exits."""
        file = self.work / f"{role}-{precision}.npy"
        if not file.exists():
            network = self.every_exit if precision == "float32" else self._unrolled
            np.save(file, torch.stack(list(map(values_of, collect(network, self.feed, self.data[role], role)))))
        layout = self.feed.layout(self.data[role])
        return [laid_out(each, layout) for each in torch.from_numpy(np.load(file))]

    def _judged(self, logits):
        references = {role: self.logits(role, "float32")[-1] for role in logits}
        losses = self.output.losses(logits["calibration"], references["calibration"], self._targets["calibration"])
        limit = self.fitted.record.limit
        found = quality(self.output, logits["test"], references["test"], self._targets["test"])
        return found | {"certified": limit.passes(limit.shuffled(losses, 0))}

    def _guess(self, row):
        cost = self.model.costs[self.model.reference - self.model.own_reference + row["exit"]]
        candidates = self.feed.rows_per_sample(self.data["test"])
        return cost * (INT8_SHARE if row["precision"] == "int8" else 1) * (row["top"] or candidates)

    def _batches(self, top):
        """A ranking's batch of one is a query. In larger ones a static choice may sort the pairs of all queries."""

        def batches(samples, size):
            if self.output.name != "ranking":
                return [inputs for _, inputs in self.feed.batches(samples, size)]
            cut = [Query(each.text, each.documents[:top], each.scores[:top]) for each in samples.items]
            if size > 1:
                return [inputs for _, inputs in self.feed.batches(Samples("text", cut), size)]
            return [self.feed.place(inputs) for _, inputs in self.feed.preprocessor.served(cut, 1)]

        return batches

    @cached_property
    def _targets(self):
        return {role: each.labels and self.output.targets(each.labels, each.items) for role, each in self.data.items()}

    @cached_property
    def _float(self):
        return Onnx(self.model.backbone.example)

    @cached_property
    def _int8(self):
        training = replace(self.data["train"], labels=None)
        scales = training.take(range(samples_for_scales(self.feed, training)))
        return Onnx(self.model.backbone.example, [inputs for _, inputs in self.feed.batches(scales, 16)])

    @cached_property
    def _unrolled(self):
        return TensorSession(self._int8.graph(self.every_exit).unrolled())

    @cached_property
    def _bag(self):
        """TF-IDF of words and pairs of words with a linear model, where there are classes to learn from."""
        training = self.data["train"]
        if self.output.name != "single-label" or training.kind != "text" or training.labels is None:
            return None
        linear = LogisticRegressionCV(Cs=[1, 10, 100], cv=3, max_iter=300)
        bag = make_pipeline(TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True), linear)
        bag.fit(list(training.items), self._targets["train"])
        return lambda texts: F.one_hot(torch.from_numpy(bag.predict(list(texts))), self.output.decoder.width).float()


def _first(logits, top):
    """With the candidates after the first `top` left last, in the retriever's order."""
    if top is None:
        return logits
    ranks = torch.from_numpy(ranks_in(logits))[:, None]
    return logits.holding(logits.values.where(ranks < top, -1e3 - ranks))


def _text_batches(samples, size):
    return [samples.items[start : start + size] for start in range(0, len(samples), size)]
