"""The way that a tensor's tiles take from global memory to the math."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Literal

from rocke._errors import SpecError
from rocke.ir import Scalar
from rocke.layout import Layout, span
from rocke.target import Target
from rocke.tile._banks import dense, padded, panels, swizzled
from rocke.tile._global import in_vectors, load_tile
from rocke.tile._shared import Pending, Slot, copy_atom
from rocke.tile._tile import Tile
from rocke.tile._view import TensorView

Banks = Literal["swizzled", "padded", "plain"]


class Route:
    """How tiles get into shared memory, and how they lie there. Raises `SpecError` if they cannot.

    Args:
        fastest, width: Those of the views.
        reader: The layout in which threads read a tile, or None if a matrix instruction does.
        also: More layouts in which threads read it. The swizzle serves them too.
        direct: Tiles are copied straight to shared memory, not staged in registers.
        banks: What is done about bank conflicts.
        layout: With no `reader`, how the instruction wants the tile, if not as `panels` along
            `fastest`. Only a staged tile can be transposed, or have its terms reordered.
    """

    def __init__(
        self,
        target: Target,
        shape: Mapping[str, int],
        dtype: Scalar,
        *,
        fastest: str,
        width: int,
        reader: Layout | None,
        direct: bool,
        banks: Banks = "swizzled",
        layout: Layout | None = None,
        also: Sequence[Layout] = (),
    ) -> None:
        self.shape, self.dtype, self.reader, self.direct = shape, dtype, reader, direct
        self._target, self._fastest, self._width, self._banks = target, fastest, width, banks
        # A direct copy keeps the tensor's order. Staging transposes to the order of the reads.
        reads = reader.register[:1] if reader and not direct else ()
        reads = layout.offset[:1] if layout else reads
        self._order = next((axis for basis in reads for axis in basis), fastest)
        self._unswizzled = self._lay_out()
        if layout and (reader or (direct and (self._order, layout) != (fastest, self._unswizzled))):
            raise SpecError("a layout of its own is for a staged tile that has no reader")
        self._wanted, self._also = layout, also

    def _lay_out(self) -> Layout:
        target, size = self._target, self.dtype.bytes
        plain = dense(self.shape, self._order)
        atom = copy_atom(target, self._width * size, plain.block_size * size)
        if self.direct and not atom:
            raise SpecError(
                f"{target.name} cannot copy {self._width * size} bytes directly; turn `direct` off"
            )
        if not self.reader:
            if not target.tensor_copy or self._banks != "swizzled":
                raise SpecError(f"the matrix instruction cannot read a {self._banks} tile")
            return panels(self.shape, self._order, self.dtype, target.tensor_copy)
        if self._banks != "padded":
            return plain
        # What a wave copies directly lands in one piece.
        piece = atom.bytes * target.wave_size // size if atom and self.direct else 1
        interval = max(piece, span(self.shape[self._order]))
        return padded(plain, interval, self.dtype, target, self.reader)

    @property
    def tile_bytes(self) -> int:
        return self._unswizzled.size * self.dtype.bytes

    @functools.cached_property
    def _staged(self) -> Layout:
        held = in_vectors(self.shape, self.dtype, self._fastest, self._width, then=self._order)
        if not self._wanted or self._order == self._fastest:
            return held
        # A thread takes those rows that are to be neighbours.
        own = dict(zip(self._unswizzled.offset, self._wanted.offset, strict=True))
        dimensions = (held.register, held.lane, held.wave)
        register, lane, wave = ([own.get(basis, basis) for basis in x] for x in dimensions)
        return Layout(self.shape, register, lane, wave)

    @functools.cached_property
    def _shared(self) -> Layout:
        if not self.reader or self._banks != "swizzled":
            return self._wanted or self._unswizzled
        reads, writes = [self.reader, *self._also], [] if self.direct else [self._staged]
        return swizzled(
            self.shape, self._order, self.dtype, self._target, reads=reads, writes=writes
        )

    def load(self, view: TensorView) -> Tile:
        """The first half of a staged fetch."""
        return load_tile(view, self._staged)

    def fill(self, slot: Slot, staged: Tile) -> Pending:
        """The second half."""
        return slot.fill(staged, self._shared, for_atoms=not self.reader)

    def fetch(self, slot: Slot, view: TensorView) -> Pending:
        if self.direct:
            return slot.copy(view, self._shared, for_atoms=not self.reader)
        return self.fill(slot, self.load(view))
