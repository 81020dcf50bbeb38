"""Hugging Face's directory layout, for the two formats that it has: safetensors and torch.

A directory has a model's weights, under a name that its library looks for, and other files that go along with them.
A diffusers pipeline has such a directory for each component.
"""

from abc import abstractmethod
from collections.abc import Mapping
from functools import partial

from ckport import Checkpoint, Context, Error, Format, Location, Size

from . import pipelines, planning, reading, shards
from .contents import holds_weights
from .names import (
    BIN,
    PIPELINE_INDEX,
    SAFETENSORS,
    SUFFIXES,
    is_hub_file,
    is_index,
    shard_position,
    suffix_of,
    weights_among,
)
from .planning import Plan
from .shards import ReadFile

__all__ = ["BIN", "SAFETENSORS", "Hub", "is_hub_file"]


class Hub(Format):
    """A format that can have this layout. A subclass reads and writes one file."""

    suffix: str

    @abstractmethod
    def read_file(self, file: Location, context: Context) -> Checkpoint: ...

    @abstractmethod
    def write_file(self, ckpt: Checkpoint, file: Location, instead_of: Location | None) -> None: ...

    def claims(self, place: Location) -> bool:
        if is_index(place.name):
            return suffix_of(place.name) == self.suffix
        if place.head:
            return False
        # Where a model has both formats, from_pretrained takes the safetensors.
        models = reading.find_models(place, place.names(), SUFFIXES)
        used = {suffix_of(next(iter(files))) for files in models.values()}
        return self.suffix == next((suffix for suffix in SUFFIXES if suffix in used), None)

    def locate(self, place: Location) -> Location | None:
        """From a shard, an index, or the name that the shards would have as one file, to the whole."""
        if suffix_of(place.name) != self.suffix:
            return None
        if is_index(place.name):
            index = place if place.exists() else None
        elif shard_position(place.name):
            index = shards.find_index(place)
            if index is not None and shards.is_stray(place, index):
                return None
        else:
            index = None if place.exists() else shards.find_index(place)
        if index is None:
            return None
        return place.parent if reading.default_file(weights_among(place.parent.names())) == index.name else index

    def read_with(self, source: Location, readers: Mapping[str, ReadFile]) -> Checkpoint:
        """`readers` has the format's own, and any other that a pipeline's components may need."""
        if source.is_dir():
            return reading.read_directory(source, readers, self.suffix)
        return reading.read_file(source, readers[self.suffix])

    def prepare(
        self,
        ckpt: Checkpoint,
        target: Location,
        context: Context,
        step: float | None = None,
        *,
        shard: Size | None = None,
        training_state: bool = True,
    ) -> Checkpoint:
        return planning.prepare(
            ckpt, target, self.suffix, context, is_step=step is not None, shard=shard, training_state=training_state
        )

    def write(self, ckpt: Checkpoint, target: Location, *, shard: Size | None = None) -> Location:
        """Write one file or the layout, as `prepare` has decided. Returns the file that commits the others."""
        plan = _plan(ckpt)
        directory = target if plan.weights else target.parent
        plan.create_files(directory)
        files = self._files(plan, target)
        if "" in files:
            return shards.write(ckpt, files[""], self.suffix, shard, self.write_file)
        for prefix, file in files.items():
            component = pipelines.component(ckpt, prefix).with_metadata(attributes=plan.weights[prefix].attributes)
            last = shards.write(component, file, self.suffix, shard, self.write_file)
        return directory / PIPELINE_INDEX if PIPELINE_INDEX in plan.new_files else last

    def read_back(self, ckpt: Checkpoint, target: Location, context: Context) -> Checkpoint:
        """The weights that were written, which need not be the first that a reader finds in their directory."""
        plan = _plan(ckpt)
        for name, data in plan.new_files.items():
            if holds_weights(name) and not planning.is_same(target / name, data):
                raise Error(
                    f"when the result is read back, {name} is not the source's", remedy="The disk may be faulty."
                )
        read_file = partial(self.read_file, context=context)
        found = {
            prefix: shards.read(file if file.exists() else shards.find_index(file) or file, read_file)
            for prefix, file in self._files(plan, target).items()
        }
        return found[""] if "" in found else pipelines.joined(found)

    def _files(self, plan: Plan, target: Location) -> dict[str, Location]:
        """Where each set of weights lies, if it is not cut into shards."""
        inside = {prefix: target / f"{prefix}{each.name.file(self.suffix)}" for prefix, each in plan.weights.items()}
        return inside or {"": target}


def _plan(ckpt: Checkpoint) -> Plan:
    plan = ckpt.metadata.companions
    assert isinstance(plan, Plan), "the core calls prepare first"
    return plan
