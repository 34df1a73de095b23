"""The static choices that speed.py sets against haltwise: int8, fewer layers or candidates, and smaller models."""

import pickle
from copy import copy
from functools import cached_property, partial

import numpy as np
import onnx
import other_tools
import torch
from plain_onnx import plain
from torch import nn

from haltwise.core.staged import Subset
from haltwise.fitting.compiling import batches_for_scales
from haltwise.inference.decoding import Result
from haltwise.inference.predictor import Predictor
from haltwise.inference.preprocessing import CONTEXT
from haltwise.inference.ragged import laid_out, values_of
from haltwise.inference.ranking import Query, ranks_in
from haltwise.models.feed import collect
from haltwise.models.inputs import main_tensor
from haltwise.runtimes.onnx.runtime import Onnx, TensorSession
from haltwise.stopping.rules import Fixed

#: The first two go through haltwise's own converter, and are tried at every exit.
ENGINES = FLOAT, INT8, STOCK, OPENVINO = "float32", "int8", "stock int8", "OpenVINO int8"
FEWER_CANDIDATES = (3, 5, 8, 10, 12, 15, 18, 20, 22, 25, 27)
#: TF-IDF chooses its penalty on this share of the rows.
TUNING_SHARE = 0.1
#: Without labels, TF-IDF learns the model's answers to at most this many texts.
MOST_ASKED = 5000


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


class Logits(nn.Module):
    """A model of transformers that returns its logits alone."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, **inputs):
        return self.model(**inputs).logits


class Judge:
    """Compares logits for `samples` with those of the `reference`, and with the labels if there are any."""

    def __init__(self, output, samples, reference):
        self.output = output
        self.reference = reference
        self.targets = samples.labels and output.targets(samples.labels, samples.items)

    def verdict(self, limit, logits):
        """Each choice is tested alone at the full level, though a user who tried all would have to share it out."""
        losses = self.output.losses(logits, self.reference, self.targets)
        return {"certified": limit.passes(limit.shuffled(losses, 0)), "calibration_loss": float(losses.mean())}

    def scores(self, logits):
        truth = self.output.answers(self.reference) if self.targets is None else self.targets
        return {
            "test_loss": float(self.output.losses(logits, self.reference, self.targets).mean()),
            "test_quality": self.output.quality(logits, truth),
        }


class Cuts:
    """One model, whole or cut short, in each engine. Its converted `files` and its `logits` are kept in folders."""

    def __init__(self, name, model, data, files, logits):
        self.name = name
        self.model = model
        self.attached = model.backbone.attached
        self.feed = model.backbone.feed
        self.last = model.own_reference
        self.unused = {*CONTEXT, *model.optional_inputs()}
        self.zero_shot = self.attached.model if model.backbone.source.zero_shot else None
        self.data = data
        self.files = files
        self.kept = logits
        for folder in (files, logits):
            folder.mkdir(parents=True, exist_ok=True)

    def judged(self, verdict):
        """A row for each choice that was tried. In each engine, the certified one of least work is a `finalist`."""
        table = {}
        for engine in (FLOAT, INT8):
            for exit, logits in enumerate(self.every_exit(self.data["calibration"], "calibration", engine)):
                table |= self._rows(engine, exit, logits, verdict)
        # The other tools take a conversion for each exit, so they start from those that did best so far.
        exits = sorted({self.last, *(row["exit"] for row in self._finalists(table))})
        for engine in (STOCK, OPENVINO):
            for exit in exits:
                rows = self._rows(engine, exit, self.logits("calibration", engine, exit), verdict)
                table |= rows
                if any(row["certified"] for row in rows.values()):
                    break
        for row in self._finalists(table):
            self._file(row["engine"], row["exit"])
            row["finalist"] = True
        return table

    def contender(self, row):
        return self._predicting(self._runner(row["engine"], row["exit"]), row["top"])

    def eager(self):
        module = Eager(self.model)
        return self._predicting(lambda batch: [module(**self._own_inputs(batch))])

    def logits(self, role, engine, exit):
        [logits] = self._collected(partial(self._runner, engine, exit), self.data[role], f"{role}-{engine}-{exit}")
        return logits

    def every_exit(self, samples, role, engine):
        """The logits at each exit, from one pass."""
        return self._collected(
            lambda: TensorSession(self._file(engine, "all"), by_rows=True), samples, f"{role}-{engine}"
        )

    def _collected(self, opened, samples, name):
        file = self.kept / f"{name}.npy"
        if not file.exists():
            found = collect(opened(), self.feed, samples, f"{self.name}, {name}")
            np.save(file, torch.stack(list(map(values_of, found))))
        layout = self.feed.layout(samples)
        return [laid_out(values, layout) for values in torch.from_numpy(np.load(file))]

    def _predicting(self, run, top=None):
        """A function from raw inputs and a batch size to answers, prepared and decoded as haltwise does it."""
        preprocessor = copy(self.feed.preprocessor)
        # No policy compares a query's candidates, so the pairs of all queries may be sorted by length.
        preprocessor.served = partial(preprocessor.batches, sort=True)

        def answer(inputs):
            logits = run(self.feed.place(inputs))[0].numpy()
            return Result(logits, np.zeros(len(logits), np.int64), np.ones(len(logits), np.float32))

        def predict(items, size):
            items = [Query(each.text, each.documents[:top], each.scores[:top]) for each in items] if top else items
            return Predictor(preprocessor, answer, self.model.output.decoder, size).predict(items)

        return predict

    def _rows(self, engine, exit, logits, verdict):
        rows = {}
        for top in [None, *FEWER_CANDIDATES] if self.model.output.name == "ranking" else [None]:
            cut = exit != self.last and f"cut after {self.attached.taps[exit].path}"
            name = ", ".join(filter(None, [self.name, cut, top and f"top {top}", engine]))
            rows[name] = {"model": self.name, "engine": engine, "exit": exit, "top": top} | verdict(_first(logits, top))
        return rows

    def _finalists(self, table):
        def work(row):
            return self.attached.taps[row["exit"]].work * (row["top"] or max(FEWER_CANDIDATES) + 3)

        certified = sorted((row for row in table.values() if row["certified"]), key=work, reverse=True)
        return list({row["engine"]: row for row in certified}.values())

    def _runner(self, engine, exit):
        file = self._file(engine, exit)
        run = other_tools.open_openvino(file) if engine == OPENVINO else TensorSession(file, by_rows=True)
        if engine in (FLOAT, INT8):
            return lambda batch: run(batch)[:1]
        if self.zero_shot:
            return lambda batch: [self.zero_shot.per_label(run(self._converted_inputs(batch))[0])]
        return lambda batch: run(self._converted_inputs(batch))

    def _file(self, engine, exit):
        """The model cut at `exit`, or with "all" its exits as outputs. It is converted if it is not there yet."""
        file = self.files / f"{engine}-{exit}.{'xml' if engine == OPENVINO else 'onnx'}"
        if file.exists():
            return file
        scales = list(map(self._converted_inputs, self._scales))
        module = Logits(self.zero_shot.nli) if self.zero_shot else Eager(self.model, None if exit == "all" else exit)
        if engine == OPENVINO:
            other_tools.write_openvino(module, scales, file)
        elif engine == STOCK:
            onnx.save(plain(module, scales[0], scales), file)
        else:
            graph = self._onnx.graph(Subset(self.attached, range(self.last + 1) if exit == "all" else [exit]))
            graph = graph.quantised(self._scales) if engine == INT8 else graph
            onnx.save(graph.unrolled() if exit == "all" else graph.adaptive(Fixed()), file)
        return file

    def _own_inputs(self, batch):
        return {name: value for name, value in batch.items() if name not in self.unused}

    def _converted_inputs(self, batch):
        """The other tools get a zero-shot classifier's NLI model alone, whose graph their optimisers know."""
        if self.zero_shot:
            return self.zero_shot.pairs(batch["input_ids"], batch["attention_mask"])
        return self._own_inputs(batch)

    @cached_property
    def _onnx(self):
        return Onnx(self.model.backbone.example)

    @cached_property
    def _scales(self):
        return batches_for_scales(self.feed, self.data["train"])


class TfIdf:
    """A linear model of words and pairs of words. It learns the labels, or else the reference's answers."""

    name = "TF-IDF"

    def __init__(self, cuts):
        self.cuts = cuts
        self.output = cuts.model.output
        self.data = cuts.data

    def judged(self, verdict):
        if self.output.name != "single-label" or self.data["train"].kind != "text":
            return {}
        row = {"model": self.name} | verdict(_logits(self._probabilities, self.data["calibration"].items))
        return {self.name: row | {"finalist": row["certified"]}}

    def contender(self, _):
        return lambda texts, _: self._probabilities(texts).argmax(1)

    @cached_property
    def _probabilities(self):
        file = self.cuts.kept / "tf-idf.pickle"
        if not file.exists():
            file.write_bytes(pickle.dumps(self._trained()))
        return pickle.loads(file.read_bytes())

    def _trained(self):
        training = self.data["train"]
        if training.labels is None:
            training = training.take(range(min(len(training), MOST_ASKED)))
            targets = self.output.answers(self.cuts.every_exit(training, "train", INT8)[-1])
        else:
            targets = self.output.targets(training.labels, training.items)
        texts = list(training.items)
        held = round(TUNING_SHARE * len(texts))
        models = other_tools.tf_idf(texts[held:], targets[held:].numpy())
        return max(models, key=lambda model: self.output.quality(_logits(model, texts[:held]), targets[:held]))


def _logits(probabilities, texts):
    return torch.from_numpy(probabilities(list(texts))).double().logit(1e-12).float()


def _first(logits, top):
    """With the candidates after the first `top` left last, in the retriever's order."""
    if top is None:
        return logits
    ranks = torch.from_numpy(ranks_in(logits))[:, None]
    return logits.holding(logits.values.where(ranks < top, -1e3 - ranks))
