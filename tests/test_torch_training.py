"""The example's transformer block learns with rocKE's kernels as it does with PyTorch's."""

import copy
import runpy
from collections import Counter

import pytest

import rocke
from manual import ROOT
from rocke.plugin import Placeholder

torch = pytest.importorskip("torch")
rocke_torch = pytest.importorskip("rocke_torch")


@pytest.mark.parametrize("arch", ["gfx950", "sm90"])
def test_the_loss_of_a_compiled_block_follows_eager_pytorchs(arch, emulation, monkeypatch):
    example = runpy.run_path(str(ROOT / "examples" / "train_block.py"))
    model, batches = example["prepare"]("cpu" if emulation else "cuda")
    backend = rocke_torch.Backend(emulate=arch if emulation else None)
    compiled = torch.compile(copy.deepcopy(model), backend=backend, fullgraph=True)
    theirs = list(example["train"](model, batches))

    calls, run = Counter(), rocke.run

    def counted(name, first, *others, **options):
        calls.update([] if isinstance(first, Placeholder) else [name])
        return run(name, first, *others, **options)

    monkeypatch.setattr(rocke, "run", counted)
    steps = example["train"](compiled, batches)
    ours = [next(steps)]
    assert calls == {"gemm": 5, "attention": 1}
    ours += steps

    assert calls == {"gemm": 20 * 15, "attention": 20, "attention_backward": 20}
    assert all(decision.is_replaced for decision in backend.decisions)
    assert not emulation or emulation.counters["mfma"]
    assert ours == pytest.approx(theirs, rel=0.01)
    assert ours[-1] < 0.75 * ours[0]
