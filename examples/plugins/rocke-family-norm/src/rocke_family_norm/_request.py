"""The problem, and how a user's arrays pose one."""

from __future__ import annotations

from collections.abc import Iterator
from numbers import Real

from attrs import field, frozen

from rocke import ArgumentError
from rocke.expr import Facts
from rocke.plugin import Call, Tensor, choices

DTYPES = ("fp16", "bf16", "fp32")
KINDS = ("rms", "layer")
MAX_COLUMNS = 32768


@frozen
class NormRequest:
    rows: int
    columns: int
    dtype: str = "fp16"
    kind: str = field(default="rms", metadata={"help": "rms or layer"})
    eps: float = 1e-6
    arch: str | None = None

    def __attrs_post_init__(self) -> None:
        if not (0 <= self.rows < 2**24 and 1 <= self.columns <= MAX_COLUMNS):
            raise ArgumentError(
                f"{self.rows} rows of {self.columns}; use under 2**24 rows of 1 to {MAX_COLUMNS}"
            )
        if not isinstance(self.eps, Real):
            raise ArgumentError(f"eps is {self.eps!r}; it must be a number")
        for value, known in (self.dtype, DTYPES), (self.kind, KINDS):
            if value not in known:
                raise ArgumentError(f"{value!r} is not supported; {choices(value, known)}")

    def facts(self) -> Facts:
        names = ("rows", "columns", "dtype", "kind")
        return {name: getattr(self, name) for name in names} | {"eps": float(self.eps)}


def bind(
    planned: NormRequest | None,
    arch: str,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    eps: float | None = None,
) -> Iterator[Call]:
    """With a bias it is LayerNorm. An array that is not dense is copied first."""
    given = {"x": x, "weight": weight} | ({} if bias is None else {"bias": bias})
    if not all(isinstance(tensor, Tensor) for tensor in given.values()) or len(x.shape) != 2:
        raise ArgumentError("pass x as a matrix, and the weight and the bias as vectors")
    tensors, copies = {"out": x.empty(x.shape, x.dtype)}, []
    for name, tensor in given.items():
        shape = x.shape if name == "x" else x.shape[1:]
        if (tensor.shape, tensor.dtype) != (shape, x.dtype):
            raise ArgumentError(f"{name} is {tensor.shape} {tensor.dtype}, not {shape} {x.dtype}")
        tensors[name] = tensor
        if tensor.strides != (x.shape[1] * x.itemsize, x.itemsize)[-len(shape) :]:
            tensors[name] = tensor.empty(shape, x.dtype)
            copies.append((tensors[name], tensor))
    if eps is None:
        eps = planned.eps if planned else 1e-6
    request = NormRequest(x.shape[0], x.shape[1], x.dtype, KINDS[bias is not None], eps, arch)
    out = tensors["out"]
    yield Call(
        request=request, tensors=tensors, outputs=frozenset({"out"}), result=out, before=copies
    )
