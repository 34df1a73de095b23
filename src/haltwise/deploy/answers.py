"""The table that `predict` writes: the input's columns, then the answers."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from haltwise.core.processes import Processes
from haltwise.data.tables import write_table
from haltwise.deploy.fitted import Fitted
from haltwise.inference.progress import log

Columns = Mapping[str, Sequence[Any]]


def answer_columns(answers: Any) -> dict[str, Sequence[Any]]:
    confidence = [round(value, 6) for value in answers.confidence.tolist()]
    return {"prediction": answers.label, "confidence": confidence, "exit": answers.exit.tolist()}


def write_answers(
    model: Fitted, parts: Iterable[tuple[Columns, Columns, float]], out: Path | None, inline: bool
) -> dict[str, Any]:
    """Write each part's input columns and answers to `out`, and sum up their exits and costs.

    Without `out` they go to standard output or, if `inline`, into the summary.
    """
    exits, cost, rows, leads = Counter[int](), 0.0, list[dict[str, Any]](), Processes.join(model.device).is_main
    with write_table(out) if leads and (out or not inline) else nullcontext() as write:
        for inputs, answers, spent in parts:
            columns = {**_out_of_the_way(inputs, answers, announce=not exits), **answers}
            exits.update(answers["exit"])
            cost += spent
            if write:
                write(columns)
            elif leads:
                rows += [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    samples = max(exits.total(), 1)
    return {
        "samples": exits.total(),
        "out": out and str(out),
        "exit_shares": [exits[exit] / samples for exit in range(max(len(model.plan.kept) - 1, *exits, 0) + 1)],
        "cost": cost / samples,
    } | ({"rows": rows} if inline and not out else {})


def _out_of_the_way(columns: Columns, added: Columns, announce: bool) -> Columns:
    """The input's columns, with any that has the name of an added one renamed rather than lost."""
    renamed = {}
    for name, values in columns.items():
        new = name
        while new in added or (new != name and new in columns):
            new = f"input_{new}"
        if new != name and announce:
            log.info("The input's column %r is written as %r.", name, new)
        renamed[new] = values
    return renamed
