"""What a plugin declares. A plugin is a module of hooks, named by a `rocke` entry point."""

from rocke._dtypes import dtype_name, numpy_dtype, scalar_type
from rocke._errors import choices
from rocke._fork import no_fork
from rocke.plugin._backend import (
    Compiler,
    Device,
    Emulator,
    Engine,
    Lowering,
    Pass,
    Resources,
    Runtime,
    Template,
    Toolchain,
    pack_arguments,
)
from rocke.plugin._command import Command, Runner
from rocke.plugin._extent import Axis, Extent
from rocke.plugin._family import (
    Array,
    Call,
    Candidate,
    Case,
    Conformance,
    Expected,
    Family,
    Heuristic,
    Launch,
    Program,
    Request,
    Space,
    TensorMap,
)
from rocke.plugin._hooks import API_VERSION, hookimpl
from rocke.plugin._isolation import isolated
from rocke.plugin._problem import Fact, Input, Problem
from rocke.plugin._rule_set import RuleSet
from rocke.plugin._shape_format import ShapeFile, ShapeFormat
from rocke.plugin._table import tuning_table
from rocke.plugin._tensor import Placeholder, Storage, Tensor

__all__ = [
    "API_VERSION", "Array", "Axis", "Call", "Candidate", "Case", "Command", "Compiler",
    "Conformance", "Device", "Emulator", "Engine", "Expected", "Extent", "Fact", "Family",
    "Heuristic", "Input", "Launch", "Lowering", "Pass", "Placeholder", "Problem", "Program",
    "Request", "Resources", "RuleSet", "Runner", "Runtime", "ShapeFile", "ShapeFormat", "Space",
    "Storage", "Template", "Tensor", "TensorMap", "Toolchain", "choices", "dtype_name", "hookimpl",
    "isolated", "no_fork", "numpy_dtype", "pack_arguments", "scalar_type", "tuning_table",
]  # fmt: skip
