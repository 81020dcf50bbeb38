"""Dopamine's runs: the pickled bundle `ckpt.N`, which counts once `sentinel_checkpoint_complete.N` is there.

The Runner keeps them in `checkpoints/` under its base directory. The replay buffer lies beside the bundle, in
`attribute_files` up to Dopamine 4.0, and in an `orbax_step` for the JAX agents of 4.1.
"""

import dataclasses
import re
from typing import Any

from ckport import Checkpoint, Context, Error, Format, Kind, Location, Node, Step, argument, note

from ..common.resuming import RunLayout, note_if_relabelled
from ..pickle import Pickle, Pickler, Protocol, read_pickle, registered_only
from . import attribute_files, orbax_step

_BUNDLE = re.compile(r"ckpt\.(\d+)")
_SENTINEL = "sentinel_checkpoint_complete."
_RUN = RunLayout("dopamine", "checkpoints", lambda name: name.startswith(_SENTINEL))
_REPLAY = "replay"
_UNREAD = {"replay_buffer": "not read"}  # as `metadata.details`, which `inspect` shows
_FROZEN = Kind("dict", "flax.core.frozen_dict.FrozenDict")


class Dopamine(Format):
    """A Dopamine run at its latest finished iteration, or one bundle. replay=true adds any buffer under replay/.

    root=true makes the destination a Runner's base directory, with the files in checkpoints/.
    Linen parameters are written in a FrozenDict, since Dopamine takes anything else for pre-Linen.

    Example: ckport convert old/ new/ --from 'dopamine replay=true' -t dopamine-linen --to 'dopamine root=true'
    """

    holds = dataclasses.replace(Pickle.holds, record=False, directory=True)

    def sniff(self, source: Location, base: Checkpoint) -> bool:
        return _iteration_of(source) is not None and "current_iteration" in base.children()

    def locate(self, source: Location) -> Location | None:
        if source.name.isdecimal() and orbax_step.exists(source.parent, int(source.name)):
            return _bundle_of_buffer(source)
        match = re.fullmatch(rf".+_ckpt\.(\d+)\.gz|{re.escape(_SENTINEL)}(\d+)", source.name)
        bundle = source.parent / f"ckpt.{match[1] or match[2]}" if match and source.exists() else None
        return bundle if bundle is not None and bundle.exists() else None

    def steps(self, directory: Location, *, root: bool = False) -> list[Step]:
        directory = _RUN.directory(directory, root)
        endings = [name.removeprefix(_SENTINEL) for name in directory.names() if name.startswith(_SENTINEL)]
        steps = []
        for number in sorted(map(int, filter(str.isdecimal, endings)), reverse=True):
            bundle = directory / f"ckpt.{number}"
            steps.append(Step(number, bundle, (*self.files(bundle), *_buffer_files(directory, number)), series="ckpt."))
        return steps

    def files(self, source: Location, *, replay: bool | None = None) -> list[Location]:
        """The buffer counts only where it is read, so that replacing a bundle leaves the buffer beside it."""
        directory, iteration = source.parent, _iteration_of(source)
        if iteration is None:
            return [source]
        own = [file for file in (directory / f"{_SENTINEL}{iteration}", source) if file.is_file()]
        if replay:
            own += orbax_step.own_files(directory, iteration) or attribute_files.find(directory, iteration).values()
        return own

    def read(self, source: Location, base: Checkpoint, context: Context, *, replay: bool | None = None) -> Checkpoint:
        directory, iteration = source.parent, _iteration_of(source)
        ckpt = base.with_metadata(step=iteration)
        if iteration is not None and (directory / f"tf_ckpt-{iteration}.index").is_file():
            networks = directory / f"tf_ckpt-{iteration}"
            note(f"A TensorFlow agent's networks are not in its bundle. Open {networks} for them.", loss=True)
        if replay:
            buffer = {} if iteration is None else _read_buffer(directory, iteration, context)
            if not buffer:
                note(f"There is no replay buffer beside {source}, so only the bundle was read.")
                return ckpt
            if not orbax_step.holds(buffer):
                attribute_files.check_complete(buffer, source)
            return ckpt.graft((_REPLAY,), Checkpoint.from_tree(buffer))
        if replay is None and iteration is not None and _buffer_files(directory, iteration):
            note(f"The replay buffer was not read. {_asking_for_buffer()} adds it; replay=false skips it.")
            return ckpt.with_metadata(details=_UNREAD)
        return ckpt

    def prepare(
        self, ckpt: Checkpoint, target: Location, context: Context, step: int, *, root: bool = False
    ) -> Checkpoint:
        bundle = ckpt.to_nodes()
        if not _is_dict(bundle):
            raise Error(
                "a bundle is a dict, with entries such as online_params",
                remedy=f"Build one with {argument('transforms', 'nest NAME')}.",
            )
        if type(step) is not int or step < 0:
            raise Error(f"Dopamine's iterations are whole numbers from 0, not {step}", remedy="Pass step=N.")
        if _REPLAY in bundle and not _is_dict(bundle[_REPLAY]):
            raise Error(
                f"'{_REPLAY}' is written as the replay buffer, which is a dict",
                remedy="Rename or drop it with a transform.",
            )
        _RUN.note_if_misplaced(ckpt.metadata.source, target, root)
        if type(iteration := bundle.get("current_iteration")) is int:
            note_if_relabelled(iteration, step)
        bundle.kind, bundle["current_iteration"] = Kind(), step
        bundle.setdefault("logs", {})
        if "online_params" in bundle:  # SAC and PPO have none, and need their containers as they are
            for key in bundle.keys() & {"online_params", "target_params", "optimizer_state"}:
                _freeze(bundle[key])
        if not bundle.get(_REPLAY):
            bundle.pop(_REPLAY, None)
            if not _buffer_files(_RUN.directory(target, root), step):
                _note_no_buffer(was_overlooked=ckpt.metadata.details == _UNREAD)
        return registered_only(Checkpoint.from_tree(bundle, metadata=ckpt.metadata), context.registry)

    def write(
        self, ckpt: Checkpoint, target: Location, step: int, *, root: bool = False, protocol: Protocol = 4
    ) -> Location:
        bundle, directory = ckpt.to_nodes(), _RUN.directory(target, root)
        buffer = bundle.pop(_REPLAY, {})
        if orbax_step.holds(buffer):
            orbax_step.write(buffer, directory, step)
        else:
            attribute_files.write(buffer, directory, step, protocol)
        with (directory / f"ckpt.{step}").create() as out:
            Pickler(out, protocol).dump(Checkpoint.from_tree(bundle))
        sentinel = directory / f"{_SENTINEL}{step}"
        with sentinel.create() as out:
            out.write(b"done")
        return sentinel

    def read_back(
        self, ckpt: Checkpoint, target: Location, context: Context, step: int, *, root: bool = False
    ) -> Checkpoint:
        directory = _RUN.directory(target, root)
        file = directory / f"ckpt.{step}"
        bundle = read_pickle(file.data(), context.registry, file=file)
        buffer = _read_buffer(directory, step, context)
        return bundle.graft((_REPLAY,), Checkpoint.from_tree(buffer)) if buffer else bundle


def _iteration_of(bundle: Location) -> int | None:
    match = _BUNDLE.fullmatch(bundle.name)
    return int(match[1]) if match else None


def _bundle_of_buffer(step: Location) -> Location | None:
    """Orbax saved the buffer of 4.1, but not as any tree that its own format holds."""
    bundle = step.parent / f"ckpt.{step.name}"
    if bundle.is_file():
        return bundle
    if (step / "replay/checkpoint.msgpack").is_file():
        raise Error(f"it is only the replay buffer of a Dopamine agent, whose bundle {bundle.name} is missing.")
    return None


def _is_dict(value: Any) -> bool:
    return isinstance(value, Node) and not value.kind.is_sequence


def _buffer_files(directory: Location, iteration: int) -> list[Location]:
    return orbax_step.own_entries(directory, iteration) + attribute_files.own_files(directory, iteration)


def _read_buffer(directory: Location, iteration: int, context: Context) -> dict[str, Any]:
    if not orbax_step.exists(directory, iteration):
        return attribute_files.read(directory, iteration, context.registry)
    if attribute_files.own_files(directory, iteration):
        note(f"{directory} also has a buffer of Dopamine 4.0 for this iteration, which was not read.", loss=True)
    return orbax_step.read(directory, iteration)


def _asking_for_buffer() -> str:
    return argument("src_format", "dopamine replay=true")


def _note_no_buffer(*, was_overlooked: bool) -> None:
    text = "The result has no replay buffer, so Dopamine resumes from it only with allow_partial_reload=True."
    if was_overlooked:
        text += f" To copy the source's, pass {_asking_for_buffer()}."
    note(text, loss=was_overlooked)


def _freeze(value: Any) -> None:
    """The optimizer's moments too, since optax wants them in the parameters' own containers."""
    if isinstance(value, Node) and value.kind.base == "dict" and "params" in value:
        if value.kind != _FROZEN:
            note("Linen variables were written in a FrozenDict, or Dopamine would take them for pre-Linen.")
        value.kind = _FROZEN
    elif isinstance(value, Node):
        for child in value.values():
            _freeze(child)
