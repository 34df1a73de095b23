"""A new server takes the port over from a running one, and no request is lost."""

import http.client
import json
import os
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import fitting
import pytest
from servers import serving, wait_until

from haltwise import HaltwiseError
from haltwise.server.port import Port

FILE = Path(__file__).parents[1] / "saved/exported-79faab7/texts.onnx"
linux = pytest.mark.skipif(sys.platform != "linux", reason="--take-over needs Linux.")


def port_of(server):
    return int(server.url.rpartition(":")[2])


def connected(server):
    """This client tries nothing twice, and opens a new connection only after a response that closes the last."""
    return closing(http.client.HTTPConnection("127.0.0.1", port_of(server), timeout=60))


def ask(connection, **headers):
    connection.request("POST", "/predict", '{"inputs": "my card is lost"}', headers)
    response = connection.getresponse()
    assert (response.status, json.load(response)[0]["label"]) == (200, "cards")
    return response


@linux
def test_servers_take_over_from_each_other_under_load_and_lose_no_request():
    done = threading.Event()
    counts = [0] * 6

    def client(number):
        with connected(first) as connection:
            while not done.is_set():
                ask(connection, Connection="close" if number % 2 else "keep-alive")
                counts[number] += 1

    def wait_for_answers():
        before = list(counts)
        wait_until(lambda: all(a > b or each.done() for a, b, each in zip(counts, before, clients, strict=True)))

    with serving(FILE, "--take-over") as first, ThreadPoolExecutor(len(counts)) as pool:
        clients = [pool.submit(client, number) for number in range(len(counts))]
        options = ("--take-over", "--port", port_of(first))
        try:
            wait_for_answers()
            with serving(FILE, *options) as second:
                assert first.wait(60) == 0
                wait_for_answers()
                with serving(FILE, *options, "--host", "localhost"):
                    assert second.wait(60) == 0
                    wait_for_answers()
                    done.set()
                    assert [each.result() for each in clients] == [None] * len(counts)
        finally:
            done.set()


@linux
def test_a_server_goes_on_if_the_new_one_fails_or_may_not_take_over(tmp_path, monkeypatch):
    with serving(FILE) as server, connected(server) as connection:
        port = port_of(server)
        assert "does not exist" in fitting.haltwise("serve", tmp_path / "a.onnx", "--port", port, "--take-over").stderr
        assert "--take-over" in fitting.haltwise("serve", FILE, "--port", port).stderr
        for _ in range(2):  # Each gets the socket, and dies before it answers.
            taken = Port.open("127.0.0.1", port, takes_over=True)
            for each in (taken.listener, taken.control, taken.predecessor):
                each.close()
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        with pytest.raises(HaltwiseError, match="another user's"):
            Port.open("127.0.0.1", port, takes_over=True)
        assert not ask(connection).will_close


@linux
def test_a_server_passes_its_port_to_no_other_user():
    with serving(FILE, start="import os; os.geteuid = lambda: os.getuid() + 1") as server:
        with pytest.raises(HaltwiseError, match="did not pass its socket"):
            Port.open("127.0.0.1", port_of(server), takes_over=True)
        with connected(server) as connection:
            ask(connection)


def test_a_request_on_an_open_connection_is_answered_after_the_port_has_closed():
    def is_closed():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port_of(server))) != 0

    patient = "import haltwise.server.connection as c; c.Connection.timeout_keep_alive_handler = lambda _: None"
    with serving(FILE, start=f"{patient}; c.CLIENT_SECONDS = 600") as server, connected(server) as connection:
        assert not ask(connection).will_close
        server.send_signal(signal.SIGTERM)
        wait_until(is_closed)
        wait_until(lambda: ask(connection).will_close)
        assert server.wait(60) == 0
