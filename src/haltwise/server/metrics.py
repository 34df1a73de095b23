"""What `/metrics` shows. Where text-embeddings-inference has the same figure, it has the same name."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from haltwise.inference.certificate import Json

SECONDS = [0.0005 * 2**power for power in range(17)]
AUDIT = {
    "audited": "Early answers that were checked against the original model",
    "changed": "Of those, the ones that differed",
    "changed_limit": "The share that calibration allows to differ",
    "alarms": "Alarms raised. With any, the certificate may not hold for this traffic",
    "fallen_back": "1 once the reference answers every request, as --on-alarm full asks",
    "fallback_answers": "Inputs that the reference has answered since then. They count at no exit",
    "failures": "Times that the audit itself failed. With any, drift may go unnoticed",
}


class Metrics:
    def __init__(self, exit_names: Sequence[str]) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.requests = Counter("te_request_count", "Requests that were let in", registry=self.registry)
        self.failures = Counter("te_request_failure", "Refused or failed requests", ["status"], registry=self.registry)
        self.latency = Histogram("te_request_duration", "Seconds to an answer", buckets=SECONDS, registry=self.registry)
        self.queue = Gauge("te_queue_size", "Inputs that wait for the model", registry=self.registry)
        left = Counter("haltwise_exit", "Inputs that left there", ["exit", "name"], registry=self.registry)
        shares = Gauge("haltwise_exit_share", "The share that left there", ["exit", "name"], registry=self.registry)
        self.left = [left.labels(exit, name) for exit, name in enumerate(exit_names)]
        self.shares = [shares.labels(exit, name) for exit, name in enumerate(exit_names)]

    def observe(self, exits: np.ndarray) -> None:
        for exit, count in zip(*np.unique(exits, return_counts=True), strict=True):
            self.left[exit].inc(int(count))

    def watch(self, queued: Callable[[], int], audit: Callable[[], Json] | None) -> None:
        self.queue.set_function(queued)
        if audit is None:
            return
        for name, meaning in AUDIT.items():
            gauge = Gauge(f"haltwise_audit_{name}", meaning, registry=self.registry)
            gauge.set_function(partial(_figure, audit, name))

    def text(self) -> bytes:
        counts = [next(iter(counter.collect())).samples[0].value for counter in self.left]
        for gauge, count in zip(self.shares, counts, strict=True):
            gauge.set(count / max(sum(counts), 1))
        return generate_latest(self.registry)


def _figure(audit: Callable[[], Json], name: str) -> float:
    figure = audit()[name]
    return float(len(figure) if isinstance(figure, list) else figure)
