"""The static choices that race.py sets against haltwise: int8, fewer layers or candidates, and smaller models."""

import pickle
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product

import numpy as np
import onnx
import other_tools
import torch
from plain_onnx import plain
from torch import nn

from haltwise.core.staged import Subset
from haltwise.data.samples import Samples
from haltwise.fitting.quantisation import batches_for_scales, samples_for_scales
from haltwise.inference.preprocessing import CONTEXT
from haltwise.inference.ragged import laid_out, values_of
from haltwise.inference.ranking import Query, ranks_in
from haltwise.models.feed import collect
from haltwise.models.inputs import main_tensor
from haltwise.runtimes.onnx.runtime import Onnx, TensorSession
from haltwise.stopping.rules import Fixed

JUDGED = ("calibration", "test")
#: The first two go through haltwise's own converter, and are tried at every exit.
ENGINES = FLOAT, INT8, STOCK, OPENVINO = "float32", "int8", "stock int8", "OpenVINO int8"
FEWER_CANDIDATES = (3, 5, 8, 10, 12, 15, 18, 20, 22, 25, 27)
#: A static choice that loses no more on the test set is timed too, whether or not it is certified.
POINT = 0.01
BAGS = {"TF-IDF": other_tools.tf_idf, "model2vec": other_tools.model2vec}
#: Bags of words choose their penalty on this share of the rows.
TUNING_SHARE = 0.1


@dataclass
class Contender:
    #: From samples and a batch size to batches, each of which `run` takes.
    batches: Callable
    run: Callable


class Eager(nn.Module):
    """The reference as its user would write it: the model's own code, then its head. Or that, cut at an `exit`."""

    def __init__(self, model, exit=None):
        super().__init__()
        original = model.backbone.attached
        last = model.own_reference if exit is None else exit
        self.training = False
        self.model = original.model
        self.tap = original.taps[last]
        self.head = original.heads[last] if last < len(original.heads) else None

    def forward(self, **inputs):
        seen = []
        with self.model.get_submodule(self.tap.path).register_forward_hook(lambda *call: seen.append(call[-1])):
            self.model(**inputs)
        features = main_tensor(seen[0])
        mask = inputs.get("attention_mask")
        return features if self.head is None else self.head(features, None if mask is None else mask.bool())


class Judge:
    """Tests each choice alone at the full level, though a user who tried them all would have to share it out."""

    def __init__(self, fitted, data, references):
        self.output = fitted.model.output
        self.limit = fitted.record.limit
        self.references = references
        self.targets = {
            role: data[role].labels and self.output.targets(data[role].labels, data[role].items) for role in references
        }

    def row(self, logits):
        """For `logits` by role: whether they pass the certificate, and their quality on the test set."""
        losses = self.output.losses(logits["calibration"], self.references["calibration"], self.targets["calibration"])
        return self.quality(logits["test"]) | {"certified": self.limit.passes(self.limit.shuffled(losses, 0))}

    def quality(self, logits):
        output = self.output
        reference = self.references["test"]
        targets = self.targets["test"]
        truth = output.answers(reference) if targets is None else targets
        return {
            "quality": output.quality(logits, truth),
            "lost": float(output.losses(logits, reference, targets).mean()),
            "changed": float(output.changed(logits, reference).double().mean()),
            **output.figures(logits, truth),
        }


class Cuts:
    """One model, whole or cut short, in each engine. Its logits and its files are kept in the folder `work`."""

    def __init__(self, name, model, data, work):
        self.name = name
        self.model = model
        self.attached = model.backbone.attached
        self.feed = model.backbone.feed
        self.last = model.own_reference
        self.unused = {*CONTEXT, *model.optional_inputs()}
        self.data = data
        self.work = work
        work.mkdir(exist_ok=True)

    def finalists(self, judge):
        """Rows for the whole model, and in each engine for the least work that is certified or within a `POINT`."""
        table = self._judged(judge, product((FLOAT, INT8), range(self.last + 1)))
        # The other tools take a conversion for each exit, so they get the one that did best so far.
        best = self._cheapest(table, FLOAT, lambda row: row["certified"])
        exits = {self.last, *(table[name]["exit"] for name in best)}
        table |= self._judged(judge, [(STOCK, self.last), *product([OPENVINO], sorted(exits))])
        names = []
        for engine in ENGINES:
            names.append(self._name(engine, self.last, None))
            names += self._cheapest(table, engine, lambda row: row["certified"])
            names += self._cheapest(table, engine, lambda row: row["lost"] <= POINT) if engine != FLOAT else []
        for name in names:
            self._file(table[name]["engine"], table[name]["exit"])
        return {name: table[name] for name in names}

    def contenders(self, table):
        rows = {name: row for name, row in table.items() if row.get("model") == self.name}
        runners = {key: self.runner(*key) for key in {(row["engine"], row["exit"]) for row in rows.values()}}
        return {
            name: Contender(partial(self._batches, row["top"]), runners[row["engine"], row["exit"]])
            for name, row in rows.items()
        }

    def runner(self, engine, exit):
        file = self._file(engine, exit)
        run = other_tools.open_openvino(file) if engine == OPENVINO else TensorSession(file)
        return first_output(run) if engine in (FLOAT, INT8) else lambda batch: run(self._own_inputs(batch))

    def logits(self, role, engine, exit):
        is_unrolled = engine in (FLOAT, INT8)
        file = self.work / (f"{role}-{engine}.npy" if is_unrolled else f"{role}-{engine}-{exit}.npy")
        if not file.exists():
            network = self._unrolled(engine) if is_unrolled else self.runner(engine, exit)
            found = collect(network, self.feed, self.data[role], f"{self.name}, {engine}, {role}")
            np.save(file, torch.stack(list(map(values_of, found))))
        return laid_out(torch.from_numpy(np.load(file)[exit if is_unrolled else 0]), self._layouts[role])

    def _judged(self, judge, choices):
        table = {}
        for engine, exit in choices:
            logits = {role: self.logits(role, engine, exit) for role in JUDGED}
            for top in [None, *FEWER_CANDIDATES] if self.model.output.name == "ranking" else [None]:
                row = {"model": self.name, "engine": engine, "exit": exit, "top": top}
                table[self._name(engine, exit, top)] = row | judge.row({r: _first(logits[r], top) for r in JUDGED})
        return table

    def _name(self, engine, exit, top):
        parts = [self.name, exit != self.last and f"cut after {self.attached.taps[exit].path}", top and f"top {top}"]
        return ", ".join([*filter(None, parts), engine])

    def _cheapest(self, table, engine, is_good):
        """One name, or none."""

        def work(name):
            return self.attached.taps[table[name]["exit"]].work * (table[name]["top"] or max(FEWER_CANDIDATES) + 1)

        return sorted((name for name, row in table.items() if row["engine"] == engine and is_good(row)), key=work)[:1]

    def _file(self, engine, exit):
        file = self.work / f"{engine}-{exit}.{'xml' if engine == OPENVINO else 'onnx'}"
        if file.exists():
            return file
        scales = list(map(self._own_inputs, self._scales))
        if engine == OPENVINO:
            other_tools.write_openvino(Eager(self.model, exit), scales, file)
        elif engine == STOCK:
            onnx.save(plain(Eager(self.model, exit), scales[0], scales), file)
        else:
            graph = self._onnx.graph(Subset(self.attached, [exit]))
            onnx.save((graph.quantised(self._scales) if engine == INT8 else graph).adaptive(Fixed()), file)
        return file

    def _own_inputs(self, batch):
        return {name: value for name, value in batch.items() if name not in self.unused}

    def _unrolled(self, engine):
        return Subset(self.attached, range(self.last + 1)) if engine == FLOAT else self._every_exit_in_int8

    def _batches(self, top, samples, size):
        """A ranking's batch of one is a query. In larger ones a static choice may sort the pairs of all queries."""
        if self.model.output.name == "ranking":
            samples = Samples("text", [Query(q.text, q.documents[:top], q.scores[:top]) for q in samples.items])
            if size == 1:
                return [self.feed.place(inputs) for _, inputs in self.feed.preprocessor.served(samples.items, 1)]
        return [inputs for _, inputs in self.feed.batches(samples, size)]

    @cached_property
    def _layouts(self):
        return {role: self.feed.layout(samples) for role, samples in self.data.items() if role != "train"}

    @cached_property
    def _onnx(self):
        return Onnx(self.model.backbone.example)

    @cached_property
    def _scales(self):
        return scale_batches(self.feed, self.data["train"])

    @cached_property
    def _every_exit_in_int8(self):
        return TensorSession(self._onnx.graph(self._unrolled(FLOAT)).quantised(self._scales).unrolled())


class Bags:
    """Models of words and pairs of words. They learn the labels, or else the reference's answers."""

    def __init__(self, cuts):
        self.cuts = cuts
        self.output = cuts.model.output
        self.data = cuts.data
        is_for_them = self.output.name in ("single-label", "multi-label") and self.data["train"].kind == "text"
        self.files = {name: cuts.work / f"{name}.pickle" for name in BAGS if is_for_them}

    def finalists(self, judge):
        table = {}
        for name, file in self.files.items():
            if not file.exists():
                file.write_bytes(pickle.dumps(self._trained(BAGS[name])))
            bag = pickle.loads(file.read_bytes())
            table[name] = judge.row({role: bag(self.data[role].items) for role in JUDGED})
        return table

    def contenders(self):
        """Their time always includes tokenising, which they do not offer apart."""
        return {name: Contender(_text_batches, pickle.loads(file.read_bytes())) for name, file in self.files.items()}

    def _trained(self, train):
        texts, targets = self._examples
        held = round(TUNING_SHARE * len(self.data["train"]))
        columns = targets if targets.ndim == 1 else targets[:, : self.output.decoder.width].long()
        bags = []
        for probabilities in train(texts[held:], columns[held:].numpy()):
            shift = self._shift(_logits(probabilities, 0, texts[:held]), targets[:held])
            bags.append(partial(_logits, probabilities, shift))
        return max(bags, key=lambda bag: self.output.quality(bag(texts[:held]), targets[:held]))

    def _shift(self, logits, targets):
        """What moves a multi-label bag's own best threshold to the one by which it is judged."""
        if self.output.name != "multi-label":
            return 0
        own = copy(self.output)
        own.tune(logits, targets)
        return self.output.decoder.boundary - own.decoder.boundary

    @cached_property
    def _examples(self):
        training = self.data["train"]
        texts = [*training.items, *(self.data["unlabelled"].items if "unlabelled" in self.data else ())]
        targets = [] if training.labels is None else [self.output.targets(training.labels, training.items)]
        if asked := texts[sum(map(len, targets)) :]:
            reference = self.cuts.runner(OPENVINO, self.cuts.last)
            [logits] = collect(reference, self.cuts.feed, Samples("text", asked), "Asking")
            targets.append(self.output.answers(logits))
        return texts, torch.cat(targets)


def scale_batches(feed, training):
    """The batches from which int8 takes its scales."""
    samples = replace(training, labels=None).take(range(samples_for_scales(feed, training)))
    return batches_for_scales(feed, samples)


def first_output(session):
    return lambda batch: session(batch)[:1]


def _logits(probabilities, shift, texts):
    return torch.from_numpy(probabilities(list(texts))).double().logit(1e-12).float() + shift


def _first(logits, top):
    """With the candidates after the first `top` left last, in the retriever's order."""
    if top is None:
        return logits
    ranks = torch.from_numpy(ranks_in(logits))[:, None]
    return logits.holding(logits.values.where(ranks < top, -1e3 - ranks))


def _text_batches(samples, size):
    return [samples.items[start : start + size] for start in range(0, len(samples), size)]
