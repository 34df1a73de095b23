"""Several models in a row as one staged model: students first, and the user's model last.

A model may come twice, first in int8 and then in float32, so that precision is an exit like any other.
"""

from collections.abc import Sequence
from itertools import accumulate, groupby, pairwise

from torch import Tensor, nn

from haltwise.core.staged import Staged, State, Subset
from haltwise.models.attached import Attached
from haltwise.models.cut import needed_length
from haltwise.models.inputs import Inputs


class Member(Subset):
    """The exits `kept` of one model. If it is marked `int8`, ONNX Runtime runs it so, and torch still in float32."""

    model: Attached

    def __init__(self, model: Attached, kept: Sequence[int], int8: bool = False) -> None:
        super().__init__(model, kept)
        self.int8 = int8


class Cascade(Staged):
    """The exits of its `members`, one model after the other. Each model starts from the same inputs."""

    def __init__(self, members: Sequence[Member]) -> None:
        super().__init__(sum(member.exits for member in members))
        self.members = list(members)
        self.models = [member.model for member in members]
        self.owners = nn.ModuleList(members)
        self.training = False
        #: For each exit, its member's place and its number within that member.
        self.places = [(place, t) for place, member in enumerate(members) for t in range(member.exits)]
        #: The first exit of each member.
        self.starts = [0, *accumulate(member.exits for member in members[:-1])]
        cuts = [model.cuts[0] for model in self.models if model.cuts and model.cuts[0].trims]
        #: The least length to which the inputs' padding may be trimmed, or None if it must stay.
        self.shortest = max(cut.shortest for cut in cuts) if len(cuts) == len(members) else None

    def only(self, kept: Sequence[int]) -> Subset:
        """Keep only these exits. Unlike a `Subset` of the whole, it runs no model further than its last kept exit."""
        members = []
        for place, exits in groupby(kept, lambda exit: self.places[exit][0]):
            member = self.members[place]
            own = [member.kept[exit - self.starts[place]] for exit in exits]
            members.append(Member(member.model, own, member.int8))
        return members[0] if len(members) == 1 else Subset(Cascade(members), range(len(kept)))

    def start(self, inputs: Inputs) -> State:
        return State(((inputs, self.models[0].mask(inputs)), None))

    def step(self, t: int, state: State) -> State:
        place, exit = self.places[t]
        own = self.models[place].begin(*state.rows[0]) if exit == 0 else _own(state)
        own = self.members[place].step(exit, own)
        if place == len(self.members) - 1:
            return own
        return _Carrying((state.rows[0], own.rows), (own._replace(rows=None), self.shortest))

    def read(self, t: int, state: State) -> Tensor:
        place, exit = self.places[t]
        return self.members[place].read(exit, _own(state))


class _Carrying(State):
    """A student's state, with the inputs for later models.

    `rows` is ((inputs, mask), the student's rows), and `shared` (its state without them, the cascade's `shortest`).
    """

    def take(self, index: Tensor) -> State:
        inputs, mask = self.rows[0]
        _, shortest = self.shared
        if mask is not None:
            mask = mask.index_select(0, index)
            if shortest is not None and mask.is_cpu:
                padded = mask.shape[1:]
                length = max(needed_length(mask), shortest)
                mask = mask[:, :length]
                inputs = {name: x[:, :length] if x.shape[1:2] == padded else x for name, x in inputs.items()}
        inputs = {name: value.index_select(0, index) for name, value in inputs.items()}
        return _Carrying(((inputs, mask), _own(self).take(index).rows), self.shared)


def _own(state: State) -> State:
    if not isinstance(state, _Carrying):
        return state
    own: State = state.shared[0]._replace(rows=state.rows[1])
    return own


def costs_along(kept: Sequence[int], costs: Sequence[float], starts: Sequence[int]) -> list[float]:
    """Add up the cost of reaching each `kept` exit past the earlier ones. `costs` count from their models' `starts`."""
    along = [costs[kept[0]]]
    spent = 0.0
    for before, exit in pairwise(kept):
        if any(before < start <= exit for start in starts):
            spent = along[-1]
        along.append(spent + costs[exit])
    return along
