"""A target is data: its limits, its atoms, and how it spells LLVM IR."""

from __future__ import annotations

import functools
import hashlib
import json
from collections.abc import Mapping
from typing import SupportsIndex

import attrs
from attrs import Factory, field, frozen

from rocke._dtypes import FLOAT8, dtype_name
from rocke.ir import CORE_OPS, Dialect, OpDef, Queue, Scalar
from rocke.layout import Layout

__all__ = [
    "BankRule", "CopyAtom", "MmaAtom", "RegisterPool", "ScaledMmaAtom", "SharedMmaAtom", "Target",
    "TensorCopyAtom", "TransposeAtom",
]  # fmt: skip

_PACK_VERSION = 1


@frozen(kw_only=True)
class _Atom:
    listing: str = ""
    """A regular expression that finds the instruction in the compiler's listing, for tests."""


@frozen(kw_only=True)
class _ProductAtom(_Atom):
    """Where the bytes of i8 operands are floats, `encoding` is the `dtype_name` of a's, and
    `b_encoding` of b's. The k axis counts bytes, even where each packs two numbers.

    Attributes:
        attributes: Of the op, where several atoms share one.
        sum_bits: The bits that a running sum keeps, if they are fewer than its type has.
        sum_error: If the chip sums less exactly than fp32 in a way that is not documented, the
            error to allow in a sum of K terms: this times √K · 2⁻²³ of the sum of their sizes.
    """

    op: str
    dtype: Scalar
    acc_dtype: Scalar
    a: Layout
    acc: Layout
    encoding: str = ""
    b_encoding: str = Factory(lambda self: self.encoding, takes_self=True)
    attributes: Mapping[str, str] = field(factory=dict, hash=False)
    sum_bits: int | None = None
    sum_error: float = 0

    @property
    def name(self) -> str:
        """It tells a target's atoms apart."""
        return "_".join([self.op, *self.attributes.values()])

    @property
    def formats(self) -> tuple[str, str]:
        """What a and b hold, by `dtype_name`. Choose an atom by this: i8 stands for many."""
        plain = dtype_name(self.dtype)
        return self.encoding or plain, self.b_encoding or plain

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.acc.shape["m"], self.acc.shape["n"], self.a.shape["k"]


@frozen(kw_only=True)
class MmaAtom(_ProductAtom):
    """One matrix instruction of a wave: `acc[m, n] += sum over k of a[m, k] * b[n, k]`.

    `op` takes a, b and acc, and gives the new acc. Operands are bit-cast to the types it declares.

    Attributes:
        may_sink: The compiler could move it into a branch that only some lanes take. The target
            then declares the op `pin`, which uses an i32 where it stands.
    """

    b: Layout
    may_sink: bool = False


@frozen(kw_only=True)
class ScaledMmaAtom(MmaAtom):
    """One that first multiplies each block of neighbouring terms by a power of two.

    `op` then also takes a scale for a and one for b, each a `float8_e8m0fnu` in the low byte of an
    i32. In the layouts `a_scale` and `b_scale`, k counts the blocks.
    """

    a_scale: Layout
    b_scale: Layout

    @property
    def block(self) -> int:
        """Its extent along k."""
        return self.shape[2] // self.a_scale.shape["k"]


@frozen(kw_only=True)
class SharedMmaAtom(_ProductAtom):
    """An asynchronous matrix instruction of several waves, which reads b from shared memory.

    Operands lie there as the target's `tensor_copy` leaves them. `op` takes the addresses of a and
    b and then each register of acc, and gives each register anew. `op_from_registers` takes a as
    an i32 vector in the layout `a`. For an operand x in shared memory, the attribute `x_offset`
    adds bytes to its address, `x_panel` is the bytes from one panel to the next, and
    `x_transposed` is 1 where the rows do not run along k. With `accumulate` 0, acc is ignored.
    Unless it `can_transpose`, the rows must run along k. Integer sums are bit-cast to f32.

    `begin` takes and gives the registers before a run of them. `commit` gives the run's token, and
    `end` takes and gives the registers after a wait on that.
    """

    op_from_registers: str
    begin: str
    commit: str
    end: str
    can_transpose: bool = True


@frozen(kw_only=True)
class TensorCopyAtom(_Atom):
    """Copies boxes between a tensor and shared memory. It reads zeros past the edges.

    A box is a *panel*: up to `max_rows` rows of `row_bytes`. Within shared memory, each pair in
    `flips` is an address bit and another that it flips. The tensor's address and strides are
    multiples of `alignment` bytes. Its strides are below 2**40, and its extents below 2**31.
    """

    row_bytes: int
    max_rows: int
    flips: tuple[tuple[int, int], ...]
    alignment: int

    @property
    def period(self) -> int:
        """The bytes after which the flips repeat. Panels are aligned to it."""
        return 2 << max(source for source, _ in self.flips)


@frozen(kw_only=True)
class CopyAtom(_Atom):
    """An asynchronous copy from global to shared memory.

    `op(window, offset, mask, destination)` gives a token. Lane i's `bytes` land at
    `destination + i * bytes`, and are zeros where a `window_load` would give zeros.

    One that cannot mask its lanes is `op(source, destination)`, and each lane has its own of both.
    """

    op: str
    bytes: int
    can_mask: bool = True


@frozen(kw_only=True)
class TransposeAtom(_Atom):
    """A read of shared memory whose lanes then exchange elements of `bits` bits.

    `op(address)` reads consecutive elements. For each bit of the element and lane numbers *as
    read*, `register` and `lane` name the bit that it becomes, such as `("lane", 2)`.
    """

    op: str
    bits: int
    register: tuple[tuple[str, int], ...]
    lane: tuple[tuple[str, int], ...]


@frozen(kw_only=True)
class BankRule:
    """Shared memory has `banks` banks of 4 bytes, and serves a wave in phases.

    Lanes conflict only within a phase. By bytes a lane, `read` and `write` give the lane numbers
    whose XORs make up the phase of lane 0; the other phases are its cosets.
    """

    banks: int
    read: Mapping[int, tuple[int, ...]]
    write: Mapping[int, tuple[int, ...]]


@frozen(kw_only=True)
class RegisterPool:
    """A workgroup has `registers` in all, which groups of `waves` waves can hand to each other.

    A thread has a multiple of `step`, and at most `most`.
    """

    registers: int
    waves: int
    step: int
    most: int


@frozen(kw_only=True, eq=False)
class Target:
    """One GPU architecture.

    Attributes:
        processor: What compilers and drivers call the chip, if not `name`.
        backend: Which compilers serve it.
        api: Which runtime launches on it.
        is_default: `arch=None` means this target where there is no GPU.
        max_threads: In a workgroup.
        max_grid_threads: In all the workgroups of a launch.
        max_registers: The most registers of 32 bits that one thread can have.
        min_atomic_bytes: An atomic on less rewrites the aligned word of so many bytes round it.
        max_cluster: The most workgroups in a cluster. It is 1 where there are no clusters.
        dies: Consecutive workgroups go to this many dies in turn, each with its own cache.
    """

    name: str
    processor: str = Factory(lambda self: self.name, takes_self=True)
    aliases: tuple[str, ...] = ()
    description: str
    backend: str
    api: str
    is_default: bool = False
    wave_size: int
    max_threads: int
    max_grid_threads: int
    max_registers: int = 256
    shared_bytes: int
    compute_units: int
    dies: int = 1
    max_cluster: int = 1
    min_atomic_bytes: int = 4
    banks: BankRule
    mma_atoms: tuple[MmaAtom, ...] = ()
    scaled_mma_atoms: tuple[ScaledMmaAtom, ...] = ()
    shared_mma_atoms: tuple[SharedMmaAtom, ...] = ()
    tensor_copy: TensorCopyAtom | None = None
    register_pool: RegisterPool | None = None
    copy_atoms: tuple[CopyAtom, ...] = ()
    transpose_atoms: tuple[TransposeAtom, ...] = ()
    queues: Mapping[str, Queue] = Factory(dict)
    ops: tuple[OpDef, ...] = ()
    dialect: Dialect

    @functools.cached_property
    def op_table(self) -> Mapping[str, OpDef]:
        """The portable ops and the target's own, by name."""
        return {**CORE_OPS, **{op.name: op for op in self.ops}}

    @functools.cached_property
    def facts(self) -> Mapping[str, int]:
        """What a selection rule may read, as `field("target.dies")` and so on."""
        names = ("wave_size", "max_threads", "max_registers", "shared_bytes", "compute_units")
        halves = [atom for atom in self.mma_atoms if atom.dtype.bytes == 2]
        smallest = min(halves, key=lambda atom: atom.shape, default=None)
        formats = {atom.formats for atom in self.mma_atoms}
        return {
            **{f"target.multiplies_{name}": (name, name) in formats for name in FLOAT8},
            "target.mixes_formats": any(a != b for a, b in formats),
            **{f"target.{name}": getattr(self, name) for name in names},
            "target.dies": self.dies,
            "target.max_cluster": self.max_cluster,
            "target.tensor_copy": self.tensor_copy is not None,
            "target.copy_bytes": max((atom.bytes for atom in self.copy_atoms), default=0),
            "target.masks_copies": any(atom.can_mask for atom in self.copy_atoms),
            "target.atom_rows": max((atom.shape[0] for atom in halves), default=0),
            "target.atom_depth": smallest.shape[2] if smallest else 0,
            "target.operand_copies": 2 ** sum(not x for x in smallest.a.lane) if smallest else 1,
            "target.shared_atom_rows": max((x.shape[0] for x in self.shared_mma_atoms), default=0),
        }

    def pack(self) -> str:
        """The target as canonical JSON, with every op that a kernel for it may use."""
        return self._pack

    @functools.cached_property
    def _pack(self) -> str:
        ops = [self.op_table[name] for name in sorted(self.op_table)]
        data = {"format": "rocke.target", "version": _PACK_VERSION, **_plain(self), "ops": ops}
        return json.dumps(data, default=_plain_value, separators=(",", ":"))

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.pack().encode()).hexdigest()

    def __repr__(self) -> str:
        return f"<Target {self.name}>"


def _plain(record: attrs.AttrsInstance) -> dict[str, object]:
    # Operands and axes are ordered; every other mapping is sorted.
    ordered = ("operands", "results", "shape")
    return {
        name: dict(sorted(value.items()))
        if isinstance(value, Mapping) and name not in ordered
        else value
        for name, value in attrs.asdict(record, recurse=False).items()
    }


def _plain_value(value: attrs.AttrsInstance | Mapping[str, int] | SupportsIndex) -> object:
    if isinstance(value, SupportsIndex):
        return int(value)
    if isinstance(value, Scalar):
        return value.name
    return dict(value) if isinstance(value, Mapping) else _plain(value)
