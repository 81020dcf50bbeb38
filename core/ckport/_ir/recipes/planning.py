"""All the reading of one operation. Tensors that have a block in common learn of each other here."""

from __future__ import annotations

from collections.abc import Sequence

from ..data import CHUNK, Access, Data, Range, Slice
from ..errors import Error
from .blocks import Block
from .pieces import Box, Piece, Shape
from .tiles import Tiled

TILE = 1 << 25


class Plan:
    """The reading of some tensors. Pass each to `planned` before any is read, and call `finish` at the end."""

    def __init__(self, tile: int = TILE) -> None:
        self.tile = max(tile, CHUNK)
        self._planned: dict[Data, Data] = {}
        self._blocks: dict[Data, dict[int, Block]] = {}  # by the width of their elements
        self._slices: dict[Data, list[Slice]] = {}
        self._unverified: dict[Data, object] = {}
        self.tensor: object = None  # the one that is being planned, which an error is then blamed on

    @property
    def has_tiles(self) -> bool:
        return bool(self._blocks)

    def planned(self, data: Data, tile: int) -> Data:
        if type(data) is Range:
            return data
        if data in self._planned:
            return self._planned[data]
        if (found := data.planned(self, tile)) is not data:
            self._planned[data] = found
        return found

    def sliced(self, whole: Data, offset: int, size: int, tile: int) -> Data:
        part = Slice(self.planned(whole, min(tile, size)), offset, size, verifies=False)
        self._unverified.setdefault(part.whole, self.tensor)  # by the end, other slices may have read the rest
        self._slices.setdefault(whole, []).append(part)
        if whole in self._blocks:
            self._adopt_slices(whole)
        return part

    def finish(self) -> None:
        """Check the checksums of the blocks of which only parts were wanted."""
        while self._unverified:
            data, tensor = self._unverified.popitem()
            try:
                data.verify()
            except Error as error:
                error.tensor = tensor
                raise

    def tiled(self, shape: Shape, width: int, pieces: Sequence[Piece], tile: int) -> Data:
        placed = [(piece, self._block(piece.block, width)) for piece in pieces]
        return Tiled(shape, width, placed, max(tile, CHUNK))

    def _block(self, data: Data, width: int) -> Block:
        blocks = self._blocks.setdefault(data, {})
        if width not in blocks:
            # A block that is itself put together gets small tiles, since any part of it may be asked for.
            blocks[width] = Block(self.planned(data, CHUNK), width, self.tile // 3)
            self._unverified.setdefault(blocks[width].data, self.tensor)
            self._adopt_slices(data)
        return blocks[width]

    def _adopt_slices(self, whole: Data) -> None:
        """A block that can only be read whole is read once for its pieces, so its plain slices become pieces too."""
        width, block = next(iter(self._blocks[whole].items()))
        for part in self._slices.pop(whole, ()):
            if block.access >= Access.CHECKED and part.offset % width == part.size % width == 0:
                shape = (part.size // width,)
                piece = Piece.of(whole, Box((0,), shape), width, part.offset)
                part.whole, part.offset = self.tiled(shape, width, [piece], CHUNK), 0
