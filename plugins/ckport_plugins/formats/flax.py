"""Flax's msgpack files, as `flax.serialization.to_bytes` writes them: every container is a map with string keys."""

from ckport import Checkpoint, Format, Holds, Location

from .msgpack import DTYPES, holds_value, looks_like_msgpack, read_msgpack, write_msgpack
from .placeholders import missing_arrays


class Flax(Format):
    """Flax's msgpack, from before Linen to today. A step is named checkpoint_N, where restore_checkpoint finds it.

    The format has no place for a structure record, so lists come back as maps keyed "0", "1".

    Example: ckport convert model.pkl run/ --to 'flax step=100 keep=2'
    """

    holds = Holds(dtypes=DTYPES, sep=None, bare_root=True, values=holds_value)

    def sniff(self, source: Location) -> bool:
        return looks_like_msgpack(source.head)

    def read(self, source: Location) -> Checkpoint:
        ckpt = Checkpoint.from_tree(read_msgpack(source.data(), file=source))
        return ckpt.with_metadata(partial=missing_arrays(ckpt))

    def write(self, ckpt: Checkpoint, target: Location) -> None:
        with target.create() as out:
            write_msgpack(ckpt.to_nodes(), out)
