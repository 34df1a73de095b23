"""Batching that suits early exit.

Each tier of exits has a queue and a thread, which takes whatever waits whenever it is free. So there is no timer, and
an input that leaves in the first tier never waits for the hard inputs of its batch. Those move on to the next tier,
which runs them again from the start: a tier is therefore made only where that costs little.
"""

import asyncio
import queue
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import compress, count, groupby
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from haltwise.data.samples import Samples
from haltwise.inference.certificate import Json
from haltwise.inference.decoding import Result
from haltwise.inference.progress import log
from haltwise.inference.ranking import Query
from haltwise.prediction.answerer import Answerer

#: A thread takes at most this many inputs at once, and runs at most this many rows together.
MOST_TAKEN = 256
MOST_ROWS = 32
#: On a CPU, a call costs about as much as this many characters of padding cost the original model.
PADDING = 150
#: After the first, an exit ends a tier if this share of the inputs leave by it, and the rerun adds at most this share.
LEAVING = 0.1
RERUN = 0.1
#: The audit skips inputs while this many batches wait for it.
AUDIT_BACKLOG = 16
#: It is told of this many inputs' exits at a time.
REPORTED = 16

Answer = tuple[Result[Any], int]


@dataclass(eq=False)
class Job:
    """One request. Only the event loop changes it."""

    future: "asyncio.Future[list[Answer]]"
    size: int
    answers: dict[int, Answer] = field(default_factory=dict)


class Entry(NamedTuple):
    job: Job
    place: int
    item: object
    #: Only items of one form share a batch: texts, pairs, queries or images.
    form: str
    length: int
    #: Its number among all inputs, in the order of their arrival.
    number: int


@dataclass
class Tier:
    """It answers the inputs that leave by its `last_exit`, or all if that is None, at up to this `cost`."""

    last_exit: int | None
    cost: float
    waiting: "queue.SimpleQueue[Entry | None]" = field(default_factory=queue.SimpleQueue)


def tiers_for(facts: Json) -> list[Tier]:
    costs = np.array(facts["costs"])
    shares = np.array(facts["audit"]["counts"]) / max(sum(facts["audit"]["counts"]), 1)
    tiers = []
    answered = 0.0
    for exit, left in enumerate(shares.cumsum()[:-1]):
        if exit == 0 or (left - answered >= LEAVING and costs[exit] * (1 - left) <= RERUN * (shares @ costs)):
            tiers.append(Tier(exit, float(costs[exit])))
            answered = left
    return [*tiers, Tier(None, float(costs[-1]))]


class Batcher:
    """Answers for `model`, and audits that share of the early answers. `observe` is told the exits of every batch."""

    def __init__(self, model: Answerer, audit: float, observe: Callable[[np.ndarray], None]) -> None:
        self.model = model
        self.audit = audit
        self.observe = observe
        self.tiers = tiers_for(model.facts) if model.can_halt else [Tier(None, 1.0)]
        self.pads_freely = getattr(getattr(model, "device", None), "type", "cpu") != "cpu"
        self.jobs = 0
        self.numbers = count()
        #: The exits of inputs that were answered before earlier ones, by their number; None if there was no answer.
        self.early: dict[int, int | None] = {}
        self.reported = 0
        self.audited: queue.Queue[Callable[[], None] | None] = queue.Queue(AUDIT_BACKLOG)
        self.audit_failures = 0
        self.logged_traces: set[str] = set()
        self.failures_lock = threading.Lock()
        self.threads = [threading.Thread(target=self._work, args=(t,), daemon=True) for t in range(len(self.tiers))]
        self.threads.append(threading.Thread(target=self._check, daemon=True))

    def start(self) -> None:
        self.loop = asyncio.get_running_loop()
        for thread in self.threads:
            thread.start()

    def stop(self) -> None:
        for tier in self.tiers:
            tier.waiting.put(None)
        self.audited.put(None)
        for thread in self.threads:
            thread.join()

    @property
    def queued(self) -> int:
        return sum(tier.waiting.qsize() for tier in self.tiers)

    def audit_state(self) -> Json:
        """The audit's figures, with the share that it checks and the number of times that it has failed."""
        return {"share": self.audit, **self.model.auditor.summary(), "failures": self.audit_failures}

    def submit(self, items: Sequence[object]) -> "asyncio.Future[list[Answer]]":
        """The future of each item's result and its row there. Cancel it, and what has not run is dropped."""
        job = Job(self.loop.create_future(), len(items))
        # With nobody to overtake, a request runs all the way at once.
        tier = self.tiers[0 if self.jobs else -1]
        self.jobs += 1
        job.future.add_done_callback(self._end)
        for place, item in enumerate(items):
            tier.waiting.put(Entry(job, place, item, type(item).__name__, _length(item), next(self.numbers)))
        return job.future

    def _end(self, future: object) -> None:
        self.jobs -= 1

    def _work(self, t: int) -> None:
        tier = self.tiers[t]
        while True:
            taken = [tier.waiting.get()]
            while len(taken) < MOST_TAKEN and not tier.waiting.empty():
                taken.append(tier.waiting.get())
            for batch in self._batches([entry for entry in taken if entry], tier.cost):
                self._run(batch, t)
            if None in taken:
                return

    def _batches(self, entries: list[Entry], cost: float) -> Iterator[list[Entry]]:
        """Of like length, from the shortest."""
        for _, alike in groupby(sorted(entries, key=attrgetter("form", "length")), attrgetter("form")):
            batch: list[Entry] = []
            for entry in alike:
                padding = cost * sum(entry.length - each.length for each in batch)
                is_full = len(batch) == MOST_ROWS or (padding > PADDING and not self.pads_freely)
                if batch and (is_full or isinstance(entry.item, Query)):
                    yield batch
                    batch = []
                batch.append(entry)
            yield batch

    def _run(self, entries: list[Entry], t: int) -> None:
        is_dropped = [entry.job.future.done() for entry in entries]
        if any(is_dropped):
            self.loop.call_soon_threadsafe(
                self._report, {entry.number: None for entry in compress(entries, is_dropped)}
            )
            entries = [entry for entry, dropped in zip(entries, is_dropped, strict=True) if not dropped]
        if not entries:
            return
        last_exit = self.tiers[t].last_exit
        samples = Samples(self.model.preprocessor.takes, [entry.item for entry in entries])
        try:
            result = self.model.answer(samples, last_exit=last_exit)
        except Exception as error:
            jobs = list(dict.fromkeys(entry.job for entry in entries))
            if len(jobs) == 1:
                self.loop.call_soon_threadsafe(_fail, jobs[0], error)
                self.loop.call_soon_threadsafe(self._report, {entry.number: None for entry in entries})
            for job in jobs if len(jobs) > 1 else ():  # One bad input must fail its own request alone.
                self._run([entry for entry in entries if entry.job is job], t)
            return
        is_answered = np.ones(len(entries), bool) if last_exit is None else result.exit <= last_exit
        rows = np.flatnonzero(is_answered)
        exits = result.drawn_exits()[rows]
        self.observe(exits)
        answers = [(entries[row], result, row) for row in rows.tolist()]
        self.loop.call_soon_threadsafe(self._deliver, answers, exits.tolist())
        for row in np.flatnonzero(~is_answered):
            self.tiers[t + 1].waiting.put(entries[row])
        if self.audit:
            with self._auditing():
                self._audit(samples, result, rows, exits)

    def _audit(self, samples: Samples, result: Result[Any], rows: np.ndarray, exits: np.ndarray) -> None:
        auditor = self.model.auditor
        chosen = rows[auditor.choose(exits, self.audit)].tolist()
        if chosen:
            with suppress(queue.Full):
                self.audited.put_nowait(lambda: auditor.update([], self.model.recheck(samples, result, chosen)))

    def _deliver(self, answers: Sequence[tuple[Entry, Result[Any], int]], exits: Sequence[int]) -> None:
        for entry, result, row in answers:
            job = entry.job
            job.answers[entry.place] = (result, row)
            if len(job.answers) == job.size and not job.future.done():
                job.future.set_result([job.answers[place] for place in range(job.size)])
        self._report({entry.number: exit for (entry, _, _), exit in zip(answers, exits, strict=True)})

    def _report(self, exits: Mapping[int, int | None]) -> None:
        """Tell the audit of exits in the order of arrival. In that of the answers, early ones would seem to surge."""
        if not self.audit:
            return
        self.early |= exits
        while all(number in self.early for number in range(self.reported, self.reported + REPORTED)):
            window = [self.early.pop(self.reported + step) for step in range(REPORTED)]
            self.reported += REPORTED
            with self._auditing():
                self.model.auditor.update([exit for exit in window if exit is not None], [])

    def _check(self) -> None:
        while check := self.audited.get():
            with self._auditing():
                check()

    @contextmanager
    def _auditing(self) -> Iterator[None]:
        """Count a failure of the audit and log its traceback, once for each kind, while answering goes on."""
        try:
            yield
        except Exception as error:
            # The message is left out, since it may quote the input and texts are never logged.
            trace = "".join(traceback.format_tb(error.__traceback__)) + type(error).__name__
            with self.failures_lock:
                self.audit_failures += 1
                if trace not in self.logged_traces:
                    self.logged_traces.add(trace)
                    log.error("The audit failed, so drift may go unnoticed. /info counts its failures.\n%s", trace)


def _length(item: object) -> int:
    return len(item) if isinstance(item, str) else sum(map(len, item)) if type(item) is tuple else 0


def _fail(job: Job, error: Exception) -> None:
    if not job.future.done():
        job.future.set_exception(error)
