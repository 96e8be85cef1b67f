"""The fields of an attention kernel, and the legality function."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any

import attrs
from attrs import frozen

from rocke import SpecError
from rocke.ir import bf16, f16
from rocke.plugin import choices
from rocke.target import Target
from rocke.tile import Mma, Schedule, copy_atom
from rocke_family_attention._tensors import DATA, canonical_inputs, read_inputs, stored_type

MAX_HEAD = 256
"""Of the tiled kernel."""

_LIMITS = {"waves": 8, "tile_q": 256, "tile_k": 256, "splits": 128, "buffers": 8, "atom": 64}


@frozen(kw_only=True)
class AttentionSpec:
    """The first fields are choices, and those from `dtype` on follow from the request.

    Attributes:
        kernel: `tiled` runs on the matrix units. `scalar` has a thread for each result.
        tile_q, tile_k: The rows, and the keys, of one step. Rows are the queries of all the heads
            that share a KV head.
        waves: They divide the rows.
        atom: The rows of the matrix instruction, or 0 for the fewest.
        splits: Divide the keys among this many workgroups. A second kernel merges their results.
        buffers, prefetch, direct, swizzle: Those of `rocke.tile.Schedule`.
        tile_d, tile_dv: The head sizes, rounded up to a multiple of 32.
        group: The query heads of one KV head.
        vector: The elements in one access to q, k, v or out.
        near: K and V can be reached with 32-bit offsets.
    """

    kernel: str = "tiled"
    tile_q: int = 64
    tile_k: int = 64
    waves: int = 4
    atom: int = 0
    splits: int = 1
    buffers: int = 1
    prefetch: bool = True
    direct: bool = False
    swizzle: bool = True
    dtype: str = "fp16"
    kv_dtype: str = "fp16"
    out_dtype: str = "fp16"
    tile_d: int = 128
    tile_dv: int = 128
    group: int = 1
    vector: int = 8
    near: bool = True
    capped: bool = False
    page_size: int = 0
    inputs: str = ""

    @property
    def dtypes(self) -> dict[str, str]:
        """Of every tensor that the kernels are given."""
        main = {"q": self.dtype, "k": self.kv_dtype, "v": self.kv_dtype, "out": self.out_dtype}
        return main | read_inputs(self.inputs)

    @property
    def name(self) -> str:
        digest = hashlib.sha256(repr(self).encode()).hexdigest()[:12]
        tile = f"_d{self.tile_d}_t{self.tile_q}x{self.tile_k}" * (self.kernel == "tiled")
        return f"attention_{self.kernel}_{self.dtype}{tile}_{digest}"

    @property
    def schedule(self) -> Schedule:
        names = ("buffers", "prefetch", "direct", "swizzle")
        return Schedule(**{name: getattr(self, name) for name in names})

    @property
    def lds_bytes(self) -> int:
        tiles = self.tile_k * (self.tile_d + self.tile_dv) * stored_type(self.kv_dtype).bytes
        return self.buffers * tiles


_DEFAULTS = attrs.asdict(AttentionSpec())


def spec_fields(spec: object) -> dict[str, Any]:
    if isinstance(spec, AttentionSpec):
        return attrs.asdict(spec)
    if not isinstance(spec, Mapping):
        raise SpecError(f"an attention spec is a mapping of its fields, not {spec!r:.60}")
    for name, value in spec.items():
        if name not in _DEFAULTS:
            raise SpecError(f"an attention spec has no field {name!r}; {choices(name, _DEFAULTS)}")
        if type(value) is not (kind := type(_DEFAULTS[name])):
            raise SpecError(f"{name} is {value!r}; pass a value of type {kind.__name__}")
        if name in _LIMITS and not (name != "atom") <= value <= _LIMITS[name]:
            raise SpecError(f"{name} is {value}; it must be 1 to {_LIMITS[name]}")
    return dict(spec)


def products(spec: AttentionSpec, target: Target) -> tuple[Mma, Mma]:
    """That of the scores, and that of the values. The weights go from one to the other in place."""
    dtype = f16 if spec.dtype == "fp16" else bf16
    atoms = [a for a in target.mma_atoms if a.dtype == dtype and spec.atom in (0, a.shape[0])]
    if not atoms:
        sizes = sorted({atom.shape[0] for atom in target.mma_atoms})
        raise SpecError(f"{target.name} has no {dtype} atom of {spec.atom} rows, only {sizes}")
    atom = min(atoms, key=lambda atom: (atom.shape[0], -atom.shape[2]))
    tile, waves = {"q": spec.tile_q, "k": spec.tile_k}, {"q": spec.waves}
    scores = Mma(atom, {**tile, "d": spec.tile_d}, waves, over="d", along="k")
    values = Mma(atom, {**tile, "dv": spec.tile_dv}, waves, over="k", along="dv", terms=scores.sums)
    return scores, values


def validate(fields: Mapping[str, Any], target: Target) -> AttentionSpec:
    """Raises `SpecError` unless the kernels for these fields are correct on `target`."""
    spec = AttentionSpec(**spec_fields(fields))
    spec = attrs.evolve(spec, inputs=canonical_inputs(spec.inputs))
    for name, known in {
        "kernel": ("tiled", "scalar"),
        "vector": (1, 2, 4, 8),
        **dict.fromkeys(("dtype", "kv_dtype", "out_dtype"), DATA),
    }.items():
        if (value := getattr(spec, name)) not in known:
            raise SpecError(f"{name} {value!r} is not supported; {choices(value, known)}")
    if spec.kernel == "tiled":
        _validate_tiled(spec, target)
    elif spec.splits > 1:
        raise SpecError("the scalar kernel does not split its keys")
    return spec


def _validate_tiled(spec: AttentionSpec, target: Target) -> None:
    if "fp32" in (spec.dtype, spec.kv_dtype):
        raise SpecError("the matrix units take 16-bit and 8-bit floats, not fp32")
    if max(spec.tile_d, spec.tile_dv) > MAX_HEAD:
        raise SpecError(f"a head of more than {MAX_HEAD} features does not fit in the registers")
    _, values = products(spec, target)
    values.operand("q")
    if (sums := len(values.sums.elements)) > MAX_HEAD:
        raise SpecError(f"{sums} sums a thread > {MAX_HEAD} cap; use more waves or fewer rows")
    if spec.schedule.direct:
        size = stored_type(spec.kv_dtype).bytes
        if (
            not spec.near
            or spec.page_size
            or not copy_atom(target, spec.vector * size, 1024 * size)
        ):
            raise SpecError("direct copies need aligned K and V that are near and not paged")
    if spec.lds_bytes > target.shared_bytes:
        raise SpecError(
            f"LDS budget {spec.lds_bytes} > {target.shared_bytes} cap on {target.name}; "
            "use a smaller tile_k or fewer buffers"
        )
