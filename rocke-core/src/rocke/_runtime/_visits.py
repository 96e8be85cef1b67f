"""Puts the threads' records of a debug buffer together, as arrays and as text."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from rocke._debug_sites import Site
from rocke._dtypes import numpy_dtype
from rocke.layout import Layout, Point

Array = NDArray[Any]


@frozen(eq=False)
class Visit:
    """One time that a workgroup got to a site. It has the record of each thread that did."""

    site: Site
    workgroup: int
    records: Array
    threads: int

    def array(self, number: int) -> Array:
        """A field as a tile, or by thread. It is masked if it has an `inside`, or lacks a part."""
        field, data = self.site.fields[number], self._data(number)
        threads = self.records["thread"]
        if field.layout:
            shape, places = tuple(field.layout.shape.values()), _places(field.layout, threads)
            places, first = np.unique(places, return_index=True)
            data = data.reshape(-1)[first]
        else:
            shape, places = (self.threads, *field.shape), threads
        array, missing = np.zeros(shape, data.dtype), np.ones(shape, bool)
        for whole, part in ((array, data), (missing, False)):
            (whole.reshape(-1) if field.layout else whole)[places] = part
        if field.inside is not None:
            missing |= ~self._exists(field.inside, number)
        elif not missing.any():
            return array
        return np.ma.MaskedArray(array, missing, fill_value=np.zeros(1, array.dtype)[0])

    def line(self) -> str:
        """The text of a print."""
        return " ".join(x if isinstance(x, str) else self._text(x) for x in self.site.items)

    def failure(self) -> tuple[str, str]:
        """Where an assertion failed first, and its message there."""
        number, *items = self.site.items
        assert isinstance(number, int)
        at: dict[str, int] = {}
        if layout := self.site.fields[number].layout:
            places = _places(layout, self.records["thread"])
            first = places[(failing := self._data(number))].min()
            row = int(((places == first) & failing).any(axis=1).argmax())
            index = np.unravel_index(first, tuple(layout.shape.values())) if layout.shape else ()
            at = dict(zip(layout.shape, map(int, index), strict=True))
        else:
            row = 0

        def text(number: int) -> str:
            if not (own := self.site.fields[number].layout):
                return str(self._data(number)[row])
            if all(at.get(axis, size) < size for axis, size in own.shape.items()):
                return str(self.array(number)[tuple(at[axis] for axis in own.shape)])
            return self._text(number)

        place = ", ".join(f"{axis}={index}" for axis, index in at.items())
        message = " ".join(item if isinstance(item, str) else text(item) for item in items)
        return f"at {place}" if place else f"thread {self.records['thread'][row]}", message

    def _data(self, number: int) -> Array:
        """A field's elements, with one row for each record."""
        data: Array = self.records[str(number)].copy()
        return data.view(numpy_dtype(self.site.fields[number].dtype))

    def _axes(self, number: int) -> Mapping[str, int]:
        layout = self.site.fields[number].layout
        assert layout
        return layout.shape

    def _exists(self, mask: int, tile: int) -> Array:
        """The mask over the tile's axes. Along any other axis, one true element is enough."""
        theirs, ours = list(self._axes(mask)), self._axes(tile)
        others = tuple(place for place, axis in enumerate(theirs) if axis not in ours)
        common = [axis for axis in theirs if axis in ours]
        exists = np.asarray(np.ma.filled(self.array(mask), True).any(axis=others))
        exists = exists.transpose([common.index(axis) for axis in ours if axis in common])
        return exists.reshape([size if axis in common else 1 for axis, size in ours.items()])

    def _text(self, number: int) -> str:
        if layout := self.site.fields[number].layout:
            axes = ", ".join(f"{axis}: {size}" for axis, size in layout.shape.items())
            array = str(self.array(number))
            return f"({axes}){chr(10) if chr(10) in array else ' '}{array}" if axes else array
        data, bits = self._data(number), self.records[str(number)]
        if (bits == bits[0]).all():
            return str(data[0])
        pairs = zip(self.records["thread"], data, strict=True)
        return "by thread {" + ", ".join(f"{thread}: {value!s}" for thread, value in pairs) + "}"


def visits(sites: Sequence[Site], data: Array, end: int, threads: int) -> list[Visit]:
    """Those of the records that start before `end`, by workgroup and then in program order."""
    sizes, starts = [site.record.itemsize for site in sites], defaultdict(list)
    words, start = memoryview(data.data).cast("i"), 0
    # After a fault, the last records may not have been written.
    while start < end and 0 <= (number := words[start // 4]) < len(sites):
        starts[number].append(start)
        start += sizes[number]

    found = []
    for number, places in starts.items():
        site = sites[number]
        rows = np.lib.stride_tricks.sliding_window_view(data, sizes[number])[places]
        records = rows.view(site.record)[:, 0]
        records = records[(records["thread"] >= 0) & (records["thread"] < threads)]
        keys = np.column_stack([records["workgroup"], records["iterations"]])
        order = np.lexsort([records["thread"], *keys.T[::-1]])
        records, keys = records[order], keys[order]
        edges = [0, *np.flatnonzero((keys[1:] != keys[:-1]).any(axis=1)) + 1, len(keys)]
        for first, last in itertools.pairwise(edges if len(keys) else ()):
            workgroup, *iterations = keys[first].tolist()
            path = itertools.chain(*zip(site.loops, iterations, strict=True))
            visit = Visit(site, workgroup, records[first:last], threads)
            found.append(((workgroup, *path, number), visit))
    return [visit for _, visit in sorted(found, key=lambda pair: pair[0])]


def _places(layout: Layout, threads: Array) -> Array:
    """For each of these threads and each of its registers, the element's place in the flat tile."""
    table = _table(layout)
    places: Array = table[threads % len(table)]
    return places


@functools.lru_cache(maxsize=64)
def _table(layout: Layout) -> Array:
    origins = [Point()]
    for basis in layout.lane + layout.wave:
        origins += [origin ^ basis for origin in origins]
    places = np.zeros((len(origins), len(layout.elements)), np.int64)
    for axis, size in layout.shape.items():
        own, first = ([point[axis] for point in points] for points in (origins, layout.elements))
        places = places * size + np.bitwise_xor.outer(own, first)
    return places
