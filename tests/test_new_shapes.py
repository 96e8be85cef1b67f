"""A call of a new shape must do by its template just what it would do the long way."""

import contextlib
import functools
import itertools
import json
import logging
import math
import random
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import attrs
import pytest

import rocke
from paper_gpu import Tensor, dense, paper_gpu
from rocke._runtime._replay import Replayer
from rocke_family_attention import (
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    scaled_dot_product_attention,
)
from rocke_family_gemm import GemmRequest, grouped_matmul, matmul


class Draw(random.Random):
    """Mostly the sizes and tensors of an honest call, and now and then something wrong or odd."""

    def __init__(self, arch):
        super().__init__(0)
        self.arch, self.plan, self.made, self._places = arch, None, [], itertools.count(1)

    def rarely(self):
        return self.random() < 0.01

    def size(self, most, step=1):
        if self.rarely():
            return self.choice((0, 1, 3, 2**30, 2**31))
        return self.randint(2, self.choice((max(most // 32, 2), most))) * step

    def tensor(self, *shape, dtype="bfloat16"):
        shape, address = list(shape), next(self._places) << 44
        if self.rarely():
            shape[self.randrange(len(shape))] += 1
        strides = list(dense([*shape[:-1], shape[-1] + self.choice((0, 0, 0, 64))]))
        if self.rarely():
            strides[self.randrange(len(shape))] = self.choice((0, 1, 2, 7, 2**31))
        if self.rarely() or self.rarely():
            address = self.choice((0, address + 2, *(x.address + 32 for x in self.made[-2:])))
        self.made.append(Tensor(address, shape, dtype, strides))
        return self.made[-1]


def operands(draw):
    m, n, k = draw.size(4096), draw.size(64, 128), draw.size(64, 128)
    return draw.tensor(m, k), draw.tensor(n, k).swapaxes(0, 1), (m, n)


def product(draw):
    return functools.partial(matmul, *operands(draw)[:2])


def fused_product(draw):
    a, b, shape = operands(draw)
    out, size = draw.tensor(*shape), draw.choice((2**40,) * 3 + (2**18,))
    fused = {"bias": draw.tensor(shape[1]), "residual": draw.choice((out, draw.tensor(*shape)))}
    workspace = draw.tensor(size, dtype="int8")
    return functools.partial(matmul, a, b, out=out, workspace=workspace, activation="silu", **fused)


def batched_product(draw):
    batch, m, k = draw.size(8), draw.size(512), draw.size(64, 8)
    return functools.partial(matmul, draw.tensor(2, batch, m, k), draw.tensor(k, 256))


def planned_product(draw):
    if not draw.plan:
        draw.plan = rocke.dispatch(GemmRequest(64, 1024, 8192, "bf16", arch=draw.arch)).compile()
    return functools.partial(draw.plan, *operands(draw)[:2])


def grouped_product(draw):
    groups, n, k = draw.size(64), draw.size(16, 128), draw.size(16, 128)
    a, b = draw.tensor(draw.size(4096), k), draw.tensor(groups, n, k).swapaxes(1, 2)
    return functools.partial(grouped_matmul, a, b, draw.tensor(groups, dtype="int32"))


def prefill(draw):
    batch, length = draw.size(4), draw.size(4096)
    q, k, v = (draw.tensor(batch, length, heads, 128).swapaxes(1, 2) for heads in (32, 8, 8))
    return functools.partial(scaled_dot_product_attention, q, k, v, is_causal=True, enable_gqa=True)


def packed(draw):
    total, count = draw.size(8192), draw.size(32)
    q, k, v = (draw.tensor(total, 8, 64) for _ in "qkv")
    starts, longest = draw.tensor(count + 1, dtype="int32"), draw.size(8192)
    return functools.partial(flash_attn_varlen_func, q, k, v, starts, starts, longest, longest)


def paged_decode(draw):
    batch = draw.size(64)
    k, v = (draw.tensor(4096, 16, 8, 128) for _ in "kv")
    return functools.partial(
        flash_attn_with_kvcache,
        *(draw.tensor(batch, 1, 32, 128), k, v),
        *(draw.tensor(batch, 1, 8, 128) for _ in "kv"),
        cache_seqlens=draw.tensor(batch, dtype="int32"),
        block_table=draw.tensor(batch, draw.size(1024), dtype="int32"),
    )


def backward(draw):
    batch, length = draw.size(8), draw.size(2048)
    q, k, v, out, dout = (draw.tensor(batch, 12, length, 64) for _ in range(5))
    lse = draw.tensor(batch, 12, length, dtype="float32")
    arrays = {"q": q, "k": k, "v": v, "out": out, "lse": lse}
    return functools.partial(rocke.run, "attention_backward", dout, **arrays, causal="top_left")


KINDS = (
    *(product, fused_product, batched_product, planned_product, grouped_product),
    *(prefill, packed, paged_decode, backward),
)
SAMPLE = (product, "gfx950"), (planned_product, "sm90"), (paged_decode, "sm90")
CASES = [
    pytest.param(*case, marks=pytest.mark.every_arch if case in SAMPLE else pytest.mark.slow)
    for case in itertools.product(KINDS, ("gfx950", "sm90"))
]
pytestmark = pytest.mark.no_device


@contextlib.contextmanager
def long_way():
    with mock.patch.object(Replayer, "__call__", lambda *arguments: arguments[-1]().result):
        yield


def compare(gpu, calls):
    """Makes each call in both ways, and counts what became of it where templates may serve."""
    ways, counting = Counter(), {"autospec": True, "side_effect": rocke.Plan._execute}
    with mock.patch.object(rocke.Plan, "_execute", **counting) as execute:
        for call in calls:
            with long_way():
                expected = gpu.outcome(call)
            execute.reset_mock()
            assert gpu.outcome(call) == expected, call
            is_refused = not isinstance(expected[0], str)
            ways["refused" if is_refused else "long" if execute.called else "template"] += 1
    return ways


@pytest.mark.sample(1)
@pytest.mark.parametrize(("kind", "arch"), CASES)
def test_a_template_launches_and_refuses_as_the_long_way_does(kind, arch, caplog):
    caplog.set_level(logging.DEBUG, "rocke")
    draw = Draw(arch)
    with paper_gpu(arch) as gpu:
        ways = compare(gpu, (kind(draw) for _ in range(120)))
    assert not caplog.text, "a call could not be traced"
    assert ways["template"] >= 25
    assert ways["refused"]


def growing(function, rows=range(100, 120)):
    b = Tensor(2 << 44, (256, 256), "bfloat16", (1, 256))
    return (functools.partial(function, Tensor(1 << 44, (m, 256), "bfloat16"), b) for m in rows)


def plan_with(prepare, **changes):
    """A plan of GEMM whose `bind` first passes A through a function."""
    plan = rocke.dispatch(GemmRequest(128, 256, 256, "bf16", arch="gfx950")).compile()

    @functools.wraps(plan._family.bind)
    def bind(planned, arch, a, b):
        return plan._family.bind(planned, arch, prepare(a), b)

    return attrs.evolve(plan, family=attrs.evolve(plan._family, bind=bind, **changes))


def with_rows(a, rows):
    return a.view((rows, a.shape[1]), a.strides)


@pytest.mark.parametrize(
    ("rows_of", "is_compiled"),
    [
        (lambda m: m - 1 if m % 3 else max(m // 2, 55), True),
        (lambda m: int(m) - 1, False),
        (lambda m: math.gcd(m, 12), False),
        (functools.cache(lambda m: m - 1), False),
        (lambda m: 7 if f"{m}".endswith("0") else m, False),
        (lambda m: m - isinstance(m, int), False),
        (lambda m: m.bit_length(), False),
    ],
)
def test_whatever_a_family_does_with_a_size_both_ways_agree(rows_of, is_compiled):
    with paper_gpu("gfx950") as gpu:
        plan = plan_with(lambda a: with_rows(a, rows_of(a.shape[0])))
        assert bool(compare(gpu, growing(plan))["template"]) == is_compiled


def test_a_family_without_a_signature_never_sees_a_symbol():
    seen = set()
    with paper_gpu("gfx950") as gpu:
        plan = plan_with(lambda a: seen.add(type(a.shape[0])) or a, signature=None)
        assert compare(gpu, growing(plan)) == {"long": 20}
    assert seen == {int}


def test_a_template_refuses_a_tensor_whose_memory_was_freed():
    with paper_gpu("gfx950") as gpu:
        *usual, last = growing(matmul)
        last.args[0].untyped_storage = lambda: SimpleNamespace(nbytes=lambda: 0)
        assert compare(gpu, [*usual, last]) == {"long": 4, "template": 15, "refused": 1}


def test_every_new_shape_is_recorded_while_that_is_asked_for(tmp_path, monkeypatch):
    with paper_gpu("gfx950") as gpu:
        assert compare(gpu, growing(matmul))["template"]
        monkeypatch.setenv("ROCKE_RECORD_SHAPES", str(path := tmp_path / "shapes.jsonl"))
        for call in growing(matmul, (121, 122)):
            call()
    assert [json.loads(line)["M"] for line in path.read_text().splitlines()] == [121, 122]


@pytest.mark.parametrize(("key_start", "way"), [(4096, "template"), (4032, "refused")])
def test_slices_of_one_tensor_take_a_template_unless_they_overlap(key_start, way):
    table = Tensor(2 << 44, (8192, 128), "bfloat16")

    def rotating(tokens):
        q, k = (
            Tensor((1 << 44) + 2 * start, (tokens, width), "bfloat16", (6144, 1))
            for start, width in ((0, 4096), (key_start, 1024))
        )
        positions = Tensor(3 << 44, (tokens,), "int64")
        return functools.partial(rocke.run, "rotary", positions, q, k, table, head_size=128)

    with paper_gpu("gfx950") as gpu:
        assert compare(gpu, map(rotating, range(100, 120)))[way] >= 15
