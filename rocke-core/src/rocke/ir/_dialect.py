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
    """How a target spells LLVM IR. Its templates win over the ops' own."""

    triple: str
    calling_convention: str
    address_spaces: Mapping[str, int]
    flavors: Mapping[str, Flavor]
    default_flavor: str
    templates: Mapping[str, str] = Factory(dict)
    module_flags: tuple[str, ...] = ()
