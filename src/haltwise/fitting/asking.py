"""Having the reference answer further inputs for the students, in whichever of its versions does that soonest."""

from collections.abc import Iterator, Sequence
from functools import partial

from torch import Tensor

from haltwise.core.staged import Staged
from haltwise.fitting.cache import Question, identity
from haltwise.fitting.compiling import Version
from haltwise.fitting.job import Job
from haltwise.models.attached import Attached
from haltwise.models.inputs import Inputs
from haltwise.models.sources import fingerprint
from haltwise.students.hidden import CHANNELS, SPANS, deepest_tokens, in_spans

#: Int8 teaches if it loses no more than this against float32, which is little beside a student's own errors.
TEACHER_LOSS = 0.05


def teacher_question(job: Job, versions: Sequence[Version]) -> Question:
    """Ask the reference for its logits and, if it has a vector for each token, for its hidden states.

    Of its `versions`, int8 is preferred, then torch in half precision, then the float graph. The clock has no say,
    so that a later fit asks the same question and finds the answers in the cache.
    """
    exact = versions[-1]
    model = exact.model
    last = len(exact.logits) - 1
    hidden = deepest_tokens(model, job.backbone.example, last) if "input_ids" in job.backbone.example else None

    def answer(network: Staged, inputs: Inputs) -> Iterator[Tensor]:
        state = network.start(inputs)
        states = []
        for t in range(last + 1):
            state = network.step(t, state)
            if t == hidden:
                values = network.features(t, state)[0] if isinstance(network, Attached) else state.rows[0]
                states.append(in_spans(values[..., :CHANNELS].float(), inputs))
        yield from (network.read(last, state), *states)

    def question(name: object, network: Staged, precision: str) -> Question:
        columns = 1 if hidden is None else 2
        name = (name, last, SPANS, CHANNELS)
        return job.question(name, partial(answer, network), columns, precision, "Asking the reference")

    for version in versions:
        loss = job.output.losses(version.logits[-1], exact.logits[-1], None).mean()
        if version.graph and (loss <= TEACHER_LOSS if version.is_int8 else job.quick_precision == "no"):
            from haltwise.runtimes.onnx.runtime import Sessions

            return question(version.graph.checksum(), Sessions(version.graph), "no")
    return question((identity(model), "" if job.output.own else fingerprint(model.heads)), model, job.quick_precision)
