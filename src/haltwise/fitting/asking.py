"""What a fit asks of a model's blocks for each input, in whichever runtime and precision answers soonest."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple, cast

import torch
from torch import Tensor

from haltwise.fitting.cache import Question, identity
from haltwise.fitting.compiling import Blocks, Tapped, tapped_in
from haltwise.fitting.job import Job
from haltwise.inference.errors import HaltwiseError
from haltwise.models.attached import Attached
from haltwise.models.fingerprints import fingerprint
from haltwise.models.heads import Head
from haltwise.models.inputs import Inputs
from haltwise.students.hidden import CHANNELS, SPANS, in_spans, token_exits

if TYPE_CHECKING:  # ONNX takes seconds to import, which a fit for torch is spared.
    from haltwise.runtimes.onnx.graph import Graph


class _Engine(NamedTuple):
    """One way to run a model's blocks. Any int8 version teaches as well as another, so all share one `name`."""

    name: str
    tapped: Tapped
    precision: str = "no"


@dataclass(frozen=True)
class Asking:
    """Makes the questions about `model`, for torch or for its converted `blocks`.

    A question's last columns hold the hidden states that students may learn from. So no input has to be answered again
    for them.
    """

    job: Job
    model: Attached
    blocks: Blocks | None = None
    #: Each engine of ONNX Runtime that has been asked for, with any sessions that it has opened.
    _engines: dict[str, _Engine] = field(default_factory=dict)

    def hidden_column(self, reference: int) -> int | None:
        """Find the column of `for_training` that holds the same hidden states as the last of `for_students` does."""
        within = sum(t <= reference for t in self._hidden)
        return self.model.exits + within - 1 if within else None

    def close_spare_sessions(self) -> None:
        """Free the memory of all sessions but those that `for_students` will need."""
        needed = self._quickest().name if self.job.options.student != "none" else None
        for name in self._engines.keys() - {needed}:
            del self._engines[name]

    def for_tuning(self) -> Question:
        """Make the tuning question: each head's input, then the model's logits, in the reference's precision."""
        return self._features(self._unrounded(self.job.options.precision))

    def for_training(self) -> Question:
        """Make the training question: each head's input, then the model's logits, as quickly as can be.

        A new final head is part of the reference, so int8 does not shape it.
        """
        return self._features(self._quickest() if self.job.output.own else self._unrounded(self.job.quick_precision))

    def for_students(self, reference: int) -> Question:
        """Make the students' question: the logits of the `reference` exit alone, as quickly as can be."""
        engine = self._quickest()
        heads = "" if self.job.output.own else fingerprint(self.model.heads)
        hidden = [t for t in self._hidden if t <= reference][-1:]
        read = self.model.answer_at
        return self._question(engine, (reference, heads), [reference], hidden, read, "Asking the reference")

    def _features(self, engine: _Engine) -> Question:
        model = self.model
        heads = cast(Sequence[Head], model.heads)

        def pooled(t: int, values: Tensor, mask: Tensor | None) -> Tensor:
            values = heads[t].pool(values, mask) if t < len(heads) else values
            if not values.isfinite().all():
                raise HaltwiseError(
                    f"The model gives NaN or infinity at {model.taps[t].path or 'its output'!r}. Check its weights, "
                    "its precision and the scale of the inputs."
                )
            return values

        return self._question(engine, len(heads), range(model.exits), self._hidden, pooled, "Computing features")

    def _question(
        self,
        engine: _Engine,
        name: object,
        exits: Sequence[int],
        hidden_exits: Sequence[int],
        read: Callable[[int, Tensor, Tensor | None], Tensor],
        doing: str,
    ) -> Question:
        """Make a question of what `read` makes of the features at the `exits`, and of the states at `hidden_exits`."""

        def compute(inputs: Inputs) -> list[Tensor]:
            columns = []
            hidden = []
            tapped = engine.tapped(inputs)  # Any sessions are opened here, with all of torch's threads.
            with nullcontext() if engine.name == "torch" else _on_one_thread():
                for t, (values, mask) in enumerate(islice(tapped, exits[-1] + 1)):
                    if t in exits:
                        columns.append(read(t, values, mask))
                    if t in hidden_exits:
                        hidden.append(in_spans(values[..., :CHANNELS].float(), inputs))
            return columns + hidden

        name = (self._identity, engine.name, name, hidden_exits, SPANS, CHANNELS)
        return self.job.question(name, compute, len(exits) + len(hidden_exits), engine.precision, doing)

    def _quickest(self) -> _Engine:
        if self._converted and (rounded := self._converted.rounded) and self._converted.int8_teaches:
            return self._in_onnx("int8", rounded)
        return self._unrounded(self.job.quick_precision)

    def _unrounded(self, precision: str) -> _Engine:
        if self._converted and precision == "no":
            return self._in_onnx("onnx", self._converted.exact)
        return _Engine("torch", self.model.tapped, precision)

    def _in_onnx(self, name: str, graph: "Graph") -> _Engine:
        if name not in self._engines:
            self._engines[name] = _Engine(name, tapped_in(graph, self.model, self.job.backbone.example))
        return self._engines[name]

    @property
    def _converted(self) -> Blocks | None:
        """The converted blocks, or None if torch has a GPU, on which it is far quicker than they are."""
        return self.blocks if self.job.backbone.feed.device.type == "cpu" else None

    @cached_property
    def _identity(self) -> str:
        return identity(self.model)

    @cached_property
    def _hidden(self) -> list[int]:
        """The exits whose features are kept as hidden states: the deepest, or all if any may become the reference."""
        backbone = self.job.backbone
        has_students = self.job.options.student != "none" and "input_ids" in backbone.example
        is_teacher = self.model is backbone.attached and self.job.function_seconds is None
        exits = token_exits(self.model, backbone.example) if has_students and is_teacher else []
        return exits[-1:] if self.job.output.own else exits


@contextmanager
def _on_one_thread() -> Iterator[None]:
    """Keep torch to one thread. Its others would spin after each step, on the cores that ONNX Runtime needs next."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
