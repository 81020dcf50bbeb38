"""Opening a model's directory, a pipeline's, or one file, and remembering what a writer needs to know of it."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from ckport import Checkpoint, Damaged, Data, Error, Location, Metadata, note

from ..common.json_file import read_json
from . import shards
from .contents import TEXT, holds_weights, subdirectories, survey
from .names import PIPELINE_INDEX, Name, shard_position, some_sorted, suffix_of, weights_among

# Opening must stay cheap beside a tree of logs or data. A writer surveys the whole directory.
MOST_LOOKS = 24
_COMPONENT = re.compile(r"[A-Za-z]\w*")
_WITHOUT_WEIGHTS = re.compile(r"Scheduler|Tokenizer|Processor|Extractor|Guid")


@dataclass(frozen=True)
class Model:
    """One set of weights, as it was read."""

    file: str  # the single file or the index
    ckpt: Checkpoint

    @property
    def name(self) -> Name:
        return Name.of(self.file) or Name()


@dataclass(frozen=True)
class Origin:
    directory: Location
    models: Mapping[str, Model]  # by a prefix: "" for the directory's own, or "unet/" for a component
    brings: Literal["everything", "config", "nothing"]  # of the directory's other files
    further_weights: list[str] = field(default_factory=list)  # those that opening came across

    @property
    def is_whole(self) -> bool:
        return self.brings == "everything"

    @property
    def is_pipeline(self) -> bool:
        return "" not in self.models

    @property
    def files(self) -> dict[str, str]:
        return {prefix: model.file for prefix, model in self.models.items()}

    def note_further_weights(self, files: list[str], *, loss: bool) -> None:
        """A reader cannot know the destination, so it notes a loss, which a writer that carries the files withdraws."""
        if files:
            note(f"Only the model in {self.directory} was read, not {some_sorted(files)}.", loss=loss)


class Companions(dict[str, Data]):
    """A checkpoint's companions, which carry its `origin` through the transforms to the writer."""

    origin: Origin


def find_models(directory: Location, names: list[str], suffixes: Collection[str]) -> dict[str, dict[str, Name]]:
    """The weights files to choose from: the directory's own, or else those of each component of a pipeline."""
    if own := weights_among(names, suffixes):
        return {"": own}
    if PIPELINE_INDEX not in names:
        return {}
    found = {f"{name}/": weights_among((directory / name).names(), suffixes) for name in subdirectories(names)}
    return {prefix: files for prefix, files in found.items() if files}


def read_file(file: Location, read: shards.ReadFile) -> Checkpoint:
    ckpt = shards.read(file, read)
    companions = Companions()
    companions.origin = Origin(file.parent, {"": Model(file.name, ckpt)}, brings="config")
    return ckpt.with_metadata(companions=companions)


def read_directory(directory: Location, readers: Mapping[str, shards.ReadFile], suffix: str) -> Checkpoint:
    """`readers` has a function for each suffix that a component may have."""
    names = directory.names()
    found = find_models(directory, names, readers if PIPELINE_INDEX in names else [suffix])
    if not found:
        raise Damaged(f"it holds no {Name().file(suffix)}, and no index of shards")
    models: dict[str, Model] = {}
    for prefix, candidates in found.items():
        file = default_file(candidates)
        if file is None:
            raise Error(
                f"it holds several variants: {some_sorted(prefix + name for name in candidates)}", remedy="Name one."
            )
        read = partial(shards.read, read_file=readers[suffix_of(file)])
        place = directory / f"{prefix}{file}"
        models[prefix] = Model(file, shards.read_part(place, read) if prefix else read(place))
    further = survey(directory, {prefix: model.file for prefix, model in models.items()}, most=MOST_LOOKS).weights
    companions = Companions(text_files(directory, names))
    origin = companions.origin = Origin(directory, models, brings="everything", further_weights=further)
    origin.note_further_weights(further, loss=True)
    ckpt = _joined(origin) if origin.is_pipeline else models[""].ckpt
    return ckpt.with_metadata(companions=companions)


def text_files(directory: Location, names: list[str]) -> dict[str, Data]:
    texts = (name for name in names if TEXT.fullmatch(name) and (directory / name).is_file())
    return {name: (directory / name).data() for name in texts}


def default_file(candidates: Mapping[str, Name]) -> str | None:
    """The weights that a directory stands for. None if it has none, or only variants, and several."""
    first = next(iter(candidates), None)
    is_ambiguous = first is not None and candidates[first].variant is not None and len(set(candidates.values())) > 1
    return None if is_ambiguous else first


def _joined(pipeline: Origin) -> Checkpoint:
    """Each component's tensors, under its name."""
    leaves = {
        (prefix.removesuffix("/"), *path): leaf
        for prefix, model in pipeline.models.items()
        for path, leaf in model.ckpt.items()
    }
    lacking = _components_without_weights(pipeline)
    missing = f"It lacks the weights of {some_sorted(lacking)}, which its {PIPELINE_INDEX} lists." if lacking else None
    return Checkpoint(leaves, metadata=Metadata(partial=missing))


def _components_without_weights(pipeline: Origin) -> list[str]:
    index = read_json(pipeline.directory / PIPELINE_INDEX)
    if not isinstance(index, dict):
        raise Damaged(f"its {PIPELINE_INDEX} is not a JSON object")
    lacking = []
    for component, entry in index.items():
        match entry:
            case [str(), str(class_name)] if _COMPONENT.fullmatch(component):
                is_settled = f"{component}/" in pipeline.models or _WITHOUT_WEIGHTS.search(class_name)
                if not is_settled and _lacks_weights(pipeline.directory / component):
                    lacking.append(component)
    return lacking


def _lacks_weights(component: Location) -> bool:
    """Weights that are not read, such as ONNX's, still go along. Shards without their index are of no use."""
    files = component.names()
    has_weights = any(holds_weights(file) and shard_position(file) is None for file in files)
    return not files or (Name().config in files and not has_weights)
