"""The directories that DeepSpeed's `save_checkpoint` leaves.

    latest                                                         the tag of the step to resume from
    TAG/[bf16_]zero_pp_rank_R_mp_rank_MM_optim_states.pt           for each rank
    TAG/mp_rank_MM_model_states.pt                                 in stages 1 and 2
    TAG/zero_pp_rank_R_mp_rank_MM_model_states.pt                  in stage 3

R counts the data-parallel ranks, whatever its name says, and MM the model-parallel ones.
"""

import re
from typing import Any

from ckport import (
    Checkpoint,
    Context,
    Damaged,
    Format,
    Location,
    Metadata,
    Node,
    Registry,
    Step,
    argument,
    note,
)
from ckport.text import some

from ...text_files import decode_text_file
from ..hub.names import weights_among
from ..torch import read_torch
from .companions import companions_in
from .names import RankSet, incomplete
from .torch_ranks import note_side_by_side
from .trees import children, field, read_rank
from .zero import Partition, state_dict, unsupported

_OPTIMIZER = re.compile(r"(?P<prefix>(bf16_)?)zero_pp_rank_(?P<rank>\d{1,9})_mp_rank_(?P<mp>\d{2,4})_?optim_states\.pt")
_MODEL = re.compile(r"(zero_pp_rank_(?P<rank>\d{1,9})_)?mp_rank_(?P<mp>\d{2,4})_model_states\.pt")
_OF_EXPERTS = re.compile(r".*expert_\d+_mp_rank_\d+_model_states\.pt|expp_rank_.*")
_OF_PIPELINE = re.compile(r"layer_\d+-model_(\d+-model_)?states\.pt")
#: In stages 1 and 2 it has all the half-precision weights, and people name it to get those.
_WHOLE_MODEL = "mp_rank_00_model_states.pt"
_LATEST, _LONGEST_TAG = "latest", 255
#: Keys of the model's file that the state dict is made of, or that only describe the save.
_USED = re.compile(
    r"module|buffer_names|(frozen_)?param_\w+|shared_params|\w+_world_size|ds_\w+|global_steps|sparse_tensor_module_names"
    r"|\w*checkpoint_\w+"
)


class DeepSpeed(Format):
    """DeepSpeed's ZeRO, stages 1 to 3, as the fp32 state dict. Name the run, a step's directory, or a rank's file.

    The optimizer's state is left out. partial=true opens only the file that is named.

    Example: ckport convert checkpoints/ model.safetensors -t 'cast bfloat16'
    """

    def sniff(self, source: Location) -> bool:
        if not source.is_dir():
            return self.locate(source) is not None
        return _is_zero(names := source.names()) and not weights_among(names)

    def locate(self, source: Location) -> Location | None:
        """A file stands for its step itself, so that it can still be opened alone."""
        if not _is_rank_file(source.name) or not source.is_file():
            return None
        names = source.parent.names()
        if source.name == _WHOLE_MODEL and sum(bool(_MODEL.fullmatch(name)) for name in names) == 1:
            return None
        return source if _is_zero(names) and sum(map(_is_rank_file, names)) > 1 else None

    def files(self, source: Location) -> list[Location]:
        """Whoever writes to the name of one rank's file means no other."""
        return [source / name for name in source.names() if _is_rank_file(name)] if source.is_dir() else [source]

    def steps(self, directory: Location) -> list[Step]:
        """The step that `latest` names is first. Without it, they are numbered names like any others."""
        entries = directory.entries()
        if entries.get(_LATEST, True) or (directory / _LATEST).data().size > _LONGEST_TAG:
            return []
        tags = [name for name, is_directory in entries.items() if is_directory and _is_zero((directory / name).names())]
        if not tags:
            return []
        latest = decode_text_file((directory / _LATEST).read(), errors="replace").strip()
        others = sorted((tag for tag in tags if tag != latest), key=lambda tag: -(_number_in(tag) or 0))
        steps = [Step(_number_in(tag), directory / tag, label=None if _has_number(tag) else tag) for tag in others]
        return [Step(_number_in(latest), directory / latest), *steps] if latest else steps

    def read(self, source: Location, context: Context, *, partial: bool = False) -> Checkpoint:
        if partial and source.is_file():
            return read_torch(source.data(), context.registry, file=source)
        step = _Step(source if source.is_dir() else source.parent, context.registry)
        ckpt = step.read()
        if source.is_file():
            note(f"{source} was opened with the rest of its step. {argument('src_format', 'torch')} opens it alone.")
        return ckpt


def _is_rank_file(name: str) -> bool:
    return bool(_OPTIMIZER.fullmatch(name) or _MODEL.fullmatch(name))


def _is_zero(names: list[str]) -> bool:
    return any("zero_pp_rank" in name and _is_rank_file(name) for name in names)


def _number_in(tag: str) -> int | None:
    numbers = re.findall(r"[0-9]+", tag)
    return int(numbers[-1]) if numbers else None


def _has_number(tag: str) -> bool:
    return _number_in(tag) is not None


class _Step:
    def __init__(self, directory: Location, registry: Registry) -> None:
        self._directory, self._registry, self._names = directory, registry, directory.names()
        self._optimizers = [match for name in self._names if (match := _OPTIMIZER.fullmatch(name))]

    def read(self) -> Checkpoint:
        self._refuse_other_layouts()
        model, first = self._model_parallel_rank(0)
        count = self._model_parallel_ranks(model)
        tree = first
        if count > 1:
            others = {mp: self._model_parallel_rank(mp)[1] for mp in range(1, count)}
            tree = Node(children={0: first, **others})
            note_side_by_side(f"The {count} model-parallel ranks of {self._directory}")
        self._note_losses(model)
        step = field(model, "global_steps")
        run = self._directory.parent  # where transformers' Trainer puts the config
        companions = companions_in(run) if (run / _LATEST).is_file() else {}
        metadata = Metadata(step=step if type(step) is int else None, companions=companions)
        return Checkpoint.from_tree(tree, metadata=metadata)

    def _refuse_other_layouts(self) -> None:
        if any(map(_OF_EXPERTS.fullmatch, self._names)):
            raise unsupported("it was saved with expert parallelism, which ckport does not join")
        if any(map(_OF_PIPELINE.fullmatch, self._names)):
            raise unsupported("it was saved with pipeline parallelism, which ckport does not join")
        if not self._optimizers:
            raise incomplete("the files zero_pp_rank_*_optim_states.pt, which hold its weights, are missing")
        if len({match["prefix"] for match in self._optimizers}) > 1:
            raise Damaged(
                "it has optimizer files both with and without the prefix bf16_",
                remedy="Move away the files that another save has left.",
            )

    def _model_parallel_ranks(self, model: Any) -> int:
        stated = field(model, "mp_world_size")
        return max(stated if type(stated) is int else 1, *(int(match["mp"]) + 1 for match in self._optimizers))

    def _model_parallel_rank(self, mp: int) -> tuple[Any, Node]:
        """Its first model file, and its state dict."""
        optimizers = self._set(f"{self._optimizers[0]['prefix']}zero_pp_rank_*_mp_rank_{mp:02}_optim_states.pt", mp)
        partitions = [Partition.of(self._tree(name), name) for name in optimizers.names.values()]
        optimizers.require_all(partitions[0].count)
        if partitions[0].is_stage_3:
            models = self._set(f"zero_pp_rank_*_mp_rank_{mp:02}_model_states.pt", mp, _MODEL)
            models.require_all(partitions[0].count)
            names = list(models.names.values())
            for file in models.files.values():
                file.data()  # an input of the conversion, though only frozen parameters make it worth parsing
        else:
            names = [f"mp_rank_{mp:02}_model_states.pt"]
            if names[0] not in self._names:
                raise incomplete(f"{names[0]}, which names its parameters, is missing")
        model = self._tree(names[0])
        if field(model, "ds_autoep_layers") or field(model, "autoep_layers"):
            raise unsupported("it was saved with expert parallelism, which ckport does not join")
        return model, state_dict(model, partitions, lambda: [model, *map(self._tree, names[1:])])

    def _set(self, pattern: str, mp: int, naming: re.Pattern[str] = _OPTIMIZER) -> RankSet:
        matches = (match for match in map(naming.fullmatch, self._names) if match and match["rank"])
        names = {(int(match["rank"]),): match[0] for match in matches if int(match["mp"]) == mp}
        if not names:
            raise incomplete(f"the files {pattern} are missing")
        return RankSet(self._directory, pattern, dict(sorted(names.items())))

    def _tree(self, name: str) -> Any:
        return read_rank(self._directory / name, self._registry).to_nodes()

    def _note_losses(self, model: Any) -> None:
        rest = [key for key, value in children(model).items() if value and not _USED.fullmatch(str(key))]
        rest += [name for name in self._names if name.endswith(".pt") and not _is_rank_file(name)]
        also = f", along with {some(rest, 8)}" if rest else ""
        note(f"The optimizer's state in {self._directory}, such as Adam's moments, was left out{also}.", loss=True)
