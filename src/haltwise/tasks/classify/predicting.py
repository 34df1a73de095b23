"""Predicting from file to file, in constant memory, in one process or several."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from haltwise.core.progress import log
from haltwise.data.reading import stream_samples
from haltwise.data.samples import Samples
from haltwise.data.tables import write_table
from haltwise.deploy.bulk import WINDOW
from haltwise.tasks.classify.classifier import Classifier
from haltwise.training.team import Team

ADDED = ("prediction", "confidence", "exit")


def predict_file(
    model: Classifier,
    source: Path,
    out: Path | None,
    inline: bool,
    *,
    full: bool = False,
    batch_size: int | None = None,
    text: Sequence[str] = (),
) -> dict[str, Any]:
    """Write the table to `out`. Without one it goes to standard output or, if `inline`, into the summary returned.

    Under `accelerate launch`, each process answers its part of every window, and the first writes them all.
    """
    team = Team.join(model.feed.device)
    exits, cost, rows = Counter[int](), 0.0, list[dict[str, Any]]()

    def own_parts() -> Iterator[Samples]:
        for window in stream_samples(source, WINDOW * team.size, text=text):
            yield window.take(range(len(window) * team.rank // team.size, len(window) * (team.rank + 1) // team.size))

    with ExitStack() as stack:
        write = stack.enter_context(write_table(out)) if team.leads and (out or not inline) else None
        for part, result in model.stream(own_parts(), full=full, batch_size=batch_size):
            answers = (result.label, [round(value, 6) for value in result.confidence.tolist()], result.exit.tolist())
            own = {**_out_of_the_way(part.columns, announce=not exits), **dict(zip(ADDED, answers, strict=True))}
            for columns, spent in team.gather((own, float(result.cost.sum()))):
                exits.update(columns["exit"])
                cost += spent
                if write:
                    write(columns)
                elif team.leads:
                    rows += [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    samples = max(exits.total(), 1)
    return {
        "samples": exits.total(),
        "out": out and str(out),
        "exit_shares": [exits[exit] / samples for exit in range(max(len(model.plan.kept) - 1, *exits, 0) + 1)],
        "cost": cost / samples,
    } | ({"rows": rows} if inline and not out else {})


def _out_of_the_way(columns: Any, announce: bool) -> dict[str, Any]:
    """The input's columns, with any that has the name of an added one renamed rather than lost."""
    renamed = {}
    for name, values in columns.items():
        new = name
        while new in ADDED or (new != name and new in columns):
            new = f"input_{new}"
        if new != name and announce:
            log.info("The input's column %r is written as %r.", name, new)
        renamed[new] = values
    return renamed
