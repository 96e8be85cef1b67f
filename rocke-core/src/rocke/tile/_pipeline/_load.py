"""What a kernel loads and how deep, and the route that those tiles take to the math."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args

from attrs import field, frozen

from rocke._errors import SpecError, choices
from rocke.ir import Scalar
from rocke.lang import afresh, current_target
from rocke.layout import Layout, span
from rocke.target import Target
from rocke.tile._addressing import MAX_ACCESS_BYTES
from rocke.tile._banks import dense, padded, panel_box, panels, swizzled
from rocke.tile._global import in_vectors, is_piecemeal, load_tile
from rocke.tile._paged import PagedView
from rocke.tile._shared import Pending, Slot, copy_atom
from rocke.tile._tile import Tile
from rocke.tile._view import TensorView

Banks = Literal["swizzled", "padded", "plain"]
RouteName = Literal["registers", "staged", "direct", "tma"]

_WORD_BYTES = 4


@frozen(eq=False)
class Load:
    """The tiles of one tensor that a pipeline brings. Raises `SpecError` if `target` cannot.

    Attributes:
        fastest, width, near: Those of the views. By default the last axis is the fastest.
        mapped: Whether the views have a tensor map.
        reader: The layout in which threads read a tile, or None if a matrix instruction reads it
            from shared memory.
        stages: How many tiles its buffers hold.
        route: `registers` loads straight into the reader's registers. The others lead to shared
            memory: `staged` through registers, `direct` by asynchronous copies, and `tma` by a
            producer. By default it is the fastest that the target, the views and the tile allow.
        prefetch: Whether later steps are loaded while this one is computed. A staged load then
            keeps one more tile on its way, in registers.
        ahead: How many tiles are in the buffers, or on their way there, between two steps. By
            default that is as many as the stages leave room for.
        lean: No staged tile, and no address of one, stays in registers during the math.
        slices: A step has this many tiles, side by side along `fastest`. Each takes a stage.
        late: A tile is needed only after the next step's other tiles, so a producer sends it then.
        parts: TMA brings the rows in so many equal parts, such as the pages of a cache. Each lane
            of the view's origin then stands for one part.
        multicast: The ranks of a cluster, in groups of one size whose workgroups load the same
            tiles in the same steps, such as `[(0, 1), (2, 3)]`. By TMA, each fetches a share of the
            rows for its whole group. On the other routes each loads its own.
        overlay: Loads of different overlays are never open at once, and share their memory.
        also: More layouts in which threads read a tile. The swizzle serves them too.
        banks: What is done about bank conflicts.
        layout: With no `reader`, how the instruction wants a tile, if not as `panels` along
            `fastest`. Staging reorders the tile; for TMA, the tensor must be in that order.
    """

    target: Target = field(repr=False)
    shape: Mapping[str, int]
    dtype: Scalar
    reader: Layout | None = None
    fastest: str = field(default="", kw_only=True)
    width: int = field(default=1, kw_only=True)
    near: bool = field(default=False, kw_only=True)
    mapped: bool = field(default=False, kw_only=True)
    stages: int = field(default=2, kw_only=True)
    route: RouteName | None = field(default=None, kw_only=True)
    prefetch: bool = field(default=True, kw_only=True)
    ahead: int | None = field(default=None, kw_only=True)
    lean: bool = field(default=False, kw_only=True)
    slices: int = field(default=1, kw_only=True)
    late: bool = field(default=False, kw_only=True)
    parts: int = field(default=1, kw_only=True)
    multicast: Sequence[Sequence[int]] = field(default=(), kw_only=True)
    overlay: int = field(default=0, kw_only=True)
    also: Sequence[Layout] = field(default=(), kw_only=True)
    banks: Banks = field(default="swizzled", kw_only=True)
    layout: Layout | None = field(default=None, kw_only=True)

    @classmethod
    def of(
        cls, view: TensorView, shape: Mapping[str, int], reader: Layout | None = None, **given: Any
    ) -> Load:
        """The load of views like this one, in a kernel that is being built."""
        near = view.near and not isinstance(view, PagedView)
        promises = {"fastest": view.fastest, "width": view.width, "near": near}
        options = {**promises, "mapped": view.mapped is not None, **given}
        return cls(current_target(), shape, view.dtype, reader, **options)

    def __attrs_post_init__(self) -> None:
        object.__setattr__(self, "fastest", self.fastest or ["", *self.shape][-1])
        if self.shape and self.fastest not in self.shape:
            raise SpecError(f"the tile has no axis {self.fastest!r}; it has {list(self.shape)}")
        ranks = sorted(rank for group in self.multicast for rank in group)
        if ranks != list(range(len(ranks))) or {*map(len, self.multicast)} - {self.sharers or 1}:
            raise SpecError(
                f"a multicast has each rank once, in equal groups; not {self.multicast}"
            )
        object.__setattr__(self, "route", self.route or self._best_route())
        if self.route not in (known := get_args(RouteName)):
            raise SpecError(f"no route {self.route!r}; {choices(self.route, known)}")
        if min(self.stages, self.slices, self.parts) < 1:
            raise SpecError("a load has at least one stage, one slice and one part")
        if not 0 <= self.depth <= self.stages:
            raise SpecError(f"{self.ahead} tiles cannot be ahead in {self.stages} stages")
        if self.route == "registers" and not self.reader:
            raise SpecError("a tile that goes straight to registers needs a reader")
        if self.route == "direct" and not self._copy_bytes:
            raise SpecError(
                f"{self.target.name} cannot copy {self._vector_bytes} bytes directly; "
                "turn `direct` off"
            )
        if self.route == "tma" and (obstacle := self._obstacle_to_tma):
            raise SpecError(obstacle)
        is_multicast = self.route == "tma" and self.sharers > 1
        if is_multicast and (self.parts > 1 or not self._has_whole_boxes(self.sharers)):
            raise SpecError(f"{self.sharers} workgroups cannot share this tile in whole boxes")
        is_reordered = self.layout and (self._order, self.layout) != (
            self.fastest,
            self._unswizzled,
        )
        if self.layout and (self.reader or (self.route == "direct" and is_reordered)):
            raise SpecError("a layout of its own is for a staged tile that has no reader")

    @property
    def tile_bytes(self) -> int:
        """The shared memory that one stage takes."""
        return 0 if self.route == "registers" else self._unswizzled.size * self.dtype.bytes

    @property
    def sharers(self) -> int:
        """How many workgroups load each tile together."""
        return len(self.multicast[0]) if self.multicast else 1

    @property
    def box(self) -> dict[str, int]:
        """What one TMA copy moves, the fastest axis first."""
        assert self.target.tensor_copy
        box = panel_box(self.shape, self.fastest, self.dtype, self.target.tensor_copy)
        (other,) = self.shape.keys() - {self.fastest}
        return box | {other: math.gcd(box[other], self.shape[other] // self.parts // self.sharers)}

    @property
    def depth(self) -> int:
        """`ahead`, or its default. A sole stage is refilled as soon as it has been read."""
        if self.ahead is not None or not self.prefetch:
            return self.ahead or 0
        is_read_whole = self.route != "staged" and self.reader is not None and not self.also
        return max(self.stages - 1, int(is_read_whole))

    @property
    def keeps_staged(self) -> bool:
        """Whether one more tile is on its way in registers."""
        return self.route == "staged" and self.prefetch and not self.lean

    @property
    def staged_accesses(self) -> int:
        """How many accesses each thread makes to stage a tile. It needs a kernel's threads."""
        return max(len(self._staged.elements) * self.dtype.bytes // self._vector_bytes, 1)

    @property
    def is_piecemeal(self) -> bool:
        """Whether a tile is staged in so many parts that their addresses are best not kept."""
        return self.route == "staged" and is_piecemeal(self.staged_accesses, self._vector_bytes)

    def stage(self, view: TensorView) -> Tile:
        """Loads a tile into registers, which is the first half of the staged route."""
        with afresh() if self.is_piecemeal else contextlib.nullcontext():
            return load_tile(view, self._staged)

    def fill(self, slot: Slot, staged: Tile) -> Pending:
        """Writes a staged tile to shared memory, which is the second half."""
        return slot.fill(staged, self.in_shared_memory, for_atoms=not self.reader)

    def fetch(self, slot: Slot, view: TensorView) -> Pending:
        """Starts one tile on its way into a slot, with no pipeline."""
        if self.route == "direct":
            return slot.copy(view, self.in_shared_memory, for_atoms=not self.reader)
        return self.fill(slot, self.stage(view))

    @functools.cached_property
    def in_shared_memory(self) -> Layout:
        """How a tile lies there."""
        if not self.reader or self.banks != "swizzled" or self.route == "tma":
            return self.layout or self._unswizzled
        reads, writes = [self.reader, *self.also], [] if self.route == "direct" else [self._staged]
        return swizzled(
            self.shape, self._order, self.dtype, self.target, reads=reads, writes=writes
        )

    def _best_route(self) -> RouteName:
        if self.reader:
            threads = self.target.wave_size << len(self.reader.wave)
            if math.prod(self.shape.values()) * self.dtype.bytes < threads * _WORD_BYTES:
                return "registers"  # Some threads would have nothing to move.
        if self.mapped and not self.layout and not self._obstacle_to_tma:
            return "tma"
        # Staging can transpose a tile, and can move wider vectors than some targets' copies.
        atoms = (atom for atom in self.target.transpose_atoms if atom.bits == self.dtype.bits)
        keeps_order = not self.layout and (self._read_along == self.fastest or any(atoms))
        is_wide = self._copy_bytes == self._vector_bytes
        return "direct" if self.near and keeps_order and is_wide else "staged"

    @property
    def _vector_bytes(self) -> int:
        return min(self.width * self.dtype.bytes, MAX_ACCESS_BYTES)

    @property
    def _copy_bytes(self) -> int:
        """What a lane moves in one direct copy, or 0 if there is none. It stays within a row."""
        plain, size = dense(self.shape, self.fastest), self.dtype.bytes
        atom = copy_atom(self.target, self._vector_bytes, plain.block_size * size)
        return atom.bytes if atom and atom.bytes <= span(self.shape[self.fastest]) * size else 0

    @property
    def _obstacle_to_tma(self) -> str | None:
        if not (tma := self.target.tensor_copy):
            return f"{self.target.name} has no TMA"
        if len(self.shape) != 2 or self.banks != "swizzled":
            return "TMA brings swizzled tiles of two axes"
        if self._vector_bytes < tma.alignment:
            return f"TMA needs rows that are aligned to {tma.alignment} bytes"
        try:
            panels(self.shape, self.fastest, self.dtype, tma)
        except SpecError as error:
            return str(error)
        if not self._has_whole_boxes(self.parts):
            return f"{self.parts} parts cannot fill {self._rows} rows in whole boxes"
        return None

    @property
    def _rows(self) -> int:
        return math.prod(size for axis, size in self.shape.items() if axis != self.fastest)

    def _has_whole_boxes(self, parts: int) -> bool:
        tma, (each, rest) = self.target.tensor_copy, divmod(self._rows, parts)
        return tma is not None and not rest and span(each) * tma.row_bytes >= tma.period

    @property
    def _read_along(self) -> str:
        """The axis along which the math reads its vectors."""
        reads = self.layout.offset if self.layout else self.reader.register if self.reader else ()
        return next((axis for basis in reads[:1] for axis in basis), self.fastest)

    @property
    def _order(self) -> str:
        """The fastest axis in shared memory. A copy keeps the tensor's, and staging transposes."""
        return self._read_along if self.route == "staged" or self.layout else self.fastest

    @functools.cached_property
    def _unswizzled(self) -> Layout:
        target, tma = self.target, self.target.tensor_copy
        if not self.reader or self.route == "tma":
            if not tma or self.banks != "swizzled":
                raise SpecError(f"the matrix instruction cannot read a {self.banks} tile")
            return panels(self.shape, self._order, self.dtype, tma)
        plain = dense(self.shape, self._order)
        if self.banks != "padded" or self.route == "registers":
            return plain
        # What a wave copies directly lands in one piece.
        piece = self._copy_bytes * target.wave_size // self.dtype.bytes * (self.route == "direct")
        interval = max(piece, span(self.shape[self._order]))
        return padded(plain, interval, self.dtype, target, self.reader)

    @functools.cached_property
    def _staged(self) -> Layout:
        held = in_vectors(self.shape, self.dtype, self.fastest, self.width, then=self._order)
        if not self.layout or self._order == self.fastest:
            return held
        # A thread takes those rows that are to be neighbours.
        own = dict(zip(self._unswizzled.offset, self.layout.offset, strict=True))
        dimensions = (held.register, held.lane, held.wave)
        register, lane, wave = ([own.get(basis, basis) for basis in x] for x in dimensions)
        return Layout(self.shape, register, lane, wave)
