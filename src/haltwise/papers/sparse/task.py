"""`fit`, `calibrate` and `evaluate` for sparse solvers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from haltwise.core.loop import run
from haltwise.core.processes import Processes
from haltwise.core.seeding import seeded_at
from haltwise.data.samples import Role
from haltwise.inference.errors import HaltwiseError, warn
from haltwise.inference.metrics import DECIBEL_GAP, MEAN_NMSE, NMSE
from haltwise.inference.progress import log
from haltwise.outputs.base import Groups
from haltwise.papers.sparse.problems import Sensing, capped_decibels, nmse, with_doubles
from haltwise.papers.sparse.signals import Signals, hashes_of, read_signals
from haltwise.papers.sparse.solver import Network, Solver, SparseModel, diagnostics
from haltwise.papers.sparse.training import Pairs, SparseOptions, gaps, record, stop_rules, train_solver, tune_by_oracle
from haltwise.papers.task import PaperTask, quality_in_decibels
from haltwise.report.breakdown import Example
from haltwise.runtimes.base import Runner, Torch
from haltwise.selection.bounds import RiskLimit
from haltwise.selection.calibration import unlearned
from haltwise.stopping.rules import Fixed, Rule
from haltwise.storage.folder import work_folder
from haltwise.tasks.base import Quality, Splits, Trained
from haltwise.tasks.fitted import ModelSource
from haltwise.tasks.held_out import Findings, HeldOut

MIN_TRAINING = 20
MIN_CALIBRATION = 10
#: At most this many signals tune, and as many calibrate.
MAX_HELD = 2000
#: A solver copes if it reaches this NMSE, or beats the best linear estimate by `GAIN` dB.
GOOD = -10.0
GAIN = 1.5
#: Up to this many rows are timed, each up to this often, in at least and at most this many batches.
TIMED_ROWS = 4000
TIMED_REPEATS = 4
TIMED_BATCHES = (8, 300)


@dataclass(eq=False, kw_only=True)
class HeldOutSignals(HeldOut[SparseModel]):
    pairs: Pairs

    @classmethod
    def of(cls, model: SparseModel, signals: Signals, snr: Sequence[float] | None) -> "HeldOutSignals":
        levels = ", ".join(f"{level:g}" for level in snr or ())
        caveats = (f"The measurements were simulated, with white noise at {levels} dB.",) if signals.b is None else ()
        return cls(model=model, caveats=caveats, pairs=signals.measured(snr, model.device))

    def hashes(self) -> list[bytes]:
        return hashes_of(self.pairs[1])

    def trace(self, rules: Sequence[Rule]) -> Findings:
        outcomes, error = self.replay(rules, lambda network: record(network, self.pairs))
        groups = Groups.quartiles("entries that are not zero", self.pairs[1].count_nonzero(1))
        return Findings(outcomes, DECIBEL_GAP, MEAN_NMSE, error, groups)

    def batches(self, size: int) -> tuple[Runner, Sequence[Tensor]]:
        return self.model.runner(None), _batches_to_time(self.pairs[0], size)

    def example(self, unit: int, rule: Rule) -> Example:
        b, x = (part[[unit]] for part in self.pairs)
        ours = self.model.runner(rule)(b).output
        full = self.model.runner(None)(b).output
        errors = capped_decibels(torch.cat([ours, full]), x)
        caption = f"Error {errors[0]:.1f} dB; the reference's {errors[1]:.1f} dB."
        return Example(caption, curves=[("signal", x[0]), ("recovered", ours[0])])


class SparseTask(PaperTask[SparseOptions, Signals, Solver]):
    options_type = SparseOptions
    fitted_type = Solver

    def choose_split(self, source: object, *roles: Role) -> object:
        """Choose a split of `source`, unless it is a folder of .npy files, which is one problem."""
        is_problem = isinstance(source, str | Path) and any(Path(source).glob("*.npy"))
        return source if is_problem else super().choose_split(source, *roles)

    def read(self, source: object) -> Signals:
        return read_signals(source)

    def read_calibration(self, source: object, training: Signals) -> Signals:
        return read_signals(source, training.matrix)

    def train(self, model: ModelSource, splits: Splits[Signals], processes: Processes) -> Trained:
        options = self.options
        snr = options.noise_levels
        self._refuse_unused_snr(*splits.given())
        for signals in splits.given():  # Missing measurements are refused before any training.
            signals.take(torch.arange(1)).measured(snr)
        training, tuned_on, held = _set_aside(splits.data, splits.calibration, options.limit())
        log.info("%d signals to train on, %d to tune and %d to calibrate.", len(training), len(tuned_on), len(held))
        device = with_doubles(processes.device)
        tuning = tuned_on.measured(snr, device)

        def draw(rows: int) -> Pairs:
            return training.take(torch.randint(len(training), (rows,))).measured(snr, device)

        name = str(model)
        arrays = [part.contiguous().numpy().data for part in vars(training).values() if part is not None]
        folder = work_folder(options.out, *arrays, f"{name} {replace(options, out=None)}")
        network = train_solver(name, Sensing.of(training.matrix).to(device), draw, options, folder)
        plain = record(network, tuning)
        last = int(plain.losses.mean(0).argmin())
        _check_recovery(name, network.sensing, _answers(network, last, tuning[0]), tuning)
        exiting = tune_by_oracle(network, draw, options, folder) if options.train == "oracle" else network
        rules = stop_rules(gaps(exiting, network, last, draw(options.policy_rows)), options)

        runtime = Torch(device)
        batches = _batches_to_time(tuning[0], options.batch_size)
        trace = (plain if exiting is network else record(exiting, tuning)).against(plain, last)
        shortlist, costs = self.rank([rules], network, plain, trace, runtime, batches, len(held))

        b = torch.cat([tuning[0], draw(min(options.policy_rows, MAX_HELD))[0]])
        worst = diagnostics(network.sensing.matrix, b, _answers(network, last, b)).nanquantile(0.999, dim=0).cpu()
        trained = SparseModel(
            original=network, exiting=exiting, reference=last, costs=costs, runtime=runtime, snr=snr, worst=worst
        )
        learned = hashes_of(training.x) + hashes_of(tuned_on.x)
        return self.trained(HeldOutSignals.of(trained, held, snr), shortlist, learned)

    def hold_out(self, fitted: Solver, source: object, limit: RiskLimit) -> HeldOutSignals:
        signals = read_signals(source, fitted.model.matrix.cpu()).distinct()
        self._refuse_unused_snr(signals)
        new = unlearned(fitted.record.ledger.knows(hashes_of(signals.x)), "signals", MIN_CALIBRATION)
        return HeldOutSignals.of(fitted.model, signals.take(new), self.options.noise_levels or fitted.model.snr)

    def evaluate(self, fitted: Solver, source: object) -> tuple[Quality, HeldOutSignals]:
        signals = source if isinstance(source, Signals) else read_signals(source, fitted.model.matrix.cpu())
        self._refuse_unused_snr(signals)
        simulated = None if signals.b is not None else self.options.noise_levels or fitted.model.snr
        with seeded_at("evaluation"):
            b, x = signals.measured(simulated)
        if simulated:
            log.info("Simulated the measurements, at %s dB.", simulated)

        # A diverged row counts as an answer of zero.
        served = fitted.predict(b)
        ours = served.output.nan_to_num(0)
        full = fitted.predict(b, full=True).output.nan_to_num(0)
        truncated = full
        if cut := fitted.truncated_runner():
            truncated = torch.cat([cut(batch.to(fitted.device)).output.cpu() for batch in b.split(256)]).nan_to_num(0)
        lost = capped_decibels(ours, x) - capped_decibels(full, x)
        steps = float(served.steps.double().mean())
        scores = [nmse(answers, x) for answers in (ours, full, truncated)]
        figures = {"steps": steps, "doubtful": int(served.doubtful.sum()), "simulated_snr": simulated}
        note = f"{steps:.1f} steps on average over {len(x):,} signals"
        quality = quality_in_decibels(NMSE, scores, lost, fitted.certificate.tolerance, served.exit, figures, note)
        return quality, HeldOutSignals(model=fitted.model, pairs=(b.to(fitted.device), x.to(fitted.device)))

    def _refuse_unused_snr(self, *given: Signals) -> None:
        self.refuse_unused_noise("snr", "measurements b", (each.b is not None for each in given))


def _set_aside(data: Signals, unseen: Signals | None, limit: RiskLimit) -> tuple[Signals, Signals, Signals]:
    """Split the signals into training, tuning and calibration data."""
    if unseen is None:
        held, rest = _first_third(data.distinct())
    else:
        held = unseen.distinct()
        rest = data.distinct(set(hashes_of(held.x)))
    if len(rest) < MIN_TRAINING or len(held) < MIN_CALIBRATION:
        raise HaltwiseError(
            f"Too few signals in x: expected at least {MIN_TRAINING} distinct ones to train on and {MIN_CALIBRATION} "
            f"others to calibrate on, but got {len(rest)} and {len(held)}. A few hundred, or more, certify best."
        )
    limit.warn_if_too_few(len(held))
    tuning, training = _first_third(rest)
    return training, tuning, held


def _first_third(signals: Signals) -> tuple[Signals, Signals]:
    """Split off the first third of the `signals`, but at most `MAX_HELD`, from the rest."""
    size = min(len(signals) // 3, MAX_HELD)
    return signals.take(torch.arange(size)), signals.take(torch.arange(size, len(signals)))


def _batches_to_time(b: Tensor, size: int) -> Sequence[Tensor]:
    """Cut `b` into full batches to time, going round it again if it is short."""
    fewest, most = TIMED_BATCHES
    rows = min(TIMED_ROWS, TIMED_REPEATS * len(b))
    count = min(max(rows // size, fewest), most)
    return list(b[torch.arange(count * size) % len(b)].split(size))


def _answers(network: Network, exit: int, b: Tensor) -> Tensor:
    return torch.cat([run(network, Fixed(exit), batch).output for batch in b.split(256)])


def _check_recovery(name: str, sensing: Sensing, answers: Tensor, pairs: Pairs) -> None:
    b, x = pairs
    m, n = sensing.matrix.shape
    reached = nmse(answers, x)
    linear = min(nmse(sensing.ridge(b, 10.0**power), x) for power in range(-6, 2))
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
