"""Going on from an earlier fit: which rows it used, and how far its students had come."""

import json
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from haltwise.fitting.options import PretrainedOptions
from haltwise.inference.certificate import Json
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.files import replacing
from haltwise.inference.manifest import MANIFEST, locate_model
from haltwise.inference.progress import log
from haltwise.models.attached import Attached
from haltwise.models.backbone import Backbone, part_of
from haltwise.models.fingerprints import digest
from haltwise.models.preprocessors import check_preprocessor
from haltwise.models.sources import Source
from haltwise.outputs.base import Output
from haltwise.selection.calibration import LEARNED, Ledger, short_hashes
from haltwise.storage import folder as folders
from haltwise.storage.formats import Saved
from haltwise.storage.records import restore_ledger
from haltwise.students.networks import network_of
from haltwise.students.saving import student_weights

ROWS = "rows.safetensors"


@dataclass(frozen=True)
class Earlier:
    """What a finished fit and an interrupted one left for this one. For the first fit of a model both are empty."""

    ledger: Ledger = field(default_factory=lambda: Ledger(short_hashes([])))
    saved: Saved | None = None
    #: Where this fit keeps its students and its rows, until it is finished.
    work: Path | None = None
    #: The folders that `saved` is from and that this fit goes to. Each has its own unused students in the cache.
    origin: Path | None = None
    out: Path | None = None

    @classmethod
    def find(cls, source: Source, options: PretrainedOptions, task: str) -> "Earlier":
        """Take up the fit that `from_` names, and any fit of the same model in `out`."""
        weights = source.fingerprint()
        origin = options.out if options.from_ is None else Path(options.from_)
        earlier = cls(work=folders.work_folder(options.out, "students", weights), origin=origin, out=options.out)
        if options.from_ is not None:
            saved = folders.read(locate_model(options.from_))
            if not saved.settings.get("students"):
                raise HaltwiseError(f"Expected a fit with students for --from, but {options.from_} has none. Drop it.")
            ledger = restore_ledger(saved)
            if saved.settings["base"]["fingerprint"] != weights:  # Its attempts were about another reference.
                ledger = ledger.without_attempts()
            earlier = replace(earlier, ledger=ledger, saved=saved)
        if options.out and (options.out / MANIFEST).exists():
            with suppress(HaltwiseError):  # A damaged model is simply replaced.
                saved = folders.read(options.out)
                if saved.settings["task"] == task and saved.settings["base"]["fingerprint"] == weights:
                    log.info("Going on from the fit in %s. To start afresh, delete that folder.", options.out)
                    ledger = earlier.ledger.merged(restore_ledger(saved))
                    earlier = replace(earlier, ledger=ledger, saved=earlier.saved or saved)
        if earlier.work and (earlier.work / ROWS).exists():
            rows: Json = load_file(earlier.work / ROWS)
            earlier = replace(earlier, ledger=earlier.ledger.merged(Ledger(**rows)))
        return earlier

    def forgotten(self) -> "Earlier":
        """Start afresh, without any earlier students or what they learned from. The attempts so far still count."""
        if self.work:
            shutil.rmtree(self.work, ignore_errors=True)
        ledger = self.ledger
        return replace(self, ledger=Ledger(short_hashes([]), ledger.sets, ledger.caveats, ledger.attempts), saved=None)

    def check(self, backbone: Backbone, options: PretrainedOptions) -> None:
        """Refuse a fit for `from_` whose students read other tokens than this model's."""
        if options.from_ is not None and not self._reads_alike(backbone):
            raise HaltwiseError(
                f"Expected --from a fit with this model's tokenizer, but {options.from_} has another. Drop --from."
            )

    def resume(self, student: Attached, backbone: Backbone, output: Output, cache: Path) -> bool:
        """Give `student` the weights that it had come to, if there are any. Its heads need the same classes."""
        kind = network_of(student).kind
        name = _file_name(student, backbone, output)
        tensors: dict[str, Tensor] = {}
        if self.work and (path := self.work / name).exists():
            tensors = load_file(path)
        elif self.saved and self._reads_alike(backbone):
            places = [
                place for place, each in enumerate(self.saved.settings.get("students", ())) if each["kind"] == kind
            ]
            tensors = self.saved.part(f"student.{places[0]}") if places else {}
            if json.dumps(self.saved.settings["output"]["settings"]) != json.dumps(output.settings()):
                tensors = {key: value for key, value in tensors.items() if key.startswith("network.")}
            if not places and (path := _unused_folder(cache, self.origin, restore_ledger(self.saved)) / name).exists():
                tensors = load_file(path)
        if not _load_if_alike(student.model, part_of(tensors, "network.")):
            return False
        # A frozen network's head is trained before all else, so without one there is nothing to go on from.
        if not _load_if_alike(student.heads, part_of(tensors, "heads.")) and network_of(student).is_frozen:
            return False
        log.info("The %s student goes on from where it was.", kind)
        return True

    def keep_rows(self, ledger: Ledger) -> None:
        """Note which rows are about to be learned from, so that a resumed fit does not calibrate on them."""
        self._write(self.work and self.work / ROWS, {name: getattr(ledger, name) for name in LEARNED})

    def keep_student(self, student: Attached, backbone: Backbone, output: Output) -> None:
        """Write a student's present weights, for a fit that is stopped and run again."""
        self._write(self.work and self.work / _file_name(student, backbone, output), student_weights(student))

    def keep_unused(
        self, unused: Iterable[Attached], backbone: Backbone, output: Output, cache: Path, ledger: Ledger
    ) -> None:
        """Put the students that will not be saved into the `cache`, for the fit that goes on from this `ledger`."""
        if self.work is None:
            return
        folder = _unused_folder(cache, self.out, ledger)
        # Those of earlier fits are superseded, but for the last one's: its folder stays if this fit is stopped.
        needed = {folder, self.saved and _unused_folder(cache, self.origin, restore_ledger(self.saved))}
        for each in set(folder.parent.glob("*")) - needed:
            shutil.rmtree(each, ignore_errors=True)
        for student in unused:
            try:
                self._write(folder / _file_name(student, backbone, output), student_weights(student))
            except HaltwiseError as error:
                log.info("The next fit will start the %s student afresh. %s", network_of(student).kind, error)

    def _reads_alike(self, backbone: Backbone) -> bool:
        assert self.saved is not None
        try:
            check_preprocessor(backbone.feed.preprocessor, self.saved.part("expected.inputs"))
        except HaltwiseError:
            return False
        return True

    @staticmethod
    def _write(path: Path | None, tensors: Mapping[str, Tensor]) -> None:
        if path is not None:
            with replacing(path) as scratch:
                save_file({name: value.detach().cpu().clone() for name, value in tensors.items()}, scratch)


def _file_name(student: Attached, backbone: Backbone, output: Output) -> str:
    preprocessing = backbone.feed.preprocessor.settings()
    return f"{digest(network_of(student).arguments, preprocessing, output.settings())}.safetensors"


def _unused_folder(cache: Path, fit: Path | None, ledger: Ledger) -> Path:
    """Name a folder by the `fit` and the rows that its students learned from, so that no other fit finds them."""
    rows = [getattr(ledger, name).unique().numpy().tobytes() for name in LEARNED]
    return cache / "students" / digest(fit and fit.resolve()) / digest(rows)


def _load_if_alike(module: torch.nn.Module, weights: Mapping[str, Tensor]) -> bool:
    """Load `weights` into `module`, provided that they have its names and shapes."""
    is_alike = {n: each.shape for n, each in weights.items()} == {n: v.shape for n, v in module.state_dict().items()}
    if is_alike:
        module.load_state_dict(weights)
    return is_alike
