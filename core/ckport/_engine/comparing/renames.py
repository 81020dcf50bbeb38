"""Finding the same bits under another name."""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping

from ..._io.scheduler import Scheduler
from ..._ir.checkpoint import Checkpoint
from ..._ir.data import Cursor
from ..._ir.paths import Path
from ..._ir.tensor import Tensor
from .measuring import measure, sha256

Marks = dict[Path, Hashable]


def find(
    a: Checkpoint,
    b: Checkpoint,
    removed: list[Path],
    added: list[Path],
    changed: Mapping[Path, Path],
    scheduler: Scheduler,
) -> tuple[dict[Path, Path], dict[Path, Path]]:
    """The removed path that each added one was, and the path of `a` whose bits each changed one of `b` has."""
    old: Marks = {path: str(a[path]) for path in (*removed, *changed) if path in a.tensors}
    new: Marks = {path: str(b[path]) for path in (*added, *changed.values()) if path in b.tensors}
    for mark in (_start, sha256):  # the first bytes rule out nearly all, so that little is read twice
        common = set(old.values()) & set(new.values())
        old, new = _refined(a, old, common, mark, scheduler), _refined(b, new, common, mark, scheduler)
    renamed: dict[Path, Path] = {}
    # Many tensors may be equal, such as biases of zero. Those with like names pair first.
    for likeness in (_words, lambda path: re.findall(r"\d+", _words(path)), lambda path: ""):
        taken = set(renamed.values())
        waiting: defaultdict[Hashable, deque[Path]] = defaultdict(deque)
        for path in (path for path in removed if path in old and path not in taken):
            waiting[old[path], str(likeness(path))].append(path)
        for path in (path for path in added if path in new and path not in renamed):
            if twins := waiting[new[path], str(likeness(path))]:
                renamed[path] = twins.popleft()
    holders = {mark: path for path, mark in old.items()}
    moved = {path: holders[new[path]] for path in changed.values() if new.get(path) in holders}
    return {path: renamed[path] for path in added if path in renamed}, moved


def _refined(
    ckpt: Checkpoint, marks: Marks, common: set[Hashable], mark: Callable[[Tensor], Hashable], scheduler: Scheduler
) -> Marks:
    tensors = {path: ckpt.tensors[path] for path in marks if marks[path] in common}
    found = measure(tensors.values(), mark, scheduler)
    return {path: (marks[path], found[tensor]) for path, tensor in tensors.items()}


def _start(tensor: Tensor) -> int:
    return hash(bytes(Cursor(tensor.data.chunks()).take(min(tensor.nbytes, 4096))))


def _words(path: Iterable[object]) -> str:
    return " ".join(re.findall(r"[^\W_]+", " ".join(map(str, path))))
