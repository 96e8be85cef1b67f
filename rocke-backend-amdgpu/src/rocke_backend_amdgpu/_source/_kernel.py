"""A kernel's file: its heading and signature, its control flow, and which values get a name."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from rocke import UnsupportedError, default_flavor
from rocke.ir import KernelDef, Op, Region, SSAValue, Token, global_ptr, shared_ptr
from rocke.target import Target
from rocke_backend_amdgpu._source._expressions import Expression, constant, type_name
from rocke_backend_amdgpu._source._instructions import Translator
from rocke_backend_amdgpu._source._llvm import Instruction, Untranslatable
from rocke_backend_amdgpu._source._writer import Writer, wrapped

_LONGEST = 48  # characters of an expression that is written where it is used
_LONG_MFMA = re.compile(r"@llvm\.amdgcn\.mfma\.scale\.f32\.32x32x64\..*v8i32")

_HEADING = """\
// {name}, for {processor}, in workgroups of {threads} threads. Written by rocKE.
// It needs no header. With the clang of LLVM {version}, this makes a code object of it:
//   clang -xhip --offload-arch={processor} --cuda-device-only -nogpuinc -nogpulib -O3 \\
//     --no-gpu-bundle-output FILE -o kernel.hsaco

#ifndef __global__
#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __shared__ __attribute__((shared))
#endif"""


def hip_source(kernel: KernelDef, target: Target) -> str:
    """Of a kernel that has been through all the passes."""
    if target.backend != "amdgpu":
        raise UnsupportedError(f"HIP is for AMD targets, and {target.name} is not one")
    flavor, writer = default_flavor(target), Writer()
    body = _Body(kernel, target, flavor, writer)
    parameters = ", ".join(body.parameter(*parameter) for parameter in kernel.parameters)
    body.block(kernel.ops)

    features = _features(target.dialect.flavors[flavor].kernel_attributes)
    sizes = f"amdgpu_flat_work_group_size({kernel.threads}, {kernel.threads})"
    # The label lets a kernel have any name, even one of C++'s own words.
    signature = f"__global__ void kernel({parameters})"
    facts = {"processor": target.processor, "version": flavor.removeprefix("llvm")}
    paragraphs = [
        _HEADING.format(name=kernel.name, threads=kernel.threads, **facts),
        f"namespace rocke_{kernel.name} {{",
        *writer.declarations(f"__attribute__((always_inline{features})) __device__ inline"),
        f"__attribute__(({sizes}{features}))\n" + wrapped(f'{signature} __asm("{kernel.name}");'),
        "\n".join(
            [wrapped(f"{signature} {{"), "#pragma clang fp contract(off)", *writer.lines, "}"]
        ),
        f"}}  // namespace rocke_{kernel.name}\n",
    ]
    return "\n\n".join(paragraphs)


def _features(attributes: str) -> str:
    """Those that the dialect turns on or off, as one more of clang's attributes."""
    if not (match := re.search(r'"target-features"="([^"]*)"', attributes)):
        return ""
    words = (f"no{word}" if word[0] == "-" else word[1:] for word in match[1].split(","))
    return f', target("{",".join(words)}")'


def _data(values: Sequence[SSAValue]) -> list[SSAValue]:
    return [value for value in values if not isinstance(value.type, Token)]


class _Body:
    def __init__(self, kernel: KernelDef, target: Target, flavor: str, writer: Writer) -> None:
        self._target, self._flavor, self._writer = target, flavor, writer
        self._values: dict[SSAValue, Expression] = {}
        self._uses = Counter(value for op in kernel.walk() for value in op.operands)

    def parameter(self, name: str, value: SSAValue) -> str:
        name, type = f"arg_{name}", value.type
        self._target.dialect.spell(type)  # It refuses an address space that the target lacks.
        self._values[value] = Expression(
            f"global_ptr({name})" if type == global_ptr else name, type
        )
        return f"{'void*' if type == global_ptr else type_name(type)} {name}"

    def block(self, ops: Sequence[Op]) -> None:
        used_here = {value for op in ops for value in op.operands}
        for op in ops:
            self._writer.location = op.location
            match op.name:
                case "const":
                    self._values[op.results[0]] = constant(op.results[0].type, op.integer("value"))
                case "shared_alloc":
                    self._allocate(op)
                case "for":
                    self._loop(op)
                case "while":
                    self._while(op)
                case "if":
                    self._branch(op)
                case "yield":
                    pass
                case _:
                    for value, result in self._expand(op).items():
                        is_short = all(len(e.text) <= _LONGEST for e in result.items or [result])
                        is_inlined = is_short and self._uses[value] == 1 and value in used_here
                        self._values[value] = result if is_inlined else self._writer.named(result)

    def _expand(self, op: Op) -> dict[SSAValue, Expression]:
        names = {value: f"%{n}" for n, value in enumerate((*op.operands, *op.results))}
        values = {names[value]: self._values[value] for value in _data(op.operands)}
        translator, declared = Translator(self._writer, values), self._target.op_table[op.name]
        for line in self._target.dialect.expand(op, declared, self._flavor, names, lambda: "%t"):
            try:
                instruction = Instruction.parse(line)
                if (result := translator.translate(instruction)) and instruction.result:
                    is_long = _LONG_MFMA.search(line)
                    values[instruction.result] = self._after_nop(result) if is_long else result
            except Untranslatable:
                raise UnsupportedError(
                    f"{op.location or 'kernel'}: {op.name} has an instruction with no translation "
                    f"to HIP: {line}"
                ) from None
        return {value: values[names[value]] for value in _data(op.results)}

    def _after_nop(self, result: Expression) -> Expression:
        """LLVM can miss one wait state (see `_errata`), and does not count inline assembly's."""
        variable = self._writer.copied(result, "")
        self._writer.line(f'asm("s_nop 0" : "+v"({variable}));')
        return variable

    def _allocate(self, op: Op) -> None:
        name, size, align = self._writer.fresh("lds"), op.integer("bytes"), op.integer("align")
        self._writer.line(f"alignas({align}) __shared__ char {name}[{size}];")
        self._values[op.results[0]] = Expression(f"shared_ptr({name})", shared_ptr)

    def _region(self, region: Region, variables: Sequence[Expression]) -> None:
        """Its ops, and then what it yields is assigned to `variables`, as if all at once."""
        with self._writer.indented():
            self.block(region.ops)
            changed: dict[str, Expression] = {}
            for variable, value in zip(variables, _data(region.yielded), strict=True):
                new = self._values[value]
                if changed.keys() & re.findall(r"\w+", new.text):
                    new = self._writer.copied(new)
                if new.text != variable.text:
                    changed[variable.text] = new
            for name, new in changed.items():
                self._writer.line(f"{name} = {new.text};")

    def _state(self, loop: Op) -> list[Expression]:
        """Declares a variable for each value that the loop carries."""
        variables = [self._writer.copied(self._values[value], "") for value in _data(loop.initial)]
        for side in (loop.carried, loop.results):
            self._values.update(zip(_data(side), variables, strict=True))
        return variables

    def _while(self, op: Op) -> None:
        variables = self._state(op)
        self._writer.line("#pragma nounroll")
        self._writer.line(f"while ({variables[0].text}) {{")
        self._region(op.regions[0], variables)
        self._writer.line("}")

    def _loop(self, op: Op) -> None:
        (region,), writer = op.regions, self._writer
        start, stop, step = (self._values[value].signed for value in op.operands[:3])
        variables = self._state(op)
        name, type = writer.fresh("n"), region.arguments[0].type
        counter = Expression(f"{type_name(type)}({name})", type, as_signed=name)
        self._values[region.arguments[0]] = counter
        writer.line("#pragma nounroll")
        writer.line(f"for ({type} {name} = {start}; {name} < {stop}; {name} += {step}) {{")
        self._region(region, variables)
        writer.line("}")

    def _branch(self, op: Op) -> None:
        (then, otherwise), writer = op.regions, self._writer
        variables = [Expression(writer.fresh(), value.type) for value in _data(op.results)]
        for variable in variables:
            writer.line(f"{type_name(variable.type)} {variable};")
        self._values.update(zip(_data(op.results), variables, strict=True))
        writer.line(f"if ({self._values[op.operands[0]].text}) {{")
        self._region(then, variables)
        if variables or len(otherwise.ops) > 1:
            writer.line("} else {")
            self._region(otherwise, variables)
        writer.line("}")
