"""Sparse recovery as in Learning to Stop: ISTA, FISTA, LISTA, LISTA-stop with its ablations, and VAMP."""

import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.lr_scheduler import CosineAnnealingLR

from haltwise.core.loop import run as run_staged
from haltwise.core.seeding import reseed
from haltwise.core.staged import Staged, State, Subset, unroll
from haltwise.core.trace import Trace
from haltwise.inference.progress import log
from haltwise.papers.experiments.workspace import Json, Table, Workspace
from haltwise.papers.sparse.lista import DenseLista, Lista
from haltwise.papers.sparse.problems import Sensing, measure, paper_matrix, paper_signals
from haltwise.papers.sparse.training import Pairs, SparseOptions, gaps, record, stop_rules, train_solver
from haltwise.selection.decision import certify
from haltwise.stopping.learned import LearnedPolicy, RuleName
from haltwise.stopping.rules import Fixed
from haltwise.training.losses import squared_error
from haltwise.training.methods import prune, train_exits, train_jointly, train_policy
from haltwise.training.objectives import BestExit, FinalOnly, Joint, MeanOverExits, Objective, Oracle, ReverseKL
from haltwise.training.recipe import Recipe

PUBLISHED: Table = {
    "ista-20": {"mixed": -9.17, "20": -9.12, "30": -9.24, "40": -9.16},
    "ista-100": {"mixed": -14.66, "20": -13.99, "30": -14.99, "40": -15.07},
    "fista-20": {"mixed": -11.12, "20": -10.98, "30": -11.19, "40": -11.19},
    "fista-100": {"mixed": -18.96, "20": -16.75, "30": -20.46, "40": -20.97},
    "lista": {"mixed": -17.53, "20": -16.53, "30": -18.07, "40": -18.20},
    "lista-stop": {"mixed": -22.41, "20": -20.29, "30": -23.90, "40": -24.21},
    "lista-stop-aevb": {"mixed": -21.92, "20": -19.92, "30": -23.27, "40": -23.58},
    "lista-stop-tuned": {"mixed": -22.78, "20": -20.59, "30": -24.29, "40": -24.73},
}
#: The signal-to-noise ratios in dB, which the problems take in turn.
SNRS = (20, 30, 40)
#: The rows whose convergence is plotted, and for each plotted policy the row of its network.
CURVES = ("ista-20", "fista-20", "lista", "lista-last", "lista-stop-fixed", "vamp")
POLICIES = {"lista-stop": "lista-stop-fixed", "vamp-stop": "vamp"}
#: Steps, penalty, curvature and momentum, as the authors tuned them.
CLASSICAL = {
    "ista-20": (20, 0.2, 2.7, False),
    "ista-100": (100, 0.11, 3.0, False),
    "fista-20": (20, 0.21, 4.0, True),
    "fista-100": (100, 0.05, 4.5, True),
}
BETA = 0.28
#: Stage III's temperature. `BETA` exceeds a problem's whole error, and would spread the stops over poor exits.
COLD = 0.001
error = partial(squared_error, summed=True)


class Preset(NamedTuple):
    shape: tuple[int, int]
    layers: int
    samples: int
    #: The recipes for every network, so that all rows have one budget; for Stage II; and for Stage III.
    network: Recipe
    policy: Recipe
    joint: Recipe
    vamp_epochs: float


def _cosine(steps: int, batch_size: int, lr: float) -> Recipe:
    every = math.ceil(steps / 5)
    return Recipe(steps=steps, batch_size=batch_size, lr=lr, schedule=CosineAnnealingLR, clip=1.0, every=every)


def _published(steps: int, batch_size: int, lr: float, every: int) -> Recipe:
    adam = partial(torch.optim.Adam, weight_decay=1e-4)
    return Recipe(steps=steps, batch_size=batch_size, lr=lr, optimizer=adam, every=every)


PRESETS = {
    "smoke": Preset((20, 40), 4, 90, _cosine(2, 12, 0.03), _cosine(2, 12, 3e-3), _cosine(1, 12, 1e-3), 0.05),
    "cpu": Preset((250, 500), 20, 3000, _cosine(700, 48, 0.06), _cosine(300, 96, 3e-3), _cosine(300, 96, 6e-3), 5),
    # In single precision, since half of it cannot hold an error of -40 dB.
    "gpu": Preset(
        (250, 500), 20, 3000, _cosine(4000, 3072, 5e-4), _cosine(1500, 768, 1e-3), _cosine(1000, 3072, 2e-5), 5
    ),
    # The authors' code has no Stage III for this task, so its recipe is ours.
    "paper": Preset(
        (250, 500),
        20,
        3000,
        _published(50_000, 1024, 1e-4, 25),
        _published(40_000, 256, 1e-3, 10),
        _published(5_000, 1024, 1e-5, 25),
        30,
    ),
}


def run(workspace: Workspace) -> Table:
    experiment = _Experiment(workspace)
    parts: dict[str, Callable[[Path], Json]] = {
        "classical": experiment.classical,
        "lista": partial(experiment.control, "lista", MeanOverExits()),
        "lista-last": partial(experiment.control, "lista-last", FinalOnly()),
        "lista-stop": experiment.stages,
        "lista-stop-aevb": experiment.aevb,
        "vamp": experiment.vamp,
    }
    rows = workspace.rows(parts)
    for name, row in rows.items():
        if row["figures"].get("gain", 1) <= 0:
            log.info("%s does not beat the fixed depth of equal mean cost.", name)
    _plot(workspace, rows)
    return {name: row["figures"] for name, row in rows.items()}


class _Experiment:
    """One matrix with its validation and test problems. Each public method gives some rows of the table."""

    def __init__(self, workspace: Workspace) -> None:
        self.preset = PRESETS[workspace.preset]
        self.device = workspace.device
        self.dense = workspace.is_paper or workspace.is_gpu
        reseed("sparse", device=self.device)
        self.matrix = paper_matrix(*self.preset.shape)
        #: The matrix, where problems are drawn.
        self.measuring = self.matrix.to(self.device) if workspace.is_gpu else self.matrix
        self.validation = self._draw(self.preset.samples)
        self.test = self._draw(self.preset.samples)
        self.scores = Scores(self.test[1].square().sum(1).cpu())

    def classical(self, _: Path) -> Json:
        solvers = {name: Ista(self.matrix.to(self.device), *settings) for name, settings in CLASSICAL.items()}
        rows = {name: self.scores.fixed(self._errors(solver), -1) for name, solver in solvers.items()}
        b, x = [part.cpu() for part in self.test]
        return rows | {"support-oracle": {"figures": self.scores.figures(error(on_support(self.matrix, b, x), x))}}

    def control(self, name: str, objective: Objective, folder: Path) -> Json:
        network = self._trained(objective, lambda losses: losses[:, -1], folder)
        rows = {name: self.scores.fixed(self._errors(network), -1)}
        joint = replace(self.preset.joint, seed=1)  # Stage III's batches, so that its row has a control too.
        train_exits(network, objective, error, self._data(joint), joint, folder=folder / "on")
        return rows | {f"{name}-tuned": self.scores.fixed(self._errors(network), -1)}

    def stages(self, folder: Path) -> Json:
        network = self._trained(Oracle(BETA), lambda losses: losses.amin(1), folder / "one")
        trace = self._trace(network)
        errors = self._errors(network)
        rows = {
            "lista-stop-fixed": self.scores.fixed(errors, int(trace.losses.mean(0).argmin())),
            "lista-stop-hindsight": self.scores.stopped(errors, errors.argmin(1)),
        }
        pruned, trace = prune(network, trace, BETA)
        recipe = self.preset.policy
        data = self._data(recipe)
        for name, objective in (("lista-stop-reverse-kl", ReverseKL(BETA)), ("lista-stop", BestExit(BETA))):
            policy = self._policy(trace)
            validate = partial(_expected_error, policy, trace)
            train_policy(pruned, policy, objective, error, data, recipe, validate=validate, folder=folder / name)
            rows |= self._stopping(name, pruned, policy)
        joint = replace(self.preset.joint, seed=1)
        for name, beta in (("lista-stop-tuned", COLD), ("lista-stop-tuned-warm", BETA)):
            rows |= self._jointly(name, *deepcopy((pruned, policy)), beta, joint, folder / name)
        return rows

    def aevb(self, folder: Path) -> Json:
        whole = Subset(self._network(), range(self.preset.layers))
        policy = self._policy(self._trace(whole))
        return self._jointly("lista-stop-aevb", whole, policy, BETA, self.preset.network, folder)

    def vamp(self, _: Path) -> Json:
        """Train and certify VAMP as `haltwise fit vamp` does, but with steps for a cost, so that no clock chooses."""
        reseed("vamp")
        options = SparseOptions(steps=self.preset.layers, epochs=self.preset.vamp_epochs)
        last = self.preset.layers - 1
        network = train_solver("vamp", Sensing.of(self.matrix).to(self.device), self._draw, options)
        rules = stop_rules(gaps(network, network, last, self._draw(2 * self.preset.samples)), options)
        kept = rules[0].kept if rules else (last,)
        calibration = record(network, self.validation).subset(kept)
        policy = certify(calibration, [rule.policy for rule in rules], options.tolerance)[0] or Fixed()
        exits = run_staged(Subset(network, kept), policy.to(self.device), self.test[0]).exit.cpu()
        errors = self._errors(network)
        stopped = self.scores.beside_equal_cost("vamp-stop", errors, torch.tensor(kept)[exits])
        return {"vamp": self.scores.fixed(errors, -1), **stopped}

    def _trained(self, objective: Objective, judged: Callable[[Tensor], Tensor], folder: Path) -> Staged:
        network = self._network()
        recipe = self.preset.network

        def validate() -> Tensor:
            return judged(record(network, self.validation, error).losses).mean()

        train_exits(network, objective, error, self._data(recipe), recipe, validate=validate, folder=folder)
        return network

    def _jointly(
        self, name: str, model: Subset, policy: LearnedPolicy, beta: float, recipe: Recipe, folder: Path
    ) -> Json:
        def validate() -> Tensor:
            return _expected_error(policy, self._trace(model))

        data = self._data(recipe)
        train_jointly(
            model, policy, Joint(beta), error, data, recipe, detach_features=True, validate=validate, folder=folder
        )
        return self._stopping(name, model, policy)

    def _stopping(self, name: str, model: Subset, policy: LearnedPolicy) -> Json:
        """Score `policy` on the test problems, by the paper's draw or by the rule that does best on validation data."""
        trace = self._trace(model)
        rules: list[RuleName] = ["draw"] if self.dense else ["draw", "threshold", "cumulative"]
        chosen = min(map(policy.using, rules), key=lambda each: float(trace.loss_at(trace.replay(each)).mean()))
        exits = run_staged(model, chosen, self.test[0]).exit.cpu()
        return self.scores.beside_equal_cost(name, self._errors(model.model), torch.tensor(model.kept)[exits])

    def _network(self) -> Staged:
        layers = self.preset.layers
        network = DenseLista(self.matrix, layers) if self.dense else Lista(Sensing.of(self.matrix), layers, False)
        return network.to(self.device)

    def _policy(self, trace: Trace) -> LearnedPolicy:
        reseed("policy")
        policy = published_policy(trace) if self.dense else LearnedPolicy.for_trace(trace, width=32)
        return policy.to(self.device)

    def _trace(self, model: Staged) -> Trace:
        trace = record(model, self.validation, error)
        return Trace(trace.losses.to(self.device), [seen.to(self.device) for seen in trace.features], trace.costs)

    @torch.no_grad()
    def _errors(self, model: Staged) -> Tensor:
        """Compute each test problem's squared error (samples, exits)."""
        b, x = self.test
        return torch.stack([error(output, x) for output, _ in unroll(model, b)], 1).cpu()

    def _data(self, recipe: Recipe) -> Callable[[int], Pairs]:
        return lambda _: self._draw(recipe.batch_size)

    def _draw(self, rows: int) -> Pairs:
        with self.measuring.device:
            signals = paper_signals(rows, self.matrix.shape[1])
        return measure(self.measuring, signals, SNRS).to(self.device), signals.to(self.device)


def _expected_error(policy: LearnedPolicy, trace: Trace) -> Tensor:
    return (policy.log_stop_time(trace.features).exp() * trace.losses).sum(1).mean()


def published_policy(trace: Trace) -> LearnedPolicy:
    """Build the paper's policy: one perceptron for all exits, which is told where it is."""
    layers = [nn.Linear(a, b) for a, b in pairwise([trace.features[0].shape[1] + 2, 256, 128, 16, 1])]
    scorer = nn.Sequential()
    for layer in layers:
        nn.init.xavier_uniform_(layer.weight)
        nn.init.zeros_(layer.bias)
        scorer.extend([layer, nn.ReLU()])
    return LearnedPolicy(scorer[:-1], position=True)


class Ista(Staged):
    """Proximal gradient steps of size 1 / `curvature` on |b - A x|^2 / 2 + `penalty` |x|_1. FISTA, with `momentum`."""

    matrix: Tensor

    def __init__(self, matrix: Tensor, steps: int, penalty: float, curvature: float, momentum: bool = False) -> None:
        super().__init__(steps)
        self.register_buffer("matrix", matrix)
        self.penalty = penalty
        self.curvature = curvature
        self.pushes = []
        pace = 1.0
        for _ in range(steps):
            following = (1 + (1 + 4 * pace**2) ** 0.5) / 2
            self.pushes.append((pace - 1) / following if momentum else 0.0)
            pace = following

    def start(self, inputs: Tensor) -> State:
        zeros = inputs.new_zeros(len(inputs), self.matrix.shape[1])
        return State((zeros, zeros, inputs))

    def step(self, t: int, state: State) -> State:
        before, ahead, b = state.rows
        descended = ahead + (b - ahead @ self.matrix.T) @ self.matrix / self.curvature
        x = F.softshrink(descended, self.penalty / self.curvature)
        return State((x, x + self.pushes[t] * (x - before), b))

    def read(self, t: int, state: State) -> Tensor:
        x: Tensor = state.rows[0]
        return x


def on_support(matrix: Tensor, measurements: Tensor, signals: Tensor) -> Tensor:
    """Solve least squares on each signal's true support. No solver is told that, so this is a limit."""
    estimates = torch.zeros_like(signals)
    for estimate, b, support in zip(estimates, measurements, signals != 0, strict=True):
        if support.any():
            estimate[support] = torch.linalg.lstsq(matrix[:, support], b).solution
    return estimates


class Scores(NamedTuple):
    """Makes rows of the table from squared errors (samples, exits), for signals of these `energies` (samples,).

    A row has `figures`, and perhaps a `curve` or `stops` to draw.
    """

    energies: Tensor

    def figures(self, errors: Tensor) -> dict[str, float]:
        groups = {"mixed": slice(None)} | {str(snr): slice(k, None, len(SNRS)) for k, snr in enumerate(SNRS)}
        ratios = {name: errors[rows].sum() / self.energies[rows].sum() for name, rows in groups.items()}
        return {name: round(10 * float(ratio.log10()), 2) for name, ratio in ratios.items()}

    def fixed(self, errors: Tensor, exit: int) -> Json:
        figures = self.figures(errors[:, exit]) | {"steps": exit % errors.shape[1] + 1}
        return {"figures": figures, "curve": [self.figures(column)["mixed"] for column in errors.T]}

    def stopped(self, errors: Tensor, exits: Tensor) -> Json:
        steps = round(float(exits.double().mean()) + 1, 2)
        groups = (exits[k :: len(SNRS)] for k in range(len(SNRS)))
        return {
            "figures": self.figures(errors.gather(1, exits[:, None])[:, 0]) | {"steps": steps},
            "stops": [(group.bincount(minlength=errors.shape[1]) / len(exits)).tolist() for group in groups],
        }

    def beside_equal_cost(self, name: str, errors: Tensor, exits: Tensor) -> Json:
        """Make a policy's row, with its `gain` in dB over the better of the two fixed depths around its mean."""
        row = self.stopped(errors, exits)
        mean = exits.double().mean()
        rivals = (self.fixed(errors, int(exit)) for exit in (torch.floor(mean), torch.ceil(mean)))
        rival = min(rivals, key=lambda each: each["figures"]["mixed"])
        row["figures"]["gain"] = round(rival["figures"]["mixed"] - row["figures"]["mixed"], 2)
        return {name: row, f"{name}-equal-cost": rival}


def _plot(workspace: Workspace, rows: Json) -> None:
    with workspace.figure(12, 3.8) as figure:
        convergence, *panels = figure.subplots(1, 3, width_ratios=[3, 2, 2])
        steps = torch.arange(1, len(rows["vamp"]["curve"]) + 1)
        lines = {name: convergence.plot(steps, rows[name]["curve"][: len(steps)], label=name)[0] for name in CURVES}
        for panel, (name, network) in zip(panels, POLICIES.items(), strict=True):
            figures = rows[name]["figures"]
            colour = lines[network].get_color()
            convergence.plot(figures["steps"], figures["mixed"], "*", ms=12, color=colour, label=name)
            below = torch.zeros(len(steps))
            for snr, shares in zip(SNRS, rows[name]["stops"], strict=True):
                panel.bar(steps, shares, bottom=below, label=f"{snr} dB")
                below = below + torch.tensor(shares)
            panel.set(title=f"Where {name} stops", xlabel="Step", ylabel="Share of the problems", xticks=steps[1::2])
            panel.legend()
        convergence.set(title="Convergence", xlabel="Step", ylabel="NMSE in dB, mixed", xticks=steps[1::2])
        convergence.set_ylim(top=2)
        convergence.legend(fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5))
