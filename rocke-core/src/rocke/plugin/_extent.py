"""Where a problem's arrays lie, and which are written, as data.

A bundle carries this, so that a caller in C, who passes bare addresses, is refused an overlap too.
"""

from __future__ import annotations

from collections.abc import Sequence

from attrs import field, frozen

from rocke.expr import Term


@frozen(eq=False)
class Axis:
    """One axis of an array. The stride counts elements.

    Attributes:
        is_bound: The size is only an upper bound, so just the first element is known to be there.
            `field("stated.NAME")` is whether the caller set the input NAME. C lowers the input
            that makes this false until the array fits its allocation, and asks for it if the array
            could overlap another there.
    """

    size: Term
    stride: Term = 1
    is_bound: Term = field(default=False, kw_only=True)


@frozen(kw_only=True, eq=False)
class Extent:
    """The elements of one array, from its address on. Its terms read the request's facts.

    Attributes:
        itemsize: The bytes in an element.
        is_written: Then it may share no byte with another array, with the workspace or with itself.
        in_place: The arrays that a written one may be all the same, if they have its address, its
            `itemsize` and its axes.
    """

    itemsize: Term
    axes: Sequence[Axis] = ()
    is_written: Term = False
    in_place: tuple[str, ...] = ()
