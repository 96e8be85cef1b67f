"""The backend for `torch.compile`.

Attention is replaced before autograd, which would take it apart. Matrix products are replaced
after it, in the forward and the backward graph alike.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from attrs import field, frozen
from torch.fx import GraphModule

import rocke
from rocke_torch._backend._report import Decision
from rocke_torch._seed import mark_seeds

_log = logging.getLogger("rocke.torch")


@frozen(kw_only=True, eq=False)
class Backend:
    """Pass one to `torch.compile` as its `backend`.

    Attributes:
        emulate: The arch on whose emulator CPU tensors run. Without it they are left to PyTorch.
        inductor: Let Inductor compile the rest of the graph. Without it, PyTorch's own kernels
            run that op by op.
        decisions: What it has done so far. A backward graph is compiled when it first runs.
    """

    emulate: str | None = None
    inductor: bool = False
    decisions: list[Decision] = field(init=False, factory=list, repr=False)

    def __attrs_post_init__(self) -> None:
        if self.emulate is not None:
            rocke.get_target(self.emulate)
        if not isinstance(self.inductor, bool):
            raise rocke.ArgumentError(f"inductor is {self.inductor!r}; pass True or False")

    @property
    def explanation(self) -> str:
        """What was replaced, and why the rest was not."""
        return "\n".join(map(str, self.decisions))

    def __call__(self, module: GraphModule, inputs: Sequence[Any]) -> Any:
        # These take seconds to load, and the ops alone need none of them.
        from torch._dynamo.backends.common import aot_autograd

        from rocke_torch._backend._attention import replace_attention

        attentions: dict[object, Decision] = {}
        for each in _with_subgraphs(module):
            replace_attention(each.graph, self.emulate, attentions)
            each.recompile()
        return aot_autograd(
            fw_compiler=functools.partial(self._compile, "forward", attentions),
            bw_compiler=functools.partial(self._compile, "backward", {}),
            partition_fn=_partition,
            keep_inference_input_mutations=True,
        )(module, inputs)

    def _compile(
        self,
        direction: str,
        attentions: dict[object, Decision],
        module: GraphModule,
        inputs: Sequence[Any],
    ) -> Any:
        from functorch.compile import make_boxed_func

        from rocke_torch._backend._attention import backward_attention
        from rocke_torch._backend._products import replace_products

        decisions = list(attentions.values())
        for each in _with_subgraphs(module):
            decisions += backward_attention(each.graph)
            decisions += replace_products(each.graph, direction, self.emulate)
            each.recompile()
        for decision in decisions:
            _log.info("%s", decision)
        self.decisions.extend(decisions)
        is_lowered = self.inductor and not _replays_draws(module)
        return make_boxed_func(_with_inductor(module, inputs) if is_lowered else module.forward)


def _partition(joint: GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
    """A checkpoint has marked its seeds to be drawn again, but they are cheaper to save."""
    from functorch.compile import min_cut_rematerialization_partition

    mark_seeds(joint.graph)
    return min_cut_rematerialization_partition(joint, inputs, **options)


def _replays_draws(module: GraphModule) -> bool:
    """Whether it saves or restores the generator's state, which Inductor cannot trace again."""
    from torch._prims import rng_prims as ops

    replays = ops.run_and_save_rng_state, ops.run_with_rng_state, ops.graphsafe_run_with_rng_state
    return any(node.target in replays for node in module.graph.nodes)


def _with_subgraphs(module: GraphModule) -> Iterator[GraphModule]:
    """Checkpointed regions and branches have graphs of their own."""
    return (each for each in module.modules() if isinstance(each, GraphModule))


def _with_inductor(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx

    compiled: Callable[..., Any] = compile_fx(module, inputs)
    return compiled


def compile_graph(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    options: dict[str, Any] | None = None,
    mode: str | None = None,
) -> Any:
    """What `backend="rocke"` names. `options` are those of a `Backend`."""
    options = options or {}
    if mode is not None or options.keys() - {"emulate", "inductor"}:
        raise rocke.ArgumentError(
            f"the backend was given {mode or list(options)!r}, but it has no modes, and its "
            "options are emulate and inductor"
        )
    return Backend(**options)(module, inputs)
