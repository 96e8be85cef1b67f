"""A view whose tiles are scattered over pages, and can still be reached through windows.

If each lane looked its own page up, every load would wait for that look-up and, as loads return in
order, for all the loads before it. Where a wave's access lies in one page, the wave finds it once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NoReturn

from attrs import evolve, fields, frozen

from rocke.lang import Value
from rocke.lang._tracer import fail
from rocke.layout import Layout
from rocke.tile._view import Size, TensorView, narrow

Find = Callable[[Sequence[Value]], Sequence[TensorView]]


@frozen(eq=False, kw_only=True)
class PagedView(TensorView):
    """Along `axis`, each aligned run of `rows` is a near view. An origin keeps that promise.

    Attributes:
        rows: A power of two.
        find: From the starts of runs, which a wave agrees on, to views that begin there. They have
            this view's strides, and only their base and whether they are enabled count.
        absent: So many of the first elements along `axis` are out of range too.
    """

    axis: str
    rows: int
    find: Find
    absent: Value

    @classmethod
    def of(cls, view: TensorView, axis: str, rows: int, find: Find, absent: Value) -> PagedView:
        """`view` reaches the same elements one by one, and serves the layouts that do not fit."""
        own = {field.name.lstrip("_"): getattr(view, field.name) for field in fields(TensorView)}
        return cls(**own, axis=axis, rows=rows, find=find, absent=absent)

    def suits(self, layout: Layout) -> bool:
        """Whether the lanes of a wave stay within one run."""
        return self.fastest != self.axis and all(b[self.axis] < self.rows for b in layout.lane)

    def at(self, **origin: Size) -> TensorView:
        moved = TensorView.at(self, **origin)
        assert isinstance(moved, PagedView)
        along = narrow(origin.pop(self.axis, 0))

        def find(starts: Sequence[Value]) -> list[TensorView]:
            return [run.at(**origin) for run in self.find([start + along for start in starts])]

        return evolve(moved, find=find, absent=self.absent - along)

    def _refuse(self, *arguments: object, **keywords: object) -> NoReturn:
        fail("a paged view keeps its axes; transform the view that it is made of")

    select = _under = _refuse
