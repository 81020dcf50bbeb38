"""Deciding whether a write makes a file or a directory, and which files go along."""

import dataclasses
from contextlib import suppress

from ckport import Checkpoint, Context, Data, Error, Location, argument, note

from ...model_config import by_name
from . import pipelines, shards
from .contents import TEXT, Contents, has_weights_suffix, holds_weights, is_training_state, survey
from .destination import note_rivals, settle_config, with_cast_dtype
from .names import ADAPTER, BIN, Name, some_sorted, suffix_of, weights_among
from .reading import Companions, Origin
from .weights import Weights

# With a suffix of weights or one of these, a name is a file's. Any other dot is as in qwen2.5-7b.
_FILE_SUFFIXES = (".tar", ".zip", ".gz", ".dat", ".st", ".weights", ".params", ".model", ".tmp", ".bak")
_PIECE = 1 << 22


class Plan(dict[str, Data]):
    """All the companions of the result. It carries the decisions of `prepare` to `write`."""

    #: The directory's weights by prefix, as in `Origin`; none if the target is one file.
    weights: dict[str, Weights]
    #: The companions to create, in the target or beside it.
    new_files: dict[str, Data]

    def create_files(self, directory: Location) -> None:
        for name, data in self.new_files.items():
            with (directory / name).create() as out:
                out.write(data)


def prepare(
    ckpt: Checkpoint,
    target: Location,
    suffix: str,
    context: Context,
    *,
    is_step: bool,
    shard: int | None,
    training_state: bool,
) -> Checkpoint:
    origin = _origin(ckpt, context)
    contents = Contents()
    if origin is not None and origin.is_whole:
        contents = survey(origin.directory, origin.files, skip=target)
        # The text files at the top are companions already, unless a transform has taken them out.
        contents.plain = [name for name in contents.plain if "/" in name or not TEXT.fullmatch(name)]
    plan = Plan(ckpt.metadata.companions)
    plan.weights, plan.new_files = {}, {}
    has_several_files = bool(shard or plan or contents.plain or contents.weights)
    if not training_state:
        _leave_training_state(plan, contents)
    is_file_name = has_weights_suffix(target.name) or target.name.lower().endswith(_FILE_SUFFIXES)
    if target.wants_directory or (has_several_files and (is_step or not is_file_name)):
        if origin is not None and origin.is_pipeline:
            plan.weights = _components(ckpt, origin, suffix)
            pipelines.refuse_other_pipeline(target, {prefix: each.name for prefix, each in plan.weights.items()})
            ckpt = pipelines.flattened(ckpt, suffix)
        else:
            plan.weights = {"": _weights(ckpt, origin)}
        if origin is not None:
            _take_along(plan, origin, contents)
        _plan_configs(plan, target, suffix, origin)
        plan_companions(plan, target, is_in_place=origin is not None and origin.directory == target)
    else:
        # Opening took only a quick look, and did not know the destination.
        if origin is not None and origin.is_whole and set(contents.weights) != set(origin.further_weights):
            origin.note_further_weights(origin.further_weights, loss=False)
            origin.note_further_weights(contents.weights, loss=True)
        _plan_beside_file(plan, ckpt, target, origin)
    name = plan.weights[""].name if "" in plan.weights else Name.of(target.name)
    if name is not None and name.stem == ADAPTER and len(shards.split(ckpt, shard)) > 1:
        note("PEFT loads an adapter only from a single file. Leave out shard=.", loss=True)
    return ckpt.with_metadata(companions=plan)


def is_same(file: Location, data: Data) -> bool:
    """Compared in pieces, since a companion may be as large as the model."""
    if not file.is_file() or (found := file.data()).size != data.size:
        return False
    ranges = ((start, min(start + _PIECE, data.size)) for start in range(0, data.size, _PIECE))
    return all(found.read(*each) == data.read(*each) for each in ranges)


def _origin(ckpt: Checkpoint, context: Context) -> Origin | None:
    companions, source = ckpt.metadata.companions, ckpt.metadata.source
    if isinstance(companions, Companions):
        return companions.origin
    if ckpt.metadata.format not in ("safetensors", "torch") or source is None or not source.exists():
        return None
    # A transform has made a new mapping of the companions. If it is empty, none are wanted.
    try:
        again = context.open(source, format=ckpt.metadata.format).metadata.companions
    except Error:  # or has ported it from another format
        return None
    if not isinstance(again, Companions):
        return None
    return again.origin if companions else dataclasses.replace(again.origin, brings="nothing")


def _weights(ckpt: Checkpoint, origin: Origin | None) -> Weights:
    if origin is None or origin.is_pipeline:
        return Weights(Name(), by_name(ckpt), None)
    model = origin.models[""]
    return Weights(model.name, by_name(ckpt), by_name(model.ckpt))


def _components(ckpt: Checkpoint, origin: Origin, suffix: str) -> dict[str, Weights]:
    found = {}
    for prefix, model, component in pipelines.components(ckpt, origin):
        attributes = {**model.ckpt.metadata.attributes, **ckpt.metadata.attributes}
        if suffix == BIN and (lost := attributes.keys() - {"format"}):
            note(
                f"The attributes {some_sorted(lost)} of {prefix} were left out: torch has no place for them.", loss=True
            )
        found[prefix] = Weights(model.name, by_name(component), by_name(model.ckpt), attributes)
    return found


def _leave_training_state(plan: Plan, contents: Contents) -> None:
    for name in list(filter(is_training_state, plan)):
        del plan[name]
    contents.plain = [name for name in contents.plain if not is_training_state(name)]
    contents.weights = [name for name in contents.weights if not is_training_state(name)]


def _take_along(plan: Plan, origin: Origin, contents: Contents) -> None:
    """Add the source's other files to the companions, and say what stays behind or is out of date."""
    source = origin.directory
    is_changed = any(weights.is_changed for weights in plan.weights.values())
    going = contents.plain + contents.weights + ([] if is_changed else contents.exports)
    plan.update({name: (source / name).data() for name in going if name not in plan})
    if (config := _config_beside(origin)) is not None:
        plan.setdefault(origin.models[""].name.config, config)
    if origin.is_whole:
        origin.note_further_weights(origin.further_weights, loss=False)
    if is_changed and contents.weights:
        stale = f"The transforms were not applied to {some_sorted(contents.weights)}, which were copied unchanged."
        if any(map(is_training_state, contents.weights)):
            stale += f" {argument('dst_format', 'training_state=false')} leaves out what only resuming needs."
        note(stale, loss=True)
    if copies := contents.copies + (contents.exports if is_changed else []):
        note(f"The other copies of the model in {source} were neither converted nor copied: {some_sorted(copies)}.")
    if contents.steps:
        note(f"The training steps in {source} were neither converted nor copied: {some_sorted(contents.steps)}.")
    if contents.unreadable:
        note(f"Unreadable files or loops in {source} were not copied: {some_sorted(contents.unreadable)}.", loss=True)


def _config_beside(origin: Origin | None) -> Data | None:
    """The config of weights that were named by their file."""
    if origin is None or origin.brings != "config" or (name := Name.of(origin.files[""])) is None:
        return None
    with suppress(Error):  # it is not there, or the user may read only the file that they named
        return (origin.directory / name.config).data()
    return None


def _plan_configs(plan: Plan, target: Location, suffix: str, origin: Origin | None) -> None:
    for prefix, weights in plan.weights.items():
        directory = target / prefix.removesuffix("/") if prefix else target
        there, name = weights_among(directory.names()), prefix + weights.name.config
        note_rivals(directory, there, weights.name, suffix, brought={each.removeprefix(prefix) for each in plan})
        # A config is replaced only with its weights, and not while another variant shares it.
        may_renew = {each for each in there.values() if each.stem == weights.name.stem} == {weights.name}
        as_read = origin.directory / name if origin is not None and origin.is_whole else None
        is_written = settle_config(plan.get(name), target / name, weights, may_renew=may_renew, as_read=as_read)
        if name in plan:
            plan[name] = with_cast_dtype(plan[name], weights)
        if is_written:
            plan.new_files[name] = plan[name]


def plan_companions(plan: Plan, target: Location, *, is_in_place: bool) -> None:
    is_new = not target.exists()
    for name, data in plan.items():
        there = target / name
        if name in plan.new_files or (is_in_place and holds_weights(name)):
            continue
        if is_new or not there.exists():
            plan.new_files[name] = data
        elif not is_same(there, data):
            note(f"{there} was left as it is, though the source's {name} differs.", loss=holds_weights(name))


def _plan_beside_file(plan: Plan, ckpt: Checkpoint, file: Location, origin: Origin | None) -> None:
    """People write DIR/model.safetensors, and then load DIR."""
    if (name := Name.of(file.name)) is None:
        return
    there, suffix = weights_among(file.parent.names()), suffix_of(file.name)
    note_rivals(file.parent, there, name, suffix, brought=())
    if (place := file.parent / name.config).is_file():
        weights = dataclasses.replace(_weights(ckpt, origin), name=name)
        may_renew = set(there.values()) == {name} and suffix in map(suffix_of, there)
        own = plan.get(name.config) or _config_beside(origin)
        as_read = origin.directory / name.config if origin is not None and origin.is_whole else None
        if settle_config(own, place, weights, may_renew=may_renew, as_read=as_read) and own is not None:
            plan.new_files[name.config] = with_cast_dtype(own, weights)
