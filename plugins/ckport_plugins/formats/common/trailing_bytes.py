"""Telling the user of what a source holds beyond the tree that was read from it."""

from ckport import Checkpoint, Data, note

_PADDING, _LONGEST_PADDING = b"\0\t\n\r ", 1 << 16


def is_padding(data: Data) -> bool:
    return data.size <= _LONGEST_PADDING and not data.read().strip(_PADDING)


def note_tail(tail: Data, first: str) -> None:
    """Report the bytes that follow what was read. `first` says what that was, as in "the first pickle"."""
    if tail.size:
        note(_unread(tail, first), loss=True)


def with_tail(ckpt: Checkpoint, file: Data, tail: Data, first: str) -> Checkpoint:
    """`ckpt`, which the start of `file` gave. It is only a piece if the weights are likely to be in the `tail`."""
    is_lesser_part = not ckpt.tensors or tail.size > file.size - tail.size
    if is_lesser_part and not is_padding(tail) and ckpt.metadata.partial is None:
        return ckpt.with_metadata(partial=_unread(tail, first))
    note_tail(tail, first)
    return ckpt


def _unread(tail: Data, first: str) -> str:
    return f"{tail.size:,} bytes after the end of {first} were not read."
