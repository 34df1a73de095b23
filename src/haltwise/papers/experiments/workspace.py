"""What an experiment is handed: its preset, its data, a place that survives an interruption, and a figure."""

import json
import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from filelock import FileLock, Timeout

from haltwise.core.processes import Processes
from haltwise.inference.errors import HaltwiseError, first_line
from haltwise.inference.files import replacing
from haltwise.inference.progress import log

if TYPE_CHECKING:
    from matplotlib.figure import Figure

T = TypeVar("T")
Json: TypeAlias = dict[str, Any]
Table = dict[str, dict[str, float]]
#: Computes one part of an experiment, as JSON. It is given a folder for the trainer's checkpoints.
Part: TypeAlias = Callable[[Path], T]
#: The trainer heeds this variable, so a result records it.
MIXED_PRECISION = "ACCELERATE_MIXED_PRECISION"


class Workspace:
    """One run's settings and its unfinished work, in a hidden folder of `out` that `clear` removes at the end.

    Several workers may run one experiment on it. They share out its parts, and only the first keeps the record.
    """

    def __init__(
        self, name: str, preset: str, data: Path | None, out: Path, commit: str, setting: str | None = None
    ) -> None:
        self.name = name
        self.preset = preset
        self.data = data
        self.out = out
        self.setting = setting
        self.is_smoke = preset == "smoke"
        self.is_paper = preset == "paper"
        self.is_gpu = preset == "gpu"
        self.precision = "bf16" if self.is_gpu else os.environ.get(MIXED_PRECISION, "no")
        self.is_first_worker = True
        self.processes = Processes.join()
        self.device = self.processes.device
        self.folder = out / f".unfinished-{name}-{preset}"
        self._started = time.monotonic()
        source = None if data is None else str(data.resolve())
        fresh: Json = {"data": source, "seconds": 0.0, "commits": []}
        self._earlier = self._read("progress", *fresh) or fresh
        if self._earlier["data"] != source:
            raise HaltwiseError(
                f"{self.folder} holds an unfinished run on {self._earlier['data'] or 'the default data'}, but this one "
                f"is on {source or 'the default data'}. Give the same --data, or delete that folder to start again."
            )
        #: Every commit that has had a part in this run.
        self.commits: list[str] = list(dict.fromkeys([*self._earlier["commits"], commit]))
        self.save()

    @property
    def seconds(self) -> float:
        """The time spent so far, over all attempts."""
        return float(self._earlier["seconds"]) + time.monotonic() - self._started

    def once(self, key: str, part: Part[T], wait: bool = True) -> T:
        """Return what `part` gives, and compute it only if no earlier attempt or other worker has."""
        with self.lock(key, wait):
            done = self._read(key, "value")
            if done is None:
                log.info("%s: %s", self.name, key)
                done = json.loads(json.dumps({"value": part(self.folder / key)}))
                self.write(self.folder / f"{key}.json", done)
                self.save()
        value: T = done["value"]
        return value

    def each(self, parts: Mapping[str, Part[T]]) -> dict[str, T]:
        """Compute all `parts`, `once` each. A worker waits for the others only when it finds no part free."""
        for key, part in parts.items():
            with suppress(Timeout):
                self.once(key, part, wait=False)
        return {key: self.once(key, part) for key, part in parts.items()}

    def rows(self, parts: Mapping[str, Part[dict[str, T]]]) -> dict[str, T]:
        """Compute all `parts`, and join the rows that they give."""
        return {name: row for rows in self.each(parts).values() for name, row in rows.items()}

    def lock(self, key: str, wait: bool = True) -> AbstractContextManager[object]:
        """Keep other workers out of the part `key`. The processes of an `accelerate launch` job do it together."""
        if self.processes.size > 1:
            return nullcontext()
        return FileLock(self.folder / f"{key}.lock", blocking=wait)

    @contextmanager
    def figure(self, width: float, height: float) -> Iterator["Figure"]:
        """Yield a matplotlib figure of that many inches, which is then saved beside the result."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure
        if self.processes.is_main and self.is_first_worker:
            with replacing(self.out / f"{self.name}.png") as scratch:
                figure.savefig(scratch, dpi=110)

    def save(self) -> None:
        if self.is_first_worker:
            record = self._earlier | {"seconds": self.seconds, "commits": self.commits}
            self.write(self.folder / "progress.json", record)

    def write(self, path: Path, content: Json) -> None:
        if self.processes.is_main:
            with replacing(path) as scratch:
                scratch.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")

    def is_empty(self) -> bool:
        """Tell whether the workspace has neither a finished part nor a checkpoint."""
        finished = [path for path in self.folder.glob("*.json") if path.stem != "progress"]
        return not finished and not any(self.folder.rglob("*.safetensors"))

    def clear(self) -> None:
        if self.processes.is_main:
            shutil.rmtree(self.folder)

    def _read(self, name: str, *keys: str) -> Json | None:
        """Read those `keys` of the file `name`.json, or return None if the main process does not have it."""
        path = self.folder / f"{name}.json"
        content = self.processes.broadcast(path.read_bytes() if path.exists() else None)
        if content is None:
            return None
        try:
            found = json.loads(content)
            return {key: found[key] for key in keys}
        except (ValueError, KeyError, TypeError) as error:
            raise HaltwiseError(f"Could not read {path} ({first_line(error)}). Delete it, and run again.") from error
