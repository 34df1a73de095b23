"""The server against the usual ways to serve a model: python benchmarks/serving.py SST2 RERANKER

SST2 and RERANKER are the folders that speed.py fitted for those cases, WORK/CASE/seed-0, and the requests are its test
data in WORK. The server runs in a new environment that holds haltwise-serve alone. The baselines need
`pip install litserve`. The load comes from this process, on the same cores. It takes about ten minutes on two cores.
"""

import argparse
import asyncio
import json
import os
import random
import resource
import socket
import subprocess
import sys
import tempfile
import time
import venv
from collections import Counter
from contextlib import contextmanager, suppress
from itertools import cycle
from pathlib import Path
from statistics import median

import psutil
from cases import SST2, record
from speed_cases import RERANKER, lines

import haltwise as hw

CLIENTS = 32
SECONDS = 8
#: A median is of at least this many requests.
TIMED = 60
SOAK_SECONDS = 120
STARTS = 3
#: A connection that has been idle for this many seconds is not used again, since the server may be closing it.
IDLE_SECONDS = 3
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
        while self.idle and self.idle[-1][2] < time.perf_counter() - IDLE_SECONDS:
            self.idle.pop()[1].close()
        reader, writer, *_ = self.idle.pop() if self.idle else await asyncio.open_connection("127.0.0.1", self.port)
        head = (
            f"POST {route} HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        writer.write(head.encode() + body)
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        content = await reader.readexactly(int(head.partition(b"content-length:")[2].partition(b"\r")[0]))
        self.idle.append((reader, writer, time.perf_counter()))
        return int(head[9:12]), content


async def throughput(port, route, bodies, clients):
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
            now = time.perf_counter()
            if max(due, now) > start + seconds:
                break
            if due > now or index % CLIENTS == 0:  # When it is late, it catches up in bursts.
                await asyncio.sleep(due - now)
            tasks.create_task(one(index, due))


def latency(port, route, bodies, rate):
    """The median, in milliseconds, of requests that arrive at that `rate`."""
    times = []
    asyncio.run(arriving(port, route, bodies, rate, max(SECONDS, TIMED / rate), lambda *given: times.append(given[-1])))
    return 1000 * median(times)


def resident_mb(process):
    return sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]) / 1e6


@contextmanager
def running(command, route, body, variables=None):
    """Yield a server's process and port, and the seconds from its start to its first answer."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    start = time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = psutil.Popen([*map(str, command), str(port)], env=variables, **quiet)
    try:
        while process.poll() is None:
            with suppress(OSError):
                if asyncio.run(Client(port).post(route, body))[0] == 200:
                    break
            time.sleep(0.01)
        assert process.poll() is None, command
        yield process, port, time.perf_counter() - start
    finally:
        for each in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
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
                    rates[f"{way}, batches of {size}"] = asyncio.run(throughput(port, "/predict", bodies, CLIENTS))[0]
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
        if (period := int((time.perf_counter() - start) / 15)) not in memory:
            memory[period] = round(resident_mb(process))

    asyncio.run(arriving(port, route, bodies, 10 * rate, SOAK_SECONDS, note))
    return {
        "seconds": SOAK_SECONDS,
        "offered_a_second": outcomes.total() / SOAK_SECONDS,
        "times_the_capacity": outcomes.total() / SOAK_SECONDS / rate,
        **outcomes,
        "mb_each_15_s": [*memory.values()],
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
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    pipeline_seconds, pipeline_mb = map(median, zip(*(pipeline_start(model) for _ in range(STARTS)), strict=True))
    starts = []
    for _ in range(STARTS):
        with running(command, route, bodies[0], variables) as (process, _, seconds):
            starts.append((seconds, resident_mb(process)))
    start_seconds, start_mb = map(median, zip(*starts, strict=True))
    best, theirs = baselines(name, model, bodies)
    alone = in_process(folder, groups)
    with running(command, route, bodies[0], variables) as (process, port, _):
        rate, cores = asyncio.run(throughput(port, route, bodies, CLIENTS))
        median_ms = latency(port, route, bodies, best["int8"] / 2)
        served, _ = asyncio.run(throughput(port, route, large, clients=1))
        row = {
            "exits": hw.pipeline(folder).model.exit_names,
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
        if not is_ranking:
            row["soak"] = soak(process, port, route, bodies, hw.pipeline(folder).model.predict(inputs).label, rate)
    return row


def installed(folder):
    """Install haltwise-serve from this checkout into a new environment in `folder`, and return its megabytes."""
    venv.create(folder, with_pip=True, symlinks=True)
    subprocess.run([folder / "bin/python", "-Im", "pip", "install", "-qc", "constraints.txt", "./serve"], check=True)
    return sum(path.lstat().st_size for path in folder.rglob("*") if not path.is_symlink()) / 1e6


def main():
    global CLIENTS, SECONDS, TIMED, SOAK_SECONDS, STARTS, BATCHING
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sst2", type=Path)
    parser.add_argument("reranker", type=Path)
    parser.add_argument("--work", type=Path, help="The folder of the test data, if the fits lie elsewhere.")
    parser.add_argument("--smoke", action="store_true", help="Run each part briefly, and record nothing.")
    options = parser.parse_args()
    if options.smoke:
        CLIENTS, SECONDS, TIMED, SOAK_SECONDS, STARTS = 4, 1, 8, 3, 1
        BATCHING = {name: ways[1:2] for name, ways in BATCHING.items()}
    # In the soak, each request that waits has a connection.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 2**16), most_files))
    work = options.work or options.sst2.parents[1]
    texts = lines(work / "sst2-test.txt")
    queries = list(map(json.loads, lines(work / "squad-test.jsonl")))
    with tempfile.TemporaryDirectory() as folder:
        table = {
            "environment_mb": installed(Path(folder)),
            "sst2": measure("sst2", Path(folder), options.sst2, SST2, texts),
            "reranker": measure("reranker", Path(folder), options.reranker, RERANKER, queries),
        }
    if options.smoke:
        print(json.dumps(table["sst2"]["soak"]))
    else:
        record("serving", "python benchmarks/serving.py SST2 RERANKER", table)


if __name__ == "__main__":
    main()
