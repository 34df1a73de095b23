"""Training a solver and its stopping policy. Losses are each signal's error in dB, so clean problems count too."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor
from torch.optim.lr_scheduler import CosineAnnealingLR

from haltwise.core.staged import Staged
from haltwise.core.trace import Loss, Trace
from haltwise.inference.errors import HaltwiseError
from haltwise.papers.sparse.lista import Lista
from haltwise.papers.sparse.problems import Sensing, capped_decibels, decibels
from haltwise.papers.sparse.solver import Network
from haltwise.papers.sparse.vamp import Vamp
from haltwise.papers.task import PaperOptions
from haltwise.selection.search import learn_to_stop
from haltwise.stopping.rules import Rule
from haltwise.tasks.base import as_numbers
from haltwise.training.methods import train_exits
from haltwise.training.objectives import DeepSupervision, Objective, Oracle, cost_prior
from haltwise.training.recipe import Recipe

#: Measurements (rows, m) and their signals (rows, n); and a source of that many training rows.
Pairs = tuple[Tensor, Tensor]
Draw = Callable[[int], Pairs]

#: What running every step costs, in units of the tolerance.
COST_WEIGHT = 10.0
#: The oracle's temperature in dB, in Stages I and II.
TRAINING_BETA = 0.5
POLICY_BETA = 0.05
#: Noise this many dB below the signal is lost in single precision.
SILENT = 200.0
TRAINING_BATCH = 64
MAX_POLICY_ROWS = 6000


@dataclass(frozen=True, kw_only=True)
class SparseOptions(PaperOptions):
    batches_per_epoch = 64

    snr: float | Sequence[float] | None = None
    steps: int = 20
    epochs: float = 5
    learning_rate: float = 0.05

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_steps(self.steps)
        levels = self.noise_levels
        if levels is not None and not (levels and all(level > -30 for level in levels)):
            raise HaltwiseError(
                f"Expected --snr in dB, above -30, such as 30 or inf for no noise, but got {self.snr!r}."
            )

    @property
    def noise_levels(self) -> list[float] | None:
        return None if self.snr is None else [min(level, SILENT) for level in as_numbers(self.snr)]

    @property
    def policy_rows(self) -> int:
        return min(TRAINING_BATCH * self.batches(), MAX_POLICY_ROWS)


def train_solver(
    name: str, sensing: Sensing, draw: Draw, options: SparseOptions, folder: Path | None = None
) -> Network:
    """Build the solver `name` and train it with deep supervision, so that every step gives an answer."""
    network = Vamp.for_examples(sensing, *draw(500), options.steps) if name == "vamp" else Lista(sensing, options.steps)
    return _trained(network, DeepSupervision(alpha=4 / options.steps), draw, options, folder)


def tune_by_oracle(network: Network, draw: Draw, options: SparseOptions, folder: Path | None = None) -> Network:
    """Tune a copy of `network` by Stage I, under a prior that charges for each step."""
    prior = cost_prior(network.costs, COST_WEIGHT * options.tolerance, TRAINING_BETA)
    tuned = copy.deepcopy(network, {id(network.sensing): network.sensing}).requires_grad_()
    return _trained(tuned, Oracle(TRAINING_BETA, prior), draw, options, folder and folder / "oracle")


def stop_rules(trace: Trace, options: SparseOptions) -> list[Rule]:
    return learn_to_stop(trace, COST_WEIGHT * options.tolerance, POLICY_BETA, options.batches(), options.seed)


def record(model: Staged, pairs: Pairs, loss: Loss = capped_decibels) -> Trace:
    return Trace.record(model, zip(*(part.split(256) for part in pairs), strict=True), loss)


def gaps(model: Staged, reference: Staged, last: int, pairs: Pairs) -> Trace:
    """Trace `model` up to exit `last`, with losses counted from those of `reference` at that exit."""
    trace = record(model, pairs)
    return trace.against(trace if model is reference else record(reference, pairs), last)


def _trained(
    network: Network, objective: Objective, draw: Draw, options: SparseOptions, folder: Path | None
) -> Network:
    recipe = Recipe(
        steps=options.batches(),
        lr=options.learning_rate,
        schedule=CosineAnnealingLR,
        clip=1.0,
        seed=options.seed,
        device=network.sensing.matrix.device,
        precision="no",
    )
    train_exits(network, objective, decibels, lambda _: draw(TRAINING_BATCH), recipe, folder=folder)
    return network.eval().requires_grad_(False)
