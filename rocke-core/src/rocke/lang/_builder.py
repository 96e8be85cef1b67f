"""Opens and closes a kernel."""

from __future__ import annotations

import contextlib

from attrs import evolve

from rocke._debug_sites import BUFFER, describe
from rocke._errors import IRError
from rocke._fork import no_fork
from rocke.ir import KernelDef, Parameter, SSAValue, Type
from rocke.ir._types import signed
from rocke.ir._verify import require_valid
from rocke.lang._operands import require_fresh_operands
from rocke.lang._ordering import order_accesses
from rocke.lang._pinning import pin_products
from rocke.lang._scratch import place_scratch
from rocke.lang._tracer import ACTIVE, Tracer, fail
from rocke.lang._value import Value, require_type
from rocke.target import Target

_STAGES = ("traced", "ordered", "waits", "simplified", "llvm", "assembly")


class KernelBuilder:
    """Records what is done to values inside its `with` block, as one kernel.

        with KernelBuilder("double", threads=64) as builder:
            address = builder.parameter("x", global_ptr) + thread_id() * 4
            store(address, load(address, f32) * 2)
        kernel = builder.kernel

    The tile helpers and a target's own ops need `target`. With `cluster`, so many consecutive
    workgroups along x form a cluster, on a target whose `max_cluster` allows it.
    """

    def __init__(
        self, name: str, *, threads: int, target: Target | None = None, cluster: int = 1
    ) -> None:
        if not isinstance(target, Target | None):
            fail(f"target is {target!r}; pass rocke.get_target({target!r})")
        if type(threads) is not int or threads < 1:
            fail(f"a workgroup's threads are a positive int, not {threads!r}")
        if target and threads > target.max_threads:
            fail(f"{threads} threads > {target.max_threads} cap on {target.name}; use fewer")
        self._name, self._target = name, target
        self._tracer = Tracer(threads, target)
        self._form_clusters(cluster)
        self._parameters: list[Parameter] = []
        self._unsigned: frozenset[str] = frozenset()
        self._history: dict[str, object] = {}
        self._kernel: KernelDef | None = None

    def _form_clusters(self, size: int) -> None:
        if type(size) is not int or size < 1:
            fail(f"a cluster's workgroups are a positive int, not {size!r}")
        if size == 1:
            return
        target = self._tracer.target
        if target.max_cluster == 1:
            fail(f"{target.name} has no clusters; use cluster=1, and reduce_across_workgroups")
        if size > target.max_cluster:
            fail(f"a cluster of {size} > {target.max_cluster} cap on {target.name}; use fewer")
        self._tracer.cluster = size
        self._tracer.emit("cluster", (), None, {"workgroups": size})

    def parameter(self, name: str, type: Type) -> Value:
        """Add an argument."""
        self._parameters.append(Parameter(name, value := SSAValue(signed(require_type(type)))))
        if value.type is not type:
            self._unsigned |= {name}
        return Value(value, type)

    def note_stage(self, name: str, text: object) -> None:
        """Keep an earlier form of the kernel, for `rocke.compile_stages` and `ROCKE_DUMP_IR`.

        They show `str(text)`, which is taken only when they are asked.
        """
        if not isinstance(name, str) or name in (*_STAGES, *self._history):
            fail(f"a stage needs a name of its own, not {name!r}")
        self._history[name] = text

    @property
    def kernel(self) -> KernelDef:
        """The verified kernel."""
        if self._kernel is None:
            raise IRError(f"kernel {self._name!r} is not finished; ask after its `with` block")
        return self._kernel

    def __enter__(self) -> KernelBuilder:
        self._exits = contextlib.ExitStack()
        self._exits.enter_context(no_fork())
        self._exits.callback(ACTIVE.reset, ACTIVE.set(self._tracer))
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._exits.close()
        if error_type is None:
            parameters, ops = tuple(self._parameters), tuple(self._tracer.blocks[0])
            if self._tracer.debug_sites:
                parameters += (Parameter(BUFFER, self._tracer.debug_buffer),)
                ops = (describe(self._tracer.debug_sites), *ops)
            traced = KernelDef(self._name, self._tracer.threads, parameters, ops, self._unsigned)
            history = (*self._history.items(), ("traced", traced))
            kernel = order_accesses(place_scratch(traced, self._tracer), self._tracer)
            kernel = pin_products(kernel, self._tracer) if self._target else kernel
            kernel = evolve(kernel, history=history)
            require_valid(kernel, self._tracer.ops, traced=True)
            if self._target:
                require_fresh_operands(kernel, self._target)
            self._kernel = kernel
