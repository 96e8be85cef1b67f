"""Registers the target, what suits it, its compiler and its runtime."""

from __future__ import annotations

from collections.abc import Sequence

from rocke.expr import Term, ceil_div, field, where
from rocke.plugin import Compiler, Device, Heuristic, Runtime, Toolchain, hookimpl
from rocke.target import Target
from rocke_arch_sm90._target import TARGET

_DLPACK_CUDA = 2

_HAS_PRODUCER = field("spec.pipeline") == "producer"


def _gemm(name: str, when: Term, **spec: Term) -> Heuristic:
    candidate = name.partition(".")[0]
    return Heuristic(
        name=f"sm90.gemm.{name}",
        family="gemm",
        candidate=candidate,
        targets=("sm90",),
        when=when,
        spec=spec,
    )


# wgmma takes four waves along M. Two such groups share a tile, so one multiplies while the other
# waits. Its sums lie in pairs, so whole rows go out through shared memory if they fit there.
_WGMMA: dict[str, Term] = {"warp_m": 8, "warp_n": 1, "persistent": True, "epilogue": "cshuffle"}
_IS_FP32 = field("out_dtype") == "fp32"
# Without a producer, eight waves and cp.async keep mma.sync's operands within the registers.
_CP_ASYNC: dict[str, Term] = {"pipeline": "compv4", "direct_to_lds": True, "warp_n": 4}


def _attention(name: str, when: Term, **spec: Term) -> Heuristic:
    """For K and V that wgmma can read, which it does in panels of 64 features."""
    return Heuristic(
        name=f"sm90.attention.{name}",
        family="attention",
        candidate=name.partition(".")[0],
        targets=("sm90",),
        when=((field("kv_dtype") == "fp16") | (field("kv_dtype") == "bf16")) & when,
        spec=spec,
    )


_WARPGROUPS: dict[str, Term] = {
    "atom": 64,
    "tile_k": 64,
    "tile_d": ceil_div(field("hdim_q"), 64) * 64,
    "tile_dv": ceil_div(field("hdim_v"), 64) * 64,
    "k_buffers": 2,
    "v_buffers": 2,
    "staggered": False,
    "direct": field("spec.near") & (field("spec.vector") == 8),
    "queries": "lds",
}
_IS_SMALL = field("spec.direct") & field("spec.plain") & (field("spec.tile_dv") == 64)

_HEURISTICS = (
    # Several workgroups of one warpgroup share a multiprocessor, and fill each other's gaps.
    _attention("tiled", True, **_WARPGROUPS, tile_q=64, waves=4, interleave=True),
    _attention("tiled.d128", field("spec.tile_dv") == 128, queries="registers"),
    _attention("tiled.d64", _IS_SMALL, tile_q=128),
    _attention("wide", True, **_WARPGROUPS),
    _gemm("large.wgmma", _HAS_PRODUCER, tile_m=128, tile_n=256, stages=3, **_WGMMA),
    _gemm("large.wgmma-fp32", _HAS_PRODUCER & _IS_FP32, stages=4, epilogue="default"),
    _gemm("large.cp-async", ~_HAS_PRODUCER, tile_m=128, warp_m=2, **_CP_ASYNC),
    _gemm("medium.wgmma", _HAS_PRODUCER, stages=5, **_WGMMA),
    _gemm("medium.cp-async", ~_HAS_PRODUCER, **_CP_ASYNC),
    _gemm("skinny.producer", _HAS_PRODUCER, stages=where(field("M") <= 32, 4, 3)),
    _gemm("skinny.cp-async", ~_HAS_PRODUCER, tile_k=64, **_CP_ASYNC),
)


def _toolchain(target: Target) -> Toolchain:
    from rocke_arch_sm90 import _toolchain

    return _toolchain.Toolchain()


def _devices(path: str | None) -> Sequence[Device]:
    from rocke_arch_sm90 import _cuda

    return _cuda.devices(path)


@hookimpl
def rocke_targets() -> list[Target]:
    return [TARGET]


@hookimpl
def rocke_heuristics() -> tuple[Heuristic, ...]:
    return _HEURISTICS


@hookimpl
def rocke_compilers() -> list[Compiler]:
    return [Compiler(name="llvmlite-ptx", backend="nvptx", open=_toolchain)]


@hookimpl
def rocke_runtimes() -> list[Runtime]:
    return [Runtime(name="cuda", dlpack_device=_DLPACK_CUDA, devices=_devices)]
