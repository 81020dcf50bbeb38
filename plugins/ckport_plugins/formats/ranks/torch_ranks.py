"""The format for a torch file of each rank, whichever trainer wrote them."""

import re

from ckport import Checkpoint, Context, Error, Format, Location, argument, note
from ckport.text import some

from ..common.nesting import tree_of
from ..hub.names import weights_among
from ..torch import Torch, read_torch
from .companions import companions_in
from .joining import Ranks
from .names import RankSet, has_rank, set_of, sets_in
from .replicas import are_copies, note_unequal
from .trees import read_rank

#: What trainers save beside the weights, for each rank or once.
_NOT_THE_MODEL = re.compile(r"^(?!.*model).*(optim|extra|rng|random|sched|data|train\w*_(state|args))", re.IGNORECASE)
_TORCH_FILE = re.compile(r".*\.(pt|pth|bin|ckpt|tar|safetensors)")
#: Files by which a directory is another format's.
_OF_ANOTHER_FORMAT = re.compile(r"(__\d+)?\.metadata|model_index\.json|.*zero_pp_rank_\d+_mp_rank_\d+_optim_states\.pt")
_START_OF_PICKLE = 1 << 16


class TorchRanks(Format):
    """A torch file for each rank, as one checkpoint. Name their directory, or any one of them.

    FSDP's DTensors and ShardedTensors are joined. Files that do not say how they were sharded, such as Meta's
    consolidated.NN.pth, open side by side under the keys 0, 1, and so on. partial=true opens one file alone.

    Example: ckport convert global_step_100/actor model.safetensors
    """

    def sniff(self, source: Location) -> bool:
        return bool(_models_in(source)) if source.is_dir() else _set_named_by(source) is not None

    def locate(self, source: Location) -> Location | None:
        """A file stands for its own set, since a directory may hold several. A rank's directory stands for them all."""
        if not source.is_dir():
            return source if _set_named_by(source) is not None else None
        names = (name for each in _models_in(source.parent) for name in each.names.values())
        return source.parent if any(name.startswith(f"{source.name}/") for name in names) else None

    def files(self, source: Location) -> list[Location]:
        """Whoever writes to the name of one rank's file means no other."""
        if not source.is_dir():
            return [source]
        return [file for each in _models_in(source) for file in each.files.values()]

    def read(self, source: Location, context: Context, *, partial: bool = False) -> Checkpoint:
        found = _model_in(source) if source.is_dir() else set_of(source)
        if found is None or (partial and source.is_file()):
            return read_torch(source.data(), context.registry, file=source)
        if source.is_file() and len(found.names) == 1 and (missing := found.missing()) is not None:
            piece = read_torch(source.data(), context.registry, file=source)
            return piece.with_metadata(partial=f"It is the file of one rank, and {missing}.")
        if found.pattern.count("*") == 1:  # several numbers need not fill a grid, as in rank_3_tp_1
            found.require_all()
        ranks = Ranks(found, context.registry)
        if ranks.are_distributed:
            ckpt = ranks.joined()
            note_unequal(list(ranks.trees.values()))
        elif len(found.names) == 1:
            ckpt = read_rank(next(iter(found.files.values())), context.registry)
        elif source.is_file() and are_copies(list(ranks.trees.values())):
            note(f"Each of the files {found.pattern} has the whole model, so {source} was opened alone.")
            return read_torch(source.data(), context.registry, file=source)
        else:
            found.require_all()
            note_side_by_side(f"The {len(found.names)} files {found.directory / found.pattern}")
            ckpt = Checkpoint.from_tree(tree_of(ranks.trees.items()))
        if source.is_dir():
            _note_other_files(found)
        companions = {} if _NOT_THE_MODEL.search(found.pattern) else companions_in(found.directory)
        return ckpt.with_metadata(companions=companions, partial=ranks.partial)


def note_side_by_side(files: str) -> None:
    note(
        f"{files} do not say how their tensors were sharded, so they opened side by side, with a key for each rank. "
        f"A map joins them: {argument('transforms', 'port hf')} or {argument('transforms', 'map FILE')}."
    )


def _set_named_by(file: Location) -> RankSet | None:
    """None for a file that is a checkpoint by itself, for all that names tell."""
    found = set_of(file)
    if found is None or (len(found.names) == 1 and found.count is None) or "zero_pp_rank" in found.pattern:
        return None
    is_beside_zero = found.pattern.endswith("_model_states.pt") and _is_of_another_format(file.parent.names())
    return found if not is_beside_zero and _holds_ranks(found) else None


def _holds_ranks(found: RankSet) -> bool:
    files = (file for file in found.files.values() if file.is_file() and Torch().sniff(file))
    if (first := next(files, None)) is None:
        return False
    if found.is_named_as_ranks:
        return True
    data, counts_up = first.data(), min(found.names)[0] <= 1
    return counts_up and b"torch.distributed" in data.read(0, min(data.size, _START_OF_PICKLE))


def _is_of_another_format(names: list[str]) -> bool:
    return any(map(_OF_ANOTHER_FORMAT.fullmatch, names))


def _models_in(directory: Location) -> list[RankSet]:
    """The sets that a directory may stand for. None do if it is a model's directory, or a run."""
    if not (sets := sets_in(directory)):
        return []
    entries = directory.entries()
    if weights_among(entries) or _is_of_another_format(list(entries)):
        return []
    for name, is_directory in entries.items():
        may_be_step = (is_directory or _TORCH_FILE.fullmatch(name)) and re.search(r"\d", name)
        if may_be_step and not has_rank(name) and not _NOT_THE_MODEL.search(name):
            return []
    return [each for each in sets if not _NOT_THE_MODEL.search(each.pattern) and _holds_ranks(each)]


def _model_in(directory: Location) -> RankSet:
    models = _models_in(directory)
    if len(models) == 1:
        return models[0]
    if not models:
        raise Error("it holds no model as a torch file for each rank", remedy="Name one of the files.")
    raise Error(
        f"it holds several sets of ranks' files: {some(each.pattern for each in models)}",
        remedy="Name any file of the set to open.",
    )


def _note_other_files(found: RankSet) -> None:
    sets = sets_in(found.directory)
    members = {name for each in sets for name in each.names.values()}
    others = [each.pattern for each in sets if each.pattern != found.pattern]
    others += [name for name in found.directory.names() if _TORCH_FILE.fullmatch(name) and name not in members]
    if others:
        note(f"Other files of {found.directory} were left out: {some(others, 5)}. Name one to open it.", loss=True)
