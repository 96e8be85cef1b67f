"""gfx950's code holds no packed f32 with `op_sel:[0,1]`, and lacks no wait state after an MFMA.

What a repair should give is written by hand, and assembled or disassembled by LLVM's own tools.
"""

import itertools
import re
import shutil
import subprocess
import tempfile

import numpy as np
import pytest

import rocke
from rocke.ir import Vector, f32, global_ptr
from rocke.lang import KernelBuilder, compute, load, store, thread_id
from rocke.testing import cases
from rocke_backend_amdgpu._elf import Elf
from rocke_backend_amdgpu._link import link
from rocke_family_attention import AttentionRequest
from rocke_family_gemm import GemmRequest
from stub_rocm import run_in, stub_comgr, stub_hip
from test_hip_source import clang, source_of

MISCOMPUTED = re.compile(r"v_pk_(?:add|mul|fma)_f32 .*op_sel:\[0,1")
PAIR = Vector(f32, 2)


def tool(name, *arguments, given):
    path = shutil.which(f"{name}-22") or pytest.skip(f"needs {name}-22")
    with tempfile.NamedTemporaryFile() as file:
        file.write(given.encode() if isinstance(given, str) else given)
        file.flush()
        return subprocess.check_output([path, *arguments, file.name])


def disassembled(binary):
    """The kernel's instructions and their words, without the padding after them."""
    text = tool("llvm-objdump", "-d", given=binary).decode()
    rows = re.findall(r"^\t(.*?) *// \w+:((?: \w{8})+)", text, re.M)
    return re.sub(r"(\ns_nop 0 // \w+)+$", "", "\n".join(map(" //".join, rows)))


def line_table(binary):
    """Its addresses and lines, but for the last row, which marks the end of the padding."""
    dump = tool("llvm-dwarfdump", "--debug-line", given=binary).decode()
    return re.findall(r"^(0x\w{16}) +(\d+)", dump, re.M)[:-1]


def object_of(listing):
    options = ("-triple=amdgcn-amd-amdhsa", "-mcpu=gfx950", "-filetype=obj", "-dwarf-version=4")
    return link(tool("llvm-mc", *options, given=listing))


@pytest.fixture(scope="module")
def crossed():
    """A user's kernel that pairs the low half of one vector with the high half of another."""
    with KernelBuilder("crossed", threads=64) as builder:
        x, out = (builder.parameter(n, global_ptr) + thread_id() * 24 for n in ("x", "out"))
        a, b, c = (load(x + 8 * n, PAIR) for n in range(3))
        b = compute("shuffle", b, b, indices=(1, 0), type=PAIR)
        for n, result in enumerate([a + b, a * b, compute("fma", -a, b, c)]):
            store(out + 8 * n, result)
    return builder.kernel


def test_a_users_kernel_keeps_its_packed_arithmetic_and_its_result(crossed):
    assert MISCOMPUTED.search(disassembled(rocke.compile_kernel(crossed, "gfx942").binary))
    compiled = rocke.compile_kernel(crossed, "gfx950")
    for code in (disassembled(compiled.binary), compiled.assembly()):
        assert "v_pk_fma_f32" in code and not MISCOMPUTED.search(code)
    x = np.random.default_rng(0).integers(-99, 99, (64, 3, 2)).astype(np.float32)
    compiled.launch(1, x, out := np.zeros_like(x))
    a, b, c = x[:, 0], x[:, 1, ::-1], x[:, 2]
    assert np.array_equal(out, np.stack([a + b, a * b, c - a * b], 1))


def test_emitted_source_is_safe_with_another_compiler(crossed):
    llvm_ir = rocke.lower_kernel_to_llvm(crossed, "gfx950", flavor="llvm22")
    from_llvm = tool("llc", "-mcpu=gfx950", "-filetype=obj", "-o", "-", given=llvm_ir)
    for binary in (from_llvm, clang(source_of(crossed, "gfx950"))):
        assert "v_mul_f32" in (code := disassembled(binary)) and not MISCOMPUTED.search(code)


def early_uses(code):
    """The instructions that use a 16-pass result before 20 wait states, on any path."""
    lines = code.splitlines()
    sizes = [len(words.split()) for words in re.findall(r"// (.*)", code)]
    starts = list(itertools.accumulate(sizes, initial=0))

    def registers(text):
        spans = re.findall(r"\b([va])\[?(\d+)(?::(\d+))?", text)
        return {(file, n) for file, a, b in spans for n in range(int(a), int(b or a) + 1)}

    def uses(result, at, waited):
        name, first, *_ = (line := lines[at]).split()
        if waited >= 20 or name == "s_endpgm":
            return
        if "mfma" not in name and result & registers(line):
            yield line
        waited += 1 + (int(first) if name == "s_nop" else 0)
        if "branch" in name:
            distance = int(np.uint16(first).view(np.int16))
            yield from uses(result, starts.index(starts[at + 1] + distance), waited)
        if name != "s_branch":
            yield from uses(result, at + 1, waited)

    mfmas = ((at, line) for at, line in enumerate(lines) if "32x32x64_f8f6f4" in line)
    return [use for at, line in mfmas for use in uses(registers(line.split(",")[0]), at + 1, 0)]


@pytest.mark.parametrize(
    ("features", "fields"),
    [
        (64, {"causal": "top_left"}),
        pytest.param(256, {"causal": "top_left", "inputs": "mask"}, marks=pytest.mark.slow),
        pytest.param(128, {"window_left": 100}, marks=pytest.mark.slow),
    ],
)
def test_fp8_attention_waits_for_its_products(features, fields):
    sizes = {"batch": 2, "nhead_q": 8, "nhead_k": 2, "seqlen_q": 4096, "seqlen_k": 4096}
    kind = {"dtype": "float8_e4m3fn", "products": "fp8", "arch": "gfx950"}
    request = AttentionRequest(**sizes, hdim_q=features, **kind, **fields)
    kernel = rocke.dispatch(request).compile().kernels[0]
    code = disassembled(kernel.binary)
    assert "32x32x64_f8f6f4" in code
    assert early_uses(code) == []
    assert disassembled(object_of(kernel.assembly())) == code


def test_in_hip_source_each_long_mfma_brings_a_wait_state_that_clang_does_not_count():
    (case,) = (case for case in cases("attention", "gfx950") if case.name == "fp8-products")
    code = disassembled(clang(source_of(rocke.dispatch(case.request).build()[0], "gfx950")))
    assert early_uses(code) == []
    assert code.count("s_nop 0") >= code.count("32x32x64_f8f6f4") > 0


LONG = "v_mfma_f32_32x32x64_f8f6f4 v[32:47], v[0:7], v[8:15], v[32:47]"
SCALED = LONG.replace("mfma", "mfma_scale") + ", v16, v17 op_sel_hi:[0,0,0]"
SHORT = "v_mfma_f32_32x32x64_f8f6f4 v[32:47], v[0:3], v[8:11], v[32:47] cbsz:4 blgp:4"
NINETEEN = "s_nop 15; s_nop 2"
USES = [
    "v_mov_b32 v1, v47",
    "v_add_f32 v1, v2, v32",
    "v_mov_b32 v40, 0",
    "v_mov_b32_dpp v1, v33 row_shr:1",
    "v_fma_f32 v1, v2, v3, v34",
    "v_pk_mul_f32 v[0:1], v[2:3], v[46:47]",
    "ds_write_b128 v1, v[30:33]",
    "buffer_load_dword v35, v1, s[0:3], 0 offen",
    "global_store_dword v1, v36, s[0:1]",
    "v_mfma_f32_16x16x128_f8f6f4 v[0:3], v[26:33], v[8:15], v[0:3]",
    "v_mfma_scale_f32_16x16x128_f8f6f4 v[0:3], v[8:15], v[8:15], v[0:3], v1, v37 op_sel_hi:[0,0,0]",
]
# Their last words look like the first of a faulty packed instruction, or are cut off wrongly.
EVERY_LENGTH = [
    "s_mov_b32 s0, 0xd3b21000",
    "s_add_u32 s0, 0xd3b21000, s1",
    "s_cmp_eq_u32 s1, 0xd3b21000",
    "s_setreg_imm32_b32 hwreg(1), 0xd3b21000",
    "s_movk_i32 s0, 0xffff",
    "s_waitcnt 0xffff",
    "v_mov_b32 v1, 0xd3b21000",
    "v_fmaak_f32 v1, v2, v3, 0xd3b21000",
    "v_fmamk_f32 v1, v2, 0xd3b21000, v3",
    "v_add_f32_sdwa v1, v2, v3",
    "s_load_dword s0, s[0:1], 0xff",
    SCALED.replace("32:47", "64:79"),
]

# `<a|b>` is a before the repair and b after it; `+` is a wait state that the repair adds.
PROGRAM = [
    *(f"{LONG}; +; {NINETEEN}; {use}" for use in USES),
    f"{SCALED}; +; {NINETEEN}; {USES[0]}",
    f"v_mfma_f32_32x32x4_2b_f16 v[16:47], v[0:1], v[2:3], 0; +; {NINETEEN}; {USES[0]}",
    f"{LONG}; +; {'; '.join(EVERY_LENGTH)}; s_nop {18 - len(EVERY_LENGTH)}; {USES[0]}",
    f"{LONG}; {NINETEEN}; v_mov_b32 v48, v20; {USES[0]}",
    f"{LONG}; {NINETEEN}; s_mov_b32 s32, s33; {USES[0]}",
    f"{SHORT}; {NINETEEN}; {USES[0]}",
    f".Lloop: {USES[0]}; {LONG}; +; s_nop 15; s_nop 1; s_cbranch_scc1 .Lloop; s_nop 9",
    f"s_cbranch_vccz .Lafter; {LONG}; +; .Lafter: s_cbranch_execz .Luse; s_nop 15; s_nop 15",
    f".Luse: s_nop 15; s_nop 1; {USES[0]}",
    "s_getpc_b64 s[0:1]; s_add_u32 s0, s0, table@rel32@lo+4; s_addc_u32 s1, s1, table@rel32@hi+12",
    "s_getpc_b64 s[0:1]; .Lhere: s_add_u32 s0, s0, (.Lfar-.Lhere)&4294967295; s_addc_u32 s1, s1, 0",
    f"s_setpc_b64 s[0:1]; {LONG}; +; {NINETEEN}; .Lfar: {USES[0]}",
    "v_pk_add_f32 v[0:1], <v[2:3], s[4:5] op_sel:[0,1]|s[4:5], v[2:3] op_sel:[1,0]>",
    "v_pk_mul_f32 v[0:1], <2.0, v[4:5] op_sel:[0,1] op_sel_hi:[0,1]"
    "|v[4:5], 2.0 op_sel:[1,0] op_sel_hi:[1,0]> clamp",
    "v_pk_fma_f32 v[0:1], <v[2:3], v[4:5], v[6:7] op_sel:[0,1,1] neg_lo:[1,0,1] neg_hi:[0,1,0]"
    "|v[4:5], v[2:3], v[6:7] op_sel:[1,0,1] neg_lo:[0,1,1] neg_hi:[1,0,0]>",
    "v_pk_add_f32 v[0:1], v[2:3], v[4:5] op_sel:[1,1]",
    "v_pk_mov_b32 v[0:1], v[2:3], v[4:5] op_sel:[0,1]",
    "v_pk_add_f16 v0, v2, v4 op_sel:[0,1]",
    "s_cbranch_scc0 .Lloop; s_endpgm",
]
MODULE = """
.text
.globl k
.type k,@function
.file 1 "body.s"
k:
{}
.Lend: .size k, .Lend-k
.p2alignl 12, 0xbf800000
.rodata
table: .long 1
.amdgpu_metadata
amdhsa.version: [1, 2]
amdhsa.kernels: []
.end_amdgpu_metadata
"""


def program(*, is_repaired, lines):
    text = re.sub(r"<(.*?)\|(.*?)>", r"\2" if is_repaired else r"\1", "; ".join(PROGRAM))
    nop = "\ns_nop 0" * is_repaired
    statements = enumerate(text.replace("; +", nop).split("; "), 1)
    located = (f".loc 1 {n * n}\n" * lines + statement for n, statement in statements)
    return object_of(MODULE.format("\n".join(located)))


def loaded_parts(binary):
    elf = Elf(binary)
    return [section.data for section in elf.sections if section.name in (".text", ".dynsym")]


IN_PYTHON = """
import pathlib, rocke.lang
with rocke.lang.KernelBuilder("k", threads=64) as builder: pass
binary = rocke.compile_kernel(builder.kernel, "gfx950", compiler="comgr").binary
pathlib.Path("loaded").write_bytes(binary)
"""
IN_C = """
import sys
from rocke_engine._engine import native
selection = native().Bundle(sys.argv[1], "gfx950", 2).select("gemm", {"M": 8, "N": 8, "K": 8})
selection.launch({"a": 1 << 20, "b": 2 << 20, "c": 3 << 20}, 0, 0)
"""


@pytest.fixture(scope="module")
def stubs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rocm")
    comgr, hip = stub_comgr(folder / "comgr.so"), stub_hip(folder / "hip.so")
    return {"ROCKE_COMGR_LIB": comgr, "ROCKE_HIP_LIB": hip}


def test_what_comgr_gives_python_is_repaired_with_its_branches_and_lines(stubs, tmp_path):
    (tmp_path / "made").write_bytes(program(is_repaired=False, lines=True))
    run_in(tmp_path, IN_PYTHON, **stubs)
    got, expected = (tmp_path / "loaded").read_bytes(), program(is_repaired=True, lines=True)
    assert disassembled(got) == disassembled(expected)
    assert line_table(got) == line_table(expected) != []
    assert loaded_parts(got) == loaded_parts(expected)


def test_what_comgr_gives_the_c_runtime_is_repaired(stubs, tmp_path):
    rocke.build_bundle(tmp_path / "bundle", [GemmRequest(8, 8, 8, arch="gfx950")])
    (tmp_path / "made").write_bytes(program(is_repaired=False, lines=False))
    run_in(tmp_path, IN_C, tmp_path / "bundle", **stubs)
    assert (tmp_path / "loaded").read_bytes() == program(is_repaired=True, lines=False)
    assert "packed-fp32-ops" not in (tmp_path / "given.ll").read_text()
