"""Builds test kernels with LLVM's own tools. A test that needs a missing tool is skipped."""

import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

import rocke_emulator
from rocke._compile._cache import load, store

KERNELS = Path(__file__).parent / "kernels"
LANES = np.arange(64, dtype=np.uint32)
CDNA, WAVE32 = rocke_emulator.TARGETS[:2], rocke_emulator.TARGETS[2:]

# The body starts on line 1 of its own file, with its two pointers in s[4:5] and s[6:7], the
# workgroup's number in s2 (before GFX12), the work-item's in v0, and four times that in v255.
_WRAPPER = """
.text
.globl test
.p2align 8
.type test,@function
test:
  s_load_dwordx4 s[4:7], s[0:1], 0
  v_lshlrev_b32 v255, 2, v0
  {settle}
.file 1 "body.s"
{body}
  s_endpgm
.rodata
.p2align 6
.amdhsa_kernel test
  .amdhsa_user_sgpr_kernarg_segment_ptr 1
  .amdhsa_group_segment_fixed_size {lds_bytes}
  .amdhsa_private_segment_fixed_size 16
  .amdhsa_float_denorm_mode_32 3
  .amdhsa_next_free_vgpr {vgprs}
  .amdhsa_next_free_sgpr 96
  {layout}
.end_amdhsa_kernel
.amdgpu_metadata
amdhsa.version: [1, 2]
amdhsa.kernels:
  - {{.name: test, .symbol: test.kd, .kernarg_segment_size: 16, .kernarg_segment_align: 8,
     .group_segment_fixed_size: {lds_bytes}, .private_segment_fixed_size: 16,
     .wavefront_size: {lanes}, .sgpr_count: 96, .vgpr_count: {vgprs}, .max_flat_workgroup_size: 512,
     .args: [{{.offset: 0, .size: 8, .value_kind: global_buffer}},
             {{.offset: 8, .size: 8, .value_kind: global_buffer}}]}}
.end_amdgpu_metadata
"""


def tool(name):
    path = shutil.which(f"{name}-22")
    if path is None:
        pytest.skip(f"{name}-22 is not installed")
    return path


def output_of(command, stdin=None):
    """The file that a command writes when it is given `-o FILE`. Later runs reuse it."""
    inputs = [word.read_bytes() if isinstance(word, Path) else word for word in command]
    key = repr((Path(command[0]).stat().st_mtime_ns, inputs, stdin))
    if (made := load(key)) is not None:
        return made
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "input"), Path(folder, "output")
        if stdin is not None:
            source.write_bytes(stdin)
            command = [*command, source]
        done = subprocess.run([*command, "-o", result], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        store(key, made := result.read_bytes())
        return made


def link(relocatable):
    return output_of([tool("ld.lld"), "-shared"], relocatable)


def lanes_of(arch):
    return 64 if arch in CDNA else 32


def settle(arch):
    """Waits for every load."""
    return "s_waitcnt vmcnt(0) lgkmcnt(0)" if arch in CDNA else "s_wait_idle"


def nops(wait_states):
    return "\n".join(f"s_nop {min(left, 16) - 1}" for left in range(wait_states, 0, -16))


@functools.cache
def assemble(body, arch="gfx950", lds_bytes=4096):
    """The code object of a kernel with that body. Its lines are numbered as those of `body.s`."""
    lines = enumerate(body.strip().splitlines(), 1)
    located = "\n".join(f".loc 1 {number}\n{line}" for number, line in lines)
    source = _WRAPPER.format(
        body=located,
        lds_bytes=lds_bytes,
        settle=settle(arch),
        lanes=lanes_of(arch),
        vgprs={"gfx1151": 256, "gfx1201": 256, "gfx1250": 1024}.get(arch, 512),
        layout=".amdhsa_accum_offset 256" if arch in CDNA else ".amdhsa_wavefront_size32 1",
    )
    command = [tool("llvm-mc"), "-triple=amdgcn-amd-amdhsa", f"-mcpu={arch}", "-filetype=obj"]
    if arch in WAVE32:
        command.append("-mattr=+real-true16")
    return link(output_of(command, source.encode()))


_CLANG_FLAGS = ("-std=c++20", "-ffp-contract=off", "-fno-math-errno", "-fwrapv")


@functools.cache
def compile_for_gpu(name, arch, *flags):
    target = ["--target=amdgcn-amd-amdhsa", f"-mcpu={arch}", "-nogpulib", "-fvisibility=hidden"]
    return link(output_of([tool("clang"), *target, *_CLANG_FLAGS, *flags, "-c", KERNELS / name]))


def compile_for_host(name):
    """A shared library."""
    flags = [*_CLANG_FLAGS, "-O1", "-shared", "-fPIC"]
    return output_of([tool("clang"), *flags, KERNELS / name, "-lm"])


def on_registers(body, registers, arch="gfx950", memory=None, *, check=True):
    """Run `body` in one wave whose v0, v1, ... hold the rows of `registers`, and return them.

    `memory`, if given, is at s[6:7].
    """
    rows = np.ascontiguousarray(registers).view(np.uint32).copy()

    lanes = lanes_of(arch)
    step = f"v_add{'' if arch in CDNA else '_nc'}_u32 v254, {4 * lanes}, v254"

    def for_each_row(access):
        steps = (f"{access.format(row)}\n{step}" for row in range(len(rows)))
        return "\n".join(["v_mov_b32 v254, v255", *steps])

    reset = f"{settle(arch)}\ns_mov_b64 exec, -1\n{nops(20)}"
    loads = for_each_row("global_load_dword v{}, v254, s[4:5]")
    stores = for_each_row("global_store_dword v254, v{}, s[4:5]")
    program = "\n".join([loads, reset, body, reset, stores])
    rocke_emulator.run(assemble(program, arch), (1,), (lanes,), [rows, memory], check=check)
    return rows


def buffer_over_memory(records):
    """Instructions that make s[8:11] a raw buffer of that many bytes at s[6:7]."""
    return f"s_mov_b64 s[8:9], s[6:7]\ns_mov_b32 s10, {records}\ns_mov_b32 s11, 0x20000\n"
