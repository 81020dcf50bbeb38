"""The files of one Trax checkpoint: the pickle, and from 1.3.7 those that hold its weights and slots.

An integer in place of `flat_weights` is the number of shards in 1.3.7, and later the gzip level of the sidecars. A
sidecar is many .npy records in one gzip stream. bfloat16 is stored as uint16; 1.3.7 pairs it with the word "bfloat16".
"""

import re
from collections.abc import Iterator
from typing import Any

from ckport import Checkpoint, Damaged, Error, Location, Node, Registry, Tensor, argument, quote_path

from ...messages import within
from ...trax_state import Layout
from ..npy import Header, holds_dtype, write_npy
from ..pickle import Pickler, Protocol, read_pickle
from .layouts import PAIRS, SIDECARS

_WEIGHTS, _SLOTS = "flat_weights", "slots_per_task"
_GZIP_LEVEL = 2


def stem_of(name: str) -> str:
    return re.sub(r"(\.pkl)?(\.gz)?$", "", name)


def side_files(main: Location, names: list[str]) -> list[Location]:
    stem, own = stem_of(main.name), rf"{re.escape(main.name)}\.shard\d+"
    gzipped = f"{stem}.pkl.gz"
    if main.name == gzipped or gzipped not in names:  # an older model.pkl may lie beside the sidecars' owner
        own += rf"|{re.escape(stem)}\.(weights|opt_slots\d+)\.npy\.gz"
    return [main.parent / name for name in names if re.fullmatch(own, name)]


def gather(main: Location, base: Checkpoint, registry: Registry, slots: bool) -> tuple[Checkpoint, Layout]:
    """A flat checkpoint with its side files read in and bfloat16 restored."""
    root, stem, layout = base.to_nodes(), stem_of(main.name), "flat"
    stamp, count = root.get("version_timestamp"), root[_WEIGHTS]
    if type(count) is int and count < 0:
        raise Damaged(f"its {_WEIGHTS} is {count}, which is neither a number of shards nor a gzip level")
    if type(count) is int and stamp == PAIRS:
        shards = (_read_shard(main.parent / f"{main.name}.shard{index}", registry) for index in range(count))
        root[_WEIGHTS], layout = [each for shard in shards for each in shard.values()], "shards"
    elif type(count) is int:
        root[_WEIGHTS], layout = list(_read_sidecar(main.parent / f"{stem}.weights.npy.gz")), "sidecars"
    if not slots:
        root.pop(_SLOTS, None)
    elif type(root.get(_SLOTS)) is int:
        sidecar = re.compile(rf"{re.escape(stem)}\.opt_slots\d+\.npy\.gz")
        tasks = len(list(filter(sidecar.fullmatch, main.parent.names())))
        if not tasks:
            raise Damaged(
                f"{stem}.opt_slots0.npy.gz is missing",
                remedy=f"For the weights alone, pass {argument('src_format', 'trax slots=false')}.",
            )
        root[_SLOTS] = [list(_read_sidecar(main.parent / f"{stem}.opt_slots{task}.npy.gz")) for task in range(tasks)]
    for key in root.keys() & {_WEIGHTS, _SLOTS}:
        root[key] = _from_bits(root[key], stamp)
    return Checkpoint.from_tree(root, metadata=base.metadata), layout  # type: ignore[return-value]


def _read_shard(file: Location, registry: Registry) -> Node:
    with within(f"in {file}"):
        shard = read_pickle(file.decompressed.data(), registry).to_nodes()
    if not isinstance(shard, Node) or not shard.kind.is_sequence:
        raise Damaged(f"{file} is not a list of weights")
    return shard


def _read_sidecar(file: Location) -> Iterator[Tensor]:
    rest = file.decompressed.data()
    if file.decompressed is file:
        raise Damaged(f"{file} is not a gzip file")
    while rest.size:
        with within(f"in {file}"):
            header = Header.of(rest)
            if header.element is None:
                raise Damaged("an array holds objects, where Trax writes only numbers")
            yield header.value(rest.slice(len(header.text), header.end))
        rest = rest.slice(header.end)


def _from_bits(value: Any, stamp: object) -> Any:
    match value:
        case Tensor(dtype="uint16") if stamp == SIDECARS:
            return value.view("bfloat16")
        case {0: Tensor(dtype="uint16") as bits, 1: "bfloat16"} if len(value) == 2:
            return bits.view("bfloat16")
        case Node():
            return Node(value.kind, {key: _from_bits(child, stamp) for key, child in value.items()})
        case list():
            return [_from_bits(child, stamp) for child in value]
    return value


def refuse_unwritable(ckpt: Checkpoint, layout: Layout | None) -> None:
    for path, leaf in ckpt.items():
        if path[:1] in ((_WEIGHTS,), (_SLOTS,)) and isinstance(leaf, Tensor):
            misread = leaf.dtype == "uint16" and ckpt.get(("version_timestamp",)) == SIDECARS
            if misread or (layout == "sidecars" and leaf.dtype != "bfloat16" and not holds_dtype(leaf.dtype)):
                raise Error(
                    f"{quote_path(path)} is {leaf.dtype}, which Trax would not give back", remedy="Cast it first."
                )


def scatter(ckpt: Checkpoint, main: Location, protocol: Protocol, *, replace: bool) -> None:
    """Write a checkpoint as `prepare` left it, in the layout that its metadata names. `main` is written last."""
    layout, stem, root = ckpt.metadata.layout, stem_of(main.name), ckpt.to_nodes()

    def write(tree: Any, file: Location, compress: bool) -> None:
        with file.create(compress="gz" if compress else None, replace=replace) as out:
            Pickler(out, protocol).dump(Checkpoint.from_tree(tree))

    def write_sidecar(tensors: Node, name: str) -> int:
        with (main.parent / f"{stem}.{name}.npy.gz").create(compress="gz", replace=replace) as out:
            for tensor in tensors.values():
                if not isinstance(tensor, Tensor):
                    raise Error(
                        f"a sidecar holds only arrays, and the {name} include {tensor!r}", remedy="Pass layout=flat."
                    )
                write_npy(tensor, out)
        return _GZIP_LEVEL

    if isinstance(root, Node):
        stamp = root.get("version_timestamp")
        encoded = {_WEIGHTS} if stamp == PAIRS else {_WEIGHTS, _SLOTS}  # 1.3.7 takes its slots as they are
        for key in root.keys() & encoded:
            root[key] = _to_bits(root[key], stamp)
    if layout == "shards":
        write(root[_WEIGHTS], main.parent / f"{main.name}.shard0", compress=False)
        root[_WEIGHTS] = 1
    elif layout == "sidecars":
        for task, slots in root[_SLOTS].items():
            write_sidecar(slots, f"opt_slots{task}")
        root[_WEIGHTS] = root[_SLOTS] = write_sidecar(root[_WEIGHTS], "weights")
    write(root, main, compress=main.name.lower().endswith(".gz"))


def _to_bits(value: Any, stamp: object) -> Any:
    if isinstance(value, Node):
        return Node(value.kind, {key: _to_bits(child, stamp) for key, child in value.items()})
    if not isinstance(value, Tensor) or value.dtype != "bfloat16" or stamp not in (PAIRS, SIDECARS):
        return value
    bits = value.view("uint16")
    return (bits, "bfloat16") if stamp == PAIRS else bits
