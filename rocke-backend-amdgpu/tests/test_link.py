"""Our linker, against `ld.lld` and through LLVM's own readers."""

import json
import re
import shutil
import subprocess

import pytest

import rocke
from rocke_backend_amdgpu._elf import require_whole
from rocke_backend_amdgpu._link import link
from rocke_backend_amdgpu._llvmlite import Embedded

TABLE = """
target triple = "amdgcn-amd-amdhsa"
@table = internal addrspace(4) constant [3 x i32] [i32 11, i32 22, i32 33]
define amdgpu_kernel void @first(ptr addrspace(1) %out, i32 %i) {
  %entry = getelementptr i32, ptr addrspace(4) @table, i32 %i
  %value = load i32, ptr addrspace(4) %entry
  store i32 %value, ptr addrspace(1) %out
  ret void
}
define amdgpu_kernel void @second() { ret void }
"""


def llvm(tool, *arguments):
    path = shutil.which(f"{tool}-22") or pytest.skip(f"needs {tool}-22")
    result = subprocess.run([path, *arguments], capture_output=True, text=True, check=True)
    assert not result.stderr
    return result.stdout


def what_a_loader_sees(path):
    """All that must agree, with each address turned into what it points to."""
    data = path.read_bytes()
    flags = ["--elf-output-style=JSON", "--file-header", "--segments", "--dyn-symbols"]
    (file,) = json.loads(llvm("llvm-readelf", *flags, path))
    loads = [s["ProgramHeader"] for s in file["ProgramHeaders"]]
    loads = [s for s in loads if s["Type"]["Name"] == "PT_LOAD"]
    assert all((s["VirtualAddress"] - s["Offset"]) % s["Alignment"] == 0 for s in loads)

    def read(address, size):
        (segment,) = (s for s in loads if 0 <= address - s["VirtualAddress"] < s["FileSize"])
        start = segment["Offset"] + address - segment["VirtualAddress"]
        return data[start : start + size], segment["Flags"]["Value"]

    seen = {key: file["ElfHeader"][key] for key in ("Ident", "Type", "Machine", "Flags")}
    symbols = {s["Symbol"]["Name"]["Name"]: s["Symbol"] for s in file["DynamicSymbols"][1:]}
    for name, symbol in symbols.items():
        contents, permissions = read(symbol["Value"], symbol["Size"])
        if name.endswith(".kd"):
            entry = symbol["Value"] + int.from_bytes(contents[16:24], "little", signed=True)
            assert entry == symbols[name[:-3]]["Value"] and entry % 256 == 0
            contents = contents[:16] + contents[24:]
        else:
            listing = llvm("llvm-objdump", "-l", "-d", f"--disassemble-symbols={name}", path)
            contents = re.findall(r"^; .*|^\t.*?(?= *//)", listing, re.MULTILINE)
            if found := re.search(r"s_add_u32 .*0x(\w+) *// (\w+):", listing):
                place = (int(found[2], 16) + int(found[1], 16)) % 2**32
                contents = [line.partition("0x")[0] for line in contents], read(place, 12)
        kind = [symbol[key] for key in ("Size", "Binding", "Type", "Other")]
        seen[name] = contents, permissions, kind
    return seen, llvm("llvm-readelf", "--notes", path)


@pytest.mark.parametrize("module", ["kernel with source lines", "two kernels and a table"])
def test_a_code_object_agrees_with_llds(compiled, tmp_path, module):
    source = TABLE if "table" in module else compiled.llvm_ir
    relocatable, ours, theirs = (tmp_path / name for name in ("object", "ours", "theirs"))
    relocatable.write_bytes(Embedded("gfx942").relocatable(source))
    ours.write_bytes(link(relocatable.read_bytes()))
    llvm("ld.lld", "-shared", relocatable, "-o", theirs)
    assert what_a_loader_sees(ours) == what_a_loader_sees(theirs)
    assert "first" in llvm("llvm-readelf", "--hash-symbols", ours) or "table" not in module


def test_an_undefined_symbol_is_named():
    source = TABLE.replace(
        "{ ret void }", "{ call void @absent() ret void } declare void @absent()"
    )
    with pytest.raises(rocke.CompileError, match="uses absent"):
        link(Embedded("gfx942").relocatable(source))


def test_a_truncated_code_object_never_reaches_a_driver(compiled):
    require_whole(compiled.binary)
    for length in range(0, len(compiled.binary), 37):
        with pytest.raises(rocke.ArgumentError, match="cut short|not a code object"):
            require_whole(compiled.binary[:length])
