"""Stand-ins for ROCm's libraries, and a way to run a program with them."""

import os
import shutil
import subprocess
import sys

import pytest

from rocke_backend_amdgpu import _comgr, _hip

_PRELUDE = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
typedef unsigned long word;
static void save(const char* name, const void* data, word size) {
  FILE* file = fopen(name, "wb");
  fwrite(data, 1, size, file);
  fclose(file);
}
"""

# Whatever it is asked to compile, it writes that to `given.ll`, and answers with the file `made`.
# Asked to optimise, it answers with the file `optimized`, or else with what it was given.
_COMGR = {
    "get_version": "(word* major, word* minor) { *major = 3; *minor = 0; return 0; }",
    "get_isa_count": "(word* count) { *count = 1; return 0; }",
    "get_isa_name": '(word, const char** name) { *name = "amdgcn-amd-amdhsa--gfx950"; return 0; }',
    "set_data": """(word, word size, const char* data) {
        setenv("STUB_ASKED", memmem(data, size, "__clang_major__", 15) ? "version" : "code", 1);
        save("given.ll", data, size);
        return 0;
    }""",
    "action_info_set_option_list": """(word, const char** options, word count) {
        if (count && !strcmp(options[count - 1], "-S")) setenv("STUB_ASKED", "text", 1);
        return 0;
    }""",
    "get_data": """(word, word* size, char* data) {
        static char answer[1 << 20] = "";
        if (!strcmp(getenv("STUB_ASKED"), "version")) {
          *size = sprintf(answer, "\\nllvm 22\\n");
        } else {
          const char* text = access("optimized", R_OK) ? "given.ll" : "optimized";
          FILE* file = fopen(strcmp(getenv("STUB_ASKED"), "text") ? "made" : text, "rb");
          *size = fread(answer, 1, sizeof answer, file);
          fclose(file);
        }
        if (data) memcpy(data, answer, *size);
        return 0;
    }""",
}

# One gfx950, which runs nothing. It writes what it loads to `loaded`.
_HIP = {
    "hipGetDeviceCount": "(int* count) { *count = 1; return 0; }",
    "hipGetDevicePropertiesR0600": f"""(char* properties) {{
        strcpy(properties + {_hip.Properties.gcnArchName.offset}, "gfx950:sramecc+:xnack-");
        return 0;
    }}""",
    "hipModuleLoadData": """(void*, const char* elf) {
        save("loaded", elf, *(word*)(elf + 40) + 64 * *(unsigned short*)(elf + 60));
        return 0;
    }""",
    "hipModuleUnload": "() { return 0; }",
    "hipMemGetAddressRange": "() { return 500; }",  # hipErrorNotFound
    "hipMemGetAccess": "() { return 1; }",  # hipErrorInvalidValue
    "hipGetLastError": "() { return 0; }",
    "hipPeekAtLastError": "() { return 0; }",
    "hipDeviceSynchronize": "() { return 0; }",
}


def _build(path, functions):
    compiler = shutil.which("c++") or pytest.skip("needs a C++ compiler")
    source = "".join(f'extern "C" int {name}{body}\n' for name, body in functions.items())
    path.parent.mkdir(parents=True, exist_ok=True)
    command = [compiler, "-shared", "-fPIC", "-xc++", "-", "-o", path]
    subprocess.run(command, input=_PRELUDE + source, text=True, check=True)
    return str(path)


def stub_comgr(path, **bodies):
    """The bodies are C, from the parameters on. Any other function succeeds."""
    functions = dict.fromkeys(_comgr.SIGNATURES, "() { return 0; }") | _COMGR | bodies
    return _build(path, {f"amd_comgr_{name}": body for name, body in functions.items()})


def stub_hip(path, **bodies):
    return _build(path, dict.fromkeys(_hip.SIGNATURES, "() { return 0; }") | _HIP | bodies)


def run_in(folder, program, *arguments, **variables):
    """Its output. It has a cache of its own, and none of this process's settings."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("ROCM", "ROCKE", "LD_"))}
    variables = {"ROCKE_CACHE_DIR": folder / "cache", **variables}
    result = subprocess.run(
        [sys.executable, "-c", program, *map(str, arguments)],
        cwd=folder,
        env=kept | {name: str(value) for name, value in variables.items()},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
