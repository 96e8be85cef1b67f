"""Both GEMM sets on the local GPU, beside torch's BLAS: a table, JSON and a plot of each.

The skinny set is replayed from graphs, on both sides.

python benchmarks/gpu_gemm.py FOLDER
"""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for shapes in ("large", "skinny"):
        files = ["-o", f"{folder / shapes}.json", "--plot", f"{folder / shapes}.png"]
        command = [sys.executable, "-m", "rocke", "bench", "gemm", "--set", shapes, *files]
        command += ["--graph"] * (shapes == "skinny")
        subprocess.run(command, check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
