"""The state of a kernel that is being built: its open regions and its unspent tokens."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from types import FrameType
from typing import NoReturn

from rocke._debug_sites import Site
from rocke._errors import CapacityError, IRError, choices
from rocke.ir import CORE_OPS, Attribute, Location, Op, Region, SSAValue, Token, Type, global_ptr
from rocke.ir._nodes import MAX_DEPTH
from rocke.lang._footprint import ACCESS, Footprint, Origin
from rocke.target import Target

ACTIVE: ContextVar[Tracer | None] = ContextVar("rocke_tracer", default=None)

_LOCATION: ContextVar[Location | None] = ContextVar("rocke_location", default=None)

_CORE: set[object] = set()
"""The core's packages, as far as they have been met."""


def tracer() -> Tracer:
    if active := ACTIVE.get():
        return active
    from rocke.lang._lifting import NUMBERS_AS  # That module needs this one.

    if NUMBERS_AS.get():
        fail("this is for one thread's values, not for tiles; call it in a function for explicit()")
    raise IRError("no kernel is being built; use this inside `with KernelBuilder(...)`")


@contextlib.contextmanager
def at_location(location: Location | None) -> Iterator[None]:
    """Inside this block, ops and errors belong to `location`. None goes by the stack again."""
    token = _LOCATION.set(location)
    try:
        yield
    finally:
        _LOCATION.reset(token)


def here() -> Location | None:
    """The line that `at_location` has set, or else the innermost line outside the core.

    The file is named from its package's root, so that a binary is the same wherever it is built.
    """
    if stated := _LOCATION.get():
        return stated
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if (package := frame.f_globals.get("__package__")) not in _CORE:
            if (package or "").partition(".")[0] == "rocke":
                _CORE.add(package)
            elif frame.f_globals.get("__name__") != "contextlib":
                return location_in(package or "", frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None


@functools.lru_cache(maxsize=4096)
def location_in(package: str, path: str, line: int) -> Location:
    file = path.replace("\\", "/").rpartition("/")[2]
    return Location(f"{package.replace('.', '/')}/{file}".lstrip("/"), line)


def fail(message: str) -> NoReturn:
    """Report a mistake at the author's own line."""
    raise IRError(f"{here()}: {message}") from None


class Tracer:
    def __init__(self, threads: int, target: Target | None) -> None:
        self.threads = threads
        self.team = threads  # those that hold tiles and meet at barriers: the first so many
        self.cluster = 1
        self.exchange_signal: SSAValue | None = None  # once a cluster's exchange needs it
        self.by_tma: list[tuple[Footprint, Location | None]] = []  # No barrier can order these.
        self.ops = target.op_table if target else CORE_OPS
        self.blocks: list[list[Op]] = [[]]
        self.unspent: dict[SSAValue, int] = {}  # and the loop depth at which each was made
        self.loop_depth = 0
        self.fresh_thread: SSAValue | None = None  # stands for `thread_id`, inside `afresh`
        self.shared_bytes = 0
        self.origins: dict[SSAValue, Origin] = {}  # of the pointers that views have moved
        self.race_free: set[SSAValue] = set()  # pointers whose accesses need no barriers
        self.footprints: dict[Op, Footprint] = {}
        self.constants: dict[SSAValue, int] = {}
        self.debug_sites: list[Site] = []
        self.debug_buffer = SSAValue(global_ptr)  # the last parameter, if there are sites
        self.loops: list[tuple[int, SSAValue]] = []  # each open one's first site, and its counter
        self._target = target
        self._in_regions: list[dict[tuple[Type, int], SSAValue]] = [{}]

    @property
    def target(self) -> Target:
        if self._target is None:
            fail("this needs to know the GPU; pass `target=` to KernelBuilder")
        return self._target

    def emit(
        self,
        name: str,
        operands: Sequence[SSAValue],
        given: Type | None,
        attributes: Mapping[str, Attribute],
    ) -> tuple[SSAValue, ...]:
        if name not in self.ops:
            where = f" on {self._target.name}" if self._target else ""
            fail(f"no op {name!r}{where}; {choices(name, sorted(self.ops))}")
        declared = self.ops[name]
        try:
            types = declared.result_types([operand.type for operand in operands], given)
            op = Op(name, tuple(operands), self.define(types), attributes, (), here())
            if given or attributes or declared.attributes or declared.rules:
                declared.check(op)  # Otherwise inferring the types has checked all there is.
        except IRError as error:
            fail(str(error))
        if name == "shared_alloc":
            self._reserve(op.integer("bytes"), op.integer("align"))
        self.blocks[-1].append(op)
        return op.results

    def constant(self, type: Type, value: int) -> SSAValue:
        """One for each region. It lowers to no instruction, so its place does not matter."""
        known = self._in_regions[-1]
        if (type, value) not in known:
            (known[type, value],) = self.emit("const", (), type, {"value": value})
            self.constants[known[type, value]] = value
        return known[type, value]

    def note(self, name: str, **attributes: Attribute) -> Op:
        """Add an op that only `order_accesses` reads."""
        self.blocks[-1].append(op := Op(name, attributes=attributes, location=here()))
        return op

    def note_access(self, footprint: Footprint) -> None:
        self.footprints[self.note(ACCESS)] = footprint

    def _reserve(self, size: int, alignment: int) -> None:
        self.shared_bytes += -self.shared_bytes % alignment + size
        if self._target and self.shared_bytes > self._target.shared_bytes:
            raise CapacityError(
                f"{here()}: LDS budget {self.shared_bytes} > {self._target.shared_bytes} cap on "
                f"{self._target.name}; use a smaller tile or fewer stages"
            )

    def define(self, types: Sequence[Type]) -> tuple[SSAValue, ...]:
        values = tuple(map(SSAValue, types))
        for value in values:
            if type(value.type) is Token:
                self.unspent[value] = self.loop_depth
        return values

    def spend(self, token: SSAValue, what: str) -> None:
        """Each token is used once, which is what keeps a stale handle on memory from use."""
        if token not in self.unspent:
            fail(f"this {what} is spent; use the handle that its last use returned")
        if self.unspent.pop(token) != self.loop_depth:
            fail(f"this {what} would be spent in every iteration; make it part of the loop's state")

    @contextlib.contextmanager
    def region(self) -> Iterator[list[Op]]:
        if len(self.blocks) > MAX_DEPTH:
            fail(f"loops and branches nest more than {MAX_DEPTH} deep")
        self.blocks.append([])
        self._in_regions.append({})
        try:
            yield self.blocks[-1]
        finally:
            self.blocks.pop()
            self._in_regions.pop()

    def close(
        self, arguments: Sequence[SSAValue], ops: Sequence[Op], yielded: Sequence[SSAValue]
    ) -> Region:
        self.hand_over(yielded)
        return Region(tuple(arguments), (*ops, Op("yield", tuple(yielded), location=here())))

    def together(self, name: str, *operands: SSAValue) -> None:
        """Emit a barrier or a wait, for the team."""
        if self.team == self.threads:
            self.emit(name, operands, None, {})
        else:
            self.emit(f"team_{name}", operands, None, {"threads": self.team})

    def hand_over(self, values: Sequence[SSAValue]) -> None:
        for value in values:
            if isinstance(value.type, Token):
                self.spend(value, "shared memory")
