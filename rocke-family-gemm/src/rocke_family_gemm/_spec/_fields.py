"""The fields of a universal GEMM kernel, and how they are read from a mapping."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import attrs
from attrs import field, frozen

from rocke import ArgumentError, SpecError
from rocke.family import DType, Field, Flag, Int, Word
from rocke.plugin import choices
from rocke_family_gemm._formats import INPUT_DTYPES, OUTPUT_DTYPES
from rocke_family_gemm._inputs import STORE_PATHS
from rocke_family_gemm._signature._dense import GemmRequest
from rocke_family_gemm._signature._matrices import LAYOUTS

MAX_TILE = 512
MAX_SPLIT = 64

_GROUPS = ("tile", "trait", "data")

_PIPELINES = ("mem", "compv3", "compv4", "pingpong", "producer")

_count = functools.partial(Int, at_least=1, at_most=MAX_TILE)


def _field(read: Field[Any] | Callable[[Any], object], default: object = attrs.NOTHING) -> Any:
    """A field whose values are checked as a request's field of that kind is, or by a function."""
    return field(default=default, metadata={"read": read})


class _Vector(Word):
    """The elements in one access: a power of two, up to `most`."""

    def __init__(self, most: int) -> None:
        super().__init__([str(1 << bit) for bit in range(most.bit_length())])

    def read(self, value: Any) -> int:
        return int(super().read(value))


def _store_path(value: object) -> object:
    try:
        return Word(STORE_PATHS).named("epilogue").read(value)
    except ArgumentError as error:
        raise SpecError(
            f"{error}. A spec's epilogue is how C is stored; a function or a formula is the "
            "epilogue of matmul or of the request"
        ) from None


def _formula(value: object) -> str | None:
    if not isinstance(value, str):
        raise SpecError(f"formula is {value!r:.60}; pass text, as a request's epilogue has it")
    if not value:
        return None
    from rocke_family_gemm._formula import formula_of  # Few specs have one.

    return formula_of(value, 0)


def _name(value: object) -> str:
    if not isinstance(value, str) or not 1 <= len(value) <= 64:
        raise SpecError(f"name is {value!r:.40}; pass 1 to 64 characters")
    return value


@frozen(init=False)
class UniversalGemmSpec:
    """How a GEMM kernel is built. Takes its fields flat, or grouped as `tile`, `trait` and `data`.

    A field left None is filled in: from the request where there is one, else from the target or
    with the value in brackets.

    Attributes:
        tile_m, tile_n, tile_k: What a workgroup computes in one step. Of fp4, K counts pairs.
        warp_m, warp_n, warp_k: Into how many parts its waves divide that.
        warp_tile_m, warp_tile_n, warp_tile_k: The matrix instruction [the best that fits].
        pipeline: `mem` has one LDS buffer, `compv3` adds prefetch, `compv4` double-buffers.
            With `producer`, one more wave fills a ring of buffers by TMA (warp specialisation).
            With `pingpong`, two halves of eight waves take turns to multiply and to move data.
        stages: The buffers of `compv4`, `pingpong` or `producer` [the fewest that work]. More than
            two need `direct_to_lds` or a producer, and `pingpong` with `direct_to_lds` needs three.
        epilogue: How C is stored: `default` from registers, `cshuffle` through LDS, and `engine`
            by a TMA store, while a producer's workgroup goes on to its next tile [the best].
        direct_to_lds: Copy from global memory to LDS without passing through registers.
        lds_swizzle: Permute the tiles in LDS to avoid bank conflicts.
        chiplet_swizzle: Give each die a compact block of C, for the sake of its cache.
        persistent: Launch one workgroup for each compute unit, and loop over the tiles.
        split_k: Divide K among this many workgroups. A second kernel adds their results, in order.
            All counts above 1 share their kernels.
        dtype_a, dtype_b, dtype_c: [fp16, `dtype_a`, and as for a request].
        layout: [RCR].
        vector_a, vector_b, vector_c: The elements in one access to global memory [16 bytes].
        batched: [False].
        wide: Address with 64 bits, for strides that are negative or huge [False].
        inputs, activation, formula: The request's, whose `epilogue` is the formula [none].
        vector_inputs: The elements in one access to the inputs that lie along C's rows [1].
        fast_accum: Where the atom keeps fewer bits than fp32, do not promote the accumulator to
            fp32 after each step [False].
    """

    name: str = _field(_name)
    tile_m: int = _field(_count())
    tile_n: int = _field(_count())
    tile_k: int = _field(_count())
    warp_m: int = _field(_count())
    warp_n: int = _field(_count())
    warp_k: int = _field(_count(), 1)
    warp_tile_m: int | None = _field(_count(), None)
    warp_tile_n: int | None = _field(_count(), None)
    warp_tile_k: int | None = _field(_count(), None)
    pipeline: str = _field(Word(_PIPELINES), "compv3")
    stages: int | None = _field(_count(at_most=8), None)
    epilogue: str | None = _field(_store_path, None)
    direct_to_lds: bool = _field(Flag(), False)
    lds_swizzle: bool = _field(Flag(), True)
    chiplet_swizzle: bool = _field(Flag(), False)
    persistent: bool = _field(Flag(), False)
    split_k: int = _field(_count(at_most=MAX_SPLIT), 1)
    dtype_a: str | None = _field(DType(INPUT_DTYPES), None)
    dtype_b: str | None = _field(DType(INPUT_DTYPES), None)
    dtype_c: str | None = _field(DType(OUTPUT_DTYPES), None)
    dtype_acc: str | None = _field(DType(("fp32", "int32")), None)
    layout: str | None = _field(Word(LAYOUTS), None)
    vector_a: int | None = _field(_Vector(16), None)
    vector_b: int | None = _field(_Vector(16), None)
    vector_c: int | None = _field(_Vector(16), None)
    batched: bool | None = _field(Flag(), None)
    wide: bool | None = _field(Flag(), None)
    wave_size: int | None = _field(_count(at_most=2**16), None)
    block_size: int | None = _field(_count(at_most=2**16), None)
    inputs: str | None = _field(lambda text: GemmRequest.declared.inputs.read(text) or None, None)
    activation: str | None = _field(GemmRequest.activation.read, None)
    formula: str | None = _field(_formula, None)
    vector_inputs: int | None = _field(_Vector(8), None)
    fast_accum: bool | None = _field(Flag(), None)

    def __init__(self, **fields: object) -> None:
        given = spec_fields(fields)
        if missing := [name for name in _REQUIRED if name not in given]:
            raise SpecError(f"the spec lacks {', '.join(missing)}; these have no default")
        self.__attrs_init__(**given)

    @classmethod
    def from_dict(cls, fields: Mapping[str, object]) -> UniversalGemmSpec:
        return cls(**spec_fields(fields))

    def to_dict(self) -> dict[str, Any]:
        """The fields that are set, flat."""
        return attrs.asdict(self, filter=lambda _, value: value is not None)


_READERS = {
    f.name: read.named(f.name).read if isinstance(read := f.metadata["read"], Field) else read
    for f in attrs.fields(UniversalGemmSpec)
}
_REQUIRED = [f.name for f in attrs.fields(UniversalGemmSpec) if f.default is attrs.NOTHING]


def spec_fields(spec: object) -> dict[str, Any]:
    """The checked, flat fields that a spec or a mapping sets."""
    if isinstance(spec, UniversalGemmSpec):
        return spec.to_dict()
    if not isinstance(spec, Mapping):
        raise SpecError(
            f"a spec is a UniversalGemmSpec or a mapping of its fields, not {spec!r:.60}"
        )
    pairs = [(name, value) for name, value in spec.items() if name not in _GROUPS]
    for group in _GROUPS:
        if not isinstance(nested := spec.get(group, {}), Mapping):
            raise SpecError(f"{group} is {nested!r:.60}; pass a mapping of fields, such as tile_m")
        pairs += nested.items()

    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name not in _READERS:
            raise SpecError(f"a GEMM spec has no field {name!r}; {choices(name, _READERS)}")
        try:
            value = None if value is None else _READERS[name](value)
        except ArgumentError as error:
            raise SpecError(str(error)) from None
        if value is not None and fields.setdefault(name, value) != value:
            raise SpecError(f"{name} is given as both {fields[name]!r} and {value!r}")
    return fields
