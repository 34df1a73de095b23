"""Real servers for tests, each in a process of its own on a loopback port."""

import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager


@contextmanager
def serving(model, *options, start="pass", python=sys.executable, **environment):
    """Yield the server's process, with its `url`. It chooses a free port, unless the `options` name one."""
    code = f"{start}; from haltwise.cli.main import main; main()"
    command = [python, "-c", code, "serve", str(model), "--port", "0", *map(str, options)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | environment) as process:
        try:
            process.url = next(found[0] for line in process.stderr if (found := re.search(r"http://\S+", line)))
            yield process
        finally:
            process.kill()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
