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


def quickest_teacher(job: Job, versions: Sequence[Version]) -> tuple[Question, float]:
    """Choose among the reference's `versions` and torch. Returns its question, and the seconds for one sample.

    The answers are its logits and, if it has a vector for each token, its hidden states.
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

    questions = [
        question((identity(model), "" if job.output.own else fingerprint(model.heads)), model, job.quick_precision)
    ]
    for version in versions:
        loss = job.output.losses(version.logits[-1], exact.logits[-1], None).mean()
        if version.graph and loss <= TEACHER_LOSS:
            from haltwise.runtimes.onnx.runtime import Sessions

            questions.append(question(version.graph.checksum(), Sessions(version.graph), "no"))
            break  # Int8 comes first, and is there only if it is the faster.
    seconds = [job.seconds_per_sample(each.compute) for each in questions]
    return questions[seconds.index(min(seconds))], min(seconds)
