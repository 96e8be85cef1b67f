"""A view's promise that constants break is refused while the kernel is built."""

import pytest

from rocke import IRError
from rocke.ir import f32, global_ptr, i64
from rocke.lang import KernelBuilder, const
from rocke.tile import TensorView


def build(make):
    """Calls `make` in a kernel, with a function that makes views of a matrix."""

    def view(strides=(64, 1), extents=(8, 64), **options):
        extents, strides = (dict(zip(("row", "col"), x, strict=True)) for x in (extents, strides))
        return TensorView(base, f32, extents, strides, **options)

    with KernelBuilder("k", threads=64) as builder:
        base = builder.parameter("x", global_ptr)
        return make(view)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda view: view((128, 2), width=4), "stride of 1 along 'col', but it is 2; use width=1"),
        (lambda view: view((128, const(2, i64)), width=4), "but it is 2"),
        (lambda view: view((64, 0), width=4), "but it is 0"),
        (lambda view: view(fastest="row", width=2), "along 'row', but it is 64"),
        (lambda view: view((66, 1), width=4), "the stride of 'row' is 66; use width=2"),
        (lambda view: view(extents=(8, 63), width=4), "the extent of 'col' is 63; use width=1"),
        (lambda view: view(width=4).at(col=6), "the origin along 'col' is 6"),
        (lambda view: view(width=4).limit(col=10), "the limit of 'col' is 10"),
        (lambda view: view(width=4).pad("row", 1).at(col=2), "the origin along 'col' is 2"),
        (lambda view: view(width=4, skipped=8), "elements skipped is 2"),
        (lambda view: view().at(row=-1), "-1 < 0; use pad"),
        (lambda view: view((-64, 1), near=True), "'row' has -64; use near=False"),
        (lambda view: view(near=True, skipped=-4), "-4 bytes are skipped"),
    ],
)
def test_a_false_promise_is_refused_at_the_authors_line(make, message):
    with pytest.raises(IRError, match=f"test_views.py.*{message}"):
        build(make)


@pytest.mark.parametrize(
    ("make", "width"),
    [
        (lambda view: view((128, 2)), 1),
        (lambda view: view((-64, 1), width=4), 4),
        (lambda view: view((0, 1), width=4, near=True), 4),
        (lambda view: view((65, 1), (1, 64), width=4), 4),
        (lambda view: view(width=4).at(row=3, col=8).limit(row=3, col=12), 4),
        (lambda view: view(width=4).limit(col=65), 4),
        (lambda view: view(width=4).select(col=3), 1),
        (lambda view: view(width=4).pad("col", 1).at(col=3), 1),
    ],
)
def test_a_true_promise_is_kept(make, width):
    assert build(make).width == width
