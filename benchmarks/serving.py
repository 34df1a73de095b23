"""The server against the usual ways to serve a model: python benchmarks/serving.py ENVIRONMENT DIR FOLDER ...

ENVIRONMENT is a virtual environment that holds haltwise-serve alone. Each FOLDER is one that speed.py fitted from the
data in DIR (build/speed/CASE/seed-0), for SST-2 or the reranker, and replaces that model's row of the results. The
baselines need `pip install litserve`. The load comes from this process, on the same cores.
"""

import asyncio
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, suppress
from itertools import cycle
from pathlib import Path
from statistics import median

import psutil
from cases import SST2, record
from speed_cases import RERANKER, lines, shuffled

import haltwise as hw
from haltwise.papers.experiments.reproduce import commit
from haltwise.runtimes.timing import hardware

CLIENTS = 32
SECONDS = 10
SOAK_SECONDS = 300
STARTS = 3
#: LitServe's batch size and the seconds that it waits to fill one. The best for each figure counts.
BATCHING = {"sst2": [(1, 0), (8, 0.002), (32, 0.01)], "reranker": [(1, 0), (4, 0.005)]}
PIPELINE = """
import sys, transformers
transformers.pipeline("text-classification", sys.argv[1])({"text": "Fine.", "text_pair": "So it is."})
print(flush=True)
sys.stdin.read()
"""


class Client:
    """As little of HTTP as will do, to leave the cores to the server."""

    def __init__(self, port):
        self.port = port
        self.idle = []

    async def post(self, route, body):
        """The status and the body of the response."""
        while self.idle and self.idle[-1][0].at_eof():
            self.idle.pop()[1].close()
        reader, writer = self.idle.pop() if self.idle else await asyncio.open_connection("127.0.0.1", self.port)
        head = (
            f"POST {route} HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        writer.write(head.encode() + body)
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        content = await reader.readexactly(int(head.partition(b"content-length:")[2].partition(b"\r")[0]))
        self.idle.append((reader, writer))
        return int(head[9:12]), content


async def throughput(port, route, bodies, clients=CLIENTS):
    """Requests a second, from clients that each send the next when the last is answered; and this process's cores."""
    client = Client(port)
    coming = cycle(bodies)
    start = time.perf_counter()
    spent = time.process_time()

    async def one():
        count = 0
        while time.perf_counter() - start < SECONDS:
            status, content = await client.post(route, next(coming))
            assert status == 200, content
            count += 1
        return count

    answered = sum(await asyncio.gather(*(one() for _ in range(clients))))
    seconds = time.perf_counter() - start
    return answered / seconds, (time.process_time() - spent) / seconds


async def arriving(port, route, bodies, rate, seconds, note):
    """Send at random times, whether or not earlier requests were answered. `note` is told of each response."""
    client = Client(port)
    chance = random.Random(0)

    async def one(index, due):
        status, content = await client.post(route, bodies[index])
        note(index, status, content, time.perf_counter() - due)

    async with asyncio.TaskGroup() as tasks:
        due = start = time.perf_counter()
        for index in cycle(range(len(bodies))):
            due += chance.expovariate(rate)
            if due > start + seconds:
                break
            await asyncio.sleep(due - time.perf_counter())
            tasks.create_task(one(index, due))


def latency(port, route, bodies, rate):
    """The median, in milliseconds, of at least 60 requests."""
    times = []
    asyncio.run(arriving(port, route, bodies, rate, max(SECONDS, 60 / rate), lambda *given: times.append(given[-1])))
    return 1000 * median(times)


def resident_mb(process):
    return sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]) / 1e6


@contextmanager
def running(command, route, body):
    """Yield a server's process and port, and the seconds from its start to its first answer."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    start = time.perf_counter()
    process = psutil.Popen([*map(str, command), str(port)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        while process.poll() is None:
            with suppress(OSError):
                if asyncio.run(Client(port).post(route, body))[0] == 200:
                    break
            time.sleep(0.02)
        assert process.poll() is None, command
        yield process, port, time.perf_counter() - start
    finally:
        for each in [*process.children(recursive=True), process]:
            each.kill()
        process.wait()


def pipeline_start(model):
    """Seconds to the first answer, and megabytes then. The model is in the cache, and the hub is not asked."""
    start = time.perf_counter()
    command = [sys.executable, "-c", PIPELINE, model]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with psutil.Popen(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, **pipes) as process:
        assert process.stdout.readline()
        return time.perf_counter() - start, resident_mb(process)


def baselines(name, model, bodies):
    """LitServe's best throughput, eager and in int8; and its best latency at half of the latter."""
    script = [sys.executable, Path(__file__).with_name("litserve_baseline.py"), model]
    rates = {}
    latencies = {}
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*script, Path(folder, "int8.onnx")], check=True)
        for way, file in (("eager", "none"), ("int8", Path(folder, "int8.onnx"))):
            for size, wait in BATCHING[name]:
                with running([*script, file, size, wait], "/predict", bodies[0]) as (_, port, _):
                    rates[f"{way}, batches of {size}"] = asyncio.run(throughput(port, "/predict", bodies))[0]
        best = {way: max(rate for key, rate in rates.items() if key.startswith(way)) for way in ("eager", "int8")}
        for size, wait in BATCHING[name][:2]:
            with running([*script, file, size, wait], "/predict", bodies[0]) as (_, port, _):
                latencies[f"int8, batches of {size}"] = latency(port, "/predict", bodies, best["int8"] / 2)
    return best, {"litserve_requests_a_second": rates, "litserve_median_ms": latencies}


def in_process(folder, requests):
    """Requests a second of `predict`, given one request's inputs at a time."""
    model = hw.pipeline(folder).model
    start = time.perf_counter()
    for count, inputs in enumerate(cycle(requests), 1):
        model.predict(inputs)
        if time.perf_counter() - start > SECONDS:
            return count / (time.perf_counter() - start)
    return None


def soak(process, port, route, bodies, expected, rate):
    """Ten times the capacity. Each request must get its own answer or a 429."""
    outcomes = Counter()
    memory = {}
    start = time.perf_counter()

    def note(index, status, content, seconds):
        is_right = status == 200 and json.loads(content)[0]["label"] == expected[index]
        outcomes["right" if is_right else "wrong" if status == 200 else str(status)] += 1
        if (half_minute := int((time.perf_counter() - start) / 30)) not in memory:
            memory[half_minute] = round(resident_mb(process))

    asyncio.run(arriving(port, route, bodies, 10 * rate, SOAK_SECONDS, note))
    seconds = time.perf_counter() - start
    return {
        "seconds": seconds,
        "offered_a_second": outcomes.total() / seconds,
        **outcomes,
        "mb_each_30_s": [*memory.values()],
    }


def measure(name, environment, folder, model, inputs):
    is_ranking = name == "reranker"
    route = "/rerank" if is_ranking else "/predict"
    if is_ranking:
        singles = [
            {"query": e["query"], "texts": e["documents"], "retriever_scores": e["retriever_scores"]} for e in inputs
        ]
        groups = [[each] for each in inputs]
    else:
        singles = [{"inputs": text} for text in inputs]
        groups = [inputs[start : start + 32] for start in range(0, len(inputs) - 31, 32)]
    bodies = [json.dumps(each).encode() for each in singles]
    large = bodies if is_ranking else [json.dumps({"inputs": [[text] for text in each]}).encode() for each in groups]
    command = [environment / "bin/haltwise", "serve", folder, "--port"]

    pipeline_seconds, pipeline_mb = map(median, zip(*(pipeline_start(model) for _ in range(STARTS)), strict=True))
    starts = []
    for _ in range(STARTS):
        with running(command, route, bodies[0]) as (process, _, seconds):
            starts.append((seconds, resident_mb(process)))
    start_seconds, start_mb = map(median, zip(*starts, strict=True))
    best, theirs = baselines(name, model, bodies)
    alone = in_process(folder, groups)
    with running(command, route, bodies[0]) as (process, port, _):
        rate, cores = asyncio.run(throughput(port, route, bodies))
        median_ms = latency(port, route, bodies, best["int8"] / 2)
        served, _ = asyncio.run(throughput(port, route, large, clients=1))
        row = {
            "start_seconds": start_seconds,
            "pipeline_start_seconds": pipeline_seconds,
            "start_ratio": pipeline_seconds / start_seconds,
            "resident_mb": start_mb,
            "pipeline_resident_mb": pipeline_mb,
            "memory_ratio": start_mb / pipeline_mb,
            "resident_mb_after_load": resident_mb(process),
            "requests_a_second": rate,
            "load_generator_cores": cores,
            "over_eager": rate / best["eager"],
            "over_int8": rate / best["int8"],
            "median_ms": median_ms,
            "latency_ratio": min(theirs["litserve_median_ms"].values()) / median_ms,
            "share_of_in_process": served / alone,
            **theirs,
        }
        print(json.dumps(row, indent=1), flush=True)
        if not is_ranking and SOAK_SECONDS:
            row["soak"] = soak(process, port, route, bodies, hw.pipeline(folder).model.predict(inputs).label, rate)
    return row


def main(environment, data, *folders):
    environment = Path(environment)
    table = json.loads(Path("results/serving.json").read_text())["table"]
    files = [path for path in environment.rglob("*") if not path.is_symlink()]
    table["environment_mb"] = sum(path.lstat().st_size for path in files) / 1e6
    for folder in map(Path, folders):
        if folder.parent.name == "reranker":
            name, model = "reranker", RERANKER
            inputs = list(map(json.loads, lines(folder.parents[1] / "squad-test.jsonl")))
        else:
            name, model = "sst2", SST2
            inputs = shuffled([row.split("\t")[0] for row in lines(Path(data, "SST-2/test_labeled.tsv"))[1:]])
        conditions = {"commit": commit(), "hardware": hardware()}
        table[name] = conditions | measure(name, environment, folder, model, inputs)
        record("serving", "python benchmarks/serving.py ENVIRONMENT DIR FOLDER ...", table)


if __name__ == "__main__":
    main(*sys.argv[1:])
