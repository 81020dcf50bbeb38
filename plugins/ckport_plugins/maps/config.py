"""A model's `config.json`, and the files that belong with it."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from functools import cached_property

from ckport import Checkpoint, Context, Data, Error, Location

from ..model_config import CONFIG, Config, parse_config

_PARAMS = "params.json"
_COMPANION = re.compile(
    r"(generation_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|normalizer|chat_template"
    r"|(pre)?processor_config)\.json|(vocab|merges)\.txt|(tokenizer|spiece|sentencepiece\.bpe)\.model"
    r"|chat_template\.jinja"
)


@dataclass(frozen=True)
class FoundConfig:
    """`files` are empty if the model has no config."""

    content: Config = field(default_factory=dict)
    files: dict[str, Data] = field(default_factory=dict)
    stated: Config = field(default_factory=dict)  # what the source says of itself, in its own library's words

    @cached_property
    def keys(self) -> Config:
        """All that a map may look up."""
        return {**self.stated, **self.content}

    @property
    def architecture(self) -> str | None:
        found = self.content.get("model_type")
        return found if isinstance(found, str) else None

    @classmethod
    def find(cls, named: str | None, ckpt: Checkpoint, context: Context) -> FoundConfig:
        """The one that the user has named, or else the source's, or else the template's."""
        return replace(cls._of_hub(named, ckpt, context), stated=_stated(ckpt))

    @classmethod
    def _of_hub(cls, named: str | None, ckpt: Checkpoint, context: Context) -> FoundConfig:
        if named is not None:
            place = context.locate(named)
            return cls._in(place, CONFIG, context) if place.is_dir() else cls._in(place.parent, place.name, context)
        for each in filter(None, (ckpt, context.like)):
            companions, source = each.metadata.companions, each.metadata.source
            if CONFIG in companions:
                return cls(parse_config(companions[CONFIG], f"the {CONFIG} of {source}"), dict(companions))
            for directory in filter(_has_config, _homes(each)):
                return cls._in(directory, CONFIG, context)
        return cls()

    @classmethod
    def _in(cls, directory: Location, name: str, context: Context) -> FoundConfig:
        config = context.file(directory / name).data()
        beside = [each for each in directory.names() if _COMPANION.fullmatch(each) and (directory / each).is_file()]
        files = {CONFIG: config, **{each: context.file(directory / each).data() for each in beside}}
        remedy = "config= takes a config.json or its directory."
        return cls(parse_config(config, directory / name, remedy=remedy), files)


def _stated(ckpt: Checkpoint) -> Config:
    """The file's typed metadata, as GGUF has it, and Meta's params.json."""
    metadata = ckpt.metadata
    params = parse_config(metadata.companions[_PARAMS], _PARAMS) if _PARAMS in metadata.companions else {}
    # Llama 2 has a vocab_size of -1, which leaves the size to its tokenizer.
    return {**metadata.properties, **{key: value for key, value in params.items() if value != -1}}


def _homes(ckpt: Checkpoint) -> list[Location]:
    """Where its config may lie: in it, beside its file, or in the run that it is a step of."""
    if (source := ckpt.metadata.source) is None:
        return []
    if not source.is_dir():
        return [source.parent]
    return [source] if ckpt.metadata.step is None else [source, source.parent]


def _has_config(directory: Location) -> bool:
    """A trainer's own config.json is not the model's, and one may be allowed to read only the checkpoint."""
    try:
        return (directory / CONFIG).is_file() and "model_type" in parse_config((directory / CONFIG).data(), directory)
    except Error:
        return False
