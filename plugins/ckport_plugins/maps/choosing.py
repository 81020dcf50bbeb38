"""Choosing among the variants of one map, or among several maps, never by luck."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ckport import Checkpoint, Error, dtypes
from ckport.text import some, suggest

from .config import FoundConfig
from .fitting import Fit, fit_of
from .language import Map
from .language.statements import Option, Side
from .values import Values

Settings = Mapping[str, Any]

_MOST_VARIANTS = 64  # of each side
_MOST_REASONS = 8


def parse_settings(words: Iterable[str]) -> dict[str, Any]:
    """
    >>> parse_settings(["scan=false", "ranks=2", "scope=tf_model"])
    {'scan': False, 'ranks': 2, 'scope': 'tf_model'}
    """
    settings = {}
    for word in words:
        name, is_setting, text = word.partition("=")
        if not is_setting:
            raise Error(f"'{word}' is not a setting", remedy="Write NAME=VALUE, as in scan=false.")
        try:
            settings[name] = json.loads(text.lower() if text in ("True", "False") else text)
        except ValueError:
            settings[name] = text
    return settings


def check_settings(settings: Settings, maps: Iterable[Map], also: Iterable[str] = ()) -> None:
    known = sorted({*also, *(name for each in maps for name in each.settable())})
    for name in sorted(settings.keys() - known):
        raise Error(f"there is no setting '{name}'", remedy=suggest(name, [*known, "config", "reverse"]))


def fits(
    maps: Iterable[Map], ckpt: Checkpoint, settings: Settings, config: FoundConfig, template: Checkpoint | None = None
) -> list[Fit]:
    """Each map in each variant that the source may be. The result's variant is the template's, or else the default."""
    found = []
    for whole in maps:
        like = [] if template is None else fits([whole.reversed()], template, settings, config)
        preferred = [{**each.findings, **settings} for each in like if each.is_whole]
        for of_source in _choices(whole, "left", settings, config):
            attempts = (
                fit_of(whole, ckpt, {**of_source, **of_result}, given, config.keys)
                for given in (*preferred, settings)
                for of_result in _choices(whole, "right", given, config)
            )
            for fit in attempts:
                found.append(fit)
                if fit.is_whole:
                    break
    return found


def _choices(whole: Map, side: Side, settings: Settings, config: FoundConfig) -> Iterator[dict[str, Any]]:
    """Each way of choosing one side's options that are not set, the defaults first."""
    options = {option.name: option.values for option in whole.all(Option) if option.side == side}
    values = Values(whole, settings, config.keys)
    for name, choices in options.items():  # a `let` of its name gives an option its default
        options[name] = tuple(sorted(choices, key=lambda choice: choice != values.lookup(name)))
    for name in options.keys() & settings.keys():
        if settings[name] not in options[name]:
            remedy = f"Choose {_either(name, options[name])}."
            raise Error(f"{whole.file} has no variant {name}={settings[name]}", remedy=remedy)
        options[name] = (settings[name],)
    if math.prod(map(len, options.values())) > _MOST_VARIANTS:
        raise Error(f"the options of {whole.file} make more than {_MOST_VARIANTS} variants", remedy="Set some.")
    return (dict(zip(options, choice, strict=True)) for choice in itertools.product(*options.values()))


def _either(name: str, values: Iterable[Any]) -> str:
    return " or ".join(f"{name}={value if isinstance(value, str) else json.dumps(value)}" for value in values)


def the_whole_one(found: Sequence[Fit]) -> Fit | None:
    """The fit that covers the source. Several that would give different results are an error."""
    whole = list({fit.meaning: fit for fit in reversed(found) if fit.is_whole}.values())[::-1]
    if len(whole) <= 1:
        return whole[0] if whole else None
    files = list(dict.fromkeys(fit.values.map.file for fit in whole))
    if len(files) > 1:
        remedy = "Say which with config=PATH or model_type=NAME, or use one of them with `map FILE`."
        raise Error(f"the maps {some(files, 6)} all fit, and give different results", remedy=remedy)
    first, second = whole[0].options, whole[1].options
    name = next(name for name in first if first[name] != second[name])
    choices = _either(name, (first[name], second[name]))
    raise Error(f"the shapes do not show which variant of {files[0]} this is", remedy=f"Add {choices} to the spec.")


def nearest(found: Sequence[Fit]) -> Fit:
    return min(found, key=lambda fit: fit.distance)


def refusal(cause: str, fit: Fit) -> Error:
    """Why a map does not fit: the first reason in the message, and any others as details."""
    first, *others = fit.reasons
    if len(others) > _MOST_REASONS:
        others[_MOST_REASONS:] = [f"and {len(others) - _MOST_REASONS} more"]
    unused = [fit.tensors[name] for name in fit.left_over]
    if any(len(each.shape) >= 2 and not dtypes.is_float(each.dtype) for each in unused):
        remedy = "If the model is quantized, dequantize it first."
    elif unused:
        remedy = "Drop what does not belong to the model, or give it a rule."
    else:
        remedy = "Check that the map and the config are this model's."
    return Error(f"{cause}: {first}", others, remedy=remedy)
