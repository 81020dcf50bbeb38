"""Whether a checkpoint that is already there is the one that a plan would write."""

from .._errors import Error
from .._ir.tensor import Tensor
from .._notes import collecting
from .._pipeline import opening
from .._pipeline.placing import written_at
from .._pipeline.verifying import verify
from .._pipeline.writing import Plan
from .._plugins.calling import holds_of
from .._storage.location import Location
from .._storage.output import Checksums
from .fingerprints import sha256


class _Digests(Checksums):
    """SHA-256 in place of CRC-32, which is enough only against accidents."""

    def __init__(self) -> None:
        pass

    def start(self, tensor: Tensor) -> None:
        pass

    def __getitem__(self, tensor: Tensor) -> int:
        return int(sha256(tensor.data), 16)


def is_there(plan: Plan) -> bool:
    """Whether the destination has the planned paths, values, dtypes, shapes, bits and attributes."""
    placement, native, writer = plan.placement, plan.native, plan.placement.writer
    target, holds = placement.target._fresh(), holds_of(writer.entry)
    try:
        with collecting():
            if writer.has("read_back"):
                found = [writer.call("read_back", native, target, step=placement.step)]
            else:
                reader = opening.as_stored(writer)
                found = [opening.read(place, reader, placement.context).checkpoint for place in _places(plan, target)]
            for each in found:
                verify(native, each, holds, _Digests())
    except Error:
        return False
    return all(native.metadata.attributes.items() <= each.metadata.attributes.items() for each in found)


def _places(plan: Plan, target: Location) -> list[Location]:
    placement = plan.placement
    steps = [step.location for step in placement.own_steps(target) if step.number == placement.step]
    return steps or [written_at(target, placement.writer, placement.context)]
