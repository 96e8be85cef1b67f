"""All that is decided about a kernel before any of it is emitted."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from rocke._errors import SpecError
from rocke._expand._fusion import fuse, live_nodes
from rocke._expand._hazards import require_distinct_stores, require_whole_words, wholly_written
from rocke._expand._inference import Layouts, is_constant_load
from rocke._expand._products import wave_counts
from rocke._expand._spare import check_spare_tiles
from rocke._expand._streams import Declaration, name_of, streamed_loads
from rocke._trace._elementwise import rehearsal
from rocke._trace._graph import Graph
from rocke._trace._nodes import Access, Call, Dot, Load, Stated, inputs_of
from rocke._trace._types import held_as, stored_as

_USUAL_THREADS, _FEW_ELEMENTS, _MANY_ELEMENTS = 256, 8, 64
"""A workgroup has the usual threads, unless each would then hold fewer or more of a tile."""


class Plan:
    """Raises `SpecError` if the graph cannot run on its target. `waves` is 0 to infer them.

    Attributes:
        written: The tensors of which every element is surely written.
        accesses: Its loads and stores.
        tensors: Those that it uses.
        used: The nodes whose values something needs.
    """

    def __init__(self, graph: Graph, waves: int = 0) -> None:
        require_distinct_stores(graph)
        require_whole_words(graph)
        check_spare_tiles(graph)
        fuse(graph)
        self.graph = graph
        self.live = live_nodes(graph.body)
        self.written = wholly_written(graph, self.live)
        self._nodes = [node for node in graph.body.walk() if node in self.live]
        self.accesses = [node for node in self._nodes if isinstance(node, Access)]
        passed = (x for node in self._nodes if isinstance(node, Call) for x in node.tensors)
        self.tensors = list(dict.fromkeys([*(x.tensor for x in self.accesses), *passed]))
        self.used = {each for node in self.live for each in inputs_of(node)}

        consumers, self.layouts = self._fitting([waves] if waves else self._wave_counts())
        streamed = streamed_loads(graph, self.live)
        with rehearsal(graph.target, consumers):
            self.layouts.ask_all(streamed.keys())
            self.declared = Declaration(graph, self.live, self.layouts, streamed)
            computed = (x for x in self.layouts.in_shared_memory if not is_constant_load(x))
            other_bytes = sum(node.size * held_as(node.dtype).bytes for node in computed)
            self.pipeline = self.declared.pipeline(consumers, other_bytes)

    def _fitting(self, counts: Sequence[int]) -> tuple[int, Layouts]:
        """The threads of the first of these counts of waves that can take every product."""
        (waves, *others), target = counts, self.graph.target
        most = target.max_threads // target.wave_size
        if waves.bit_count() != 1 or not 0 < waves <= most:
            raise SpecError(f"waves is {waves}; on {target.name} it is a power of two up to {most}")
        try:
            threads = waves * target.wave_size
            return threads, Layouts(self.graph, self.live, threads, is_free=bool(others))
        except SpecError:
            if not others:
                raise
        return self._fitting(others)

    def _wave_counts(self) -> list[int]:
        target = self.graph.target
        stated = (node.layout for node in self._nodes if isinstance(node, Stated))
        if layout := next(stated, self.graph.layout):
            return [1 << len(layout.wave)]
        if dots := [node for node in self._nodes if isinstance(node, Dot)]:
            return wave_counts(dots, target)
        largest = 1 << max((node.size for node in self._nodes), default=1).bit_length() - 1
        threads = max(min(largest // _FEW_ELEMENTS, _USUAL_THREADS), largest // _MANY_ELEMENTS)
        return [max(min(threads, target.max_threads) // target.wave_size, 1)]

    @property
    def workgroups(self) -> int:
        """Those of a persistent grid."""
        return self.graph.target.compute_units // self.graph.cluster * self.graph.cluster

    @functools.cached_property
    def ragged(self) -> list[Access]:
        """The accesses that are wider in a second body, for the tiles that no edge cuts."""
        graph, pipeline = self.graph, self.pipeline
        if pipeline.loads or pipeline.stores or graph.exchanges or graph.cluster > 1:
            return []
        return [access for access in self.accesses if access.uncut_width > access.width]

    @functools.cached_property
    def mapped(self) -> dict[Access, tuple[int, ...]]:
        """The accesses that go by TMA, with the box of each."""
        boxes = self.pipeline.boxes
        return {x: (*boxes[name_of(x)].values(),) for x in self.accesses if name_of(x) in boxes}

    @property
    def notes(self) -> tuple[str, ...]:
        """What was inferred, for people to read."""
        pipeline, lanes = self.pipeline, self.graph.target.wave_size
        notes = [f"{pipeline.consumers // lanes} waves" + " and a producer" * pipeline.has_producer]
        for dot, product in self.layouts.products.items():
            waves = " by ".join(f"{n} along {axis}" for axis, n in product.mma.waves.items())
            notes.append(f"{dot.location}: {product.mma.atom.op}, with waves {waves}")
        for node in self.accesses:
            size = (node.uncut_width if node in self.ragged else node.width) * stored_as(
                node.dtype
            ).bytes
            how = f"in accesses of {size} bytes" + ", with 64-bit addresses" * (not node.is_near)
            how = "by TMA" if node in self.mapped else how
            if load := pipeline.loads.get(name_of(node)):
                how += f" (route {load.route!r}, stages {load.stages})"
                how += ", with no tile waiting in registers" * load.lean
                how += f", multicast to {load.sharers}" * (load.sharers > 1)
            verb = "loaded" if isinstance(node, Load) else "stored"
            if atomic := getattr(node, "atomic", None):
                verb, how = "updated", f"by atomic_{atomic}"
            notes.append(f"{node.location}: {node.tensor.name} is {verb} {how}")
        return tuple(dict.fromkeys(notes))


def map_axes(access: Access) -> list[str]:
    """The tensor's axes in the order of the access's tensor map."""
    return list(dict.fromkeys([access.tensor.fastest, *access.ranges, *access.tensor.axes[::-1]]))
