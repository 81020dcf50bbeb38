"""Trax's trajectory dumps: a directory, nested to any depth, of `EPOCH.pkl` shards that each hold a list."""

import dataclasses
import re
from itertools import islice
from typing import Any, Literal

from ckport import Checkpoint, Context, Damaged, Error, Format, Kind, Location, Node, Step, argument, note

from .pickle import Pickle, Protocol, read_pickle, registered_only, write_pickle

_MOST_SNIFFED = 16  # files to look at when sniffing
_POLICY = re.compile(r"model(-\d{6,})?\.pkl(\.gz)?")


class Trajectories(Format):
    """A directory of trajectory shards, keyed by each shard's path. A damaged shard is skipped, with a note.

    split= and eval_frac= split each shard as Trax does. Writing keeps the shards' paths or, with step=EPOCH, puts all
    trajectories in EPOCH.pkl. They are added to a shard that is there; those with no action are left out.

    Example: ckport convert dumps/ train/ --from 'trax-trajectories split=train eval_frac=0.1' --to trax-trajectories
    """

    holds = dataclasses.replace(Pickle.holds, record=False, directory=True)

    def sniff(self, source: Location) -> bool:
        if not source.is_dir():
            return False
        if any(_POLICY.fullmatch(name) and not _is_shard(source / name) for name in source.names()):
            return False  # a run, which may keep its dumps in a subdirectory
        return any(_is_shard(source / name) for name in islice(source.walk(), _MOST_SNIFFED) if name.endswith(".pkl"))

    def files(self, source: Location) -> list[Location]:
        return list(filter(_is_shard, (source / name for name in source.walk())))

    def steps(self, directory: Location) -> list[Step]:
        """Shards add up. None supersedes another, so none is a step to choose or prune."""
        return []

    def read(
        self,
        source: Location,
        context: Context,
        *,
        split: Literal["train", "eval"] | None = None,
        eval_frac: float | None = None,
    ) -> Checkpoint:
        if (split is None) != (eval_frac is None) or not 0 <= (eval_frac or 0) <= 1:
            raise Error("split= and eval_frac=, a fraction from 0 to 1, go together.")
        shards = {}
        for name in source.walk():
            try:
                file = source / name
                shards[name] = _trajectories(read_pickle(file.data(), context.registry, file=file).to_nodes())
            except Damaged as error:
                note(f"The shard {source / name} was skipped: {error.cause}.", loss=True)
        if not shards:
            raise Damaged("it holds no shard of trajectories that opens")
        if eval_frac is not None:
            pivots = {name: int(len(shard) * (1 - eval_frac)) for name, shard in shards.items()}
            sides = {
                "train": {name: shards[name][:pivot] for name, pivot in pivots.items()},
                "eval": {name: shards[name][pivot:] for name, pivot in pivots.items()},
            }
            for side, part in sides.items():
                if not any(part.values()):
                    raise Error(
                        f"eval_frac={eval_frac} leaves no trajectory for {side}", remedy="Choose another fraction."
                    )
            shards = sides[str(split)]
        return Checkpoint.from_tree(shards)

    def prepare(self, ckpt: Checkpoint, target: Location, context: Context, step: int | None) -> Checkpoint:
        root = ckpt.to_nodes()
        is_list = not isinstance(root, Node) or root.kind.is_sequence
        try:
            shards = {"": _trajectories(root)} if is_list else {str(k): _trajectories(v) for k, v in root.items()}
        except Damaged:
            raise Error("the tree is neither a list of trajectories nor such lists by shard.") from None
        if step is not None or is_list:
            if type(epoch := ckpt.metadata.step) is not int:
                with_step = argument("dst_format", "trax-trajectories step=N")
                raise Error("a shard is named by its epoch, and the source has none", remedy=f"Pass {with_step}.")
            shards = {f"{epoch}.pkl": [each for shard in shards.values() for each in shard]}
        for name, shard in shards.items():
            shards[name] = list(filter(_has_action, shard))
            if idle := len(shard) - len(shards[name]):
                note(f"{idle} trajectories of {name} have no action, and were left out.", loss=True)
            if _merges(ckpt, target, name):
                shards[name][:0] = _trajectories(context.open(target / name, format="pickle").to_nodes())
        return registered_only(Checkpoint.from_tree(shards, metadata=ckpt.metadata), context.registry)

    def write(self, ckpt: Checkpoint, target: Location, context: Context, *, protocol: Protocol = 4) -> None:
        for name, shard in ckpt.to_nodes().items():
            with (target / name).create(replace=_merges(ckpt, target.destination, name)) as out:
                write_pickle(Checkpoint.from_tree(shard), out, context.registry, protocol)

    def read_back(self, ckpt: Checkpoint, target: Location, context: Context) -> Checkpoint:
        return self.read(target, context)


def _is_shard(file: Location) -> bool:
    """A shard starts with a list, and then the class of its first element."""
    return re.search(rb"trajectory.{1,4}Trajectory", file.head[:96], re.DOTALL) is not None


def _trajectories(shard: Any) -> list[Any]:
    is_list = isinstance(shard, Node) and shard.kind.is_sequence
    if not is_list or not all(map(_is_trajectory, shard.values())):
        raise Damaged("it is not a list of trajectories")
    return list(shard.values())


def _is_trajectory(value: Any) -> bool:
    steps = value.get("_time_steps") if isinstance(value, Node) else None
    return isinstance(steps, Node) and all(isinstance(step, Node) for step in steps.values())


def _has_action(trajectory: Node) -> bool:
    first = next(iter(trajectory["_time_steps"].values()), Node(Kind()))
    return first.get("action") is not None


def _merges(ckpt: Checkpoint, directory: Location, name: str) -> bool:
    """A directory that is written over itself is replaced, or each trajectory would be there twice."""
    return (directory / name).exists() and ckpt.metadata.source != directory
