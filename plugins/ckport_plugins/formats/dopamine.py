"""Dopamine's runs: the pickled bundle `ckpt.N`, which counts once `sentinel_checkpoint_complete.N` is there.

Each attribute of the replay buffer is a gzipped `NAME_ckpt.N.gz`: an array as .npy, anything else as a pickle.
"""

import dataclasses
import re
from typing import Any

from ckport import Checkpoint, Context, Damaged, Error, Kind, Location, Node, Step, Tensor, note

from .npy import MAGIC, holds_dtype, read_npy, write_npy
from .pickle import Pickle, Protocol, read_pickle, registered_only, write_pickle

_BUNDLE = re.compile(r"ckpt\.(\d+)")
_SENTINEL = "sentinel_checkpoint_complete."
_REPLAY = "replay"
_ESSENTIAL = (
    "$store$_observation",
    "$store$_action",
    "$store$_reward",
    "$store$_terminal",
    "add_count",
    "invalid_range",
)
_FROZEN = Kind("dict", "flax.core.frozen_dict.FrozenDict")


class Dopamine:
    """A Dopamine run at its latest finished iteration, or one bundle. replay=true adds the buffer under replay/.

    Linen parameters are written in a FrozenDict, since Dopamine takes anything else for pre-Linen.

    Example: ckport convert old/ new/ --from 'dopamine replay=true' -t dopamine-linen --to dopamine
    """

    holds = dataclasses.replace(Pickle.holds, record=False, directory=True)

    def sniff(self, source: Location, base: Checkpoint) -> bool:
        return _BUNDLE.fullmatch(source.name) is not None and "current_iteration" in base.children()

    def locate(self, source: Location) -> Location | None:
        match = re.fullmatch(rf".+_ckpt\.(\d+)\.gz|{re.escape(_SENTINEL)}(\d+)", source.name)
        bundle = source.parent / f"ckpt.{match[1] or match[2]}" if match and source.exists() else None
        return bundle if bundle is not None and bundle.exists() else None

    def steps(self, directory: Location) -> list[Step]:
        if not any(name.startswith(_SENTINEL) for name in directory.names()):
            directory = directory / "checkpoints"
        endings = [name.removeprefix(_SENTINEL) for name in directory.names() if name.startswith(_SENTINEL)]
        numbers = sorted(map(int, filter(str.isdecimal, endings)), reverse=True)
        bundles = [(number, directory / f"ckpt.{number}") for number in numbers]
        return [Step(number, file, tuple(self.files(file, replay=True)), series="ckpt.") for number, file in bundles]

    def files(self, source: Location, *, replay: bool = False) -> list[Location]:
        """Without `replay`, so that replacing a bundle leaves the buffer beside it."""
        own = [source.parent / f"{_SENTINEL}{source.name.rpartition('.')[2]}", source]
        return [file for file in own if file.exists()] + list(_replay_files(source).values() if replay else ())

    def read(self, source: Location, base: Checkpoint, context: Context, *, replay: bool = False) -> Checkpoint:
        match = _BUNDLE.fullmatch(source.name)
        ckpt = base.with_metadata(step=int(match[1]) if match else None)
        if not replay:
            return ckpt
        files = _replay_files(source)
        if not files or (_ESSENTIAL[-1] in files or _ESSENTIAL[-2] in files) != all(n in files for n in _ESSENTIAL):
            missing = next(name for name in _ESSENTIAL if name not in files)
            raise Damaged(f"its replay buffer lacks {missing}_{source.name}.gz. Leave out replay=true to do without.")
        buffer = {name: _read_attribute(file, context) for name, file in files.items()}
        return ckpt.graft((_REPLAY,), Checkpoint.from_tree(buffer))

    def prepare(self, ckpt: Checkpoint, target: Location, context: Context, step: int) -> Checkpoint:
        root = ckpt.to_nodes()
        if not isinstance(root, Node) or root.kind.is_sequence or not isinstance(root.get(_REPLAY, {}), dict):
            raise Error("a bundle is a dict, with entries such as online_params. Build one with -t 'nest NAME'.")
        if type(step) is not int or step < 0:
            raise Error(f"Dopamine's iterations are whole numbers from 0, not {step}. Pass step=N.")
        root.kind, root["current_iteration"] = Kind(), step
        root.setdefault("logs", {})
        for key in root.keys() & {"online_params", "target_params", "optimizer_state"}:
            _freeze(root[key])
        if not root.get(_REPLAY):
            root.pop(_REPLAY, None)
        return registered_only(Checkpoint.from_tree(root, metadata=ckpt.metadata), context.registry)

    def write(
        self, ckpt: Checkpoint, target: Location, context: Context, step: int, *, protocol: Protocol = 4
    ) -> Location:
        root = ckpt.to_nodes()
        if (target.destination / "checkpoints").is_dir():
            target = target / "checkpoints"
        for name, value in root.pop(_REPLAY, {}).items():
            with (target / f"{name}_ckpt.{step}.gz").create(compress="gz") as out:
                if isinstance(value, Tensor) and holds_dtype(value.dtype):
                    write_npy(value, out)
                else:
                    write_pickle(Checkpoint.from_tree(value), out, context.registry, protocol)
        with (target / f"ckpt.{step}").create() as out:
            write_pickle(Checkpoint.from_tree(root), out, context.registry, protocol)
        with (target / f"{_SENTINEL}{step}").create() as out:
            out.write(b"done")
        return target / f"{_SENTINEL}{step}"

    def read_back(self, ckpt: Checkpoint, target: Location, context: Context) -> Checkpoint:
        bundle = self.steps(target)[0].location
        base = read_pickle(bundle.data(), context.registry)
        return self.read(bundle, base, context, replay=_REPLAY in ckpt.children())


def _replay_files(bundle: Location) -> dict[str, Location]:
    ending = f"_{bundle.name}.gz"
    return {name.removesuffix(ending): bundle.parent / name for name in bundle.parent.names() if name.endswith(ending)}


def _read_attribute(file: Location, context: Context) -> Any:
    view = file.decompressed
    try:
        if view.head.startswith(MAGIC):
            return read_npy(view.data(), context.registry)
        return read_pickle(view.data(), context.registry).to_nodes()
    except Damaged as error:
        raise Damaged(f"in {file}, {error}") from error


def _freeze(value: Any) -> None:
    """The optimizer's moments too, since optax wants them in the parameters' own containers."""
    if isinstance(value, Node) and value.kind.base == "dict" and "params" in value:
        if value.kind != _FROZEN:
            note("Linen variables were written in a FrozenDict, or Dopamine would take them for pre-Linen.")
        value.kind = _FROZEN
    elif isinstance(value, Node):
        for child in value.values():
            _freeze(child)
