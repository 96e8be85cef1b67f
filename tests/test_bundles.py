"""Building bundles, serving from them in Python, and what both readers refuse."""

import json
import shutil
import types
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import rocke
import stranger
from rocke._bundle._format import checksum
from rocke._cli.main import main
from rocke._runtime._serving import serving_now
from rocke.expr import field
from rocke.ir import f32, global_ptr, u16
from rocke.lang import KernelBuilder, store
from rocke.plugin import Candidate, hookimpl
from rocke.testing import use_plugins
from rocke_engine._engine import native
from rocke_family_gemm import GemmRequest, matmul

VERSION_1 = Path(__file__).parents[1] / "cpp" / "tests" / "bundle-v1"
ODD = GemmRequest(33, 33, 33, arch="gfx942")


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def ones(m, n, k, dtype=np.float16):
    return np.ones((m, k), dtype), np.ones((n, k), dtype).T


def test_the_same_options_give_the_same_bytes_wherever_they_go(tmp_path, monkeypatch):
    options = "--family gemm --arch gfx942,sm90 --set m=300 --set N=8 --set gemm.K=[64] --set "
    for name in ("first", "second/deeper"):
        monkeypatch.setenv("ROCKE_CACHE_DIR", str(tmp_path / f"cache-{len(name)}"))
        arguments = [
            "bundle",
            "-o",
            tmp_path / name,
            *options.split(),
            "dtype=bf16",
            "--set=batch=1",
        ]
        result = CliRunner().invoke(main, arguments)
        assert "2 programs for gfx942, sm90" in result.stdout, result.output
    files = contents(tmp_path / "first")
    assert files == contents(tmp_path / "second" / "deeper")
    assert not any(str(tmp_path).encode() in data for data in files.values())
    request = GemmRequest(300, 8, 64, "bf16", arch="sm90")
    (stored,) = rocke.open_bundle(tmp_path / "first").plan(request).kernels
    assert stored.binary == rocke.dispatch(request).compile().kernels[0].binary


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--set=dtyp=bf16", "no request has the field 'dtyp'"),
        ("--set=M=large", "'large' is not a valid integer"),
        ("--set=M=[]", "M has no values"),
        ("--set=dtype=int4", "dtype 'int4' is not supported"),
        ("--set=dtype=fp16,int4", "dtype 'int4' is not supported"),
        ("--arch=gfx90a", "unknown arch 'gfx90a'"),
        ("--no-binaries --compiler=comgr", "no binaries are wanted"),
    ],
)
def test_a_bad_option_is_named_and_nothing_is_written(tmp_path, option, message):
    arguments = ["bundle", "-o", tmp_path / "b", "--family=gemm", *option.split()]
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code
    assert message in result.output
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("setting", ["page_size=32", 'inputs=["block_table,seqused_k"]'])
def test_a_setting_applies_to_the_grids_that_it_suits(tmp_path, setting):
    settings = setting, "dtype=bf16", "hdim_q=64", "nhead_k=8", "seqlen_q=1", "batch=512"
    options = ["--no-binaries", "--family=attention", *(f"--set={each}" for each in settings)]
    result = CliRunner().invoke(main, ["bundle", "-o", tmp_path, *options])
    assert "1 programs" in result.stdout, result.output


def test_the_folder_itself_stays_and_a_killed_build_does_not_block_it(tmp_path, monkeypatch):
    (folder := tmp_path / "bundle").mkdir(mode=0o750)
    shutil.copytree(VERSION_1, folder / f".rocke-{'0' * 32}.tmp")
    before = folder.stat()
    monkeypatch.chdir(folder)
    for _ in range(2):
        rocke.build_bundle(".", [ODD], binaries=False)
    assert sorted(path.name for path in Path().iterdir()) == ["gfx942", "manifest.json"]
    assert (folder.stat().st_ino, folder.stat().st_mode) == (before.st_ino, before.st_mode)


def test_only_an_earlier_bundle_is_replaced_and_only_by_a_whole_one(tmp_path):
    folder = shutil.copytree(VERSION_1, tmp_path / "bundle")

    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        rocke.build_bundle(folder, [ODD], binaries=False, progress=interrupt)
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(rocke.BundleError, match="holds notes.txt"):
        rocke.build_bundle(folder, [ODD])
    (folder / "notes.txt").unlink()
    assert contents(folder) == contents(VERSION_1)

    bundle = rocke.build_bundle(folder, [ODD], binaries=False)
    assert [path.name for path in tmp_path.iterdir()] == ["bundle"]
    assert not list(folder.rglob("*.bin"))
    with rocke.serve(compile=False), pytest.raises(rocke.CompileError, match="forbidden"):
        bundle.plan(ODD)
    assert (bundle.plan(ODD)(*ones(5, 6, 7)) == 7).all()


def test_a_stored_bundle_of_version_1_serves_with_no_compiler(monkeypatch, caplog):
    bundle = rocke.open_bundle(VERSION_1)
    assert "the bundle's build id is" in caplog.text
    with pytest.raises(rocke.BundleError, match="build id"):
        rocke.open_bundle(VERSION_1, exact_build=True)
    monkeypatch.setattr("rocke._compile._kernels.find_toolchain", None)
    with rocke.serve(bundle, compile=False):
        for sizes in (33, 33, 33), (256, 128, 64):
            assert (matmul(*ones(*sizes), arch="gfx942") == sizes[2]).all()
        assert rocke.dispatch(ODD).compile().kernels[0].resources.lds_bytes == 8192


def test_what_no_bundle_has_is_compiled_unless_that_is_forbidden():
    bundle, request = rocke.open_bundle(VERSION_1), GemmRequest(8, 8, 8, "bf16", arch="gfx942")
    pinned = rocke.dispatch(ODD, candidate="general", spec={"tile_k": 64})
    with rocke.serve(bundle):
        assert rocke.dispatch(request).compile().spec.dtype_a == "bf16"
    with rocke.serve(bundle, compile=False), rocke.serve():
        for attempt in (
            rocke.dispatch(request).compile,
            pinned.compile,
            lambda: rocke.compile_kernel(pinned.build()[0], "gfx942"),
        ):
            with pytest.raises(rocke.CompileError, match="compiling is forbidden"):
                attempt()
    with pytest.raises(rocke.UnsupportedError, match="nor a kernel that can stand in"):
        bundle.plan(request)
    with pytest.raises(rocke.BundleError, match="is for gfx942, not for 'gfx950'"):
        bundle.plan(GemmRequest(8, 8, 8, arch="gfx950"))


def test_a_block_that_has_ended_leaves_nothing_behind_in_another_threads():
    bundle = rocke.open_bundle(VERSION_1)
    first = rocke.serve(bundle, compile=False)
    first.__enter__()
    with rocke.serve():
        first.__exit__(None, None, None)
        assert (serving_now().bundles, serving_now().may_compile) == ((), True)


def test_a_bundle_without_binaries_does_not_hide_one_that_has_them(tmp_path):
    bundles = rocke.build_bundle(tmp_path, [ODD], binaries=False), rocke.open_bundle(VERSION_1)
    with rocke.serve(*bundles, compile=False):
        assert rocke.dispatch(ODD).compile().kernels[0].binary


def with_candidate(**fields):
    candidate = Candidate(name="mine", family="scale", description="", **fields)
    plugin = types.SimpleNamespace(rocke_candidates=hookimpl(lambda: [candidate]))
    return use_plugins({"stranger": stranger.Plugin(), "mine": plugin})


def test_a_rank_may_be_a_float_and_a_float_field_be_given_an_int(tmp_path):
    with with_candidate(spec={"threads": 512}, rank=field("size") * 0.001):
        requests = [stranger.Request(size, 3, "gfx950") for size in (1900, 2100)]
        rocke.build_bundle(tmp_path, requests, binaries=False)
    bundle = native().Bundle(str(tmp_path), "gfx950", 0)
    chosen = (bundle.select("scale", {"size": size, "factor": 0.5}) for size in (1900, 2100))
    assert [each.describe()["candidate"] for each in chosen] == ["mine", "sized"]


@pytest.mark.parametrize("rank", [float("inf"), 2**64])
def test_no_bundle_is_made_that_only_python_could_read(tmp_path, rank):
    with (
        with_candidate(spec={"threads": 512}, rank=rank),
        pytest.raises(rocke.BundleError, match=f"holds {rank}"),
    ):
        rocke.build_bundle(tmp_path, [stranger.Request(8, arch="gfx950")], binaries=False)


def test_a_strangers_family_is_bundled_and_its_function_is_frozen(tmp_path):
    with use_plugins({"stranger": stranger.Plugin()}):
        requests = [stranger.Request(size, arch="gfx950") for size in (100, 101, 5000)]
        rocke.build_bundle(tmp_path, requests)
    bundle = native().Bundle(str(tmp_path), "gfx950", 0)
    chosen = [bundle.select("scale", {"size": size}).describe() for size in (100, 101, 103, 2000)]
    assert [each["kernels"][0][1:] for each in chosen] == [
        ((2, 1, 1), 64),
        ((1, 1, 1), 128),
        ((2, 1, 1), 64),
        ((8, 1, 1), 256),
    ]


@pytest.mark.parametrize("binaries", [False, True])
def test_an_unsigned_parameter_keeps_its_range(tmp_path, monkeypatch, binaries):
    def build(threads, target):
        with KernelBuilder("scale", threads=threads, target=target) as builder:
            store(builder.parameter("x", global_ptr), builder.parameter("size", u16))
            builder.parameter("factor", f32)
        return builder.kernel

    monkeypatch.setattr(stranger, "build", build)
    with use_plugins({"stranger": stranger.Plugin()}):
        request = stranger.Request(40000, arch="gfx950")
        bundle = rocke.build_bundle(tmp_path, [request], binaries=binaries)
        with rocke.serve(bundle):
            (kernel,) = rocke.dispatch(request).compile().kernels
    kernel.launch(1, x := np.zeros(1, np.uint16), 65535, 0)
    assert x[0] == 65535
    in_c = native().Bundle(str(tmp_path), "gfx950", 0)
    in_c.select("scale", {"size": 65535})
    with pytest.raises(RuntimeError, match="size would be 65536; it must be 0 to 65535"):
        in_c.select("scale", {"size": 65536})


def edit(change, *, signed=False):
    def damage(folder):
        manifest = json.loads((folder / "manifest.json").read_text())
        change(manifest)
        if signed:
            manifest["checksum"] = checksum(manifest["targets"])
        (folder / "manifest.json").write_text(json.dumps(manifest))

    return damage


def first_kernel(manifest):
    return manifest["targets"]["gfx942"]["kernels"][0]


def rewrite(pattern, change):
    return lambda folder: (path := next(folder.rglob(pattern))).write_bytes(
        change(path.read_bytes())
    )


def point_at(path):
    return edit(lambda m: first_kernel(m)["binary"].update(path=path), signed=True)


def link_outside(folder):
    inside = next(folder.rglob("*.bin"))
    inside.symlink_to(inside.rename(folder.parent / "outside.bin"))


def make_huge(folder):
    with (folder / "manifest.json").open("ab") as file:
        file.truncate(2**33)


DAMAGE = {
    "no folder": (shutil.rmtree, "No such file"),
    "no code object": (lambda folder: next(folder.rglob("*.bin")).unlink(), "No such file"),
    "short manifest": (rewrite("manifest.json", lambda data: data[:5000]), "cut short"),
    "empty manifest": (rewrite("manifest.json", lambda data: b""), "cut short"),
    "deep manifest": (rewrite("manifest.json", lambda data: b"[" * 10**6), "nest more than 256"),
    "huge manifest": (make_huge, "the limit is 67108864"),
    "short code object": (rewrite("*.bin", lambda data: data[:-1]), r"has \d+ bytes, not"),
    "altered code object": (rewrite("*.bin", lambda data: data[:-1] + b"!"), "bin was altered"),
    "altered IR": (rewrite("*.ir", lambda data: data.replace(b"add", b"sub")), "ir was altered"),
    "altered pack": (rewrite("target.json", bytes.swapcase), "target.json was altered"),
    "altered rule": (edit(lambda m: first_kernel(m).update(threads=64)), "json was altered"),
    "other format": (edit(lambda m: m.update(format="rocke.target")), "format"),
    "later version": (edit(lambda m: m.update(version=3, targets=0)), "version 3.*upgrade"),
    "later ABI": (edit(lambda m: m.update(abi=2)), "ABI version is 2.*upgrade"),
    "missing key": (edit(lambda m: first_kernel(m).pop("ir"), signed=True), "'ir'"),
    "parent path": (point_at("gfx942/../../outside.bin"), "could leave the bundle"),
    "absolute path": (point_at(str(VERSION_1 / "manifest.json")), "could leave the bundle"),
    "link": (link_outside, "could leave the bundle"),
    "folder": (point_at("gfx942"), "not a plain file"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_both_readers_refuse_a_damaged_bundle(tmp_path, kind):
    folder, (damage, message) = shutil.copytree(VERSION_1, tmp_path / "bundle"), DAMAGE[kind]
    damage(folder)
    with pytest.raises(rocke.BundleError, match=message):
        rocke.open_bundle(folder)
    with pytest.raises(RuntimeError, match=message):
        native().Bundle(str(folder), "gfx942", 0)


def test_c_refuses_an_array_of_more_axes_than_it_can_search(tmp_path):
    def add_axes(manifest):
        manifest["targets"]["gfx942"]["families"]["gemm"]["extents"]["a"]["axes"] *= 99

    rocke.build_bundle(tmp_path, [GemmRequest(33, 33, 33, arch="gfx942")], binaries=False)
    edit(add_axes, signed=True)(tmp_path)
    with pytest.raises(RuntimeError, match="an array has 297 axes; the limit is 64"):
        native().Bundle(str(tmp_path), "gfx942", 0)


def test_a_manifest_may_be_laid_out_anew_and_a_bundle_reached_by_a_link(tmp_path):
    folder = shutil.copytree(VERSION_1, tmp_path / "a bündle")
    text = json.dumps(json.loads((folder / "manifest.json").read_text()), indent=2, sort_keys=True)
    (folder / "manifest.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    (link := tmp_path / "link").symlink_to(folder)
    chosen = native().Bundle(str(link), "gfx942", 0).select("gemm", dict.fromkeys("MNK", 1))
    assert rocke.open_bundle(link).kernel_ids == (chosen.describe()["kernel_id"],)
