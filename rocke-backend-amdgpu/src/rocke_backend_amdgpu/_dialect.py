"""How the portable ops are spelt for LLVM's AMDGPU target, in each flavor."""

from __future__ import annotations

from rocke.ir import Dialect, Flavor
from rocke_backend_amdgpu._lanes import pinned_permlanes

TRIPLE = "amdgcn-amd-amdhsa"

HAS_ERRATA = "gfx950"
"""The processor whose code `_errata` repairs."""
NO_PACKED_F32 = '"target-features"="-packed-fp32-ops"'

# A window is a raw buffer of nearly 2 GiB, or of nothing. The hardware drops accesses past its end,
# so a mask is just an offset there. `soffset` stays 0: sources disagree on whether it is checked.
MASKED_OFFSET = "$tmp = select i1 $mask, i32 $offset, i32 -2147483648\n"
_WITH_IMMEDIATE = "$tmp.sum = add i32 $offset, $immediate\n" + MASKED_OFFSET.replace(
    "$offset", "$tmp.sum"
)
_WINDOW_BYTES = 2**31 - 16  # LLVM 20 selects a power of two in vector registers, at great cost

# After a load to LDS, LLVM waits for all of them before any LDS read that it cannot tell apart
# from them, which would undo the derived counts. Reads are ordered by barriers, not by aliasing.
_COPIES = '!{!{!"copies", !{!"rocke"}}}'
IS_COPY = f", !alias.scope {_COPIES}"
IS_READ = f', !alias.scope !{{!{{!"reads", !{{!"rocke"}}}}}}, !noalias {_COPIES}'

_FENCE = "call void @llvm.amdgcn.sched.barrier(i32 0)"
MAY_WRITE = 'call void asm sideeffect "", "~{memory}"()'
"""LLVM sinks a load past fences and barriers, to the block that uses it, but not past this."""


def _barrier(*waits: str, has_banks: bool) -> str:
    """A workgroup fence would wait for the loads in flight. These only hold the compiler back.

    Where registers lie in banks, LLVM 22 moves a switch of banks from after a barrier to before the
    instruction that precedes it. So nothing may be scheduled beside one.
    """
    fence, meet = 'fence syncscope("wavefront")', "call void @llvm.amdgcn.s.barrier()"
    if has_banks:
        meet = f"{_FENCE}\n{meet}\n{_FENCE}"
    return "\n".join([f"{fence} release", MAY_WRITE, *waits, meet, f"{fence} acquire"])


_MFMA, _TRANSCENDENTAL = 0x8, 0x400  # the scheduler's kinds of instruction

# Without these promises, LLVM makes most atomics loops of compare and swap, for the sake of memory
# that lies across PCIe.
_RELAXED = 'syncscope("agent") monotonic'
_IN_DEVICE_MEMORY = ", !amdgpu.no.fine.grained.memory !{}, !amdgpu.ignore.denormal.mode !{}"

_APPROXIMATIONS = {
    "log2": "log", "sqrt": "sqrt", "rsqrt": "rsq", "reciprocal": "rcp", "sin": "sin", "cos": "cos",
}  # fmt: skip

_TEMPLATES = {
    "atomic": (
        "$out = atomicrmw $operation ptr addrspace(1) $address, ${value.type} $value "
        f"{_RELAXED}{_IN_DEVICE_MEMORY}"
    ),
    "atomic_compare_exchange": (
        "$tmp = cmpxchg ptr addrspace(1) $address, ${value.type} $expected, ${value.type} $value "
        f"{_RELAXED} monotonic\n"
        "$out = extractvalue { ${value.type}, i1 } $tmp, 0"
    ),
    "device_fence": 'fence syncscope("agent") $order',
    "thread_id": "$out = call i32 @llvm.amdgcn.workitem.id.x()",
    "block_id": "$out = call i32 @llvm.amdgcn.workgroup.id.${axis}()",
    "uniform": "$out = call i32 @llvm.amdgcn.readfirstlane.i32(i32 $a)",
    "lane_read": (
        "$tmp = shl i32 $lane, 2\n$out = call i32 @llvm.amdgcn.ds.bpermute(i32 $tmp, i32 $a)"
    ),
    "global_fence": 'fence syncscope("workgroup") $order',
    "schedule_join": _FENCE,
    "schedule_fence": _FENCE,
    "schedule_turn": "\n".join(
        f"call void @llvm.amdgcn.sched.group.barrier(i32 {kinds}, i32 {count}, i32 0)"
        for kinds, count in ((_MFMA, 1), (_TRANSCENDENTAL, "$exponentials"))
    ),
    "exp2.f32": "$out = call float @llvm.amdgcn.exp2.f32(float $a)",
    **{
        f"approx_{name}": f"$out = call float @llvm.amdgcn.{own}.f32(float $a)"
        for name, own in _APPROXIMATIONS.items()
    },
    "shared_load": "$out = load ${out.type}, ptr addrspace(3) $address, align $align" + IS_READ,
    "window_load": (
        _WITH_IMMEDIATE + "$out = call ${out.type} @llvm.amdgcn.raw.ptr.buffer.load.${out.suffix}"
        "(ptr addrspace(8) $window, i32 $tmp, i32 0, i32 0)"
    ),
    "window_store": (
        _WITH_IMMEDIATE + "call void @llvm.amdgcn.raw.ptr.buffer.store.${value.suffix}"
        "(${value.type} $value, ptr addrspace(8) $window, i32 $tmp, i32 0, i32 0)"
    ),
}


def _flavor(
    version: int, lanes: int, buffer_flags: int, attributes: str, has_agprs: bool
) -> Flavor:
    buffer, suffix, size = (
        ("p8:128:128", "p1", "i32") if version < 22 else ("p8:128:128:128:48", "p8.p1", "i64")
    )
    spaces = "".join(f"-p{space}:32:32" for space in range(10, 16)) if version >= 23 else ""
    # Without accumulation registers, LLVM cannot split the file and copy between the halves.
    no_agprs = '"amdgpu-no-agpr" ' if version < 22 else '"amdgpu-agpr-alloc"="0" '
    return Flavor(
        datalayout=(
            f"e{'-m:e' if version >= 22 else ''}-p:64:64-p1:64:64-p2:32:32-p3:32:32-p4:64:64"
            f"-p5:32:32-p6:32:32-p7:160:256:256:32-{buffer}-p9:192:256:256:32{spaces}-i64:64"
            "-v16:16-v24:32-v32:32-v48:64-v96:128-v192:256-v256:256-v512:512-v1024:1024"
            "-v2048:2048-n32:64-S32-A5-G1-ni:7:8:9"
        ),
        kernel_attributes=(
            f'nounwind "amdgpu-flat-work-group-size"="$threads,$threads" {no_agprs * has_agprs}'
            f'"uniform-work-group-size"="true" {attributes}'
        ).strip(),
        templates={
            "window": (
                f"$tmp = select i1 $enabled, {size} {_WINDOW_BYTES}, {size} 0\n"
                f"$out = call ptr addrspace(8) @llvm.amdgcn.make.buffer.rsrc.{suffix}"
                f"(ptr addrspace(1) $base, i16 0, {size} $tmp, i32 {buffer_flags})"
            ),
            **(pinned_permlanes(lanes) if version < 22 else {}),
        },
    )


_VERSIONS = (20, 22, 23, 24)


def flavor_of(llvm_major: int) -> str:
    """The flavor that a version of LLVM reads."""
    return f"llvm{max((v for v in _VERSIONS if v <= llvm_major), default=_VERSIONS[0])}"


def dialect(
    *,
    lanes: int,
    lds_wait: str,
    buffer_flags: int,
    has_agprs: bool,
    store_wait: str = "",
    attributes: str = "",
    has_banks: bool = False,
    first_llvm: int = 20,
) -> Dialect:
    """Of one generation of chips.

    Args:
        lds_wait: Waits for the wave's accesses to LDS.
        buffer_flags: The last word of a raw buffer's descriptor.
        store_wait: Waits for the wave's stores, on chips where a workgroup's fence does not.
        attributes: More of them, for every kernel.
        has_banks: A lane can have more than 256 registers, by switching between banks.
        first_llvm: The oldest flavor that knows the chips.
    """
    ballot = f"$tmp = call i{lanes} @llvm.amdgcn.ballot.i{lanes}(i1 $a)"
    versions = (version for version in _VERSIONS if version >= first_llvm)
    return Dialect(
        triple=TRIPLE,
        calling_convention="amdgpu_kernel",
        address_spaces={"global": 1, "shared": 3, "window": 8},
        flavors={
            f"llvm{v}": _flavor(v, lanes, buffer_flags, attributes, has_agprs) for v in versions
        },
        default_flavor="llvm22",
        templates={
            **_TEMPLATES,
            "lane_any": f"{ballot}\n$out = icmp ne i{lanes} $tmp, 0",
            "store_wait": store_wait,
            "barrier": _barrier(lds_wait, has_banks=has_banks),
            "turn_barrier": _barrier(has_banks=has_banks),
        },
        module_flags=('!{i32 1, !"amdhsa_code_object_version", i32 500}',),
    )
