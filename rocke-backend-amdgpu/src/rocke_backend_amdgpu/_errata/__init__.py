"""Keeps gfx950's code clear of one fault of the chip, and one of LLVM.

Packed f32. While any MFMA is in flight on the compute unit, `v_pk_{add,mul,fma}_f32` with
`op_sel:[0,1]` can read its second source as zero. The LLVM IR forbids packed f32, so it is safe
with any compiler. That costs a decode loop a tenth more instructions, so rocKE's own compilers
lift the ban, and the first two sources of such an instruction are commuted afterwards.

Wait states. The result of a 16-pass MFMA needs 20 before it is used, but LLVM looks only 19 back.
So it pads every use but one that comes after exactly 19. Such an MFMA gets an `s_nop`.

The C runtime does the same, in `cpp/src/rocm/errata.cpp`.
"""

from rocke_backend_amdgpu._errata._repair import REVISION, repaired, repaired_listing

__all__ = ["REVISION", "repaired", "repaired_listing"]
