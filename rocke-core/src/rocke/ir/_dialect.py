"""What the lowering needs to know about a target's LLVM, as data."""

from __future__ import annotations

from collections.abc import Mapping

from attrs import Factory, frozen


@frozen(kw_only=True)
class Flavor:
    """What differs between LLVM versions. Its templates win over the dialect's."""

    datalayout: str
    kernel_attributes: str
    """Function attributes of a kernel. `$threads` is the workgroup's size."""
    templates: Mapping[str, str] = Factory(dict)


@frozen(kw_only=True)
class Dialect:
    """How a target spells LLVM IR. Its templates win over the ops' own.

    A template's key is an op's name, or `name.type` for the uses whose last result (with none,
    whose last operand) has that type. `parameter_attributes` go by a pointer's address space.
    """

    triple: str
    calling_convention: str
    address_spaces: Mapping[str, int]
    flavors: Mapping[str, Flavor]
    default_flavor: str
    templates: Mapping[str, str] = Factory(dict)
    parameter_attributes: Mapping[str, str] = Factory(dict)
    line_tables: str = "LineTablesOnly"
    module_flags: tuple[str, ...] = ()
