"""What the command `predict` writes: each input's columns with its answer, and a summary."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from haltwise.data.tables import Write, write_table
from haltwise.inference.certificate import Json
from haltwise.inference.decoding import Result
from haltwise.inference.progress import log

Table = Mapping[str, Sequence[object]]


@dataclass(frozen=True, kw_only=True)
class PredictOptions:
    """The options of the command `predict`. With `inline` and no `out`, the summary holds the answers."""

    out: Path | None = None
    inline: bool = False
    full: bool = False
    batch_size: int | None = None
    text: Sequence[str] = ()
    encoding: str | None = None
    audit: float | None = None
    depth_map: Path | None = None
    support: Path | None = None


def summary(exits: Counter[int], kept: int, cost: float, out: Path | None) -> Json:
    """Summarise the rows at each of the `kept` exits and their summed cost. With `full` there may be one exit more."""
    rows = max(exits.total(), 1)
    shares = [exits[exit] / rows for exit in range(max(kept - 1, *exits, 0) + 1)]
    mean = None if math.isnan(cost) else cost / rows
    return {"samples": exits.total(), "out": out and str(out), "exit_shares": shares, "cost": mean}


def write_answers(
    parts: Iterable[tuple[Table, Table, Result[Any]]], kept: int, options: PredictOptions, is_main: bool
) -> Json:
    """Write each part's input columns, answers and exits as one table, and sum up their exits and costs.

    If any row is `unanswered`, the summary has an `error`, and an earlier file stays: the table is then beside it.
    """
    is_inline = options.inline and not options.out
    out = options.out
    if out and is_main and out.is_file():
        out = out.with_suffix(f".incomplete{out.suffix}")
    unanswered = 0
    exits = Counter[int]()
    cost = 0.0
    rows = []
    with _writing_behind(out) if is_main and not is_inline else nullcontext() as write:
        for inputs, answers, result in parts:
            answers = {**answers, "exit": result.exit.tolist()}
            columns = {**out_of_the_way(inputs, answers, announce=not exits), **answers}
            exits.update(result.exit.tolist())
            cost += float(result.cost.sum())
            unanswered += result.failures()
            if write:
                write(columns)
            elif is_main:
                rows += [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    extra: Json = {"rows": rows} if is_inline else {}
    if unanswered:
        earlier = "" if out == options.out else f" {options.out} is left as it was."
        extra["unanswered"] = unanswered
        extra["error"] = (
            f"Expected an answer for every row, but {unanswered:,} of {exits.total():,} have none.{earlier} Mend what "
            "the warnings name, and run the same command again."
        )
    elif out and options.out and out != options.out:
        out = out.replace(options.out)
    return summary(exits, kept, cost, out) | extra


@contextmanager
def _writing_behind(path: Path | None) -> Iterator[Write]:
    """Write a table as `write_table` does, but each window in a thread while the caller makes the next."""
    with write_table(path) as write, ThreadPoolExecutor(1) as writer:
        last = writer.submit(lambda: None)

        def write_later(columns: Table) -> None:
            nonlocal last
            last.result()
            last = writer.submit(write, columns)

        yield write_later
        last.result()


def out_of_the_way(columns: Table, added: Table, announce: bool) -> Table:
    """Rename any of the input's columns that has the name of an added one, so that it is not lost."""
    renamed = {}
    for name, values in columns.items():
        new = name
        while new in added or (new != name and new in columns):
            new = f"input_{new}"
        if new != name and announce:
            log.info("The input's column %r is written as %r.", name, new)
        renamed[new] = values
    return renamed
