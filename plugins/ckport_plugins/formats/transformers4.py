"""The directories of transformers 4's Flax and TensorFlow models: the weights, a config and a tokenizer."""

from dataclasses import replace

from ckport import Checkpoint, Context, Damaged, Format, Location, note

from ..model_config import CONFIG, by_name
from .flax import Flax
from .hub.contents import survey
from .hub.destination import with_cast_dtype
from .hub.names import Name, index_names, some_sorted
from .hub.planning import Plan, plan_companions
from .hub.reading import MOST_LOOKS, text_files
from .hub.weights import Weights
from .keras import Keras, write_keras
from .msgpack import write_msgpack


class _Directory(Format):
    file: str  # the name that from_pretrained looks for
    of_file: Format

    def sniff(self, source: Location) -> bool:
        return self._weights_in(source) is not None

    def read(self, source: Location) -> Checkpoint:
        if (weights := self._weights_in(source)) is None:
            raise Damaged(f"it holds no {self.file}, and no index of shards")
        companions = text_files(source, source.names())
        contents = survey(source, {"": weights.name}, most=MOST_LOOKS)
        if contents.weights:
            note(f"Only the model in {source} was read, not {some_sorted(contents.weights)}.", loss=True)
        if others := {*contents.copies, *contents.exports, *contents.steps, *contents.plain} - companions.keys():
            note(f"{weights} was read, and not {some_sorted(others)}.")
        return self.of_file.read(weights).with_metadata(companions=companions)

    def prepare(self, ckpt: Checkpoint, target: Location, context: Context) -> Checkpoint:
        plan = Plan(ckpt.metadata.companions)
        plan.new_files = {}
        if CONFIG in plan:
            plan[CONFIG] = with_cast_dtype(plan[CONFIG], Weights(Name(), by_name(ckpt), None))
        elif not (target / CONFIG).exists():
            note(f"The result has no {CONFIG}, without which from_pretrained cannot load it.")
        plan_companions(plan, target, is_in_place=False)
        return ckpt.with_metadata(companions=plan)

    def read_back(self, ckpt: Checkpoint, target: Location) -> Checkpoint:
        return self.of_file.read(target / self.file)

    def _weights_in(self, directory: Location) -> Location | None:
        files = (directory / name for name in (self.file, *index_names(self.file)))
        return next(filter(Location.is_file, files), None) if directory.is_dir() else None

    def _write_companions(self, ckpt: Checkpoint, target: Location) -> None:
        plan = ckpt.metadata.companions
        assert isinstance(plan, Plan), "the core calls prepare first"
        plan.create_files(target)

    def _index(self, target: Location) -> Location:
        """That of the shards which the new file replaces."""
        return target / index_names(self.file)[0]


class FlaxDirectory(_Directory):
    """A Hugging Face directory with flax_model.msgpack or its shards. The config and the tokenizer go along.

    Example: ckport convert hf_model/ flax_model/ -t 'port flax'
    """

    file, of_file = "flax_model.msgpack", Flax()
    holds = replace(Flax.holds, directory=True)

    def write(self, ckpt: Checkpoint, target: Location) -> None:
        self._write_companions(ckpt, target)
        with (target / self.file).create(instead_of=self._index(target)) as out:
            write_msgpack(ckpt.to_nodes(), out)


class H5Directory(_Directory):
    """A Hugging Face directory with tf_model.h5 or its shards. The config and the tokenizer go along.

    Example: ckport convert hf_model/ tf_model/ -t 'port h5'
    """

    file, of_file = "tf_model.h5", Keras()
    holds = replace(Keras.holds, directory=True)

    def prepare(self, ckpt: Checkpoint, target: Location, context: Context) -> Checkpoint:
        return self.of_file.prepare(super().prepare(ckpt, target, context), target / self.file, context)

    def write(self, ckpt: Checkpoint, target: Location) -> None:
        self._write_companions(ckpt, target)
        write_keras(ckpt, target / self.file, self._index(target))
