"""What an experiment is handed: its preset, its data, a place that survives an interruption, and a figure."""

import json
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from haltwise.core.processes import Processes
from haltwise.inference.errors import HaltwiseError, first_line
from haltwise.inference.files import replacing
from haltwise.inference.progress import log

if TYPE_CHECKING:
    from matplotlib.figure import Figure

T = TypeVar("T")
Json: TypeAlias = dict[str, Any]
Table = dict[str, dict[str, float]]


class Workspace:
    """Unfinished work lies in a hidden folder of `out`, which `clear` removes once the result is written."""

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
        self.processes = Processes.join()
        self.device = self.processes.device
        self.folder = out / f".unfinished-{name}-{preset}"
        self._started = time.monotonic()
        source = None if data is None else str(data.resolve())
        earlier = self.processes.broadcast(self._read()) or {"data": source, "seconds": 0.0, "commits": [], "done": {}}
        if earlier["data"] != source:
            raise HaltwiseError(
                f"{self.folder} holds an unfinished run on {earlier['data'] or 'the default data'}, but this one is "
                f"on {source or 'the default data'}. Give the same --data, or delete that folder to start again."
            )
        self._earlier: Json = earlier
        #: Every commit that has had a part in this run.
        self.commits: list[str] = list(dict.fromkeys([*earlier["commits"], commit]))
        self.save()

    @property
    def seconds(self) -> float:
        """The time spent so far, over all attempts."""
        return float(self._earlier["seconds"]) + time.monotonic() - self._started

    def once(self, key: str, compute: Callable[[Path], T]) -> T:
        """`compute(folder)`, unless an earlier attempt finished it. It returns JSON; `folder` is for the trainer."""
        done = self._earlier["done"]
        if key not in done:
            log.info("%s: %s", self.name, key)
            done[key] = json.loads(json.dumps(compute(self.folder / key)))
            self.save()
        value: T = done[key]
        return value

    def rows(self, parts: dict[str, Callable[[Path], dict[str, T]]]) -> dict[str, T]:
        """The rows that all `parts` give, each part being computed `once`."""
        return {name: row for key, part in parts.items() for name, row in self.once(key, part).items()}

    @contextmanager
    def figure(self, width: float, height: float) -> Iterator["Figure"]:
        """A matplotlib figure of that many inches, which is then saved beside the result."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure
        if self.processes.is_main:
            with replacing(self.out / f"{self.name}.png") as scratch:
                figure.savefig(scratch, dpi=110)

    def save(self) -> None:
        self.write(self.folder / "progress.json", self._earlier | {"seconds": self.seconds, "commits": self.commits})

    def write(self, path: Path, content: Json) -> None:
        if self.processes.is_main:
            with replacing(path) as scratch:
                scratch.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")

    def is_empty(self) -> bool:
        """Whether there is neither a finished part nor a checkpoint."""
        return not self._earlier["done"] and not any(self.folder.rglob("*.safetensors"))

    def clear(self) -> None:
        if self.processes.is_main:
            shutil.rmtree(self.folder)

    def _read(self) -> Json | None:
        path = self.folder / "progress.json"
        if not path.exists():
            return None
        try:
            found = json.loads(path.read_text(encoding="utf-8"))
            return {key: found[key] for key in ("data", "seconds", "commits", "done")}
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise HaltwiseError(
                f"Could not read {path} ({first_line(error)}). Delete its folder to start again."
            ) from error
