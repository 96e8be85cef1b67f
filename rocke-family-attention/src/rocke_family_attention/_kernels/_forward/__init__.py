"""The forward pass's kernels, by their stages in a program."""

from collections.abc import Callable
from functools import partial

from rocke.ir import KernelDef
from rocke.target import Target
from rocke_family_attention._kernels._eight_bit import _key_biases, _quantise
from rocke_family_attention._kernels._forward import _elementwise, _tiled
from rocke_family_attention._kernels._sparse._tile_lists import build_lists
from rocke_family_attention._spec._forward import AttentionSpec

BUILDERS: dict[str, Callable[[str, AttentionSpec, Target], KernelDef]] = {
    **{f"append_{x}": partial(_elementwise.build_append, tensor=x) for x in "qkv"},
    "biases": _key_biases.build_key_biases,
    "sums": _quantise.build_sums,
    **{f"quantise_{x}": partial(_quantise.build_quantise, tensor=x) for x in "qk"},
    "transpose": _quantise.build_transpose,
    "lists": build_lists,
    "tiled": _tiled.build_tiled,
    "scalar": _elementwise.build_scalar,
    "merge": _elementwise.build_merge,
}
