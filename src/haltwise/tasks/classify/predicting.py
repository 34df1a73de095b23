"""Predicting from file to file, in constant memory, in one process or several."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from haltwise.data.reading import stream_samples
from haltwise.data.samples import Samples
from haltwise.deploy.answers import Columns, answer_columns, write_answers
from haltwise.deploy.audit import check_share
from haltwise.deploy.bulk import WINDOW
from haltwise.tasks.classify.classifier import Classifier
from haltwise.training.team import Team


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
    team = Team.join(model.feed.device)
    check_share(audit, full)

    def own_parts() -> Iterator[Samples]:
        for window in stream_samples(source, WINDOW * team.size, text=text):
            yield window.take(range(len(window) * team.rank // team.size, len(window) * (team.rank + 1) // team.size))

    def answers() -> Iterator[tuple[Columns, Columns, float]]:
        for part, result in model.stream(own_parts(), full=full, batch_size=batch_size):
            if audit:
                exits, changed = team.gather(result.exit.tolist()), team.gather(model.recheck(part, result, audit))
                model.auditor.update([*chain(*exits)], [*chain(*changed)])
            yield from team.gather((part.columns, answer_columns(result), float(result.cost.sum())))

    return write_answers(model, answers(), out, inline) | ({"audit": model.audit} if audit else {})
