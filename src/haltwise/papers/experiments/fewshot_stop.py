"""MAML-stop with a policy that pays its way: it reads two numbers, and the queries are scored only once."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import islice

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import CosineAnnealingLR

from haltwise.core.seeding import reseed
from haltwise.core.staged import State, Subset, take_rows
from haltwise.core.trace import Trace
from haltwise.inference.decoding import Result
from haltwise.papers.experiments import saving
from haltwise.papers.experiments.saving import Account
from haltwise.papers.experiments.workspace import Table
from haltwise.papers.fewshot.episodes import Batch, Episodes, interval, mistakes
from haltwise.papers.fewshot.maml import Adapted, Maml
from haltwise.runtimes.base import Runner, Torch
from haltwise.stopping.learned import LearnedPolicy, Standardise
from haltwise.stopping.rules import Rule
from haltwise.training.methods import imitate
from haltwise.training.objectives import ReverseKL
from haltwise.training.recipe import Recipe

#: The rule must beat the best fixed number of steps by this share of the validation queries, if any rule does.
MARGIN = 0.001
#: What all steps cost an average task, as a share of its queries. A policy is learned at each price.
PRICES = (0.0, 0.003, 0.006, 0.012)
BETA = 0.001
THRESHOLDS = (0.2, 0.35, 0.5, 0.65, 0.8)
TIMED_BATCHES = 6


class Cued(Subset):
    """A MAML that shows its policy the logarithms of the number of examples and of their loss, which come free."""

    def __init__(self, maml: Maml) -> None:
        super().__init__(maml, range(maml.exits))
        self.device = maml.head.device

    def observe(self, t: int, state: State, output: Tensor) -> Tensor:
        now: Adapted = state.rows
        return torch.cat([(now.episodes.labels >= 0).sum(1, keepdim=True), now.loss + 1e-6], 1).log()


class Adapting(Cued):
    """A MAML that answers with each task's weights (rows, weights), so that queries are scored only at the end."""

    def read(self, t: int, state: State) -> Tensor:
        return torch.cat([weights.flatten(1) for weights in state.rows.weights], 1)

    def scores(self, episodes: Episodes, answer: Tensor) -> Tensor:
        first: Adapted = self.start(episodes).rows
        parts = answer.split([weights[0].numel() for weights in first.weights], 1)
        weights = [part.reshape(like.shape) for part, like in zip(parts, first.weights, strict=True)]
        return self.model.read(0, State(first._replace(weights=weights)))

    def runner(self, rule: Rule) -> Runner:
        adapt = saving.runner(Torch(self.device, differentiates=True), self, rule)

        def answer(episodes: Episodes) -> Result:
            result = adapt(episodes)
            return replace(result, output=self.scores(episodes, result.output))

        return answer


def stop_rows(maml: Maml, tasks: Callable[[str], Iterable[Batch]], policy_steps: int) -> Table:
    """Compare a learned stop with every fixed number of steps, by multiply-adds.

    `tasks` draws the tasks for "policy", "validation" or "test".
    """
    fitting, tuning, test = (
        Trace.record(Cued(maml), tasks(role), mistakes) for role in ("policy", "validation", "test")
    )
    adapting = Adapting(maml)
    timed = [episodes for episodes, _ in islice(tasks("test"), TIMED_BATCHES)]
    one: Episodes = take_rows(timed[0], torch.zeros(1, dtype=torch.long, device=maml.head.device))
    fixed = fixed_steps(maml, one)
    policies = [_policy(fitting, fixed(fitting).costs, price, policy_steps) for price in PRICES]
    every = tuple(range(maml.exits))
    rules = [Rule(every, policy.using("cumulative", level)) for policy in policies for level in THRESHOLDS]
    asking = saving.work(adapting, rules[0], one) - saving.fixed_work(adapting, one)

    def account(trace: Trace, rule: Rule) -> Account:
        exits, losses = rule.replay(trace)
        return Account(losses, fixed(trace).at(exits).costs + asking[exits])

    rule = saving.cheapest_within(-MARGIN, rules, partial(account, tuning), fixed(tuning))
    own = account(test, rule)
    exits, _ = rule.replay(test)
    in_steps = Account(test.losses, torch.arange(1.0, maml.exits + 1).expand_as(test.losses))
    row = scored(own, exits, fixed(test))
    row["saving_steps"] = round(saving.saving(in_steps.at(exits), in_steps), 3)
    row["clock"] = saving.clock(adapting.runner, rule, own, fixed(test), timed, maml.head.device)
    best = test.losses.argmin(1)
    table = {"stop": row, "hindsight": scored(fixed(test).at(best), best, fixed(test))}
    return table | {f"fixed-{t + 1}": accuracy_row(test.losses[:, t], in_steps.costs[:, t]) for t in every}


def fixed_steps(maml: Maml, one: Episodes) -> Callable[[Trace], Account]:
    """Count the multiply-adds on `one` task, and return what gives the account of every step in a trace of `Cued`."""
    examples = int((one.labels >= 0).sum())
    # A step's work is in proportion to the task's examples, and that on the queries is the same for all.
    adaptation = saving.fixed_work(Adapting(maml), one)
    queries = saving.fixed_work(Subset(maml, [0]), one) - adaptation[0]
    return lambda trace: Account(trace.losses, trace.features[0][:, :1].exp() / examples * adaptation + queries)


def scored(own: Account, exits: Tensor, fixed: Account) -> dict[str, float]:
    """Make the row of tasks that stop at those `exits`: their accuracy, and what they save against `fixed` steps."""
    return accuracy_row(own.losses, exits + 1) | saving.figures(_in_points(own), _in_points(fixed))


def _policy(trace: Trace, costs: Tensor, price: float, steps: int) -> LearnedPolicy:
    """Learn a linear policy at `price`: a step changes a task's mistakes by far more at random than on average."""
    reseed("policy")
    policy = LearnedPolicy([nn.Sequential(Standardise(seen), nn.Linear(2, 1)) for seen in trace.features[:-1]])
    paid = replace(trace, losses=trace.losses + price * costs / costs[:, -1].mean())
    recipe = Recipe(steps=steps, batch_size=1024, lr=0.1, schedule=CosineAnnealingLR, device="cpu", precision="no")
    imitate(policy, ReverseKL(BETA), paid, recipe)
    return policy.requires_grad_(False)


def _in_points(account: Account) -> Account:
    return account._replace(losses=100 * account.losses)


def accuracy_row(errors: Tensor, steps: Tensor) -> dict[str, float]:
    right = 100 - 100 * errors.double()
    figures = {"accuracy": float(right.mean()), "interval": interval(right), "steps": float(steps.double().mean())}
    return {name: round(value, 2) for name, value in figures.items()}
