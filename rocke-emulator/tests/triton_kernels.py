"""Triton kernels, cross-compiled for AMD GPUs with no GPU present.

Triton's code is right on real cards, so these kernels test the emulator's reading of the ISA.
The module stands alone, so that other test suites and the benchmarks can load it by path:
`corpus(arch)` lists the code objects, and `benchmark_gemm(arch)` is the GEMM to compare with.
"""

import functools
from dataclasses import dataclass

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def gemm_kernel(
    a, b, c, m, n, k,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, LAYOUT: tl.constexpr,
):  # fmt: skip
    """C = A B, for sizes that are multiples of the block's. LAYOUT is R or C for A, then for B."""
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    depth = tl.arange(0, BLOCK_K)
    if LAYOUT == "RR" or LAYOUT == "RC":
        a_offsets, a_step = rows * k + depth[None, :], BLOCK_K
    else:
        a_offsets, a_step = rows + depth[None, :] * m, BLOCK_K * m
    if LAYOUT == "RR" or LAYOUT == "CR":
        b_offsets, b_step = depth[:, None] * n + columns, BLOCK_K * n
    else:
        b_offsets, b_step = depth[:, None] + columns * k, BLOCK_K
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.int32 if a.dtype.element_ty == tl.int8 else tl.float32)
    for _ in range(tl.cdiv(k, BLOCK_K)):
        total = tl.dot(tl.load(a + a_offsets), tl.load(b + b_offsets), total, out_dtype=total.dtype)
        a += a_step
        b += b_step
    tl.store(c + rows * n + columns, total.to(c.dtype.element_ty))


@triton.jit
def scaled_gemm_kernel(
    a,
    a_scales,
    b,
    b_scales,
    c,
    A: tl.constexpr,
    B: tl.constexpr,
    SIZE: tl.constexpr,
    K: tl.constexpr,
):
    """One tile of A B', with an E8M0 scale for every 32 elements of a row of either."""
    rows = tl.arange(0, SIZE)
    A_BYTES: tl.constexpr = K // 2 if A == "e2m1" else K
    B_BYTES: tl.constexpr = K // 2 if B == "e2m1" else K
    scales = rows[:, None] * (K // 32) + tl.arange(0, K // 32)[None, :]
    left = tl.load(a + rows[:, None] * A_BYTES + tl.arange(0, A_BYTES)[None, :])
    right = tl.load(b + rows[None, :] * B_BYTES + tl.arange(0, B_BYTES)[:, None])
    total = tl.dot_scaled(left, tl.load(a_scales + scales), A, right, tl.load(b_scales + scales), B)
    tl.store(c + rows[:, None] * SIZE + rows[None, :], total)


@triton.jit
def attention_kernel(
    q, k, v, out, scale, length, BLOCK_Q: tl.constexpr, BLOCK_KV: tl.constexpr, D: tl.constexpr
):
    """Causal attention over (head, position, D), for any length."""
    head = tl.program_id(1) * length * D
    queries = tl.program_id(0) * BLOCK_Q + tl.arange(0, BLOCK_Q)[:, None]
    features = tl.arange(0, D)
    query = tl.load(q + head + queries * D + features[None, :], queries < length, 0.0)
    running_max = tl.full((BLOCK_Q,), -float("inf"), tl.float32)
    running_sum = tl.zeros((BLOCK_Q,), tl.float32)
    total = tl.zeros((BLOCK_Q, D), tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * BLOCK_Q, BLOCK_KV):
        keys = start + tl.arange(0, BLOCK_KV)
        key = tl.load(k + head + keys[None, :] * D + features[:, None], keys[None, :] < length, 0.0)
        scores = tl.dot(query, key) * (scale * 1.4426950408889634)
        scores = tl.where(keys[None, :] <= queries, scores, -float("inf"))
        new_max = tl.maximum(running_max, tl.max(scores, 1))
        weights = tl.exp2(scores - new_max[:, None])
        correction = tl.exp2(running_max - new_max)
        running_max, running_sum = new_max, running_sum * correction + tl.sum(weights, 1)
        value = tl.load(
            v + head + keys[:, None] * D + features[None, :], keys[:, None] < length, 0.0
        )
        total = tl.dot(weights.to(value.dtype), value, total * correction[:, None])
    result = (total / running_sum[:, None]).to(out.dtype.element_ty)
    tl.store(out + head + queries * D + features[None, :], result, queries < length)


@triton.jit
def reduction_kernel(x, softmax, prefix_sums, largest_at, grand_total, width, BLOCK: tl.constexpr):
    """Of each row: its softmax, its prefix sums, where its maximum is; and the sum of all rows."""
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    inside = columns < width
    values = tl.load(x + row * width + columns, inside, -float("inf"))
    weights = tl.exp(values - tl.max(values, 0))
    tl.store(softmax + row * width + columns, weights / tl.sum(weights, 0), inside)
    tl.store(largest_at + row, tl.argmax(values, 0))
    values = tl.where(inside, values, 0.0)
    tl.store(prefix_sums + row * width + columns, tl.cumsum(values, 0), inside)
    tl.atomic_add(grand_total, tl.sum(values, 0))


@triton.jit
def cast_kernel(source, destination, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(destination + offsets, tl.load(source + offsets).to(destination.dtype.element_ty))


@dataclass(frozen=True)
class Compiled:
    """A code object, and what its launch needs. The kernel takes two null pointers last."""

    binary: bytes
    assembly: str
    block: tuple[int, int, int]
    lds_bytes: int


def lanes_of(arch):
    return 64 if arch.startswith("gfx9") else 32


def _compile(kernel, arch, types, constants, *, aligned=(), async_copy=None, **options):
    """Pointers, and the `aligned` integers, are multiples of 16. Arrays are under 2 GiB."""
    signature = dict(zip(kernel.arg_names, [*types, *["constexpr"] * len(constants)], strict=True))
    hints = {}
    for index, (name, kind) in enumerate(signature.items()):
        if kind.startswith("*"):
            hints[index,] = [["tt.divisibility", 16], ["tt.pointer_range", 32]]
        elif name in aligned:
            hints[index,] = [["tt.divisibility", 16]]
    with triton.knobs.amd.scope():
        if async_copy is not None:
            triton.knobs.amd.use_async_copy = async_copy
        source = ASTSource(kernel, signature, constants, hints)
        built = triton.compile(
            source, GPUTarget("hip", arch, lanes_of(arch)), {"enable_fp_fusion": True, **options}
        )
    block = (lanes_of(arch) * built.metadata.num_warps, 1, 1)
    return Compiled(built.asm["hsaco"], built.asm["amdgcn"], block, built.metadata.shared)


@dataclass(frozen=True)
class Gemm:
    """A configuration of `gemm_kernel`. Its grid is (m / tile[0], n / tile[1])."""

    dtype: str
    layout: str
    atom: int
    tile: tuple[int, int, int] = (64, 64, 64)
    warps: int = 4
    stages: int = 2
    direct_to_lds: bool | None = None
    result: str = "fp32"
    dtype_b: str | None = None

    @property
    def dtypes(self):
        return self.dtype, self.dtype_b or self.dtype

    def __str__(self):
        route, types = "-direct" if self.direct_to_lds else "", "-".join(dict.fromkeys(self.dtypes))
        return f"gemm-{types}-{self.layout}-{self.atom}-k{self.tile[2]}-x{self.stages}{route}"

    @functools.cache  # noqa: B019  The few configurations live as long as the module.
    def compile(self, arch):
        sizes = dict(zip(("BLOCK_M", "BLOCK_N", "BLOCK_K"), self.tile, strict=True))
        return _compile(
            gemm_kernel,
            arch,
            [*(f"*{x}" for x in (*self.dtypes, self.result)), "i32", "i32", "i32"],
            {**sizes, "LAYOUT": self.layout},
            aligned=("m", "n", "k"),
            async_copy=self.direct_to_lds,
            num_warps=self.warps,
            num_stages=self.stages,
            matrix_instr_nonkdim=self.atom,
        )


BENCHMARK_GEMM = Gemm("bf16", "RC", 16, tile=(256, 256, 64), warps=8, result="bf16")

_SHARED_GEMMS = [
    Gemm("fp16", "RC", 16, direct_to_lds=False),
    Gemm("fp16", "CR", 32, direct_to_lds=False, result="fp16"),
    Gemm("bf16", "RR", 32, direct_to_lds=False, result="bf16"),
    Gemm("bf16", "RC", 16, stages=3, direct_to_lds=True),
    Gemm("i8", "RR", 16, result="i32"),
    Gemm("i8", "RC", 32, result="i32"),
    BENCHMARK_GEMM,
]
GEMMS = {
    "gfx942": [
        *_SHARED_GEMMS,
        Gemm("fp8e4b8", "RC", 32),
        Gemm("fp8e4b8", "RC", 16),
        Gemm("fp8e4b8", "RC", 16, dtype_b="fp8e5b16"),
        Gemm("fp8e5b16", "RR", 32),
    ],
    "gfx950": [
        *_SHARED_GEMMS,
        Gemm("fp16", "CR", 16, stages=4, direct_to_lds=True),
        Gemm("bf16", "RC", 16, tile=(32, 32, 16), direct_to_lds=True),
        # A tile too shallow for the target's own atoms gets those of gfx942.
        Gemm("fp16", "RC", 16, tile=(32, 32, 16)),
        Gemm("fp16", "RC", 32, tile=(64, 64, 8)),
        Gemm("bf16", "RC", 32, tile=(64, 64, 8)),
        Gemm("fp8e4nv", "RC", 16),
        Gemm("fp8e4nv", "RC", 16, tile=(32, 32, 128), dtype_b="fp8e5"),
        Gemm("fp8e5", "RR", 32),
    ],
}
_WMMA_GEMMS = [
    Gemm("fp16", "RC", 16, direct_to_lds=False, result="fp16"),
    Gemm("bf16", "CR", 16, direct_to_lds=False, result="bf16"),
    Gemm("i8", "RR", 16, result="i32"),
]
_FP8_GEMMS = [Gemm("fp8e4nv", "RC", 16), Gemm("fp8e5", "RR", 16, tile=(32, 32, 128))]
GEMMS |= {
    "gfx1151": _WMMA_GEMMS,
    "gfx1201": [*_WMMA_GEMMS, *_FP8_GEMMS],
    "gfx1250": [
        *_WMMA_GEMMS,
        *_FP8_GEMMS,
        Gemm("bf16", "RR", 16, stages=3, direct_to_lds=True),
        Gemm("fp32", "RC", 16, tile=(32, 32, 16)),
    ],
}
FP8_TYPES = dict.fromkeys(GEMMS, ("fp8e4nv", "fp8e5")) | {"gfx942": ("fp8e4b8", "fp8e5b16")}
SCALED_GEMMS = [("e2m1", "e2m1", 16), ("e4m3", "e4m3", 16), ("e5m2", "e2m1", 32)]
ATTENTION_BLOCK, ATTENTION_FEATURES, REDUCTION_BLOCK, CAST_BLOCK = 128, 64, 1024, 1024
SCALED_SIZE, SCALED_DEPTH = 64, 256


def benchmark_gemm(arch):
    """bf16, A row-major and B column-major: 256x256x64, 8 warps, 2 stages, 16x16 atoms."""
    return BENCHMARK_GEMM.compile(arch)


@functools.cache
def scaled_gemm(a_format, b_format, atom, arch="gfx950"):
    """Only gfx950 and gfx1250 have the instructions."""
    constants = {"A": a_format, "B": b_format, "SIZE": SCALED_SIZE, "K": SCALED_DEPTH}
    types = [*["*u8"] * 4, "*fp32"]
    return _compile(
        scaled_gemm_kernel, arch, types, constants, num_warps=4, matrix_instr_nonkdim=atom
    )


@functools.cache
def attention(arch, features=ATTENTION_FEATURES, queries=ATTENTION_BLOCK, keys=64, warps=4):
    constants = {"BLOCK_Q": queries, "BLOCK_KV": keys, "D": features}
    types = [*["*bf16"] * 4, "fp32", "i32"]
    return _compile(attention_kernel, arch, types, constants, num_warps=warps)


@functools.cache
def reduction(arch):
    types = ["*fp32", "*fp32", "*fp32", "*i32", "*fp32", "i32"]
    return _compile(reduction_kernel, arch, types, {"BLOCK": REDUCTION_BLOCK}, num_warps=4)


@functools.cache
def cast(arch, source, destination):
    return _compile(cast_kernel, arch, [f"*{source}", f"*{destination}"], {"BLOCK": CAST_BLOCK})


def corpus(arch):
    """Every kernel that the emulator's tests run on that target and compare with NumPy, by name."""
    kernels = {str(gemm): gemm.compile(arch) for gemm in GEMMS[arch]}
    kernels |= {"attention": attention(arch), "reduction": reduction(arch)}
    for fp8 in FP8_TYPES[arch]:
        kernels[f"to-{fp8}"] = cast(arch, "fp32", fp8)
        kernels[f"from-{fp8}"] = cast(arch, fp8, "fp32")
    if arch == "gfx950":
        kernels |= {"scaled-{}-{}-{}".format(*case): scaled_gemm(*case) for case in SCALED_GEMMS}
    return kernels
