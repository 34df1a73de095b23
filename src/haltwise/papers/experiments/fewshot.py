"""Few-shot learning: MAML and MAML-stop as in Learning to Stop, and haltwise's own learner."""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from scipy.stats import linregress
from torch import Tensor

from haltwise.core.seeding import reseed
from haltwise.core.staged import Staged, Subset
from haltwise.core.trace import Trace
from haltwise.inference.progress import log
from haltwise.papers.experiments.fewshot_settings import MIXED, SETTINGS, Setting, read_pools, synthetic_pools
from haltwise.papers.experiments.fewshot_stop import accuracy_row, stop_rows
from haltwise.papers.experiments.saving import Account, as_costly
from haltwise.papers.experiments.workspace import Json, Part, Table, Workspace
from haltwise.papers.fewshot.adapter import Adapter, nearest_prototype
from haltwise.papers.fewshot.backbones import ConvNet
from haltwise.papers.fewshot.episodes import Batch, Pool, interval, mistakes
from haltwise.papers.fewshot.maml import PublishedMaml, Scorer
from haltwise.papers.fewshot.training import (
    draws,
    meta_recipe,
    stop_rules,
    train_adapter,
    train_backbone,
    train_maml,
    warm_start,
)
from haltwise.stopping.learned import LearnedPolicy
from haltwise.stopping.rules import Fixed, Rule
from haltwise.training.losses import cross_entropy
from haltwise.training.methods import imitate
from haltwise.training.muon import muon_recipe
from haltwise.training.objectives import BestExit, FinalOnly, Objective, Oracle, ReverseKL, SampledOracle, cost_prior
from haltwise.training.recipe import Recipe

#: A policy may lose this share of the queries on validation tasks, against its network's best fixed number of steps.
ALLOWED = 0.001
#: What all of MAML's steps cost its policy, as a share of the queries.
COST_WEIGHT = 0.02
#: The oracle's temperature, which keeps the policy from settling on one step for all tasks.
POLICY_BETA = 0.01


@dataclass(frozen=True)
class Preset:
    #: Batches for the backbone of `fewshot`, and for MAML's warm start; then MAML's outer steps.
    backbone: int
    warm: int
    outer: int
    width: int
    most_steps: int
    #: Tasks to learn MAML's policy on, to choose on, and to test on. `fewshot` gets ten times the first two.
    tasks: tuple[int, int, int]
    #: The classes in a batch of the warm start, the tasks in an outer step, and the tasks that are traced together.
    batches: tuple[int, int, int] = (48, 4, 16)
    #: The row `stop` gets this many times the `tasks`.
    more: int = 6


PRESETS = {
    "smoke": Preset(3, 2, 1, 4, 2, (2, 2, 4)),
    "cpu": Preset(3000, 2500, 60, 32, 10, (300, 200, 600)),
    "gpu": Preset(2000, 1500, 200, 64, 10, (1500, 1000, 2000), (256, 16, 250), 5),
    "paper": Preset(30_000, 0, 60_000, 64, 14, (20_000, 1000, 600)),
}


def cifar_fs(workspace: Workspace) -> Table:
    experiment = _Experiment(workspace, MIXED)
    table = _table(experiment, {})
    return workspace.once("stop", experiment.stop) | table


def run(workspace: Workspace) -> Table:
    experiment = _Experiment(workspace, SETTINGS[str(workspace.setting)])
    return _table(experiment, {"fewshot": experiment.fewshot})


def _table(experiment: "_Experiment", others: Mapping[str, Part[Json]]) -> Table:
    """Sum up and plot the rows of MAML, of MAML-stop and of any `others`."""
    rows = experiment.workspace.rows({**others, "maml": experiment.maml, "maml-stop": experiment.maml_stop})
    table = {name: accuracy_row(*map(torch.tensor, (row["mistakes"], row["steps"]))) for name, row in rows.items()}
    policies = [name for name in rows if name.endswith("-stop")]
    tasks = experiment.tasks(experiment.pools[2], "test")
    shots = torch.cat([(episodes.labels == 0).sum(1) for episodes, _ in tasks]).float().cpu()
    for name in policies:
        steps = torch.tensor(rows[name]["steps"]).float()
        table[name] |= _paired("gain", rows[name], rows[f"{name}-equal-cost"])
        if shots.var() > 0:
            slope = linregress(shots, steps)
            table[name]["steps_per_shot"] = round(slope.slope, 3)
            table[name]["slope_interval"] = round(1.96 * np.nan_to_num(slope.stderr), 3)
        if table[name]["gain"] <= table[name]["gain_interval"]:
            log.info("%s does not beat the fixed number of steps of equal mean cost.", name)
    table["maml-stop"] |= _paired("over_maml", rows["maml-stop"], rows["maml"])
    _plot(experiment.workspace, shots, {name: rows[name]["steps"] for name in policies})
    return table


class _Experiment:
    """One setting's classes. Each public method gives some rows, with every test task's mistakes and steps."""

    def __init__(self, workspace: Workspace, setting: Setting) -> None:
        self.preset = PRESETS[workspace.preset]
        self.setting = setting
        self.device = workspace.device
        self.workspace = workspace
        self.as_published = workspace.is_paper
        reseed("fewshot")
        self.pools = synthetic_pools(self.setting) if workspace.is_smoke else read_pools(self.setting, workspace.data)
        if workspace.is_gpu:
            self.pools = [replace(pool, items=pool.items.to(self.device)) for pool in self.pools]
        # A mirrored character is one more class to learn from.
        self.mirrored = replace(self.pools[0], views=8 if self.setting.data == "omniglot" else 4)

    def tasks(self, pool: Pool, role: str, times: int = 1) -> Iterable[Batch]:
        count = self.preset.tasks[("policy", "validation", "test").index(role)]
        return draws(pool, self.setting.shape, times * count, self.device, role, size=self.preset.batches[2])

    def fewshot(self, folder: Path) -> Json:
        reseed("backbone")
        backbone = ConvNet(self.pools[0].items.shape[1], self.preset.width)
        adapter = Adapter(10)
        train_backbone(backbone, self.mirrored, muon_recipe(self.preset.backbone, 0.02, 64), folder)
        validation, test = [pool.embedded(lambda images: backbone(images.to(self.device))) for pool in self.pools[1:]]
        train_adapter(adapter, validation, self.setting.shape, math.ceil(self.preset.backbone / 10), 0, self.device)
        fitting = self._trace(adapter, validation, "policy", 10)
        tuning = self._trace(adapter, validation, "validation", 10)
        rules = [rule for each in stop_rules(fitting, 5 * ALLOWED, min(len(fitting), 300), 0) for rule in each]
        plain = torch.cat([mistakes(nearest_prototype(tasks), truth) for tasks, truth in self.tasks(test, "test")])
        rows = _stopping("fewshot-stop", rules, tuning, self._trace(adapter, test, "test"), adapter.first_step)
        return {"prototypes": _fixed_row(plain, 0), **rows}

    def maml(self, folder: Path) -> Json:
        maml = self._trained(FinalOnly(), folder)
        best = int(self._trace(maml, self.pools[1], "validation").losses.mean(0).argmin())
        errors = self._trace(Subset(maml, [best]), self.pools[2], "test").losses[:, 0]
        return {"maml": _fixed_row(errors, best + 1)}

    def maml_stop(self, _: Path) -> Json:
        beta = self.setting.beta
        maml = self._after_stage_one()
        # The paper imitates the step of least cross-entropy. That is nearly always the last, unless steps have a cost.
        loss = cross_entropy if self.as_published else mistakes
        fitting = Trace.record(maml, self.tasks(self.pools[1], "policy"), loss)
        with_costs = ReverseKL(POLICY_BETA, cost_prior(fitting.costs, COST_WEIGHT, POLICY_BETA))
        reseed("policy")
        policy = LearnedPolicy(Scorer(self.setting.shape.ways, maml.width))
        imitate(policy, BestExit(beta) if self.as_published else with_costs, fitting, Recipe(epochs=30, batch_size=32))
        variants = [policy] if self.as_published else _at_thresholds(policy, fitting)
        rules = [Rule(tuple(range(maml.exits)), variant) for variant in variants]
        tuning = self._trace(maml, self.pools[1], "validation")
        return _stopping("maml-stop", rules, tuning, self._trace(maml, self.pools[2], "test"), maml.first_step)

    def stop(self, _: Path) -> Table:
        """Score the cheap policy, on more tasks than the other rows, since steps differ by tenths of a point."""

        def tasks(role: str) -> Iterable[Batch]:
            return self.tasks(self.pools[2 if role == "test" else 1], role, self.preset.more)

        return stop_rows(self._after_stage_one(), tasks, min(self.preset.tasks[0], 300))

    def _after_stage_one(self) -> PublishedMaml:
        beta = self.setting.beta
        objective = SampledOracle(beta) if self.setting.sampled else Oracle(beta, entropy=False)
        return self._trained(objective, self.workspace.folder / "maml-stop")

    @cached_property
    def _start(self) -> PublishedMaml:
        reseed("maml")
        _, channels, side, _ = self.pools[0].items.shape
        steps = min(self.setting.steps, self.preset.most_steps)
        sizes = (self.setting.shape.ways, channels, side, steps, self.setting.rate, self.preset.width)
        maml = PublishedMaml(*sizes, first_order=not self.as_published, transductive=True)
        if self.preset.warm:
            recipe = muon_recipe(self.preset.warm, 0.02, self.preset.batches[0])
            with self.workspace.lock("warm"):
                warm_start(maml, self.mirrored, recipe, self.workspace.folder / "warm")
        else:
            torch.nn.init.kaiming_uniform_(maml.head, 5**0.5)
        return maml

    def _trained(self, objective: Objective, folder: Path) -> PublishedMaml:
        maml = copy.deepcopy(self._start)
        recipe = meta_recipe(self.preset.outer, self.preset.batches[1])
        if self.as_published:
            recipe = Recipe(
                steps=self.preset.outer, batch_size=self.setting.tasks, lr=self.setting.outer_rate, every=500
            )
        train_maml(maml, objective, self.pools[0], self.setting.shape, recipe, folder)
        return maml

    def _trace(self, model: Staged, pool: Pool, role: str, times: int = 1) -> Trace:
        return Trace.record(model, self.tasks(pool, role, times), mistakes)


@torch.no_grad()
def _at_thresholds(policy: LearnedPolicy, trace: Trace) -> list[LearnedPolicy]:
    """Copy `policy` at thresholds that spread the mean number of steps on `trace` evenly, however sure it is."""
    stopped = policy.log_stop_time(trace.features).double().exp().cumsum(1)[:, :-1].clamp(1e-30, 1 - 1e-6)
    levels = stopped.quantile(torch.linspace(0, 1, 5 * trace.exits, dtype=torch.float64))
    return [policy.using("cumulative", level) for level in levels.tolist()]


def _stopping(name: str, rules: Sequence[Rule], tuning: Trace, test: Trace, first_step: int) -> Json:
    """Make the rows of the cheapest rule within `ALLOWED` on `tuning`, or else the best, and of two fixed controls."""
    best = int(tuning.losses.mean(0).argmin())

    def outcome(rule: Rule, trace: Trace) -> tuple[Tensor, Tensor]:
        exits, losses = rule.replay(trace)
        return losses, torch.tensor(rule.kept)[exits]

    def rank(rule: Rule) -> tuple[float, float]:
        losses, exits = outcome(rule, tuning)
        return max(float((losses - tuning.losses[:, best]).mean()), ALLOWED), float(exits.float().mean())

    losses, exits = outcome(min(rules, key=rank, default=Rule((best,), Fixed())), test)
    steps = exits + first_step
    fixed = Account(test.losses, (torch.arange(test.exits) + first_step).expand_as(test.losses))
    return {
        name: {"mistakes": losses.tolist(), "steps": steps.tolist()},
        f"{name}-fixed": _fixed_row(test.losses[:, best], best + first_step),
        f"{name}-equal-cost": _fixed_row(as_costly(Account(losses, steps), fixed).losses, float(steps.double().mean())),
    }


def _fixed_row(errors: Tensor, steps: float) -> Json:
    return {"mistakes": errors.tolist(), "steps": [steps] * len(errors)}


def _paired(name: str, row: Json, other: Json) -> dict[str, float]:
    gains = 100 * (torch.tensor(other["mistakes"]) - torch.tensor(row["mistakes"]))
    return {name: round(float(gains.mean()), 2), f"{name}_interval": round(interval(gains), 2)}


def _plot(workspace: Workspace, shots: Tensor, steps: dict[str, list[int]]) -> None:
    counts = shots.unique().tolist()
    with workspace.figure(5.5, 3.3) as figure:
        panel = figure.subplots()
        for name, taken in steps.items():
            groups = [torch.tensor(taken).float()[shots == count] for count in counts]
            errors = [interval(group) if len(group) > 1 else 0 for group in groups]
            panel.errorbar(counts, [float(group.mean()) for group in groups], errors, marker="o", capsize=3, label=name)
        panel.set(xlabel="Shots", ylabel="Steps taken, with 95% intervals", xticks=counts, ylim=(-0.2, None))
        panel.legend()
