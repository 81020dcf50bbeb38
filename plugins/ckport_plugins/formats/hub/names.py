"""The names under which transformers, diffusers and PEFT look for weights.

    one file    model.safetensors                   model.fp16.safetensors
    a shard     model-00001-of-00003.safetensors    model.fp16-00001-of-00003.safetensors
    the index   model.safetensors.index.json        model.safetensors.index.fp16.json

The second column is a variant. Older diffusers put it elsewhere, as in `…-00001-of-00003.fp16.safetensors` and
`….safetensors.fp16.index.json`; those names are read and never written.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from ckport.text import some

SAFETENSORS, BIN = ".safetensors", ".bin"
MODEL, DIFFUSION, ADAPTER = "model", "diffusion_pytorch_model", "adapter_model"
#: In the order that the libraries look for them.
SUFFIXES, STEMS = (SAFETENSORS, BIN), (MODEL, DIFFUSION, ADAPTER)
#: What makes a directory a diffusers pipeline, with a subdirectory for each component.
PIPELINE_INDEX = "model_index.json"

_SUFFIX = r"(?P<suffix>\.(?:safetensors|bin|h5|msgpack))"
_WORD = r"(?:[A-Za-z][\w-]*\d\.\d[\w-]*|[\w-]+)"  # its only dot is one in a version, as in v1.5
_VARIANT = rf"\.{_WORD}"
_SHARD = re.compile(rf"(?P<base>.+)[-_](?P<number>\d+)-of-(?P<count>\d+)(?P<variant>{_VARIANT})?{_SUFFIX}")
_INDEX = re.compile(rf"(?P<base>.+){_SUFFIX}(?P<old_variant>{_VARIANT})?\.index(?P<variant>{_VARIANT})?\.json")
_FILE = re.compile(rf"(?P<stem>pytorch_model|{'|'.join(STEMS)})(?:\.(?P<variant>{_WORD}))?{_SUFFIX}")
# model.5, model.epoch5, model.best and model.old are a run's steps and people's copies.
_NO_VARIANT = re.compile(
    r"(.*[-_])?\d+(\.\d+)?|(step|epoch|iter|ckpt|checkpoint).*|best|last|latest|final|old|new|orig|bak|backup|tmp|pt|pth|bin"
)


@dataclass(frozen=True)
class Name:
    """What a model's weights are called, whatever their format."""

    stem: str = MODEL
    variant: str | None = None

    @classmethod
    def of(cls, file: str) -> Name | None:
        """From the name of a weights file, a shard or an index. None if no library looks for that file.

        >>> Name.of("pytorch_model.bin.index.fp16.json"), Name.of("model.best.safetensors")
        (Name(stem='model', variant='fp16'), None)
        """
        whole = whole_name(file)
        parts = _FILE.fullmatch(whole)
        if parts is None or parts["suffix"] not in SUFFIXES or _NO_VARIANT.fullmatch(parts["variant"] or ""):
            return None
        name = cls(parts["stem"].removeprefix("pytorch_"), parts["variant"])
        return name if name.file(parts["suffix"]) == whole else None

    def file(self, suffix: str) -> str:
        stem = "pytorch_model" if (self.stem, suffix) == (MODEL, BIN) else self.stem
        return f"{stem}{suffix}" if self.variant is None else f"{stem}.{self.variant}{suffix}"

    @property
    def config(self) -> str:
        return "adapter_config.json" if self.stem == ADAPTER else "config.json"


def is_index(file: str) -> bool:
    return _INDEX.fullmatch(file) is not None


def shard_position(file: str) -> tuple[str, str] | None:
    """A shard's number and the count of shards, as its name spells them."""
    shard = _SHARD.fullmatch(file)
    return None if shard is None else (shard["number"], shard["count"])


def is_hub_file(file: str) -> bool:
    """Whether `from_pretrained` may come to load a file of this name, by itself or through an index."""
    return _FILE.fullmatch(file) is not None or shard_position(file) is not None


def whole_name(file: str) -> str:
    """The name that the weights of a shard or an index would have as one file. Any other name stays."""
    if index := _INDEX.fullmatch(file):
        return f"{index['base']}{index['variant'] or index['old_variant'] or ''}{index['suffix']}"
    if shard := _SHARD.fullmatch(file):
        base = shard["base"].removesuffix(shard["suffix"])  # some models have model.safetensors-00001-of-…
        return f"{base}{shard['variant'] or ''}{shard['suffix']}"
    return file


def suffix_of(file: str) -> str:
    """The suffix of a weights file, or of the shards that an index lists."""
    return "." + whole_name(file).rpartition(".")[2]


def index_names(whole: str) -> list[str]:
    """What the index may be called when the file `whole` is cut into shards. The first is the one to write."""
    plain, parts = f"{whole}.index.json", _FILE.fullmatch(whole)
    if parts is None or parts["variant"] is None:
        return [plain]
    base, variant = parts["stem"] + parts["suffix"], parts["variant"]
    of_variant = [f"{base}.index.{variant}.json", f"{base}.{variant}.index.json"]
    return [*of_variant, plain] if Name.of(whole) else [plain, *of_variant]


def weights_among(files: Iterable[str], suffixes: Collection[str] = SUFFIXES) -> dict[str, Name]:
    """The single files and the indexes in a directory's listing. `from_pretrained` would load the first."""
    found = {
        file: name
        for file in files
        if (name := Name.of(file)) and suffix_of(file) in suffixes and shard_position(file) is None
    }

    def rank(file: str) -> tuple[bool, int, int, bool]:
        name = found[file]
        is_second_choice = is_index(file) != (name.stem == DIFFUSION)  # only diffusers tries the index first
        return name.variant is not None, SUFFIXES.index(suffix_of(file)), STEMS.index(name.stem), is_second_choice

    return {file: found[file] for file in sorted(found, key=rank)}


def some_sorted(names: Iterable[str], most: int = 3) -> str:
    """`some` of the names, in an order that does not depend on the store."""
    return some(sorted(names), most)
