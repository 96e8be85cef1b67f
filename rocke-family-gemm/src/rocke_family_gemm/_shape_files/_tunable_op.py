"""Finds the products in the files of PyTorch's TunableOp, and states them as hipblaslt-bench would.

A row has an operator and its parameters, such as `GemmTunableOp_Half_TN,tn_40_8_200_ld_200_200_40`.
A tuned one adds a kernel and a time.
"""

from __future__ import annotations

import re

from rocke_family_gemm._shape_files._hipblaslt import Cells, Found, matches, yaml_pairs

_ROW = re.compile(r"TunableOp_.*|[,;\t][nt][nt]_\d+_\d+_\d+.*")
"""A row from its operator on, or from its parameters if it has lost that."""
_ARCH = re.compile(r"GCN_ARCH_NAME\W+(\w+)")
_TYPE = r"Float8_[^\W_]+|[^_\s,]+"
_SIGNATURE = re.compile(
    rf"TunableOp_(?P<first>{_TYPE})(?:_(?P<second>{_TYPE})_(?P<result>{_TYPE}))?_[NT][NT]\W+"
    r"(?P<transA>[nt])(?P<transB>[nt])_(?P<m>\d+)_(?P<n>\d+)_(?P<k>\d+)(?:_B_(?P<batch_count>\d+))?"
    r"(?:_ld_(?P<lda>\d+)_(?P<ldb>\d+)_(?P<ldd>\d+))?"
    r"(?:_rw_(?P<rowwise>[01]))?(?:_bias_(?P<bias>\w+))?(?!\w)",
    re.IGNORECASE,
)
_OPERATORS = ("Gemm", "GemmAndBias", "GemmStridedBatched", "ScaledGemm")
_NAMES = {"float": "fp32", "double": "fp64"}
_LOGGED = ("stride_a", "stride_b", "stride_d", "alpha", "beta", "activation")
"""What only the entry has that `PYTORCH_TUNABLEOP_BLAS_LOG` adds to a row."""


def scan(text: str) -> Found:
    rows = [*matches(_ROW, text), *matches(_ARCH, text)]
    device: Cells = {}
    for line, found in sorted(rows, key=lambda row: row[0]):
        if found.re is _ARCH:
            device = {"gcnArchName": found[1]}
            continue
        operator = re.split(r"\W", text[max(found.start() - 40, 0) : found.start()])[-1]
        signature = _SIGNATURE.match(found[0])
        if not found[0].startswith("TunableOp_"):
            yield line, "it has TunableOp's parameters, but no operator"
        elif operator not in _OPERATORS:
            yield line, f"{operator}TunableOp is no GEMM"
        elif not signature or (operator == "GemmStridedBatched") != bool(signature["batch_count"]):
            yield line, "its parameters are cut short, or are not in a form that TunableOp writes"
        else:
            logged = {name: x for name, x in yaml_pairs(found[0]) if name in _LOGGED}
            yield line, _cells(operator, signature) | logged | device


def _cells(operator: str, signature: re.Match[str]) -> Cells:
    cells = {name: value for name, value in signature.groupdict().items() if value}
    # The types are in torch's order, and the rest in BLAS's.
    first = cells.pop("first")
    types = {"b_type": first, "a_type": cells.pop("second", first)}
    types["d_type"] = cells.pop("result", first)
    if (bias := cells.pop("bias", first if operator == "GemmAndBias" else "None")) != "None":
        types["bias_type"], cells["bias_vector"] = bias, "true"
    if operator == "ScaledGemm":
        cells["scaleA"] = cells["scaleB"] = "v" if cells.pop("rowwise", "0") == "1" else "s"
    return cells | {column: _NAMES.get(name.lower(), name) for column, name in types.items()}
