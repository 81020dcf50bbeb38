"""Choosing a result's format: by the user's word, the destination's suffix, or what a directory holds already."""

from __future__ import annotations

import re
from contextlib import suppress

from ..._contract.bound import BoundFormat, parse_options, write_options
from ..._contract.entries import FormatEntry
from ..._contract.specs import split_spec
from ..._io.location import Location
from ..._ir.checkpoint import Checkpoint
from ..._ir.errors import Error
from ..._ir.notes import argument, collecting
from ..operation import Operation
from ..reading import sniffing
from ..reading.opening import Source
from .placing import RUN_OPTIONS

_SUFFIX = re.compile(r"\.[A-Za-z]\w*$")  # unlike the end of qwen2.5-7b


def choose_format(
    ckpt: Checkpoint, destination: Location, spec: str | None, operation: Operation, *, as_step: bool = False
) -> BoundFormat:
    name, words = split_spec(spec or "")
    entry = _by_suffix(ckpt, destination, operation) if name is None else operation.registry.formats[name]
    if entry is None:
        is_run = as_step or any(word.key in RUN_OPTIONS for word in words)
        entry = _for_directory(ckpt, destination, operation, is_run=is_run)
    if entry is None:
        raise _undecided(ckpt, operation)
    if not entry.writes:
        raise Error(f"the format {entry} can only be read", remedy="`ckport plugins` lists those that can be written.")
    entry.require()
    return operation.bind(
        entry, parse_options(entry.name, words, write_options(entry), {Location: operation.locate_file})
    )


def _by_suffix(ckpt: Checkpoint, destination: Location, operation: Operation) -> FormatEntry | None:
    writers = [entry for entry in operation.registry.formats.values() if entry.writes]
    claims = [(e, suffix) for e in writers for suffix in e.suffixes if destination.name.lower().endswith(suffix)]
    firm = [(entry, suffix) for entry, suffix in claims if not entry.yields and suffix not in entry.yielding_suffixes]
    fitting = {entry: len(suffix) for entry, suffix in firm or claims}
    for entry in fitting:  # a refinement stays one for as long as the tree is still its kind
        was_read = entry.refines is not None and entry.name == ckpt.metadata.format
        if was_read and operation.bind(entry).sniff(destination, ckpt):
            return entry
    fitting = {entry: length for entry, length in fitting.items() if entry.refines is None}
    best = [entry for entry, length in fitting.items() if length == max(fitting.values())]
    if len(best) == 1:
        return best[0]
    if best:
        raise Error(
            f"its suffix could mean {' or '.join(map(str, best))}", remedy=f"Choose one with {argument('dst_format')}."
        )
    return None


def _for_directory(
    ckpt: Checkpoint, destination: Location, operation: Operation, *, is_run: bool
) -> FormatEntry | None:
    """The format of the steps that a directory has, or else the source's. None if the destination may be a file."""
    formats, source = operation.registry.formats, ckpt.metadata.source
    own = formats.get(ckpt.metadata.format or "")
    is_read_only = own is not None and not own.writes
    if is_read_only:
        own = None
    if not is_run and not destination.wants_directory:
        # As with cp -r, a new name for a directory is a directory, unless it looks like a file's.
        is_copy = own is not None and own.checked.holds.directory and source is not None and source.is_dir()
        return own if is_copy and not _SUFFIX.search(destination.name) else None
    with collecting(), suppress(Error):
        used = _format_of_steps(destination, operation)
        if used is not None and used.writes and (is_run or not sniffing.is_checkpoint(destination, operation)):
            return own if own is not None and own.refines == used.name else used
    is_live_tree = operation.source is None and ckpt.metadata.format is None
    if is_live_tree or is_read_only:
        return next((entry for entry in formats.values() if _holds_any_tree(entry, operation)), None)
    return own


def _format_of_steps(directory: Location, operation: Operation) -> FormatEntry | None:
    """None unless the directory is surely a run."""
    run = Source(Location(directory), None, operation).run()
    if run is None:
        return None
    if run.series is None:
        return run.format
    return run.series.format if run.series.is_named_as_steps else None


def _holds_any_tree(entry: FormatEntry, operation: Operation) -> bool:
    """Only ckport's own formats count, so that installing a plugin does not change what a program writes."""
    if not entry.is_built_in or not entry.writes:
        return False
    return any(each.holds.record for each in sniffing.loadable([entry], operation))


def _undecided(ckpt: Checkpoint, operation: Operation) -> Error:
    writers = [entry for entry in operation.registry.formats.values() if entry.writes]
    suffixes = dict.fromkeys(entry.suffixes[0] for entry in writers if entry.suffixes)
    example = ckpt.metadata.format if ckpt.metadata.format in {entry.name for entry in writers} else "FORMAT"
    return Error(
        "its name does not imply a format",
        remedy=f"Pass {argument('dst_format', example)}, or end the name in {' '.join(suffixes)}.",
    )
