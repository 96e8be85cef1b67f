"""A function that is called like an operator: checked, specialised, tuned, compiled and cached."""

from __future__ import annotations

import functools
import inspect
import math
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, overload

import numpy as np

from rocke._errors import ArgumentError, PluginError, choices
from rocke._kernel._annotations import signature_of
from rocke._kernel._cases import Cases, Maker
from rocke._kernel._constants import Constants, Fields, Tune, spelt
from rocke._registry import add_own_family
from rocke._trace._rewrite import inline
from rocke.family import FamilyBuilder, hooks
from rocke.lang._tracer import here

if TYPE_CHECKING:
    from rocke._kernel._calls import Caller
    from rocke._kernel._report import Report
    from rocke._runtime._plan import Plan


class Kernel:
    """What `@rocke.kernel` makes of a function. Call it as the function is declared.

    A call takes NumPy arrays, or any library's tensors on a GPU, with any strides. It checks their
    types and sizes, allocates the outputs that are not passed, and returns all the outputs. It also
    takes `waves=` to state the workgroup's size, and `arch=`, `stream=` and `workspace=`.

    The function is compiled for its constants, the arrays' types, and how the arrays lie.
    """

    def __init__(self, function: Callable[..., Any], tune: Tune) -> None:
        if not inspect.isfunction(function):
            raise PluginError(
                f"{here()}: a kernel is a function, not {function!r:.60}; pass `tune` by name"
            )
        functools.update_wrapper(self, function)
        self._function, self.signature = inline(function), signature_of(function)
        self._constants = Constants(function, tune)
        parameters = inspect.signature(function).parameters
        self._positional = [name for name in parameters if name not in self._constants.names]
        declared = self.signature.declared
        self._keywords = {*declared.keywords, *declared.fields}
        self._numbers = [x for x, y in declared.keywords.items() if not (y.axes or y.is_output)]
        self._callers: dict[str, Caller] = {}

    def __repr__(self) -> str:
        return f"<Kernel {self._function.__name__}>"

    def __getitem__(self, grid: object) -> NoReturn:
        raise ArgumentError(f"{here()}: a kernel states its own grid(), so call it with no [...]")

    def _builder(self, name: str, options: Sequence[Fields]) -> FamilyBuilder:
        builder = FamilyBuilder(name, self.signature, self._constants.config(options))
        builder.kernel(self._function)
        return builder

    def _parted(
        self, arguments: Sequence[Any], named: Mapping[str, Any]
    ) -> tuple[Caller, dict[str, Any]]:
        """What serves a call's constants, and its other arguments by name."""
        name = self._function.__name__
        if len(arguments) > len(self._positional):
            raise ArgumentError(
                f"{name} takes {', '.join(self._positional)}, but is given {len(arguments)} "
                "arguments; constants go by name"
            )
        given, constants = dict(zip(self._positional, arguments, strict=False)), dict[str, Any]()
        for keyword, value in named.items():
            if keyword in given:
                raise ArgumentError(f"{name} is given {keyword} twice")
            if keyword in self._constants.names:
                constants[keyword] = value
            elif keyword in self._keywords:
                given[keyword] = value
            else:
                known = [*self._positional, *self._constants.names]
                raise ArgumentError(f"{name} takes no {keyword!r}; {choices(keyword, known)}")
        for keyword in self._numbers:  # NumPy gives a reduction's result as no array.
            if isinstance(given.get(keyword), np.generic):
                given[keyword] = np.asarray(given[keyword])
        fields = self._constants.fields(constants)
        if not (caller := self._callers.get(key := repr(fields))):
            from rocke._kernel._calls import Caller  # An installed family need not load all that.

            options = self._constants.options(fields)
            made = Caller(self._builder(name, options), options, self._function)
            caller = self._callers.setdefault(key, made)
        return caller, given

    def __call__(
        self,
        /,
        *arguments: Any,
        arch: str | None = None,
        stream: object = None,
        workspace: Any = None,
        **named: Any,
    ) -> Any:
        if (torch := sys.modules.get("torch")) and torch.compiler.is_compiling():
            from rocke._kernel._untraced import untraced

            return untraced(self._call, arguments, named, arch, stream, workspace)
        return self._call(arguments, named, arch, stream, workspace)

    def _call(self, arguments: Sequence[Any], named: Mapping[str, Any], *options: Any) -> Any:
        caller, given = self._parted(arguments, named)
        return caller(given, *options)

    def plan(self, /, *arguments: Any, arch: str | None = None, **named: Any) -> Plan:
        """What a call would run. It has the `spec`, and the `kernels` with their assembly."""
        caller, given = self._parted(arguments, named)
        return caller.prepare(given, arch, None, None).plan

    def explain(self, /, *arguments: Any, arch: str | None = None, **named: Any) -> str:
        """What a call would run, and all that was inferred for it."""
        caller, given = self._parted(arguments, named)
        plan, constants, *_ = caller.prepare(given, arch, None, None)
        used, chosen = plan.kernels[-1].resources, spelt(constants)
        notes = [
            f"{self._function.__name__}({', '.join(chosen)}) on {plan.target.name}:",
            *plan._program.notes,
            *(f"{each.name} runs first" for each in plan.kernels[:-1]),
            f"{used.vector_registers} registers, {used.spills} spills, "
            f"{used.lds_bytes} bytes of shared memory",
        ]
        return "\n  ".join(notes)

    def check(
        self,
        reference: Callable[..., Any],
        /,
        *arguments: Any,
        archs: str | Sequence[str] = "all",
        sizes: Mapping[str, Any] | None = None,
        random: Mapping[str, Maker] | None = None,
        ulps: float = 1,
        tolerance: float | None = None,
        tuned: bool = False,
        **named: Any,
    ) -> Report:
        """Compiles it for each arch, and compares it with a reference. It needs no GPU.

        It runs on the emulator with the checker on, or on a GPU for an arch that has no emulator.
        The report also has each kernel's registers, spills and bank conflicts.

        Args:
            reference: A NumPy function that takes any of the inputs, scalars, sizes and constants
                by their names, with floats in float64, and returns the outputs.
            arguments, named: As for a call. With no arrays, it makes random ones of each type that
                the tensors may have, in sizes that fill the tiles, cut them, and allow no vectors.
                It also tries slices of wider arrays, and transposed ones.
            sizes: Values for some axes or scalars in place of those. The n-th case has the n-th
                of each.
            random: For some inputs, a function that makes one from a NumPy generator, a shape, and
                any sizes that it names. By default floats are normal, indices lie inside the axis
                that they index, and other integers are 0 to 7.
            ulps: By how many units in the last place of its type a result may be off.
            tolerance: By what share of the largest result it may be off too. By default, the
                rounding error of the narrowest floats that the kernel computes with in that case.
            tuned: Checks every choice of `tune`, and not only the first that each arch can run.

        Raises:
            CheckError: A result is wrong, the checker found a fault, or an arch can run no choice.
                Its text is the report.
        """
        from rocke._kernel._check import check

        caller, given = self._parted(arguments, named)
        options = caller.options if tuned else caller.options[:1]
        cases = Cases(caller.builder, options, reference, random or {}, ulps, tolerance)
        return check(caller, cases, given, sizes or {}, archs, is_each=tuned)

    def family(
        self,
        reference: Callable[..., Any],
        *,
        name: str | None = None,
        sizes: Mapping[str, Any] | None = None,
        random: Mapping[str, Maker] | None = None,
        ulps: float = 1,
        tolerance: float | None = None,
    ) -> FamilyBuilder:
        """Makes it a family, which dispatch, tuning tables, bundles and torch ops can serve.

        This process knows the family from now on. So do the commands, if `ROCKE_KERNELS` names the
        file, or if a plugin exports `rocke.family.hooks` of it. The arguments are as for `check`.

        Raises:
            PluginError: An installed family has its name. If no plugin has been loaded yet, calling
                the result raises that.
        """
        options = self._constants.options({})
        builder = self._builder(name or self._function.__name__, options)
        cases = Cases(builder, options[:1], reference, random or {}, ulps, tolerance)
        builder.conformance = cases.lazy_conformance(sizes or {})
        smallest = min(
            options, key=lambda x: math.prod(y or 1 for y in x.values() if type(y) is int)
        )
        builder.add_candidate("first", "its first constants", options[0], 10)
        if smallest is not options[0]:
            builder.add_candidate("smallest", "its smallest constants", smallest, 20)
        families, candidates = hooks(builder)
        plugin = types.SimpleNamespace(rocke_families=families, rocke_candidates=candidates)
        add_own_family(builder.family.name, plugin)
        return builder


@overload
def kernel(function: Callable[..., Any], /, *, tune: Tune = ()) -> Kernel: ...
@overload
def kernel(*, tune: Tune = ()) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(function: Any = None, /, *, tune: Any = ()) -> Any:
    """Makes a `Kernel` of a function that is written in `rocke.dsl`.

    Its parameters are tensors, such as `x: In["row col", f16]`; scalars, which are an `int`, an
    `i64`, a `float` or a `bool`; and after a `*`, constants that it is compiled for. A constant is
    anything hashable, such as a number, a type or a function.

    Args:
        tune: Values to try for some constants, and for `waves`; or a list of whole choices. On a
            GPU, the first call of each size times them all, and the winner is kept on disk.
            Elsewhere the first that the arch can run is used.
    """
    return functools.partial(Kernel, tune=tune) if function is None else Kernel(function, tune)
