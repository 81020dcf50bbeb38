"""The files that trainers save beside the ranks' to describe the model."""

from ckport import Data, Location

from ...model_config import CONFIG
from ..hub.contents import TEXT

_PARAMS = "params.json"  # Meta's config
_OF_VERL = "huggingface"  # a directory with the config and the tokenizer


def companions_in(directory: Location) -> dict[str, Data]:
    names = directory.names()
    files = [directory / _PARAMS] if _PARAMS in names else []
    home = directory / _OF_VERL if _OF_VERL in names else directory
    if CONFIG in (texts := home.names()):
        files += [home / name for name in texts if TEXT.fullmatch(name)]
    return {file.name: file.data() for file in files if file.is_file()}
