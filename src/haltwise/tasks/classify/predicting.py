"""Predicting from file to file, in constant memory, in one process or several."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from haltwise.core.processes import Processes
from haltwise.data.samples import Samples
from haltwise.data.sources import stream_samples
from haltwise.deploy.answers import Columns, answer_columns, write_answers
from haltwise.inference.audit import check_share
from haltwise.inference.preprocessing import WINDOW
from haltwise.tasks.classify.classifier import Classifier


def predict_file(
    model: Classifier,
    source: Path,
    out: Path | None,
    inline: bool,
    *,
    full: bool = False,
    batch_size: int | None = None,
    text: Sequence[str] = (),
    audit: float | None = None,
) -> dict[str, Any]:
    """Under `accelerate launch`, each process answers its part of every window, and the first writes them all."""
    processes = Processes.join(model.feed.device)
    check_share(audit, full)

    def own_parts() -> Iterator[Samples]:
        for window in stream_samples(source, WINDOW * processes.size, text=text):
            yield window.take(
                range(
                    len(window) * processes.rank // processes.size, len(window) * (processes.rank + 1) // processes.size
                )
            )

    def answers() -> Iterator[tuple[Columns, Columns, float]]:
        for part, result in model.stream(own_parts(), full=full, batch_size=batch_size):
            if audit:
                exits, changed = (
                    processes.gather(result.exit.tolist()),
                    processes.gather(model.recheck(part, result, audit)),
                )
                model.auditor.update([*chain(*exits)], [*chain(*changed)])
            yield from processes.gather((part.columns, answer_columns(result), float(result.cost.sum())))

    return write_answers(model, answers(), out, inline) | ({"audit": model.audit} if audit else {})
