"""Having a format read the one checkpoint at a place, on top of the formats that it refines."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from ..._contract.bound import BoundFormat
from ..._io.location import Location
from ..._ir.checkpoint import Checkpoint
from ..._ir.errors import Damaged, Error, explaining
from ..._ir.notes import argument
from .. import record
from ..inputs import Opened
from ..operation import Operation
from . import completeness, diagnosing, sniffing

_FOR_THE_BASE = ("record", "nested", "names")  # the options that a refined format gets too


def read_detected(place: Location, options: Mapping[str, Any], operation: Operation) -> Opened:
    """Read in the format that claims the place, and then in each that refines what has been read."""
    found = sniffing.identify(place, operation)
    if found is None:
        raise diagnosing.unknown(place, operation)
    entry, plain = found
    opened = _parse(Location(plain), operation.bind(entry, options), None)
    while better := sniffing.refinement(opened.format.entry, opened.location, opened.checkpoint, operation):
        opened = _parse(opened.location, operation.bind(better, options), opened.checkpoint)
    return opened


def read(place: Location, wanted: BoundFormat, operation: Operation) -> Opened:
    """Read in a given format."""
    entry = wanted.entry
    if entry.refines is not None:
        shared = {name: wanted.options[name] for name in _FOR_THE_BASE if name in wanted.options}
        base = read(place, operation.bind(operation.registry.formats[entry.refines], shared), operation)
        return _parse(base.location, wanted, base.checkpoint)
    while not sniffing.claims(entry, place, operation) and place.decompressed is not place:
        place = place.decompressed
    if place.is_file() and not place.head:
        raise diagnosing.unknown(place, operation)
    try:
        return _parse(Location(place), wanted, None)
    except Damaged as error:
        if sniffing.claims(entry, place, operation):
            raise
        if other := sniffing.identify(place, operation):
            raise Error(f"it is {other[0]}, not {entry}", remedy=f"Leave out {argument('src_format')}.") from error
        raise diagnosing.unknown(place, operation) from error


def as_stored(format: BoundFormat) -> BoundFormat:
    """A reader that neither applies the structure record nor drops it, for verification."""
    return dataclasses.replace(format, options={**format.options, "record": None})


def _parse(place: Location, reader: BoundFormat, base: Checkpoint | None) -> Opened:
    with explaining("read", place, plugin=str(reader)):
        reader.entry.require()
        try:
            ckpt = reader.read(place, base)
        except Exception as error:
            if stand_in := diagnosing.stand_in_among(place):
                raise stand_in from error
            raise
        place.view.seal()
        if base is None:
            completeness.note_unread_ends(place, ckpt)
        elif ckpt.metadata.partial is None:
            ckpt = ckpt.with_metadata(partial=base.metadata.partial)
        if ckpt.metadata.record is not None and (use := reader.options.get("record", True)) is not None:
            ckpt = record.restore(ckpt, str(place)) if use else ckpt.with_metadata(record=None)
        return Opened(ckpt.with_metadata(source=place, format=reader.entry.name), reader, place)
