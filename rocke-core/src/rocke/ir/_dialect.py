"""What the lowering needs to know about a target's LLVM, as data, and how an op is spelt by it."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping

from attrs import Factory, frozen

from rocke._errors import IRError, choices
from rocke.ir._nodes import Op, SSAValue
from rocke.ir._opdef import OpDef
from rocke.ir._types import Pointer, Scalar, Token, Type, Vector

_PLACEHOLDER = re.compile(r"\$(?:(\$|[a-z]\w*)|\{([a-z]\w*)(?:\.(type|suffix))?\})", re.ASCII)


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

    def spell(self, type: Type) -> str:
        """A type other than a token, in LLVM IR."""
        if isinstance(type, Scalar):
            return type.llvm
        if isinstance(type, Vector):
            return f"<{type.length} x {type.element.llvm}>"
        assert isinstance(type, Pointer)
        if type.space not in self.address_spaces:
            remedy = choices(type.space, sorted(self.address_spaces))
            raise IRError(f"no address space {type.space!r}; {remedy}")
        return f"ptr addrspace({self.address_spaces[type.space]})"

    def expand(
        self,
        op: Op,
        declared: OpDef,
        flavor: str,
        names: Mapping[SSAValue, str],
        temporary: Callable[[], str],
    ) -> list[str]:
        """The LLVM instructions of an op that has a template.

        `names` has those of its operands and results, and `temporary` gives one for `$tmp`.
        """
        template = self._template(op, declared, flavor)
        roles = (*declared.operands, *declared.results)
        values = dict(zip(roles, (*op.operands, *op.results), strict=True))
        words = {"$": "$", "tmp": temporary() if "$tmp" in template else ""}
        for name, attribute in op.attributes.items():
            if isinstance(attribute, tuple):
                items = ", ".join(f"i32 {item}" for item in attribute)
                words[name] = f"<{len(attribute)} x i32> <{items}>"
            else:
                words[name] = attribute if isinstance(attribute, str) else str(attribute)

        def substitute(match: re.Match[str]) -> str:
            name = match[1] or match[2]
            if name in words and not match[3]:
                return words[name]
            if name not in values or isinstance(values[name].type, Token):
                raise IRError(f"the template of {op.name} uses {match[0]}, which it does not have")
            if match[3]:
                return (self.spell if match[3] == "type" else _suffix)(values[name].type)
            return names[values[name]]

        return list(filter(None, _PLACEHOLDER.sub(substitute, template).split("\n")))

    def _template(self, op: Op, declared: OpDef, flavor: str) -> str:
        own = self.flavors[flavor].templates
        typed = [f"{op.name}.{last.type}" for last in (op.results or op.operands)[-1:]]
        for key in (*typed, op.name):
            if (template := own.get(key, self.templates.get(key))) is not None:
                return template
        if declared.llvm is None:
            raise IRError(f"{op.location or 'kernel'}: this target has no lowering for {op.name}")
        return declared.llvm


def _suffix(type: Type) -> str:
    return f"v{type.length}{type.element}" if isinstance(type, Vector) else str(type)
