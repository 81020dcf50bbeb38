"""Trax's pickles. A run has `model.pkl[.gz]` and kept copies `model_STEP.pkl[.gz]`; PPO's has `model-EPOCH.pkl`."""

import dataclasses
import re
from typing import cast

from ckport import Checkpoint, Context, Damaged, Error, Format, Location, Step, note

from ...trax_state import Layout, shape_of
from ..common.resuming import note_if_relabelled
from ..pickle import Pickle, Protocol, read_pickle, registered_only
from . import files, layouts
from .obstacles import obstacles

_NAME = re.compile(r"model(?:_(?P<kept>\d+)|-(?P<epoch>\d{6,}))?\.pkl(\.gz)?")
_BEST = re.compile(r"(lowest|highest)_.*\.pkl\.gz")


class Trax(Format):
    """Trax 1.0 to 1.4, with its shards and sidecars read in. slots=false leaves out the Loop's optimizer state.

    It is written in the layout that was read, unless layout= names another; flat weights cannot be nested again.
    With a step, a numbered copy is written beside model.pkl.

    Example: ckport convert run/model.pkl new_run/ --to 'trax layout=dict step=1000'
    """

    holds = dataclasses.replace(Pickle.holds, record=False)

    def sniff(self, source: Location, base: Checkpoint) -> bool:
        return shape_of(base) is not None

    def locate(self, source: Location) -> Location | None:
        if match := re.fullmatch(r"(.+)\.(weights|opt_slots\d+)\.npy\.gz|(.+)\.shard\d+", source.name):
            mains = [match[3]] if match[3] else [f"{match[1]}.pkl.gz", f"{match[1]}.pkl"]
            return next((source.parent / name for name in mains if (source.parent / name).is_file()), None)
        return None

    def steps(self, directory: Location, context: Context) -> list[Step]:
        names = directory.names()

        def step(name: str, number: str | None, series: str, label: str | None = None) -> Step:
            main = directory / name
            own = (main, *files.side_files(main, names))
            return Step(None if number is None else int(number), main, own, label, series)

        matches = filter(None, map(_NAME.fullmatch, names))
        found = [step(m[0], m["kept"] or m["epoch"], "model-" if m["epoch"] else "model_") for m in matches]
        found.sort(key=lambda each: (each.number is not None, -(each.number or 0)))
        best = [step(name, None, "model_", "best") for name in filter(_BEST.fullmatch, names)]
        if not _is_trax(found, context):
            return []
        return found + best if len(best) == 1 else found  # with several metrics, no one step is the best

    def read(self, source: Location, base: Checkpoint, context: Context, *, slots: bool = True) -> Checkpoint:
        ckpt, layout = base, shape_of(base)
        if layout == "flat":
            ckpt, layout = files.gather(source, base, context.registry, slots)
        return ckpt.with_metadata(layout=layout, step=layouts.step_of(ckpt))

    def prepare(
        self, ckpt: Checkpoint, target: Location, context: Context, step: int | None, *, layout: Layout | None = None
    ) -> Checkpoint:
        if step is not None and (type(step) is not int or step < 0):
            raise Error(f"Trax's steps are whole numbers from 0, not {step}", remedy="Pass step=N.")
        was, is_chosen = _layout_of(ckpt), layout is not None
        layout = layout or was or ("dict" if step is not None or target.wants_directory else None)
        if layout is None:
            note("The tree is not a Trax training state, and was pickled as it is. Pass layout= to make it one.")
            return registered_only(ckpt, context.registry).with_metadata(layout=None)
        result = layouts.rearrange(ckpt, layout)
        # Unasked, a Trainer's state stays one, and the Trainer knows no pairs.
        if layout == "flat" and (is_chosen or "slots_per_task" in result.children()):
            result = layouts.with_bfloat16_pairs(result)
        if step is not None:
            note_if_relabelled(_epoch_of(ckpt) if was in layouts.PPO else layouts.step_of(ckpt), step)
            if (path := layouts.step_path(layout)) and layouts.step_of(result) != step:
                result = result.graft(path, Checkpoint.from_tree(step))
        files.refuse_unwritable(result, layout)
        for obstacle in obstacles(ckpt, was, result, layout):
            note(obstacle)
        if not _is_run(target, step):
            _note_if_misnamed(target, layout)
        return registered_only(result, context.registry).with_metadata(layout=layout)

    def write(
        self, ckpt: Checkpoint, target: Location, context: Context, step: int | None = None, *, protocol: Protocol = 4
    ) -> Location:
        layout, main = ckpt.metadata.layout, target
        if _is_run(target, step):
            if layout in layouts.PPO and type(ckpt.metadata.step) is not int:
                raise Error("PPO names its files by epoch, and the source has none", remedy="Pass step=N.")
            ending = ".pkl.gz" if layout in layouts.FLAT else ".pkl"
            main = target / (f"model-{ckpt.metadata.step:06}.pkl" if layout in layouts.PPO else f"model{ending}")
        if step is None or layout in layouts.PPO:
            files.scatter(ckpt, main, protocol, replace=False)
            return main
        kept = _kept_copy(main, step)
        files.scatter(ckpt, kept, protocol, replace=False)
        latest = _step_in(main.destination, context)
        if latest is not None and latest > step:
            return kept  # Trax resumes from `main`, which stays the newest
        # Renewing `main` loses nothing if its step has a kept copy too.
        is_kept = latest is not None and _kept_copy(main.destination, latest).exists()
        files.scatter(ckpt, main, protocol, replace=is_kept)
        return main


def _layout_of(ckpt: Checkpoint) -> Layout | None:
    """With its side files read in, only the metadata tells one flat layout from another."""
    shape, read_as = shape_of(ckpt), ckpt.metadata.layout
    return cast(Layout, read_as) if shape == "flat" and read_as in layouts.FLAT else shape


def _epoch_of(ckpt: Checkpoint) -> int | None:
    source = ckpt.metadata.source
    match = None if source is None else _NAME.fullmatch(source.name)
    return int(match["epoch"]) if match and match["epoch"] else None


def _is_run(target: Location, step: int | None) -> bool:
    is_file = target.name.lower().endswith((".pkl", ".pkl.gz")) or target.destination.is_file()
    return target.wants_directory or (step is not None and not is_file)


def _note_if_misnamed(file: Location, layout: Layout) -> None:
    """The name decides whether the file is gzipped, and Trax tries only what its version writes."""
    wants_gzip = layout in layouts.FLAT
    if file.name.lower().endswith(".gz") != wants_gzip:
        how, ending = ("gzipped", ".pkl.gz") if wants_gzip else ("uncompressed", ".pkl")
        note(f"Trax loads layout={layout} only {how}, so not from {file.name}. End the name in {ending}.")


def _kept_copy(main: Location, step: int) -> Location:
    stem = files.stem_of(main.name)
    return main.parent / f"{stem}_{step}{main.name.removeprefix(stem)}"


def _parsed(file: Location, context: Context) -> Checkpoint | None:
    """None for a file that is no pickle."""
    view = file.decompressed
    if not view.head:
        raise Damaged("the file is empty")
    return read_pickle(view.data(), context.registry, file=file) if Pickle().sniff(view) else None


def _step_in(file: Location, context: Context) -> int | None:
    try:
        found = _parsed(file, context)
    except Damaged:
        return None
    return None if found is None else layouts.step_of(found)


def _is_trax(steps: list[Step], context: Context) -> bool:
    """Other projects use these names too, so the newest file that opens decides."""
    for step in steps:
        try:
            found = _parsed(step.location, context)
        except Damaged:
            continue
        if found is not None or step is steps[-1]:
            return found is not None and shape_of(found) is not None
    return bool(steps)
