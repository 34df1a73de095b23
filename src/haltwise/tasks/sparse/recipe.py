"""Drafting a sparse solver: set data aside, train, trace, learn to stop, rank stop rules."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from haltwise.core.loop import run
from haltwise.core.processes import Processes
from haltwise.deploy.folder import work_folder
from haltwise.deploy.plan import Plan
from haltwise.inference.errors import HaltwiseError, warn
from haltwise.inference.progress import log
from haltwise.runtimes.base import Torch
from haltwise.selection.bounds import Budget
from haltwise.selection.search import best_truncation, rank
from haltwise.stopping.learned import LearnedPolicy
from haltwise.stopping.rules import Fixed
from haltwise.tasks.sparse.learning import Pairs, gaps, record, stop_rules, train_solver, tune_by_oracle
from haltwise.tasks.sparse.options import Options, noise_levels
from haltwise.tasks.sparse.problems import Sensing, nmse, with_doubles
from haltwise.tasks.sparse.signals import Examples, keys_of
from haltwise.tasks.sparse.solver import Network, Solver, symptoms
from haltwise.tasks.sparse.trial import Signals, batches_to_time

MIN_TRAINING, MIN_CALIBRATION, MAX_HELD, POLICY_ROWS = 20, 10, 2000, 6000
#: A solver copes if it reaches this NMSE, or beats the best linear estimate by `GAIN` dB.
GOOD, GAIN = -10.0, 1.5


def draft_solver(name: str, data: Examples, unseen: Examples | None, options: Options, processes: Processes) -> Signals:
    budget, snr, device = options.budget(), noise_levels(options.snr), with_doubles(processes.device)
    training, tuned_on, held = _set_aside(data, unseen, budget)
    log.info("%d signals to train on, %d to tune and %d to calibrate.", len(training), len(tuned_on), len(held))
    tuning = tuned_on.measured(snr, device)

    def draw(rows: int) -> Pairs:
        return training.take(torch.randint(len(training), (rows,))).measured(snr, device)

    arrays = (part.contiguous().numpy().data for part in (data.matrix, training.x, training.b) if part is not None)
    folder = work_folder(options.out, *arrays, f"{name} {replace(options, out=None)}")
    network = train_solver(name, Sensing.of(data.matrix).to(device), draw, options, folder)
    last = int(record(network, tuning).losses.mean(0).argmin())
    _check_copes(name, network.sensing, _answers(network, last, tuning[0]), tuning)
    exiting = tune_by_oracle(network, draw, options, folder) if options.train == "oracle" else network
    traced = partial(gaps, exiting, network, last)
    rules = stop_rules(traced(draw(POLICY_ROWS)), options)

    runtime, blank = Torch(device), LearnedPolicy.for_trace(record(network, draw(8))).using("cumulative")
    batches = batches_to_time(tuning[0], options.batch_size)
    profile = processes.broadcast(runtime.profile(network, batches, options.batch_size, [blank]))
    shortlist = rank(traced(tuning), profile, budget, len(held), [rules])
    truncation = best_truncation(gaps(network, network, last, tuning), budget.tolerance)
    learned = [*keys_of(training.x), *keys_of(tuned_on.x)]
    plan = Plan.draft(options, budget, shortlist, truncation, profile.shares(last), learned)
    b = torch.cat([tuning[0], draw(MAX_HELD)[0]])
    worst = symptoms(network.sensing.matrix, b, _answers(network, last, b)).nanquantile(0.999, dim=0).cpu()
    draft = Solver(original=network, exiting=exiting, plan=plan, runtime=runtime, snr=snr, worst=worst)
    return Signals.of(draft, held, snr)


def _set_aside(data: Examples, unseen: Examples | None, budget: Budget) -> tuple[Examples, Examples, Examples]:
    """Training, tuning and calibration data."""
    held = None if unseen is None else unseen.distinct()
    rest = data.distinct(() if held is None else set(keys_of(held.x)))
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


def _answers(network: Network, exit: int, b: Tensor) -> Tensor:
    return torch.cat([run(network, Fixed(exit), batch).output for batch in b.split(256)])


def _check_copes(name: str, sensing: Sensing, answers: Tensor, pairs: Pairs) -> None:
    (b, x), (m, n) = pairs, sensing.matrix.shape
    reached, linear = nmse(answers, x), min(nmse(sensing.ridge(b, 10.0**power), x) for power in range(-6, 2))
    log.info("On tuning data the NMSE is %.1f dB, and the best linear estimate's %.1f dB.", reached, linear)
    if reached <= min(GOOD, linear):
        return
    facts = (
        f"its NMSE is {reached:.1f} dB, and a linear estimate's {linear:.1f} dB. There are {m} measurements for {n} "
        f"unknowns, of which {float(x.count_nonzero()) / len(x):.0f} are not zero on average. Use more or cleaner "
        f"measurements, or a basis in which the signals are sparser{', or try vamp' if name == 'lista' else ''}."
    )
    if not (reached <= GOOD or reached <= linear - GAIN):
        raise HaltwiseError(f"{name} cannot cope with this problem: {facts}")
    warn(f"{name} does poorly on these signals: {facts}")
