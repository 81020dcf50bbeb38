"""`map`, which applies one map, and `port`, which finds the maps that lead to a naming."""

from __future__ import annotations

import os
from typing import Any

from ckport import Checkpoint, Context, Data, Error, Location, Transform, note
from ckport.text import some

from ..model_config import CONFIG, encode_config
from . import choosing, language
from .building import build
from .config import FoundConfig
from .fitting import Fit
from .language import Map
from .wrappers import with_unwrapping

#: The naming on the left of every map that `port` uses.
HUB = "hf"
_HUB_FORMAT = "safetensors"


def map_(
    file: Location, *settings: str, reverse: bool = False, config: str | None = None, context: Context
) -> Transform:
    """Rename and rearrange tensors by the rules in FILE, from its left side to its right, or back with reverse=true.

    config= is a config.json or its directory; by default the source's, or else the template's.
    Each of SETTINGS, NAME=VALUE, chooses an option of the map, or gives a size or a key of the config.

    Example: -t 'map llama-to-mine.map config=hf_model/'
    """
    rules, given = language.read(file, opened=context.file), choosing.parse_settings(settings)
    choosing.check_settings(given, [rules])

    def apply(ckpt: Checkpoint) -> Checkpoint:
        found_config = FoundConfig.find(config, ckpt, context)

        def fits(source: Checkpoint) -> list[Fit]:
            return choosing.fits([rules.reversed() if reverse else rules], source, given, found_config, context.like)

        found = fits(ckpt)
        if (fit := choosing.the_whole_one(found)) is None:
            error = choosing.refusal("the map does not fit", choosing.nearest(found))
            other_way = choosing.fits([rules if reverse else rules.reversed()], ckpt, given, found_config)
            if any(each.is_whole for each in other_way):
                error.remedy = f"It fits the other way round: write reverse={str(not reverse).lower()}."
                raise error
            raise with_unwrapping(error, ckpt, lambda inner: any(each.is_whole for each in fits(inner)))
        result = build(fit, ckpt, context.like, ckpt.metadata.format)
        return result if config is None else _with_files(result, found_config.files)

    return apply


def port(naming: str, *settings: str, config: str | None = None, context: Context) -> Transform:
    """Give a model's weights the names and layouts of another library. `ckport plugins` lists the NAMINGs.

    The source's own naming is found from its tensors. 'hf' is that of Hugging Face's files.
    config= is a config.json or its directory; by default the source's, or else the template's.
    Each of SETTINGS, NAME=VALUE, chooses a variant, such as scan=false, or gives a key of the config.

    Example: -t 'port hf config=hf_model/'
    """
    given = choosing.parse_settings(settings)
    namings = sorted({HUB, *(entry.naming for entry in context.registry.maps.values())})
    if naming not in namings:
        raise Error(f"there is no naming '{naming}'", remedy=f"Choose from {some(namings, 40)}.")

    def apply(ckpt: Checkpoint) -> Checkpoint:
        return _Port(naming, given, FoundConfig.find(config, ckpt, context), context).applied(ckpt)

    return apply


class _Port:
    def __init__(self, naming: str, settings: dict[str, Any], config: FoundConfig, context: Context) -> None:
        self._naming, self._settings, self._config, self._context = naming, settings, config, context
        self._architecture = settings.get("model_type") or config.architecture
        entries = list(context.registry.maps.values())
        if self._architecture is not None:
            entries = self._for_architecture(entries)
        self._entries = {self._read(entry): entry for entry in entries}
        self._outward = [each for each, entry in self._entries.items() if entry.naming == naming]
        choosing.check_settings(settings, self._entries, also=["model_type"])

    def _for_architecture(self, entries: list[Any]) -> list[Any]:
        wanted = [entry for entry in entries if self._naming in (HUB, entry.naming)]
        known = sorted({each for entry in wanted for each in entry.architectures})
        if self._architecture not in known:
            raise Error(
                f"no map leads to the naming '{self._naming}' for the model_type '{self._architecture}'",
                remedy=f"There are some for {some(known, 24)}. If it is built as one of those, add model_type=NAME "
                "to the spec; otherwise `ckport map` drafts one.",
            )
        return [entry for entry in entries if self._architecture in entry.architectures]

    def _read(self, entry: Any) -> Map:
        if entry.is_built_in:  # it changes only with ckport's version, and lies at another path on each machine
            return language.read(self._context.locate(entry.target), label=os.path.basename(entry.target))
        return language.read(self._context.file(entry.target), opened=self._context.file)

    def applied(self, ckpt: Checkpoint) -> Checkpoint:
        template = self._context.like
        inward = self._inward(ckpt)
        fit = choosing.the_whole_one(inward)
        if self._naming == HUB:
            if fit is None:
                self._refuse_unless_in_hub(ckpt, inward)
            return self._for_hub(ckpt if fit is None else _unlabelled(build(fit, ckpt, template, _HUB_FORMAT)), fit)
        in_hub = ckpt if fit is None else build(fit, ckpt, None, _HUB_FORMAT)
        outward = choosing.fits(self._outward, in_hub, self._settings, self._config, template)
        if (last := choosing.the_whole_one(outward)) is None:
            if fit is not None:
                raise self._refusal(outward)
            raise with_unwrapping(self._refusal([*outward, *inward]), ckpt, self._is_known)
        return _with_files(_unlabelled(build(last, in_hub, template, None)), self._config.files)

    def _inward(self, ckpt: Checkpoint) -> list[Fit]:
        backwards = [each.reversed() for each in self._entries]
        template = self._context.like if self._naming == HUB else None
        return choosing.fits(backwards, ckpt, self._inward_settings(), self._config, template)

    def _is_known(self, ckpt: Checkpoint) -> bool:
        return any(each.is_whole for each in self._inward(ckpt)) or self._is_in_hub(ckpt)

    def _is_in_hub(self, ckpt: Checkpoint) -> bool:
        maps = self._outward or self._entries
        return any(each.is_whole for each in choosing.fits(maps, ckpt, self._settings, self._config))

    def _inward_settings(self) -> dict[str, Any]:
        """What the result's map defines is meant for that map, as when a scanned model becomes an unscanned one."""
        theirs = {name for whole in self._outward for name in whole.defined()}
        return {name: value for name, value in self._settings.items() if name not in theirs}

    def _refuse_unless_in_hub(self, ckpt: Checkpoint, inward: list[Fit]) -> None:
        if not self._is_in_hub(ckpt):
            raise with_unwrapping(self._refusal(inward), ckpt, self._is_known)
        note("The source has Hugging Face's names already.")

    def _refusal(self, found: list[Fit]) -> Error:
        fit = choosing.nearest(found)
        if fit.left_over and not fit.applications:
            names = some(f"'{name}'" for name in fit.tensors) or "none"
            remedy = "`ckport plugins` lists the namings, and `ckport map` drafts a map for another."
            for_what = f" for {self._architecture}" if self._architecture else ""
            return Error(f"no map{for_what} knows any of its tensors, which are {names}", remedy=remedy)
        return choosing.refusal(f"no map fits. The nearest is {fit.values.map.file}", fit)

    def _for_hub(self, result: Checkpoint, fit: Fit | None) -> Checkpoint:
        files = dict(self._config.files)
        if not files:
            note("The result has no config.json, without which from_pretrained cannot load it. Add config=PATH.")
        elif self._config.architecture is None and (architecture := self._architecture_of(fit)):
            # The first releases of BERT and its kin came with a config that does not say what it is for.
            content = {**self._config.content, "model_type": architecture}
            files[CONFIG] = encode_config(content)
            note(f'The config was given "model_type": "{architecture}", which AutoModel needs.')
        return _with_files(result, files)

    def _architecture_of(self, fit: Fit | None) -> str | None:
        """The one that the user has named, or the only one that the fitting map is for."""
        entries = [entry for each, entry in self._entries.items() if fit and each.file == fit.values.map.file]
        known = [each for entry in entries for each in entry.architectures]
        return self._architecture or (known[0] if len(known) == 1 else None)


def _unlabelled(ckpt: Checkpoint) -> Checkpoint:
    """safetensors' attribute `format` names the library whose names and layouts the source had."""
    return ckpt.with_metadata(
        attributes={key: text for key, text in ckpt.metadata.attributes.items() if key != "format"}
    )


def _with_files(ckpt: Checkpoint, files: dict[str, Data]) -> Checkpoint:
    companions = ckpt.metadata.companions
    if all(companions.get(name) is data for name, data in files.items()):
        return ckpt
    return ckpt.with_metadata(companions={**companions, **files})
