"""A family and an arch that the engine has never heard of, on the public API alone."""

import attrs
import numpy as np

import rocke
from rocke.expr import ceil_div, field, where
from rocke.ir import OpDef, f32, global_ptr, i32
from rocke.lang import KernelBuilder, block_id, compute, load, store, thread_id, when
from rocke.plugin import (
    Call,
    Candidate,
    Case,
    Conformance,
    Expected,
    Family,
    Heuristic,
    Launch,
    Program,
    hookimpl,
)


@attrs.frozen
class Request:
    size: int
    factor: float = 2.0
    arch: str | None = None

    def facts(self):
        return {"size": self.size, "factor": self.factor}


def build(threads, target):
    with KernelBuilder("scale", threads=threads, target=target) as builder:
        x, size = builder.parameter("x", global_ptr), builder.parameter("size", i32)
        factor, at = builder.parameter("factor", f32), block_id() * threads + thread_id()
        scaled = lambda: compute("stranger.times", load(x + at * 4, f32), factor)  # noqa: E731
        when(at < size, lambda: store(x + at * 4, scaled()))
    return builder.kernel


def validate(fields, target):
    if fields["threads"] > target.max_threads:
        raise rocke.SpecError("too many threads")
    return fields["threads"]


def program(threads, target):
    launch = Launch(
        name="scale",
        build=lambda: build(threads, target),
        grid=(ceil_div(field("size"), threads),),
        arguments={"x": "x", "size": field("size"), "factor": field("factor")},
    )
    return Program(launches=(launch,))


def bind(planned, arch, x, factor=2.0):
    request = Request(x.size, factor, arch)
    yield Call(request=request, tensors={"x": x}, outputs=frozenset("x"), result=x)


FAMILY = Family(
    name="scale",
    description="Scales an array in place",
    request=Request,
    spec_fields=lambda spec: {"threads": spec} if isinstance(spec, int) else dict(spec),
    validate=validate,
    program=program,
    bind=bind,
    conformance=Conformance(
        example=Request(100),
        cases=lambda target: [Case(name="large", request=Request(5000, arch=target.name))],
        inputs=lambda request, random: {"x": random.random(request.size, np.float32)},
        expect=lambda request, inputs: [Expected(inputs["x"] * 2.0, 0)],
    ),
)


class Plugin:
    @hookimpl
    def rocke_families(self):
        return [FAMILY]

    @hookimpl
    def rocke_ops(self):
        operands = {"a": "f32", "b": "f32"}
        return [OpDef("stranger.times", operands, {"out": "f32"}, "$out = fmul float $a, $b")]

    @hookimpl
    def rocke_candidates(self):
        sizes = {"sized": where(field("size") > 1000, 256, 64), "illegal": 4096}
        return [
            Candidate(name=name, family="scale", description="", spec={"threads": n}, rank=rank)
            for rank, (name, n) in zip((2, 1), sizes.items(), strict=True)
        ]

    @hookimpl
    def rocke_heuristics(self):
        def of_primes(request, target):
            return {"threads": 128} if all(request.size % n for n in range(2, request.size)) else {}

        return [Heuristic(name="primes", family="scale", candidate="sized", spec=of_primes)]

    @hookimpl
    def rocke_targets(self):
        dialect = attrs.evolve(_MODEL.dialect, calling_convention="fastcc")
        return [attrs.evolve(_MODEL, name="stranger1", dialect=dialect)]


_MODEL = rocke.get_target("gfx942")
