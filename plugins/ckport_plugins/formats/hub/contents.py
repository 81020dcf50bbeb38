"""What a model's directory holds beside the weights that are read, and which of that are weights too."""

import re
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from ckport import Error, Location

from .names import ADAPTER, Name, whole_name

#: The text files at the top of a directory, which any format may carry.
TEXT = re.compile(r"(?!.*\.index\.).*\.(json|txt|model|py|md|jinja|tiktoken|spm|vocab|codes|ya?ml)", re.IGNORECASE)
_WEIGHTS = re.compile(
    r".*\.(safetensors|sft|bin|pt|pth|pt2|ckpt|distcp|h5|hdf5|keras|pb|tflite|data-\d+-of-\d+|msgpack|flax|eqx|np[yz]"
    r"|pkl|pickle|joblib|onnx|onnx[._]data|gguf|ot|nemo|pdparams|mlmodel|ocdbt|zarray)(\.(tar|gz|bz2|xz|zst))?",
    re.IGNORECASE,
)
# These have the suffix of a weights file.
_NO_WEIGHTS = re.compile(r"(training_args|rng_state|random_states|scheduler|scaler|sampler|tokenizer|vocab)([._-].*)?")
# Taking these for files on sight saves a request each on a remote store.
_NO_DIRECTORY = re.compile(r".*\.(json|jsonl|txt|md|py|ya?ml|csv|log|png|jpe?g|wav)|events\.out\..*")
# What the Trainer and Accelerate save in order to resume, also through DeepSpeed and FSDP.
_TRAINING_STATE = re.compile(
    r"(optimizer|scheduler|scaler|sampler|rng_state|random_states)(_\d+)?\.(pt|pth|bin|pkl)|training_args\.bin"
    r"|trainer_state\.json|latest|zero_to_fp32\.py|pytorch_model_fsdp(_\d+)?\.bin"
    r"|(global_step\d+|optimizer_\d+|pytorch_model_fsdp_\d+)/.*"
)
_TOOLS = {".git", ".hg", ".svn", ".cache", ".huggingface", ".ipynb_checkpoints", ".venv", "__pycache__"}
_STEP = re.compile(r"(tmp-)?(checkpoint|ckpt|step|epoch)[-_]?\d+(\.\w+)?")
_PRECISION = re.compile(r"(b?f|fp|b?float|int)\d+|half", re.IGNORECASE)
_OTHER_FRAMEWORK = re.compile(r"tf_model\.h5|(diffusion_)?flax_model\.msgpack|rust_model\.ot")
_EXPORT = re.compile(
    r"(onnx|openvino|coreml|original)/.*|model[^/]*\.(onnx|tflite).*|openvino_model\.bin|consolidated[^/]*|[^/]*\.gguf"
)


@dataclass
class Contents:
    """Files by their names relative to the directory."""

    plain: list[str] = field(default_factory=list)  # anything but weights
    weights: list[str] = field(default_factory=list)  # those of other modules, an adapter, an optimizer
    exports: list[str] = field(default_factory=list)  # the same model, for another runtime
    copies: list[str] = field(default_factory=list)  # the same model in another format or precision
    steps: list[str] = field(default_factory=list)  # the earlier checkpoints of a training run
    unreadable: list[str] = field(default_factory=list)  # sockets, loops of links, and what is not ours to read


def has_weights_suffix(file: str) -> bool:
    return _WEIGHTS.fullmatch(file) is not None


def holds_weights(file: str) -> bool:
    """Going by its name."""
    name = whole_name(file.rpartition("/")[2])
    return has_weights_suffix(name) and not _NO_WEIGHTS.fullmatch(name)


def is_training_state(file: str) -> bool:
    return _TRAINING_STATE.fullmatch(file) is not None


def subdirectories(names: Iterable[str]) -> list[str]:
    """The names in a listing that may be directories of the model."""
    return [name for name in names if not (_NO_DIRECTORY.fullmatch(name) or _STEP.fullmatch(name) or name in _TOOLS)]


def survey(
    root: Location, models: Mapping[str, str], *, skip: Location | None = None, most: int | None = None
) -> Contents:
    """Sort the files beneath `root`, but for `skip` and the models' own, looking into at most `most` directories.

    `models` has the weights file that was read in each directory, by a prefix such as "" or "unet/".
    """
    contents = Contents()
    pending: deque[tuple[str, list[list[str]]]] = deque([("", [])])
    looked = 0
    while pending and looked != most:
        relative, listings_above = pending.popleft()
        place = root / relative if relative else root
        looked += 1
        try:
            if relative and not place.is_dir():
                _sort(relative, models, contents)
                continue
            names = place.names()
        except (Error, OSError):
            contents.unreadable.append(relative)
            continue
        if len(names) > 1 and names in listings_above:  # a link to a directory above it, which has no end
            contents.unreadable.append(relative)
            continue
        for name in names:
            inner = f"{relative}/{name}" if relative else name
            if name in _TOOLS or (skip is not None and skip.name == name and skip == place / name):
                continue
            if _STEP.fullmatch(inner) and ("." not in name or holds_weights(name)):
                contents.steps.append(name)
            elif _NO_DIRECTORY.fullmatch(name) or (most is not None and holds_weights(name)):
                _sort(inner, models, contents)
            else:
                pending.append((inner, [*listings_above, names]))
    return contents


def _sort(file: str, models: Mapping[str, str], contents: Contents) -> None:
    directory, slash, name = file.rpartition("/")
    read = models.get(directory + slash)
    if not holds_weights(file):
        contents.plain.append(file)
    elif read is not None and whole_name(name) == whole_name(read):
        return
    elif read is not None and _is_copy(name, Name.of(read) or Name()):
        contents.copies.append(file)
    elif any(_EXPORT.fullmatch(file.removeprefix(prefix)) for prefix in models):
        contents.exports.append(file)
    else:
        contents.weights.append(file)


def _is_copy(file: str, model: Name) -> bool:
    other = Name.of(file)
    if other is None:
        return model.stem != ADAPTER and _OTHER_FRAMEWORK.fullmatch(whole_name(file)) is not None
    # A variant such as "ema" has other values, and one such as "fp16" only rounds them.
    only_rounds = all(name.variant is None or _PRECISION.fullmatch(name.variant) for name in (model, other))
    return other.stem == model.stem and (other.variant == model.variant or only_rounds)
