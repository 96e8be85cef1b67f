"""The host's time for a call, as a ratio to PyTorch's in the same run.

    python benchmarks/host_time.py [plans] [new] [linear] [training] [kernels]

The sides take turns, and medians are reported. Results are checked first. The problems are small,
so that the GPU keeps up; the time of `training` includes the GPU's, whichever is the longer.
"""

import functools
import itertools
import statistics
import sys
import time

import torch
import triton
import triton.language as tl
from torch.nn import functional

import rocke
import rocke_family_attention
import rocke_torch
from gpu_short_kernels import example
from rocke_family_gemm import GemmRequest, matmul

SIZE, CALLS, ROUNDS, NEW_SHAPES = 128, 200, 40, 300


@triton.jit
def triton_gemm(a, b, c, m, n, k, BLOCK: tl.constexpr):
    rows, columns = (tl.program_id(0) * 64 + tl.arange(0, 64)), tl.arange(0, BLOCK)
    left = tl.load(a + rows[:, None] * k + columns[None, :])
    right = tl.load(b + columns[:, None] + columns[None, :] * k)
    product = tl.dot(left, right).to(tl.bfloat16)
    tl.store(c + rows[:, None] * n + columns[None, :], product, rows[:, None] < m)


@triton.jit
def triton_softmax(x, y, length, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at, exists = tl.program_id(0) * length + columns, columns < length
    scores = tl.load(x + at, exists, -float("inf")).to(tl.float32)
    tl.store(y + at, tl.softmax(scores).to(tl.bfloat16), exists)


def randn(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def check(name, result, expected):
    if not (result.float() - expected.float()).abs().max() <= 0.02 * expected.abs().max():
        raise SystemExit(f"{name} is wrong")


def report(title, times):
    """The last side is PyTorch's."""
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    print(title)
    for name, seconds in medians.items():
        ratio = seconds / list(medians.values())[-1]
        print(f"  {name:34} {seconds * 1e6:7.1f} us  {ratio:.2f} of PyTorch's", flush=True)


def repeated(title, sides, calls=CALLS, *, with_gpu=False):
    times = {name: [] for name in sides}
    for _, (name, call) in itertools.product(range(ROUNDS), sides.items()):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        if with_gpu:
            torch.cuda.synchronize()
        times[name].append((time.perf_counter() - start) / calls)
    report(title, times)


def first_calls(title, sides, arguments):
    """No size is used twice, even by two sides. A first round, over the same range, compiles."""
    every = range(513, 513 + NEW_SHAPES * len(sides))
    for sizes in (every[::7], [size for size in every if size not in every[::7]]):
        times = {name: [] for name in sides}
        for size, (name, call) in zip(sizes, itertools.cycle(sides.items())):
            given = arguments(size)
            torch.cuda.synchronize()
            start = time.perf_counter()
            result = call(*given)
            times[name].append(time.perf_counter() - start)
            check(name, result, list(sides.values())[-1](*given))
    report(title, times)


def new():
    a, b = randn(4096, 1024), randn(1024, 1024).T
    sides = {"matmul": matmul, "rocke_torch.matmul": rocke_torch.matmul, "torch": torch.matmul}
    first_calls("A product with a new M, N = K = 1024", sides, lambda m: (a[:m], b))

    q = randn(1, 32, 1, 128)
    modules = rocke_family_attention, rocke_torch, functional
    sides = {
        each.__name__: functools.partial(each.scaled_dot_product_attention, enable_gqa=True)
        for each in modules
    }
    torch.backends.cuda.enable_cudnn_sdp(False)  # It builds a plan for each new length.
    first_calls("Decoding with a new length", sides, lambda n: (q, *randn(2, 1, 8, n, 128)))
    torch.backends.cuda.enable_cudnn_sdp(True)


def linear():
    weight = torch.nn.Parameter(randn(SIZE, SIZE))
    for title, given in {
        "": (randn(16, SIZE), weight),
        " of a batch, with a bias": (randn(4, 16, SIZE), weight, randn(SIZE)),
    }.items():
        sides = {
            each.__name__: functools.partial(each.linear, *given)
            for each in (rocke_torch, functional)
        }
        with torch.no_grad():
            check("linear", *(call() for call in sides.values()))
            repeated(f"linear{title}, repeated", sides)


def training():
    *inputs, grad = (randn(8, 12, 1024, 64).requires_grad_() for _ in range(4))

    def step(module):
        out = module.scaled_dot_product_attention(*inputs, is_causal=True)
        return torch.autograd.grad(out, inputs, grad)

    sides = {each.__name__: functools.partial(step, each) for each in (rocke_torch, functional)}
    for pair in zip(*(call() for call in sides.values()), strict=True):
        check("a gradient", *pair)
    repeated("SDPA forward and backward, causal, 8x1024, 12 heads of 64", sides, 20, with_gpu=True)


def plans():
    a, w, out = torch.randint(-2, 3, (3, SIZE, SIZE), device="cuda").bfloat16()
    b, others = w.T, itertools.cycle([a.clone() for _ in range(64)])
    plan = rocke.dispatch(GemmRequest(4096, 4096, 4096, "bf16")).compile()
    expected = (a.double() @ b.double()).bfloat16()

    def launch_triton() -> torch.Tensor:
        triton_gemm[(SIZE // 64,)](a, b, out, SIZE, SIZE, SIZE, BLOCK=SIZE)
        return out

    sides = {
        "Triton launch": launch_triton,
        "plan(a, b, out=)": lambda: plan(a, b, out=out),
        "plan(a, b, out=), 64 a's in turn": lambda: plan(next(others), b, out=out),
        "plan(a, b)": lambda: plan(a, b),
        "matmul(a, b)": lambda: matmul(a, b),
        "torch.mm(a, b)": lambda: torch.mm(a, b),
    }
    for name, call in sides.items():
        out.zero_()
        if not torch.equal(call(), expected):
            raise SystemExit(f"{name} is wrong")
    repeated(f"A product of {SIZE} cubed, repeated", sides)


def kernels():
    def launch_triton(x):
        y = torch.empty_like(x)
        triton_softmax[(len(x),)](x, y, x.shape[1], BLOCK=triton.next_power_of_2(x.shape[1]))
        return y

    softmax, x = example("softmax"), randn(SIZE, 1024)
    sides = {
        "@rocke.kernel, tuned": softmax,
        "@rocke.kernel, with its constants": functools.partial(softmax, BLOCK=1024, waves=4),
        "Triton": launch_triton,
        "torch": functools.partial(torch.softmax, dim=-1),
    }
    first_calls("A softmax with a new count of rows", sides, lambda rows: (randn(rows, 1024),))
    first_calls("A softmax with a new length", sides, lambda length: (randn(SIZE, length),))
    repeated("A softmax, repeated", {name: functools.partial(f, x) for name, f in sides.items()})


if __name__ == "__main__":
    groups = {each.__name__: each for each in (plans, new, linear, training, kernels)}
    if unknown := set(sys.argv[1:]) - groups.keys():
        sys.exit(f"unknown group {unknown.pop()!r}; choose from {', '.join(groups)}")
    print(torch.cuda.get_device_name(), torch.__version__)
    for name in sys.argv[1:] or groups:
        groups[name]()
