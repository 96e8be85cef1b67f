"""`run` takes arrays as they are, refuses what does not fit, and survives corrupt code objects."""

import collections
import contextlib
import mmap
import multiprocessing
import pickle
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rocke
from rocke_emulator import KernelFault, run

from .toolchain import assemble, compile_for_gpu, output_of, tool

COPY = """
    global_load_dword v1, v255, s[4:5] offset:{offset}
    s_waitcnt vmcnt(0)
    global_store_dword v255, v1, s[6:7]
"""


def copied(source, offset=0):
    """The 64 dwords at that offset from the array's first element."""
    out = np.zeros(64, np.uint32)
    run(assemble(COPY.format(offset=offset)), (1,), (64,), [source, out])
    return out.tolist()


def test_a_view_reaches_from_its_lowest_element_to_its_highest():
    numbers = np.arange(200, dtype=np.uint32)
    assert copied(numbers[10:74:9]) == list(range(10, 74))
    assert copied(numbers[73:9:-1], offset=-4 * 63) == list(range(10, 74))
    with pytest.raises(KernelFault, match="outside every array"):
        copied(numbers[10:73])


@pytest.mark.parametrize(
    "view",
    [lambda x: x[:, :15], lambda x: x[::-1, 14::-1].T, lambda x: x.reshape(2, 4, 16)[:, :3]],
)
def test_a_store_may_touch_a_views_elements_and_not_its_gaps(view):
    store = assemble("""
        s_load_dword s8, s[4:5], 0
        s_waitcnt lgkmcnt(0)
        s_add_u32 s6, s6, s8
        s_bfe_i32 s8, s8, 0x1001f
        s_addc_u32 s7, s7, s8
        global_store_dword v0, v0, s[6:7]
    """)
    whole, expected = np.ones((2, 8, 16), np.uint32)
    view(expected)[:] = 0
    for index in range(whole.size):
        offset = np.int32([whole.ctypes.data + 4 * index - view(whole).ctypes.data])
        with contextlib.suppress(KernelFault):
            run(store, (1,), (1,), [offset, view(whole)])
    np.testing.assert_array_equal(whole, expected)


def test_a_hip_compilers_bundle_runs_as_it_is():
    tool("clang-offload-bundler")  # clang calls it, but Debian packages it apart

    def bundle(*archs):
        source = b"__attribute__((global)) void k(int* x) { *x = 7; }"
        flags = ["-xhip", "--cuda-device-only", "-nogpulib", "-nogpuinc", "-O1"]
        return output_of([tool("clang"), *flags, *(f"--offload-arch={a}" for a in archs)], source)

    out, binary = np.zeros(1, np.int32), bundle("gfx90a", "gfx950:xnack-")
    run(binary, (1,), (1,), [out])
    assert out[0] == 7
    with pytest.raises(KernelFault, match=r"gfx90a.*runs gfx942, gfx950"):
        run(bundle("gfx90a"), (1,), (1,), [out])
    for size in (30, 60, len(binary) - 500):
        with pytest.raises(KernelFault, match="invalid code object"):
            run(binary[:size], (1,), (1,), [out])


def test_an_array_is_out_of_reach_once_its_launch_is_over():
    numbers = np.arange(64, dtype=np.uint32)
    copied(numbers)
    with pytest.raises(KernelFault, match="outside every array"):
        copied(np.uint64(numbers.ctypes.data))


def test_addresses_pass_4_gib():
    try:
        memory = mmap.mmap(-1, 2**32 + 4096)
    except OSError as error:
        pytest.skip(f"cannot reserve 4 GiB of addresses: {error}")
    huge = np.frombuffer(memory, np.uint32)
    run(
        assemble("s_add_u32 s5, s5, 1\nglobal_store_dword v255, v0, s[4:5]"),
        (1,),
        (64,),
        [huge, None],
    )
    assert huge[2**30 :][:64].tolist() == list(range(64))
    assert not huge[:64].any()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"code_object": "kernel.co"}, "must be bytes, not str"),
        ({"grid": 4}, "grid must be a tuple"),
        ({"grid": (1, 0)}, "each size of grid .* not 0"),
        ({"grid": (2**31,)}, r"2\^32"),
        ({"block": (1, 1, 1, 1)}, "one to three"),
        ({"block": (32, 32)}, "limit of 512"),
        ({"lds_bytes": 163840}, "LDS 167936 > 163840"),
        ({"lds_bytes": -1}, "lds_bytes"),
        ({"kernel": "tset"}, "no kernel tset; it has test"),
        ({"args": [None]}, "takes 2 arguments"),
        ({"args": [None, 7]}, r"args\[1\].*np.int32"),
        ({"args": [np.int32(7), None]}, r"args\[0\] has 4 bytes.* takes 8"),
        ({"args": [np.array([None]), None]}, "Python objects"),
    ],
)
def test_a_launch_that_does_not_fit_is_refused_before_it_runs(change, words):
    launch = {"code_object": assemble("s_trap 2"), "grid": (1,), "block": (64,), "args": [None] * 2}
    with pytest.raises(rocke.ArgumentError, match=words):
        run(**launch | change)


def test_one_of_several_kernels_must_be_named():
    with pytest.raises(rocke.ArgumentError, match=r"collatz.*kernel="):
        run(compile_for_gpu("programs.cpp", "gfx942", "-O2"), (1,), (1,), [])


def test_the_fault_of_the_lowest_workgroup_is_the_one_raised():
    binary = assemble("s_cmp_ge_u32 s2, 37\ns_cbranch_scc0 1f\ns_trap 2\n1:")
    with pytest.raises(rocke.LaunchError, match=r"workgroup \(37, 0, 0\)") as fault:
        run(binary, (100,), (64,), [None, None])
    copy = pickle.loads(pickle.dumps(fault.value))
    assert (str(copy), copy.kind) == (str(fault.value), "trap")


def test_threads_keep_their_own_results_and_faults():
    def attempt(index):
        with contextlib.suppress(KernelFault):
            return copied(np.full(64, index, np.uint32) if index % 3 else None)[0]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(attempt, range(90))) == [i if i % 3 else None for i in range(90)]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_launch():
    binary = assemble("s_nop 0")
    assert run(binary, (8,), (64,), [None, None]).workgroups == 8
    with multiprocessing.get_context("fork").Pool(1) as pool:
        launch = pool.apply_async(run, (binary, (9,), (64,), [None, None]))
        assert launch.get(timeout=60).workgroups == 9


def patched(binary, offset, replacement):
    return binary[:offset] + replacement + binary[offset + len(replacement) :]


@pytest.mark.parametrize(
    ("damage", "kind", "words"),
    [
        (lambda _: b"", "invalid_code_object", "ELF"),
        (
            lambda binary: patched(binary, 18, b"\x3e\0"),
            "invalid_code_object",
            "not one for an AMD",
        ),
        (lambda binary: patched(binary, 48, b"\x3f"), "wrong_target", "0x3f.*gfx942, gfx950"),
        (lambda binary: binary.replace(b"AMDGPU", b"AMDCPU"), "invalid_code_object", "metadata"),
        (lambda binary: binary.replace(b".symbol", b".cymbal"), "invalid_code_object", r"\.symbol"),
    ],
)
def test_a_damaged_object_is_refused_with_the_cause(damage, kind, words):
    with pytest.raises(KernelFault, match=words) as fault:
        run(damage(assemble("s_nop 0")), (1,), (64,), [None, None])
    assert fault.value.kind == kind


def test_an_object_that_was_not_linked_is_told_so():
    command = [tool("llvm-mc"), "-triple=amdgcn-amd-amdhsa", "-mcpu=gfx942", "-filetype=obj"]
    with pytest.raises(KernelFault, match="link it"):
        run(output_of(command, b"s_endpgm"), (1,), (64,), [])


def test_every_truncation_is_refused():
    binary = assemble("s_nop 0")
    for size in range(4, len(binary), 7):
        with pytest.raises(KernelFault, match="truncated"):
            run(binary[:size], (1,), (64,), [None, None])


@pytest.mark.sample(0)
@pytest.mark.usefixtures("low_instruction_limit")
def test_random_damage_never_crashes(rng):
    binary = compile_for_gpu("programs.cpp", "gfx942", "-O2", "-gline-tables-only")
    extremes = [0, 1, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF]
    outcomes = collections.Counter()
    for _ in range(1500):
        damaged = binary
        for offset in rng.integers(0, len(binary) - 4, 6):
            noise = rng.bytes(1) if rng.random() < 0.7 else struct.pack("<I", rng.choice(extremes))
            damaged = patched(damaged, offset, noise)
        try:
            run(damaged, (1,), (256,), list(np.zeros((2, 1024), np.uint16)), "transpose")
            outcomes["ran"] += 1
        except KernelFault as fault:
            outcomes[fault.kind] += 1
        except rocke.ArgumentError:
            outcomes["refused"] += 1
    assert "internal_error" not in outcomes
    assert min(outcomes["ran"], outcomes["invalid_code_object"]) > 100


@pytest.mark.sample(0)
@pytest.mark.usefixtures("low_instruction_limit")
@pytest.mark.parametrize("arch", ["gfx950", "gfx1151", "gfx1201", "gfx1250"])
def test_random_instructions_never_crash(arch, rng):
    marker = struct.pack("<I", 0xBF800123)
    binary = assemble(".fill 4, 4, 0xbf800123", arch)
    outcomes = collections.Counter()
    for _ in range(4000):
        # Half of them begin as the 64-bit encodings do, which random bits seldom would.
        first = int(rng.integers(2**32)) | int(rng.choice([0, 0xC0000000]))
        code = struct.pack("<I", first) + rng.bytes(8 if arch in ("gfx1201", "gfx1250") else 4)
        try:
            run(patched(binary, binary.index(marker), code), (1,), (64,), [None, None])
            outcomes["ran"] += 1
        except KernelFault as fault:
            outcomes[fault.kind] += 1
    assert "internal_error" not in outcomes
    assert min(outcomes["ran"], outcomes["illegal_instruction"]) > (
        400 if arch == "gfx950" else 200
    )
