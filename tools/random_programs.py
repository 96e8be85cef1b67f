"""Writes seeded random programs of `rocke.dsl`, with their arguments and NumPy's results."""

import contextlib
import itertools

import numpy as np

import numpy_kernels
import numpy_tiles
from numpy_tiles import UndefinedError, require
from random_statements import Statements

HEADER = """\
import operator
import rocke
from rocke.dsl import *
from rocke.tile import Schedule

@rocke.kernel
"""
SCHEDULES = "buffers=2", "swizzle=False", "buffers=1, prefetch=False"
MOST_LINES = 32


class Program(Statements):
    """Statements in a grid, loops and branches: a kernel's source, and its expected results."""

    def __init__(self, seed, has_dots):
        super().__init__(seed, has_dots)
        self._body()
        self.expected = self._run_in_numpy()

    # Control flow

    def statements(self, count):
        kinds = [self.load] * 2 + [self.elementwise] * 4 + [self.reduction, self.reshaping] * 3
        kinds += [self.ordering] * 2 + [self.atomic] + [self.product] * 12 * self.has_dots
        if self.depth < 4:
            kinds += [self.axis_loop] * (14 if self.has_dots else 6) + [
                self.counted_loop,
                self.branch,
            ]
        self.attempt(self.load)
        for _ in range(count):
            any(self.attempt(self.pick(*kinds)) for _ in range(8))

    def attempt(self, statement):
        """Writes the statement, or nothing if it has no meaning."""
        before = {x: y.copy() for x, y in vars(self).items() if isinstance(y, list | set | dict)}
        depth = self.depth
        try:
            statement()
        except UndefinedError:
            vars(self).update(before, depth=depth)
            return False
        return True

    def store_unused(self, first):
        for name in self.pool[first:]:
            if name not in self.used or self.chance(0.1):
                self.store(name)

    @contextlib.contextmanager
    def block(self, header, step=None, axis=None):
        """A loop's body or a branch's arm, whose variables end with it."""
        first, ranges, steps = len(self.pool), self.ranges, self.steps
        self.write(header)
        self.depth += 1
        self.ranges, self.steps = ranges + [axis] * bool(axis), steps + [step] * bool(step)
        yield
        self.store_unused(first)
        self.write("pass")
        self.depth -= 1
        self.pool, self.ranges, self.steps = self.pool[:first], ranges, steps

    def carry(self, at, depth, axis=None):
        """Updates a variable from one of the block's, and gives it a first value at line `at`."""
        outer = {x: self.scope[x].edges for x in self.ranges if x != axis}
        known = {id(edge) for edges in outer.values() for edge in edges}
        name = self.value(lambda x: all(id(y) in known or y.origin == axis for y in x.edges))
        tile, total = self.scope[name], f"t{next(self.counter)}"
        like = [x for x, edges in outer.items() if any(y is z for y in edges for z in tile.edges)]
        like += [f"{x}={n}" for x, n in tile.shape.items() if x not in like]
        dtype, start = numpy_tiles.for_sums(tile.dtype), self.pick(0, 0, 1)
        first = f"full({', '.join([str(start), *like, f'dtype={dtype}'])})"
        update = self.pick("{} + {}", "{} + {}", "maximum({}, {})", "{1} - {0}", "{} + {} + 1")
        update = update.format(total, f"{name}.to({dtype})")
        self.write(f"{total} = {update}", f"{total} = kept({update}, {total})")
        plain = self.pick(first, start) if dtype in ("f32", "i32") else first
        self.lines.insert(at, tuple(f"{'    ' * depth}{total} = {x}" for x in (plain, first)))
        self.scope[total] = eval(first, self.scope)
        return total

    def loop(self, header, step, axis=None, can_break=True, ending=None):
        at, depth = len(self.lines), self.depth
        with self.block(header, step, axis):
            if ending:
                self.write(ending)
            if self.chance(0.25):
                jump = self.pick("continue", "break" if can_break else "continue")
                self.write(f"if {step[0]} == {self.pick(1, 2, 's % 3')}: {jump}")
            self.statements(self.pick(1, 2, 3))
            totals = [self.carry(at, depth, axis) for _ in range(self.pick(0, 1, 1, 2))]
        self.pool += totals

    def axis_loop(self):
        free = [axis for axis in self.blocks if axis not in self.ranges]
        require(free)
        axis, function = self.pick(*free), self.pick("tiles", "pipelined", "pipelined")
        block, size = self.blocks[axis], self.sizes[axis]
        options = [f"{axis}={block}"]
        options += [f"start={self.pick(self.scalar(), block, 3)}"] if self.chance(0.2) else []
        options += [f"stop={self.scalar()}"] if self.chance(0.3) else []
        options += ["reverse=True"] * self.chance(0.2)
        if function == "pipelined" and self.chance(0.5):
            schedule = f"schedule=Schedule({self.pick(*SCHEDULES)})"
            options.append(self.pick("stages=1", "stages=2", "stages=3", "stages=4", schedule))
        self.scope[axis] = numpy_tiles.Range(axis, block, 0, size)
        step = f"{axis}.start // {block}", size // block + 1
        self.loop(
            f"for {axis} in {function}({', '.join(options)}):", step, axis, function == "tiles"
        )

    def counted_loop(self):
        name, stop = f"c{next(self.counter)}", f"({self.scalar()}) % 4"
        self.scope[name] = numpy_tiles.as_tile(1)
        if self.chance(0.3):
            self.write(f"{name} = s * 0")
            self.loop(f"while {name} < {stop}:", (name, 4), ending=f"{name} += 1")
        else:
            bounds = self.pick(stop, f"1, {stop}", f"{stop}, -1, -1", f"0, {stop}, 2")
            self.loop(f"for {name} in range({bounds}):", (name, 4))

    def branch(self):
        at, depth = len(self.lines), self.depth
        test = self.pick(f"{self.condition()}.any()", f"({self.scalar()}) % 2 == 0")
        eval(test, self.scope)
        with self.block(f"if {test}:"):
            self.statements(1)
            total = self.carry(at, depth)
        with self.block("else:"):
            self.statements(self.pick(0, 1))
        self.pool.append(total)

    def across_the_grid(self):
        axis = self.pick(*self.grid)
        known = {id(edge) for each in self.ranges for edge in self.scope[each].edges}
        name = self.value(lambda tile: all(id(edge) in known for edge in tile.edges))
        part = f"{name}.sum({axis!r})" if axis in self.scope[name].shape else f"{name}.to(i32)"
        self.scope["total"] = eval(part, self.scope)
        self.write(f"total, is_last = reduce_grid({part}, {axis!r})")
        self.ranges = [x for x in self.ranges if x != axis]
        self.steps = [x for x in self.steps if not x[0].startswith(axis)]
        self.pool = []
        with self.block("if is_last:"):
            self.store("total")

    def _body(self):
        if self.grid:
            blocks = [f"{axis}={self.blocks[axis]}" for axis in self.grid]
            blocks += ["persistent=True"] * self.chance(0.15)
            self.write(f"{', '.join(self.grid)} = grid({', '.join(blocks)})")
        for axis in self.wholes:
            self.write(f"{axis} = whole({axis}={self.blocks[axis]})")
        self.ranges = self.grid + self.wholes
        for axis in self.ranges:
            self.scope[axis] = numpy_tiles.Range(axis, self.blocks[axis], 0, self.sizes[axis])
        self.steps = [(f"{x}.start // {self.blocks[x]}", 2) for x in self.grid]
        returns = self.chance(0.1)
        if returns:
            self.write(f"if ({self.scalar()}) % 3 == 1: return")
        self.statements(self.pick(2, 3) if self.has_dots else self.pick(3, 4, 5))
        self.store_unused(0)
        if self.grid and not returns and self.chance(0.3):
            self.attempt(self.across_the_grid)
        body = "\n".join(line for line, _ in self.lines)
        used = {x: y for x, y in self.arguments.items() if f"{x}[" in body or f"{x}.at" in body}
        self.arguments = {"x0": self.arguments["x0"]} | used
        require(any(x.kind != "In" for x in used.values()))
        require(len(self.lines) <= MOST_LINES and (not self.has_dots or "dot(" in body))

    # The finished program

    @property
    def source(self):
        def declared(name, tensor):
            pairs = zip(tensor.axes, tensor.groups, strict=True)
            axes = " ".join(axis + f"/{group}" * (group > 1) for axis, group in pairs)
            return f'    {name}: {tensor.kind}["{axes}", {tensor.dtype}],'

        parameters = itertools.starmap(declared, self.arguments.items())
        lines = ["def program(", *parameters, "    s: int,", "):", *(x for x, _ in self.lines)]
        return HEADER + "\n".join(lines) + "\n"

    def _run_in_numpy(self):
        tensors = {name: each.for_numpy() for name, each in self.arguments.items()}
        code = compile("\n".join(["def run():", *(x for _, x in self.lines), "run()"]), "", "exec")
        counts, partials = [-(-self.sizes[x] // self.blocks[x]) for x in self.grid], {}
        require(all(counts) or "reduce_grid" not in self.source)
        for place in itertools.product(*map(range, counts)):
            workgroup = numpy_kernels.Workgroup(
                self.sizes, dict(zip(self.grid, place, strict=True)), partials
            )
            exec(code, numpy_kernels.names(workgroup) | tensors | {"s": self.scope["s"]})
        return {name: tensors[name] for name, x in self.arguments.items() if x.kind != "In"}

    def __str__(self):
        lines = enumerate(self.source.splitlines(), 1)
        text = "\n".join(f"{number:3} {line}" for number, line in lines if number > 7)
        return f"{text}\n{self.sizes} {self.options}"


def program(seed):
    """The first of that seed's programs that has a meaning. Every third seed's has a `dot`."""
    attempts = itertools.count()
    while True:
        with contextlib.suppress(UndefinedError), np.errstate(all="ignore"):
            return Program(f"{seed}.{next(attempts)}", has_dots=seed % 3 == 0)
