"""The largest requests that the limits let in: python benchmarks/limits.py CLASSIFIER RERANKER IMAGES

Each is a folder that speed.py fitted (build/speed/CASE/seed-0), of the cases sst2-few, reranker and flowers. Every
request goes to a server of its own, while a second client sends small requests one after another. A server whose
resident memory passes the cap is killed, as a container would kill it. It needs Linux.
"""

import http.client
import io
import json
import random
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from cases import record
from PIL import Image
from servers import serving

CAP_MB = 1500
SENTENCE = "the film was a fine and moving story of two friends who lose their way in a dull town"


def words(characters, seed=0):
    return " ".join(random.Random(seed).choices(SENTENCE.split(), k=characters // 3))[:characters]


def png(side, mode):
    Image.new(mode, (side, side), "white").save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def query(text, documents):
    return {"query": text, "texts": documents, "retriever_scores": [1 / (1 + at) for at in range(len(documents))]}


def requests(classifier, reranker, images):
    """By its name, each request's model, the server's options, the route, its body and the other client's."""
    text = {"inputs": words(100)}
    ranking = query(words(40), [words(300, seed) for seed in range(4)])
    documents = [words(300, seed) for seed in range(1024)]
    return {
        "a 40 KB query with 1,024 documents": (reranker, [], "/rerank", query(words(40_000), documents), ranking),
        # With pairs of 512 tokens, these are the most that a request may have, and the most that one batch holds.
        "a 40 KB query with 512 documents": (reranker, [], "/rerank", query(words(40_000), documents[:512]), ranking),
        "a 40 KB query with 100 documents": (reranker, [], "/rerank", query(words(40_000), documents[:100]), ranking),
        "a 40 KB query with 16 documents": (reranker, [], "/rerank", query(words(40_000), documents[:16]), ranking),
        "a query and a document of 900 KB each": (
            reranker,
            [],
            "/rerank",
            query(words(900_000), [words(900_000, 1)]),
            ranking,
        ),
        "a list of 990,000 numbers": (classifier, [], "/predict", {"inputs": [0] * 990_000}, text),
        "a 5 MB text": (classifier, ["--max-body-mb", "6"], "/predict", {"inputs": words(5_000_000)}, text),
        "a PNG of 8000 x 8000": (images, [], "/predict", png(8000, "RGB"), png(200, "RGB")),
        "a PNG of 8000 x 8000 with transparency": (images, [], "/predict", png(8000, "RGBA"), png(200, "RGB")),
    }


def encoded(body):
    return body if isinstance(body, bytes) else json.dumps(body, separators=(",", ":")).encode()


def post(port, route, content):
    """The status, or None if the server died, and the seconds that it took."""
    start = time.perf_counter()
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=100)) as connection:
        try:
            connection.request("POST", route, content)
            response = connection.getresponse()
            response.read()
        except OSError:
            return None, time.perf_counter() - start
    return response.status, time.perf_counter() - start


def peak_mb(process):
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return int(found[1]) * 1024 / 1e6 if found else 0


def measure(folder, options, route, large, small):
    large, small = encoded(large), encoded(small)
    with serving(folder, *options) as process, ThreadPoolExecutor(2) as clients:
        port = int(process.url.rpartition(":")[2])
        alone = [post(port, route, small)[1] for _ in range(5)]
        before = peak = peak_mb(process)
        done = threading.Event()

        def other_client():
            outcomes = [post(port, route, small)]
            while not done.wait(0.02):
                outcomes.append(post(port, route, small))
            return outcomes

        others = clients.submit(other_client)
        own = clients.submit(post, port, route, large)
        while not done.is_set():
            if own.done():
                done.set()
            peak = max(peak, peak_mb(process))
            if peak > CAP_MB:
                process.kill()
            time.sleep(0.01)
        status, seconds = own.result()
        statuses, waits = zip(*others.result(), strict=True)
    return {
        "bytes": len(large),
        "status": status,
        "seconds": seconds,
        "other_statuses": list(set(statuses)),
        "other_worst_seconds": max(waits),
        "other_seconds_alone": min(alone),
        "peak_mb_before": before,
        "peak_mb": peak,
    }


def main(*folders):
    table = {name: measure(*case) for name, case in requests(*folders).items()}
    record("limits", "python benchmarks/limits.py CLASSIFIER RERANKER IMAGES", {"cap_mb": CAP_MB, "requests": table})


if __name__ == "__main__":
    main(*sys.argv[1:])
