"""What `import rocke` and a first dispatch add to `import numpy`, in fresh processes.

python benchmarks/import_time.py
"""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile

ROUNDS = 15
SCRIPT = """
import time
start = time.perf_counter()
import numpy
middle = time.perf_counter()
import rocke
from rocke_family_gemm import GemmRequest
rocke.dispatch(GemmRequest(4096, 4096, 4096, "bf16", arch="gfx950"))
end = time.perf_counter()

import json, re
heavy = set(re.findall("llvm|amdhip|comgr|torch|libcuda", open("/proc/self/maps").read()))
print(json.dumps([middle - start, end - middle, sorted(heavy)]))
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        # The first run leaves the byte code that an install would.
        variables = {**os.environ, "PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-c", SCRIPT]
        runs = [json.loads(subprocess.check_output(command, env=variables)) for _ in range(ROUNDS)]
    numpy, ours = (statistics.median(run[side] for run in runs[1:]) for side in (0, 1))
    print(f"import numpy {numpy * 1e3:.0f} ms; rocKE adds {ours * 1e3:.0f} ms: {ours / numpy:.2f}")
    print("heavy libraries loaded:", ", ".join(runs[-1][2]) or "none")


if __name__ == "__main__":
    main()
