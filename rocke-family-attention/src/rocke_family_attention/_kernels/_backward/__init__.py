"""The kernels of the family `attention_backward`. `_equations` says what they compute."""

from rocke.ir import KernelDef
from rocke.target import Target
from rocke_family_attention._kernels._backward import _elementwise, _tiled
from rocke_family_attention._spec._backward import BackwardSpec
from rocke_family_attention._spec._backward_traits import BackwardTraits


def build(stage: str, name: str, spec: BackwardSpec, target: Target) -> KernelDef:
    """The kernel of a stage, which is `clear`, `merge_dk`, `merge_dv`, or what it computes."""
    if stage == "clear":
        return _elementwise.build_clear(name, spec.forward, target)
    if stage.startswith("merge_"):
        return _elementwise.build_merge(name, spec, target, stage.removeprefix("merge_"))
    if spec.kernel == "scalar":
        return _elementwise.build_scalar(name, spec.forward, target, stage)
    return _tiled.build_tiled(name, BackwardTraits(spec, target, tuple(stage.split("_"))))
