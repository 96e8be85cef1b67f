"""Emits a graph's nodes in order: its stores, products, calls, loops and branches."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from attrs import evolve

from rocke._expand._inference import Firmness, is_constant_load
from rocke._expand._layouts import in_whole_sectors
from rocke._expand._plan import Plan
from rocke._expand._splitting import Stretch, stretches
from rocke._expand._streams import name_of
from rocke._expand._values import Values, agreed, as_loaded, chunk_width
from rocke._trace import _nodes as nodes
from rocke._trace._explicit import as_explicit_tile
from rocke._trace._nodes import Block, Node
from rocke._trace._types import held_as, stored_as
from rocke.ir import i32, i64
from rocke.lang import (
    Value,
    afresh,
    branch,
    ceil_div,
    compute,
    const,
    current_target,
    loop,
    maximum,
    minimum,
)
from rocke.lang._footprint import TOGETHER
from rocke.lang._tracer import at_location, fail, tracer
from rocke.layout import Layout
from rocke.tile import (
    GatheredView,
    Pipe,
    SharedTile,
    Slot,
    Source,
    Tile,
    atomic_tile,
    convert_layout,
    store_tile,
    wait,
)
from rocke.tile._shared import settled

_State = list[Any]


class Emitter:
    """`pipe` is None for a kernel that has no pipeline."""

    def __init__(self, plan: Plan, values: Values, pipe: Pipe | None) -> None:
        self._plan, self._layouts, self._values, self._pipe = plan, plan.layouts, values, pipe
        self._declared = plan.declared
        computed = (x for x in plan.layouts.in_shared_memory if not is_constant_load(x))
        self._memory = {node: _allocated(node) for node in computed}

    @property
    def pipe(self) -> Pipe:
        assert self._pipe
        return self._pipe

    @contextlib.contextmanager
    def scope(self, block: Block) -> Iterator[None]:
        """Gives the block's nodes new values, as it may be emitted more than once."""
        scopes, before = self._values.scopes, self._values.scopes.get(block, {})
        scopes[block] = {}
        yield
        scopes[block] = before

    def block(self, block: Block, results: Sequence[nodes.Variable] = (), arm: int = 0) -> _State:
        """Emits it in the open scope, and gives the `arm`-th operand of each of those variables."""
        tracer().note(TOGETHER, threads=tracer().team)
        with contextlib.ExitStack() as ending:
            for node in filter(self._plan.live.__contains__, block.nodes):
                with at_location(node.location):
                    self._statement(node, ending)
            return [self._carried(variable, variable.operands[arm]) for variable in results]

    def _statement(self, node: Node, ending: contextlib.ExitStack) -> None:
        values, layouts = self._values, self._layouts
        match node:
            case nodes.Loop():
                self._loop(node)
            case nodes.Branch():
                self._branch(node)
            case nodes.Call():
                self._call(node)
            case nodes.Store():
                self._store(node)
            case nodes.Dot():
                values.bind(node, self._product(node))
            case nodes.Load() if node in self._declared.held:
                view = values.views.of(node)
                (held,) = ending.enter_context(self.pipe.hold({name_of(node): view})).values()
                values.bind(node, held)
            case _ if not node.shape:
                values.scalar(node)
            case _ if layouts.is_fixed(node) and node not in {
                *values.views.assumed,
                *self._declared.loops,
            }:
                values.bind(node, values.computed(node, layouts.home(node)))
        for each in (node, *getattr(node, "results", ())):
            if each not in self._declared.loops:
                for layout in layouts.wanted[each].values():
                    values.tile(each, layout)
            if each in layouts.in_shared_memory:
                self._in_shared_memory(each)

    def _in_shared_memory(self, node: Node) -> SharedTile:
        """For a matrix instruction to read. A tile that no pipeline brings has its own memory."""
        values = self._values
        for found in values.bound(node), values.bound(node, SharedTile):
            if isinstance(found, SharedTile):
                return found
        # Every wave must have done with the last step's tile, even after a variable's loop.
        is_reused = tracer().loop_depth or isinstance(node, nodes.Variable)
        token, layout = compute("mark") if is_reused else settled(), self._layouts.panels_of(node)
        slot = Slot(self._memory[node], node.size * held_as(node.dtype).bytes, token)
        tile = values.tile(node, self._layouts.home(node))
        (shared,) = wait(slot.fill(tile, layout, for_atoms=True))
        values.bind(node, shared, SharedTile)
        return shared

    def _product(self, node: nodes.Dot) -> Tile:
        values, product = self._values, self._layouts.products[node]
        mma, operands = product.mma, list[Tile | SharedTile]()
        for operand, place in zip(node.operands, product.operands, strict=False):
            if not isinstance(place, Layout):
                operands.append(self._in_shared_memory(operand))
            elif isinstance(shared := values.bound(operand), SharedTile):
                operands.append(shared)
            else:
                operands.append(values.tile(operand, place))
        plus = None
        for total in node.operands[2:]:
            plus = convert_layout(as_explicit_tile(values.of(total, mma.sums)), mma.sums)
            plus = plus.in_chunks(mma.zeros().width)
        with self._pipe.matrix_work() if self._pipe else contextlib.nullcontext():
            if plus is not None and mma.atom.sum_bits:  # Its own sums are too short for a long one.
                return mma.fold(Value.__add__, plus, operands[0], operands[1])
            return mma.contract(operands[0], operands[1], plus)

    def _store(self, node: nodes.Store) -> None:
        values, layout = self._values, self._layouts.home(node) if node.shape else None
        tile = as_explicit_tile(values.of(node.operands[0], layout))
        tile = (convert_layout(tile, layout) if layout else tile).to(stored_as(node.dtype))
        if node.atomic:
            is_used = node in self._plan.used
            old = atomic_tile(
                node.atomic, values.views.of(node), tile, returns=is_used, in_words=True
            )
            if old is not None:
                values.bind(node, old if node.shape else agreed(old))
        elif node in self._declared.stores:
            with afresh():
                self.pipe.store(values.views.of(node), tile, name_of(node))
        else:
            if layout and not (self._pipe or node.places):
                tile = convert_layout(tile, in_whole_sectors(node, layout))
            store_tile(values.views.of(node), tile)

    def _call(self, node: nodes.Call) -> None:
        values = self._values
        operands = map(values.of, node.operands, self._layouts.of_operands(node))
        given = node.function(*operands, *map(values.views.whole, node.tensors))
        if not node.results:
            return
        results = given if isinstance(given, tuple | list) else [given]
        if len(results) != len(node.results):
            fail(f"the function gives {len(results)} results, but `like` has {len(node.results)}")
        for result, held in zip(node.results, results, strict=True):
            shape = dict(held.layout.shape) if isinstance(held, Tile) else {}
            if not isinstance(held, Tile | Value) or (held.dtype, shape) != (
                held_as(result.dtype),
                result.shape,
            ):
                wanted = f"{result.dtype}{dict(result.shape)}"
                fail(f"the function gives {getattr(held, 'dtype', held)}{shape}, not {wanted}")
            values.bind(result, held if result.shape else agreed(held))

    def _carried(self, variable: Node, source: Node) -> Value | Tile:
        """The value of `source`, in the one form that a variable keeps."""
        if not variable.shape:
            return self._values.scalar(source)
        layout, firmness = self._layouts.homes[variable]
        sums = (x.mma.zeros() for x in self._layouts.products.values() if x.mma.sums == layout)
        like = next(sums, None) if firmness == Firmness.SUMS else None
        tile = self._values.tile(source, layout)
        return tile.in_chunks(chunk_width(layout) if like is None else like.width)

    def _results(self, node: nodes.Loop | nodes.Branch) -> list[nodes.Variable]:
        return [variable for variable in node.results if variable in self._plan.live]

    def _assign(self, variables: Sequence[Node], state: _State) -> None:
        for variable, value in zip(variables, state, strict=True):
            self._values.forget(variable)
            self._values.bind(variable, value)

    def _branch(self, node: nodes.Branch) -> None:
        results = self._results(node)

        def arm(number: int) -> _State:
            with self.scope(node.arms[number]):
                return self.block(node.arms[number], results, number)

        condition = self._values.scalar(node.operands[0])
        self._assign(results, branch(condition, lambda: arm(0), lambda: arm(1)))

    def _loop(self, node: nodes.Loop) -> None:
        values, results = self._values, self._results(node)
        streams = {name_of(x): x for x, own in self._declared.loops.items() if own is node}
        count = values.scalar(node.operands[0]) if node.operands else const(2**31 - 1, i32)

        def step(index: Value, tiles: Mapping[str, Any], state: _State) -> _State:
            with self.scope(node.body):
                self._assign(results, state)
                values.bind(node.counter, index)
                for name, tile in tiles.items():
                    load = streams[name]
                    values.bind(load, as_loaded(load, tile) if load.shape else agreed(tile))
                return self.block(node.body, results, 1)

        state = [self._carried(variable, variable.operands[0]) for variable in results]
        if streams:
            at = functools.partial(self._view_at, node, count)
            sources = {name: Source(functools.partial(at, x)) for name, x in streams.items()}
            with self.pipe.open(sources, steps=count) as opened:
                for stop in self._phases(node, count):
                    state = opened.each(step, state, stop=None if stop is count else stop)
        else:
            start: Value | int = 0
            flag = results.index(node.proceeds) if node.proceeds else None
            until = None if flag is None else lambda state: ~state[flag]
            for stop in self._phases(node, count):
                state = loop(stop, lambda i, x: step(i, {}, x), state, start=start, until=until)
                start = stop
        self._assign(results, state)

    def _phases(self, node: nodes.Loop, count: Value) -> Iterator[Value]:
        """The step at which each phase ends. What it may assume holds until the next is asked."""
        views = self._values.views
        if known := stretches(node, self._plan):
            counts = map(self._steps_of, dict.fromkeys(known.values()))
            uncut = functools.reduce(minimum, counts, count.to(i64)).to(i32)
            outer, views.assumed = views.assumed, {key: x.value for key, x in known.items()}
            yield uncut
            views.assumed = outer
        yield count

    def _steps_of(self, stretch: Stretch) -> Value:
        terms = (self._values.scalar(node).to(i64) * n for node, n in stretch.room.ordered)
        return ceil_div(maximum(sum(terms, const(stretch.room.constant, i64)), 0), stretch.slope)

    def _view_at(self, loop: nodes.Loop, count: Value, load: Any, step: Value) -> Any:
        """A streamed load's view in any step, even past the last, whichever is being computed."""
        values, views = self._values, self._values.views

        @contextlib.contextmanager
        def in_that_step() -> Iterator[None]:
            outer = views.assumed
            views.assumed = {x: y for x, y in outer.items() if type(x) is tuple and x[0] is load}
            views.guards[loop.body] = step < count
            with self.scope(loop.body), at_location(load.location):
                values.bind(loop.counter, step)
                yield
            views.assumed = outer
            del views.guards[loop.body]

        with in_that_step():
            if self._plan.pipeline.loads[name_of(load)].route == "tma":
                return views.in_map(load)
            view = views.of(load)
        if isinstance(view, GatheredView):  # The pipeline asks for its places later.
            return evolve(view, places=in_that_step()(view.places))
        return view


def _allocated(node: Node) -> Value:
    engine = current_target().tensor_copy
    assert engine
    return compute("shared_alloc", bytes=node.size * held_as(node.dtype).bytes, align=engine.period)
