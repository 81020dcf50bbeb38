"""ALF's runs: `ckpt-N` is a torch file of {module: state dict, "global_step": N}.

Since 2020 the optimizers and the replay buffer lie in `ckpt-N-optimizer` and `ckpt-N-replay_buffer`, under the same
module names. `ckpt-structure*.json` show the three files' keys, for people. The trainer keeps all of them in
`train/algorithm/` under the run's root.
"""

import dataclasses
import json
import re
from typing import Any, TypeGuard

from ckport import Checkpoint, Context, Damaged, Error, Format, Location, Node, Step, argument, note

from ..messages import within
from ..tensors import integer, scalar
from .common.resuming import RunLayout, note_if_relabelled
from .torch import Torch, read_torch, write_torch

_NAME = re.compile(r"(?P<main>ckpt-(?P<step>-?\d+|best))(-optimizer|-replay_buffer|-rank-state)?(?P<rank>-rank\d+)?")
_OPTIMIZER, _REPLAY = "-optimizer", "-replay_buffer"
_OFFLINE = "_offline_replay_buffer."
_STEP = "global_step"
_RUN = RunLayout("alf", "train/algorithm", _NAME.fullmatch)


class Alf(Format):
    """An ALF run or one of its steps, with the optimizer and replay-buffer files merged in.

    optimizer=false, replay_buffer=false and data_transformers=false leave those out, and ignore=PREFIX,… the keys of
    any module that start so. Writing splits the state into ALF's three files again. root=true makes the
    destination a run's root, with the files in train/algorithm/.

    Example: ckport convert train/algorithm policy.safetensors --from 'alf optimizer=false replay_buffer=false'
    """

    holds = dataclasses.replace(Torch.holds, record=False)

    def sniff(self, source: Location, base: Checkpoint) -> bool:
        is_step = (match := _NAME.fullmatch(source.name)) is not None and match["main"] == source.name
        return is_step and ((_STEP,) in base or (source.parent / f"{source.name}{_OPTIMIZER}").exists())

    def locate(self, source: Location) -> Location | None:
        match = _NAME.fullmatch(source.name)
        if match is None or match["main"] == source.name or not source.exists():
            return None
        main = source.parent / match["main"]
        return main if main.exists() else None  # a buffer alone is how ALF is given offline data

    def steps(self, directory: Location, *, root: bool = False) -> list[Step]:
        directory = _RUN.directory(directory, root)
        found: dict[str, list[Location]] = {}
        for match in filter(None, map(_NAME.fullmatch, directory.names())):
            if (file := directory / match[0]).is_file():
                found.setdefault(match["step"], []).append(file)
        steps = [
            Step(
                None if key == "best" else int(key), files[0], tuple(files), "best" if key == "best" else None, "ckpt-"
            )
            for key, files in found.items()
            if files[0].name == f"ckpt-{key}"
        ]
        steps.sort(key=lambda step: (step.number is None, -(step.number or 0)))
        return steps if any(len(step.files) > 1 or _is_torch(step.location) for step in steps) else []

    def read(
        self,
        source: Location,
        base: Checkpoint,
        context: Context,
        *,
        optimizer: bool = True,
        replay_buffer: bool = True,
        data_transformers: bool = True,
        ignore: tuple[str, ...] = (),
    ) -> Checkpoint:
        root, names = base.to_nodes(), source.parent.names()
        if not isinstance(root, Node) or root.kind.is_sequence:
            raise Error(
                "it is a torch file, but not ALF's dict of modules", remedy=f"Leave out {argument('src_format')}."
            )
        wanted = {"": True, _OPTIMIZER: optimizer, _REPLAY: replay_buffer}
        is_split = any(f"{source.name}{side}" in names for side in (_OPTIMIZER, _REPLAY))
        for side in (side for side in (_OPTIMIZER, _REPLAY) if wanted[side]):
            if is_split or f"ckpt-structure{side}.json" in names:
                _merge(root, source.parent / f"{source.name}{side}", side, context)
        if ranks := [name for name in names if name.startswith(f"{source.name}-") and re.search(r"-rank\d+$", name)]:
            as_torch = argument("src_format", "torch")
            note(f"The files of single ranks, such as {ranks[0]}, were not read. Open each with {as_torch}.", loss=True)
        prefixes = ignore
        if not data_transformers:
            prefixes += ("_data_transformer",)
        if not replay_buffer:
            prefixes += (_OFFLINE,)
        for module in _modules(root).values():
            for key in [k for k, value in module.items() if not wanted[_side(k, value)] or str(k).startswith(prefixes)]:
                del module[key]
        return Checkpoint.from_tree(root, metadata=dataclasses.replace(base.metadata, step=integer(root.get(_STEP))))

    def prepare(self, ckpt: Checkpoint, target: Location, step: int, *, root: bool = False) -> Checkpoint:
        state = ckpt.to_nodes()
        if not isinstance(state, Node) or state.kind.is_sequence or not _modules(state):
            raise Error(
                "ALF wants a state dict under each module's name",
                remedy=f"Put it under one with {argument('transforms', 'nest algorithm')}.",
            )
        if type(step) is not int or step.bit_length() > 63:
            raise Error(f"ALF's steps are whole numbers, not {step}", remedy="Pass step=N.")
        _RUN.note_if_misplaced(ckpt.metadata.source, target, root)
        _drop_offline_buffer(state)
        if (old := integer(state.get(_STEP))) != step:  # the trainer keeps it as a 0-d array
            note_if_relabelled(old, step)
            state[_STEP] = scalar(step)
        return Checkpoint.from_tree(state, metadata=ckpt.metadata)

    def write(self, ckpt: Checkpoint, target: Location, step: int, *, root: bool = False) -> Location:
        state, directory = ckpt.to_nodes(), _RUN.directory(target, root)
        for side in (_OPTIMIZER, _REPLAY, ""):
            part = Node(state.kind, state if side == "" else {})
            for name, module in _modules(state).items():
                own = {key: value for key, value in module.items() if _side(key, value) == side}
                part[name] = Node(module.kind, own) if side == "" else own
            write_torch(Checkpoint.from_tree(part), directory / f"ckpt-{step}{side}")
            with (directory / f"ckpt-structure{side}.json").create(replace=True) as out:
                out.write(json.dumps(_skeleton(part), indent=4).encode())
        return directory / f"ckpt-{step}"


def _is_torch(file: Location) -> bool:
    try:
        return file.is_file() and Torch().sniff(file)
    except Damaged:
        return False


def _is_module(value: object) -> TypeGuard[Node]:
    return isinstance(value, Node) and value.kind.base == "dict"


def _modules(root: Node) -> dict[Any, Node]:
    return {name: value for name, value in root.items() if _is_module(value)}


def _side(key: object, value: object) -> str:
    """The file that an entry of a module belongs in."""
    if "_optimizers." in str(key) and isinstance(value, dict) and "param_groups" in value:
        return _OPTIMIZER
    return _REPLAY if str(key).startswith("_replay_buffer.") else ""


def _drop_offline_buffer(root: Node) -> None:
    """ALF fills it from `offline_buffer_dir` at each start, and so has none of its files keep it."""
    for name, module in _modules(root).items():
        for key in [key for key in module if str(key).startswith(_OFFLINE)]:
            del module[key]
            note(f"The keys {_OFFLINE}* of '{name}' were left out, as ALF leaves them out when it saves.", loss=True)


def _merge(root: Node, file: Location, side: str, context: Context) -> None:
    if not file.exists():
        without = argument("src_format", f"alf {side[1:]}=false")
        raise Damaged(f"{file} is missing", remedy=f"To skip it, pass {without}.")
    with within(f"in {file}"):
        part = read_torch(file.decompressed.data(), context.registry, file=file).to_nodes()
    if not isinstance(part, Node) or part.kind.is_sequence:
        raise Damaged(f"{file} is not a dict of modules")
    for name, entries in part.items():
        module = root.setdefault(name, Node()) if _is_module(entries) else None
        if _is_module(module):
            module.update(entries)
        else:
            note(f"'{name}' of {file} was left out, because it is not a module's state.", loss=True)


def _skeleton(value: Any) -> Any:
    is_dict = isinstance(value, dict) and not (isinstance(value, Node) and value.kind.is_sequence)
    return {str(key): _skeleton(child) for key, child in value.items()} if is_dict else -1
