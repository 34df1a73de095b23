"""Batching that suits early exit.

Each tier of exits has a queue and a thread, which takes whatever waits whenever it is free. So there is no timer, and
an input that leaves in the first tier never waits for the hard inputs of its batch. Those move on to the next tier.
A tier ends only after a student, where the next can go on from the inputs alone: a graph skips the students that they
have passed. One that cannot be skipped ends a tier only if its cost is negligible.

Nobody waits for another's slow work either: large requests have a tier to themselves, and each call of a function that
the model defers to has a thread.
"""

import asyncio
import queue
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count, groupby, pairwise
from operator import attrgetter
from typing import Any, NamedTuple, cast

import numpy as np

from haltwise.data.samples import Samples
from haltwise.inference.certificate import Json
from haltwise.inference.decoding import Result
from haltwise.inference.preprocessing import chunks
from haltwise.inference.progress import log
from haltwise.inference.ranking import Query
from haltwise.prediction.answerer import Answerer
from haltwise.server.calls import Calls, Tracebacks, failed
from haltwise.server.schemas import Refusal

#: A thread takes at most this many inputs at once. On a CPU, it runs at most this many rows together.
MOST_TAKEN = 256
MOST_ROWS = 32
#: On a CPU, a batch also ends where it might hold over this many tokens, which bounds its memory.
MOST_TOKENS = 4096
#: A function is asked about this many inputs at once.
ASKED = 16
#: On a CPU, a call costs about as much as this many characters of padding cost the original model.
PADDING = 150
#: After the first, an exit ends a tier only if this share of the inputs leave by it.
LEAVING = 0.1
#: Students may run twice if they take at most this share of the time of the inputs that pass them.
NEGLIGIBLE = 0.05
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
    #: Held during a call of the function, so that one request never takes all of its threads.
    asking: asyncio.Lock = field(default_factory=asyncio.Lock)


class Entry(NamedTuple):
    job: Job
    place: int
    item: object
    #: Only items of one form share a batch: texts, pairs, queries or images.
    form: str
    length: int
    #: Its number among all inputs, in the order of their arrival.
    number: int
    #: It has passed the exits before this one.
    first_exit: int = 0


@dataclass(eq=False)
class Tier:
    """It answers the inputs that leave by its `last_exit`, or all if that is None, at up to this `cost`."""

    last_exit: int | None
    cost: float
    waiting: "queue.SimpleQueue[Entry | None]" = field(default_factory=queue.SimpleQueue)
    #: Where the other inputs go, if not to a function.
    next: "Tier | None" = None


def tiers_for(facts: Json) -> list[Tier]:
    """Divide the exits of a model with these metadata into tiers."""
    costs = np.array(facts["costs"])
    if "ranking" in facts:  # A query waits for its deepest candidate, so hardly any would end in an early tier.
        return [Tier(None, float(costs[-1]))]
    shares = np.array(facts["audit"]["counts"]) / max(sum(facts["audit"]["counts"]), 1)
    steps = np.diff(costs, prepend=0)
    tiers = []
    answered = 0.0
    for exit, left in enumerate(shares.cumsum()[:-1][: facts["students"]]):
        if exit and left - answered < LEAVING:
            continue
        skipped = facts["skips"][exit + 1] if "skips" in facts else ()
        rerun = sum(steps[t] for t in range(exit + 1) if t not in skipped)
        later = slice(exit + 1, None)
        if rerun <= NEGLIGIBLE * np.average(costs[later], weights=shares[later] if shares[later].any() else None):
            tiers.append(Tier(exit, float(costs[exit])))
            answered = left
    return [*tiers, Tier(None, float(costs[-1]))]


def _before_function(tiers: list[Tier], costs: Sequence[float]) -> list[Tier]:
    """Make the last of the `tiers` end before the last exit, which is the function."""
    last = len(costs) - 2
    return [*(tier for tier in tiers[:-1] if tier.last_exit != last), Tier(last, costs[last])] if last >= 0 else []


class Batcher:
    """Answers for `model`, and audits that share of the early answers. `observe` is told the exits of every batch.

    If the model defers to a function, a call of that may take `function_seconds`. If it `falls_back`, the reference
    answers everything once the audit has shown that quality has fallen.
    """

    def __init__(
        self,
        model: Answerer,
        audit: float,
        observe: Callable[[np.ndarray], None],
        function_seconds: float = 60,
        falls_back: bool = False,
    ) -> None:
        self.model = model
        self.audit = audit
        self.observe = observe
        self.falls_back = falls_back
        self.has_fallen_back = False
        self.fallback_answers = 0
        function = getattr(getattr(model, "model", None), "function", None)
        self.calls = None if function is None else Calls(function, function_seconds)
        self.asking: set[asyncio.Task[None]] = set()
        self.tiers = tiers_for(model.facts) if model.can_halt else [Tier(None, 1.0)]
        if self.calls:
            self.tiers = _before_function(self.tiers, model.facts["costs"])
        for tier, following in pairwise(self.tiers):
            tier.next = following
        #: The tier of large requests, which run all the way at once. There is none if a function answers everything.
        self.large = [Tier(tier.last_exit, tier.cost) for tier in self.tiers[-1:]]
        #: On a GPU, all that was taken runs as one pool, so that a stage's launch serves the survivors of many.
        self.pools = getattr(getattr(model, "device", None), "type", "cpu") != "cpu"
        self.max_length: int = getattr(model.preprocessor, "max_length", 0)
        self.most_tokens = MOST_TOKENS / model.passes
        self.jobs = 0
        self.numbers = count()
        #: The exits of inputs that were answered before earlier ones, by their number; None if there was no answer.
        self.early: dict[int, int | None] = {}
        self.reported = 0
        self.audited: queue.Queue[Callable[[], None] | None] = queue.Queue(AUDIT_BACKLOG)
        self.audit_failures = 0
        self.tracebacks = Tracebacks()
        self.failures_lock = threading.Lock()
        self.workers = [threading.Thread(target=self._work, args=(t,), daemon=True) for t in self.tiers + self.large]
        self.auditing = threading.Thread(target=self._check, daemon=True)

    def start(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.model.warm(MOST_ROWS)
        for thread in (*self.workers, self.auditing):
            thread.start()

    def stop(self) -> None:
        for tier in self.tiers + self.large:
            tier.waiting.put(None)
        for thread in self.workers:
            thread.join()
        patience = 1 if self.calls else None  # The audit may be in a function that hangs.
        with suppress(queue.Full):
            self.audited.put(None, timeout=patience)
        self.auditing.join(patience)

    @property
    def queued(self) -> int:
        return sum(tier.waiting.qsize() for tier in self.tiers + self.large)

    def audit_state(self) -> Json:
        """Give the audit's figures, with the share that it checks, its failures and what has come of its alarm."""
        return {
            "share": self.audit,
            **self.model.auditor.summary(),
            "failures": self.audit_failures,
            "fallen_back": self.has_fallen_back,
            "fallback_answers": self.fallback_answers,
        }

    def submit(self, items: Sequence[object], is_large: bool = False) -> "asyncio.Future[list[Answer]]":
        """Queue `items`, and give a future of each one's result and row. Cancelling it drops what has not run."""
        job = Job(self.loop.create_future(), len(items))
        entries = [
            Entry(job, place, item, type(item).__name__, _length(item), next(self.numbers))
            for place, item in enumerate(items)
        ]
        # With nobody to overtake, a request runs all the way at once.
        tiers = self.large if is_large else self.tiers[:1] if self.jobs else self.tiers[-1:]
        self.jobs += 1
        job.future.add_done_callback(self._end)
        self._pass_on(entries, next(iter(tiers), None))
        return job.future

    def _end(self, future: object) -> None:
        self.jobs -= 1

    def _pass_on(self, entries: list[Entry], tier: Tier | None) -> None:
        """Queue the `entries` for that tier or, without one, for the function."""
        if tier:
            for entry in entries:
                tier.waiting.put(entry)
        elif entries:
            self.loop.call_soon_threadsafe(self._defer, entries)

    def _defer(self, entries: list[Entry]) -> None:
        # Requests share no call, so that an input on which the function hangs holds up its own request alone.
        for own in _by_job(entries):
            for rows in chunks(range(len(own)), ASKED):
                task = self.loop.create_task(self._ask([own[row] for row in rows]))
                self.asking.add(task)
                task.add_done_callback(self.asking.discard)

    async def _ask(self, entries: list[Entry]) -> None:
        assert self.calls is not None
        async with entries[0].job.asking:
            try:
                await self.calls.run(partial(self._run, entries, None))
            except Refusal as refusal:
                self._fail(entries, refusal)

    def _work(self, tier: Tier) -> None:
        while True:
            taken = [tier.waiting.get()]
            while len(taken) < MOST_TAKEN and not tier.waiting.empty():
                taken.append(tier.waiting.get())
            for batch in self._batches([entry for entry in taken if entry], 1 if self.has_fallen_back else tier.cost):
                self._run(batch, tier)
            if None in taken:
                return

    def _batches(self, entries: list[Entry], cost: float) -> Iterator[list[Entry]]:
        """Yield the `entries` in batches of like length, from the shortest."""
        ordered = sorted(entries, key=attrgetter("form", "first_exit", "length"))
        for _, alike in groupby(ordered, attrgetter("form", "first_exit")):
            batch: list[Entry] = []
            for entry in alike:
                if batch and not self._has_room(batch, entry, cost):
                    yield batch
                    batch = []
                batch.append(entry)
            yield batch

    def _has_room(self, batch: list[Entry], entry: Entry, cost: float) -> bool:
        """Tell whether `entry` may join a `batch` of no longer ones, in a tier of that `cost`."""
        if isinstance(entry.item, Query):
            return self.pools and sum(len(cast(Query, each.item).documents) for each in [*batch, entry]) <= MOST_TAKEN
        if self.pools:
            return True
        padding = cost * sum(entry.length - each.length for each in batch)
        tokens = len(batch) * min(entry.length, self.max_length)
        return len(batch) < MOST_ROWS and padding <= PADDING and tokens < self.most_tokens

    def _run(self, entries: list[Entry], tier: Tier | None) -> None:
        """Answer in that tier or, without one, by the function."""
        dropped = {entry.number: None for entry in entries if entry.job.future.done()}
        if dropped:
            self._soon(self._report, dropped)
            entries = [entry for entry in entries if entry.number not in dropped]
        if not entries:
            return
        full = self.has_fallen_back
        if full and tier and (tier.next or self.calls):  # The reference runs in the last tier, or is the function.
            self._pass_on(entries, None if self.calls else self.tiers[-1])
            return
        last_exit = tier.last_exit if tier else None
        samples = Samples(self.model.preprocessor.takes, [entry.item for entry in entries])
        try:
            result = self.model.answer(samples, full, last_exit=last_exit, first_exit=entries[0].first_exit)
        except Exception as error:
            if tier is None:  # The message may quote what the function returned.
                self.tracebacks.log("The function's answers could not be used.", error)
            if len(jobs := _by_job(entries)) == 1:
                self._soon(self._fail, entries, error if tier else failed())
            for own in jobs if len(jobs) > 1 else ():  # One bad input must fail its own request alone.
                self._run(own, tier)
            return
        if tier is None and None in getattr(result, "label", ()):
            self._soon(self._fail, entries, failed())
            return
        if full:
            self._soon(self._deliver, [(entry, result, row) for row, entry in enumerate(entries)], None)
            return
        is_answered = np.ones(len(entries), bool) if last_exit is None else result.exit <= last_exit
        rows = np.flatnonzero(is_answered)
        exits = result.drawn_exits()[rows]
        self.observe(exits)
        self._soon(self._deliver, [(entries[row], result, row) for row in rows.tolist()], exits.tolist())
        going_on = [entries[row]._replace(first_exit=int(result.exit[row])) for row in np.flatnonzero(~is_answered)]
        self._pass_on(going_on, tier.next if tier else None)
        if self.audit:
            with self._auditing():
                # Two large inputs at once would take twice the memory.
                self._audit(samples, result, rows, exits, at_once=tier in self.large and not self.calls)

    def _soon(self, callback: Callable[..., None], *arguments: object) -> None:
        with suppress(RuntimeError):  # A function has returned after the server stopped.
            self.loop.call_soon_threadsafe(callback, *arguments)

    def _audit(self, samples: Samples, result: Result[Any], rows: np.ndarray, exits: np.ndarray, at_once: bool) -> None:
        auditor = self.model.auditor
        chosen = rows[auditor.choose(exits, self.audit)].tolist()

        def check() -> None:
            if self.has_fallen_back:
                return
            try:
                auditor.update([], self.model.recheck(samples, result, chosen))
            finally:  # A filter may have made the alarm's warning an error.
                if self.falls_back and auditor.answers.fired:
                    self.has_fallen_back = True
                    log.warning("The reference answers every request from now on, which is slower.")

        if chosen and at_once:
            check()
        elif chosen:
            with suppress(queue.Full):
                self.audited.put_nowait(check)

    def _fail(self, entries: Sequence[Entry], error: Exception) -> None:
        """Fail the one request that the `entries` are of."""
        if not entries[0].job.future.done():
            entries[0].job.future.set_exception(error)
        self._report({entry.number: None for entry in entries})

    def _deliver(self, answers: Sequence[tuple[Entry, Result[Any], int]], exits: Sequence[int] | None) -> None:
        """Give each entry its result and its row there. Without `exits`, they are the reference's after an alarm."""
        for entry, result, row in answers:
            job = entry.job
            job.answers[entry.place] = (result, row)
            if len(job.answers) == job.size and not job.future.done():
                job.future.set_result([job.answers[place] for place in range(job.size)])
        if exits is None:
            self.fallback_answers += len(answers)
        else:
            self._report({entry.number: exit for (entry, _, _), exit in zip(answers, exits, strict=True)})

    def _report(self, exits: Mapping[int, int | None]) -> None:
        """Tell the audit of exits in the order of arrival. In that of the answers, early ones would seem to surge."""
        if not self.audit or self.has_fallen_back:
            return
        # A call that ran out of time was reported then.
        self.early |= {number: exit for number, exit in exits.items() if number >= self.reported}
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
            with self.failures_lock:
                self.audit_failures += 1
            self.tracebacks.log("The audit failed, so drift may go unnoticed. /info counts its failures.", error)


def _length(item: object) -> int:
    return len(item) if isinstance(item, str) else sum(map(len, item)) if type(item) is tuple else 0


def _by_job(entries: Sequence[Entry]) -> list[list[Entry]]:
    return [[entry for entry in entries if entry.job is job] for job in dict.fromkeys(each.job for each in entries)]
