"""What is saved of a student, and how it is rebuilt from that."""

from collections.abc import Mapping

import torch
from torch import Tensor

from haltwise.inference.errors import HaltwiseError
from haltwise.inference.preprocessing import Settings
from haltwise.models.attached import Attached
from haltwise.models.backbone import Backbone, load_weights, part_of
from haltwise.models.cut import difference
from haltwise.students.networks import Downsized, Encoder, MobileNet, NGrams, Student, cuts_quietly, network_of
from haltwise.students.ranking import Overlap, Reranker


def student_weights(student: Attached) -> dict[str, Tensor]:
    """Name the weights of a student's network and heads, apart from any that are the user's model's."""
    tensors = {f"network.{name}": value for name, value in network_of(student).own_weights().items()}
    return tensors | {f"heads.{name}": value for name, value in student.heads.state_dict().items()}


def student_state(student: Attached, backbone: Backbone) -> tuple[Settings, dict[str, Tensor]]:
    network = network_of(student)
    tensors = student_weights(student) | {"expected": _outputs(student, backbone)}
    return {"kind": network.kind, **network.arguments}, tensors


def restore_student(
    settings: Settings, tensors: Mapping[str, Tensor], backbone: Backbone, outputs: int, allowed: float
) -> Attached:
    """Rebuild a student from `student_state`, and check that its outputs have moved no more than is `allowed`."""
    arguments = dict(settings)
    kind = arguments.pop("kind")
    network: Student
    if kind == Downsized.kind:
        network = Downsized(backbone.attached.model, **arguments)
    else:
        network = {each.kind: each for each in (NGrams, Encoder, Overlap, Reranker, MobileNet)}[kind](**arguments)
        load_weights(network.to(backbone.feed.device), part_of(tensors, "network."))
    student = network.with_exits(backbone, outputs).eval()
    load_weights(student.heads, part_of(tensors, "heads."))
    cuts_quietly(student, backbone.example)
    if not difference(tensors["expected"], _outputs(student, backbone)) <= max(backbone.rounding(), allowed):
        raise HaltwiseError(
            f"The {kind} student gives other outputs than when it was saved, so the certificate does not hold. Use the "
            "library versions of that time, or fit again."
        )
    return student


@torch.no_grad()
def _outputs(student: Attached, backbone: Backbone) -> Tensor:
    return torch.stack([each.float().cpu() for each in student(backbone.example)])
