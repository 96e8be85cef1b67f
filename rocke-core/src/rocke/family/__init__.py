"""Declares an operator once, and derives a family of kernels from that.

A `Signature` lists tensors over named axes, and scalars. From it come the request, the problem
that C states, the binding of users' arrays and its checks, the commands' options, random inputs,
and a kernel's parameters and views. `family` adds a kernel, its candidates and its reference.
"""

from rocke._dtypes import is_number
from rocke._registry import signatures
from rocke.family._binding import Binding, broadcast_shapes, broadcast_to, merge_leading
from rocke.family._builder import ArrayLike, DTypeLike, FamilyBuilder, family, family_from, hooks
from rocke.family._config import Choice, Config, choice
from rocke.family._parameters import Parameters
from rocke.family._reduction import ReductionWorkspace, StreamK, reduction_workspace, stream_k
from rocke.family._scalars import (
    Constant,
    DType,
    Field,
    Flag,
    Float,
    Int,
    Option,
    Size,
    Text,
    Word,
    read_dtype,
    read_float,
    read_integer,
)
from rocke.family._signature import Signature
from rocke.family._tensors import (
    ALIGNMENT,
    Declaration,
    In,
    InOut,
    Out,
    Scratch,
    is_distinct,
    is_one_of,
    itemsize_of,
)

__all__ = [
    "ALIGNMENT", "ArrayLike", "Binding", "Choice", "Config", "Constant", "DType", "DTypeLike",
    "Declaration", "FamilyBuilder", "Field", "Flag", "Float", "In", "InOut", "Int", "Option", "Out",
    "Parameters", "ReductionWorkspace", "Scratch", "Signature", "Size", "StreamK", "Text", "Word",
    "broadcast_shapes", "broadcast_to", "choice", "family", "family_from", "hooks", "is_distinct",
    "is_number", "is_one_of", "itemsize_of", "merge_leading", "read_dtype", "read_float",
    "read_integer", "reduction_workspace", "signatures", "stream_k",
]  # fmt: skip
