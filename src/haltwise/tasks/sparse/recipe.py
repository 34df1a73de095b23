"""Fitting a sparse solver: set data aside, train, trace, learn to stop, rank stop rules, certify, time."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral, Real

import torch
from torch import Tensor
from torch.optim.lr_scheduler import CosineAnnealingLR

from haltwise.core.errors import HaltwiseError, warn
from haltwise.core.progress import log
from haltwise.core.running import run
from haltwise.core.staged import Staged
from haltwise.core.trace import Trace
from haltwise.deploy.choosing import Race, certify_and_time
from haltwise.deploy.options import SharedOptions
from haltwise.deploy.plan import Plan
from haltwise.deploy.runtimes import Torch
from haltwise.stopping.certificate import DECIBEL_GAP, Budget
from haltwise.stopping.learned import LearnedPolicy
from haltwise.stopping.ranking import Rule, best_truncation, rank
from haltwise.stopping.rules import Fixed
from haltwise.tasks.sparse.examples import Examples
from haltwise.tasks.sparse.lista import Lista
from haltwise.tasks.sparse.problems import decibels, nmse
from haltwise.tasks.sparse.sensing import Sensing
from haltwise.tasks.sparse.solver import Network, Solver, symptoms
from haltwise.tasks.sparse.vamp import Vamp
from haltwise.training.methods import imitate, train_exits
from haltwise.training.objectives import DeepSupervision, Objective, Oracle, ReverseKL, cost_prior, log_oracle
from haltwise.training.recipe import Recipe
from haltwise.training.team import Team

Pairs = tuple[Tensor, Tensor]

MIN_TRAINING, MIN_CALIBRATION, MAX_HELD, POLICY_ROWS = 20, 10, 2000, 6000
#: The oracle's temperature in dB, and what running every step costs in units of the tolerance.
BETA, PRICE = 0.05, 10.0
THRESHOLDS = torch.linspace(-5, 6, 34).sigmoid().tolist()
#: A solver copes if it reaches this NMSE, or beats the best linear estimate by `GAIN` dB.
GOOD, GAIN = -10.0, 1.5


@dataclass(frozen=True, kw_only=True)
class Options(SharedOptions):
    methods = ("joint", "oracle")

    tolerance: float = 0.1
    train: str = "joint"
    snr: float | Sequence[float] | None = None
    steps: int = 20
    #: Here an epoch is 64 batches, since noise is drawn afresh and examples are often few.
    epochs: float = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        self.budget()
        self.check_positive(Integral, "steps")
        self.check_positive(Real, "epochs")
        noise_levels(self.snr)

    def budget(self) -> Budget:
        return Budget(self.tolerance, self.confidence, DECIBEL_GAP)


def noise_levels(snr: float | Sequence[float] | None) -> list[float] | None:
    if snr is None:
        return None
    try:
        levels: list[float] = torch.as_tensor(snr, dtype=torch.float64).flatten().tolist()
    except (TypeError, ValueError, RuntimeError):
        levels = []
    if not levels or not all(level > -30 for level in levels):
        raise HaltwiseError(f"Expected --snr in dB, above -30, such as 30 or inf for no noise, but got {snr!r}.")
    return levels


def fit_solver(name: str, data: Examples, unseen: Examples | None, options: Options, team: Team) -> Solver:
    budget, snr = options.budget(), noise_levels(options.snr)
    training, tuning, held = _set_aside(data, unseen, budget)
    sensing = Sensing.of(data.matrix).to(team.device)

    def draw(rows: int) -> Pairs:
        return _placed(training.take(torch.randint(len(training), (rows,))), snr, team.device)

    tuning_pairs, calibration = _placed(tuning, snr, team.device), _placed(held, snr, team.device)
    log.info("%d signals to train on, %d to tune and %d to calibrate.", len(training), len(tuning), len(held))
    network: Network = (
        Vamp.for_examples(sensing, *draw(500), options.steps) if name == "vamp" else Lista(sensing, options.steps)
    )
    _train(network, DeepSupervision(alpha=4 / options.steps), draw, options, team)
    last = int(record(network, tuning_pairs).losses.nan_to_num(math.inf).mean(0).argmin())
    answers = _answers(network, last, tuning_pairs[0])
    _check_copes(name, sensing, answers, tuning_pairs)

    def gaps(model: Staged, pairs: Pairs) -> Trace:
        """Up to the reference's depth, with losses counted from the reference's."""
        trace = record(model, pairs).subset(range(last + 1))
        reference = trace.losses[:, -1] if model is network else record(network, pairs).losses[:, last]
        # A diverged row loses all that can be counted.
        losses = (trace.losses - reference[:, None]).nan_to_num(100.0, 100.0, 0.0)
        return Trace(losses, trace.features, torch.arange(1, last + 2) / (last + 1))

    exiting = network
    if options.train == "oracle":
        exiting = copy.deepcopy(network, {id(sensing): sensing}).requires_grad_()
        prior = cost_prior(exiting.costs, PRICE * options.tolerance, 10 * BETA)
        _train(exiting, Oracle(10 * BETA, prior), draw, options, team)
    rules = _learn_to_stop(exiting, gaps(exiting, draw(POLICY_ROWS)), options, team)

    runtime, batches = Torch(team.device), _batches(tuning_pairs[0], options.batch_size)
    blank = LearnedPolicy.for_trace(record(network, draw(8))).using("cumulative")
    prices = team.agree(runtime.prices(network, batches, options.batch_size, [blank]))
    tuned = gaps(exiting, tuning_pairs)
    tuned = replace(tuned, losses=tuned.losses.clamp(max=budget.bound))
    ladder = rank(tuned, prices, budget, len(held), prices.fixed(last), [rules])
    caveats = () if held.b is not None else (f"The measurements were simulated, with white noise at {snr} dB.",)
    plan = Plan(
        None,
        replace(budget.certificate(None, len(held), options.seed), caveats=caveats),
        last,
        best_truncation(gaps(network, tuning_pairs), budget.tolerance),
        [min(prices.fixed(t) / prices.fixed(last), 1.0) for t in range(options.steps)],
        options.batch_size,
        ladder=[candidate.rule for candidate in ladder],
    )
    b = torch.cat([tuning_pairs[0], draw(MAX_HELD)[0]])
    worst = symptoms(sensing.matrix, b, _answers(network, last, b)).nanquantile(0.999, dim=0).cpu()
    draft = Solver(original=network, exiting=exiting, plan=plan, runtime=runtime, snr=snr, worst=worst)
    race = partial(set_up_race, draft, calibration[0], options.batch_size)
    return certify_and_time(draft, budget, partial(gaps, exiting, calibration), race, team)


def record(model: Staged, pairs: Pairs, loss: Callable[[Tensor, Tensor], Tensor] = decibels) -> Trace:
    return Trace.record(model, zip(*(part.split(256) for part in pairs), strict=True), loss)


def set_up_race(solver: Solver, b: Tensor, batch_size: int) -> Race:
    return solver.runner(full=True), _batches(b.to(solver.device), batch_size)


def _batches(b: Tensor, size: int) -> Sequence[Tensor]:
    """Full batches to time, a few hundred at most."""
    return b[: max(len(b) // size, 1) * size].split(size)[:300]


def _placed(examples: Examples, snr: Sequence[float] | None, device: torch.device) -> Pairs:
    b, x = examples.measured(snr)
    return b.to(device), x.to(device)


def _set_aside(data: Examples, unseen: Examples | None, budget: Budget) -> tuple[Examples, Examples, Examples]:
    """Training, tuning and calibration data. A signal that occurs again counts once."""

    def distinct(examples: Examples, taken: set[int]) -> Examples:
        first = {hash(row.tobytes()): index for index, row in enumerate(examples.x.numpy())}
        rows = torch.tensor([index for key, index in first.items() if key not in taken], dtype=torch.long)
        taken.update(first)
        return examples.take(rows[torch.randperm(len(rows))])

    taken = set[int]()
    held = None if unseen is None else distinct(unseen, taken)
    rest = distinct(data, taken)
    if held is None:
        size = min(len(rest) // 3, MAX_HELD)
        held, rest = rest.take(torch.arange(size)), rest.take(torch.arange(size, len(rest)))
    if len(rest) < MIN_TRAINING or len(held) < MIN_CALIBRATION:
        raise HaltwiseError(
            f"Too few signals in x: expected at least {MIN_TRAINING} distinct ones to train on and {MIN_CALIBRATION} "
            f"others to calibrate on, but got {len(rest)} and {len(held)}. A few hundred, or more, certify best."
        )
    if len(held) < budget.fewest_samples:
        warn(budget.too_few(len(held)))
    size = min(len(rest) // 3, MAX_HELD)
    return rest.take(torch.arange(size, len(rest))), rest.take(torch.arange(size)), held


def _train(network: Network, objective: Objective, draw: Callable[[int], Pairs], options: Options, team: Team) -> None:
    """On each signal's error in dB, so that clean problems count as much as noisy ones."""
    recipe = Recipe(
        steps=math.ceil(64 * options.epochs),
        lr=0.03,
        schedule=CosineAnnealingLR,
        clip=1.0,
        seed=options.seed,
        device=team.device,
        precision="no",
    )
    train_exits(network, objective, decibels, lambda _: draw(64), recipe)
    network.eval().requires_grad_(False)


def _learn_to_stop(network: Network, trace: Trace, options: Options, team: Team) -> list[Rule]:
    """Stage II under a prior that charges for each step: one policy, at rising thresholds."""
    trace = replace(trace, features=[seen.nan_to_num(0, 0, 0) for seen in trace.features])
    price = PRICE * options.tolerance
    oracle_stops = log_oracle(trace.losses, BETA, cost_prior(trace.costs, price, BETA)).exp().mean(0)
    kept = (*(t for t in range(trace.exits - 1) if oracle_stops[t] > 0.005), trace.exits - 1)
    if len(kept) == 1:
        return []
    trace = trace.subset(kept)
    policy = LearnedPolicy.for_trace(trace)
    steps = math.ceil(64 * options.epochs)
    recipe = Recipe(
        steps=steps, batch_size=256, lr=3e-3, schedule=CosineAnnealingLR, seed=options.seed, device=team.device
    )
    imitate(policy, ReverseKL(BETA, cost_prior(trace.costs, price, BETA)), trace, recipe)
    policy.requires_grad_(False)
    return [Rule(kept, policy.using("cumulative", threshold)) for threshold in THRESHOLDS]


def _answers(network: Network, exit: int, b: Tensor) -> Tensor:
    return torch.cat([run(network, Fixed(exit), batch).output for batch in b.split(256)])


def _check_copes(name: str, sensing: Sensing, answers: Tensor, pairs: Pairs) -> None:
    (b, x), (m, n) = pairs, sensing.matrix.shape
    reached, linear = nmse(answers, x), min(nmse(sensing.ridge(b, 10.0**power), x) for power in range(-6, 2))
    log.info("On tuning data the NMSE is %.1f dB, and the best linear estimate's %.1f dB.", reached, linear)
    if reached <= GOOD:
        return
    facts = (
        f"its NMSE is {reached:.1f} dB, and a linear estimate's {linear:.1f} dB. There are {m} measurements for {n} "
        f"unknowns, of which {float(x.count_nonzero()) / len(x):.0f} are not zero on average. Use more or cleaner "
        f"measurements, or a basis in which the signals are sparser{', or try vamp' if name == 'lista' else ''}."
    )
    if not reached <= linear - GAIN:
        raise HaltwiseError(f"{name} cannot cope with this problem: {facts}")
    warn(f"{name} recovers these signals only roughly: {facts}")
