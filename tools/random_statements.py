"""Writes random loads, stores and expressions of `rocke.dsl`, for `random_programs.py`."""

import itertools
import math
import random
from typing import NamedTuple

import numpy as np

import numpy_kernels
import numpy_tiles
from numpy_tiles import DTYPES, is_float, require

WILD = [-(2**31), -(2**31) + 1, -(2**30), -1, 2**30, 2**31 - 2, 2**31 - 1]
MOST_ELEMENTS = 4096


class Argument(NamedTuple):
    """A tensor parameter. `values` has one element for each number, even of 4 bits."""

    kind: str
    axes: list
    dtype: str
    values: np.ndarray
    groups: list

    def for_numpy(self):
        dtype = {"u4": "i32", "i4": "i32"}.get(self.dtype, self.dtype)
        return numpy_kernels.Tensor(numpy_tiles.cast(self.values, dtype), dtype, self.groups)


class Statements:
    """A kernel's axes, and the lines, the tensors and the variables that it has so far.

    Each statement is tried on NumPy's tiles as it is written, which tells its axes and its type.
    """

    def __init__(self, seed, has_dots):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(list(seed.encode()))
        pick = self.pick
        self.has_dots = has_dots
        axes = self.random.sample(
            "mnkd", pick(3, 3, 3, 4) if self.has_dots else pick(1, 2, 2, 3, 4)
        )
        self.blocks = self._blocks(axes)
        self.wholes = [x for x in axes if self.blocks[x] > 1 and self.chance(0.25)]
        self.grid = [x for x in axes if x not in self.wholes and self.chance(0.55)]
        self.sizes = {axis: self._size(axis) for axis in axes}
        # Each wave needs a part of 16 by 16 of every product.
        parts = sorted(math.gcd(self.blocks[axis], 64) // 16 for axis in axes[:3])
        waves = min(pick(0, 0, 0, 1, 2, 4), parts[0] * parts[1] if has_dots else 4)
        self.options = {"s": self.random.randint(-2, 40), "waves": waves}
        self.arguments, self.lines, self.counter = {}, [], itertools.count()
        self.scope = numpy_kernels.names(
            numpy_kernels.Workgroup(self.sizes, dict.fromkeys(axes, 0), {})
        )
        self.scope["s"] = numpy_tiles.as_tile(self.options["s"])
        self.ranges, self.pool, self.used, self.steps, self.depth = [], [], set(), [], 1
        self.tensor("In", axes, "i8")

    def pick(self, *options):
        return self.random.choice(options)

    def chance(self, share):
        return self.random.random() < share

    def _blocks(self, axes):
        while True:
            blocks = {x: self.pick(1, 1, 2, 4, 8, 16, 32, 64, 128, 512, 48, 96) for x in axes}
            if self.has_dots:
                extents = self.pick((16, 16, 32, 32, 64, 48), (64, 64, 64, 32))
                blocks |= {x: self.pick(*extents) for x in axes[:3]}
                return blocks | dict.fromkeys(axes[3:], 1)
            if math.prod(blocks.values()) <= MOST_ELEMENTS // 2:
                return blocks

    def _size(self, axis):
        block = self.blocks[axis]
        most = block * (1 if axis in self.wholes else 2 if axis in self.grid else self.pick(3, 8))
        if self.chance(0.1):
            return self.pick(0, 1, 1)
        step = min(self.pick(1, 1, 8, 16, block), block)
        return self.random.randint(1, most // step) * step

    # Writing

    def write(self, line, in_numpy=None):
        self.lines.append(tuple("    " * self.depth + x for x in (line, in_numpy or line)))

    def define(self, text, results=1, in_numpy=None):
        """Assigns an expression to new variables, and gives the first one's name."""
        value = eval(in_numpy or text, self.scope)
        tiles = value if results > 1 else [value]
        require(all(math.prod(x.shape.values()) <= MOST_ELEMENTS for x in tiles))
        names = [f"v{next(self.counter)}" for _ in tiles]
        self.scope.update(zip(names, tiles, strict=True))
        self.write(*(f"{', '.join(names)} = {x}" for x in (text, in_numpy or text)))
        self.pool += names
        return names[0]

    def tensor(self, kind, axes, dtype, values=None, groups=None):
        name, groups = (
            f"{'x' if kind == 'In' else 'y'}{next(self.counter)}",
            groups or [1] * len(axes),
        )
        shape = [-(-self.sizes[axis] // n) for axis, n in zip(axes, groups, strict=True)]
        require(math.prod(shape) < 1 << 19)
        if values is None:
            least = 0 if dtype[0] == "u" or dtype == "i1" else -3
            values = self.numbers.integers(least, 2 if dtype == "i1" else 5, shape)
            if kind == "In" and values.size and self.chance(0.1):
                values = values.take([0], self.random.randrange(len(axes)))
        values = np.broadcast_to(values * (kind != "Out"), shape)
        self.arguments[name] = Argument(kind, axes, dtype, values, groups)
        self.scope[name] = self.arguments[name].for_numpy()
        return name

    def value(self, test=lambda tile: True):
        """A variable that passes the test, and more likely a recent one."""
        names = [name for name in self.pool + self.ranges if test(self.scope[name])]
        require(names)
        recent = [x for x in names if x in self.pool][-2:]
        self.used.add(name := self.pick(*names, *recent * 3))
        return name

    def along(self):
        """A variable, one of its axes, and its extent along that."""
        name = self.value(lambda tile: tile.shape)
        return name, *self.pick(*self.scope[name].shape.items())

    def condition(self):
        name = self.value()
        return (
            f"({name} {self.pick('<', '>', '<=', '>=', '!=')} {self.pick(1, 2, 's', self.value())})"
        )

    def scalar(self, but=None):
        """An integer that is known only at run time. It is small, or now and then wild."""
        axis = self.pick(*self.sizes)
        if self.chance(0.1):
            return f"{self.tensor('In', [axis], 'i32', self.pick(-(2**30), 2**31 - 1))}[0]"
        starts = [f"{x}.{self.pick('start', 'stop')}" for x in self.ranges if x != but]
        table = f"{self.tensor('In', [axis], 'i32')}[{self.pick(0, 1, 's')}] * {self.pick(1, 8)}"
        return self.pick("s", table, f"size('{axis}') - {self.pick(1, 3, 16)}", *starts)

    # Loads and stores

    def index(self, axis, is_distinct=False):
        """With `is_distinct`, no two elements of any steps have the same one."""
        block, shift = self.blocks[axis], self.pick(1, 2, 8, 16, "s")
        if self.chance(0.65):
            return axis
        options = [f"{axis} + {shift}", f"{axis} - {shift}", f"{axis} * 2"]
        options.append(f"size('{axis}') - 1 - {axis}")
        options += [f"{axis}.before({self.scalar(but=axis)})"] * 2 * (block > 1)
        if not is_distinct:
            places = self.numbers.integers(-1, self.sizes[axis] + 1, self.sizes[axis])
            places = np.where(places % 5 == 4, self.numbers.choice(WILD, places.shape), places)
            table = self.tensor("In", [axis], self.pick("i32", "i32", "i64", "u32", "i16"), places)
            options += [f"{table}[{axis}]", f"{table}[{axis}]", f"{axis} // 2", f"{axis} % 3"]
            options.append(f"{table}[{axis}.start // {block}].to(i32) % 7 * 4 + ({axis} & 3)")
            options += [] if self.has_dots else [self.scalar(), f"{table}[{axis}.start]"]
        return self.pick(*options)

    def load(self, axes=None, dtype=None):
        if not axes:
            require(self.ranges)
            count = self.random.randint(1, 2 if self.has_dots else 4)
            axes = self.random.sample(self.ranges, min(count, len(self.ranges)))
        if self.chance(0.15):
            return self._grouped_load(axes, dtype)
        name = self.tensor("In", axes, dtype or self.pick(*DTYPES, "f32", "f16", "i32"))
        indices, options = ", ".join(map(self.index, axes)), []
        options += [f"mask={self.condition()}"] if self.chance(0.15) else []
        options += [f"fill={self.pick(1, 2)}"] if self.chance(0.15) and not dtype else []
        if options and self.arguments[name].dtype != "i1":
            return self.define(f"{name}.at[{indices}].load({', '.join(options)})")
        return self.define(f"{name}[{indices}]")

    def _grouped_load(self, axes, dtype):
        if self.sizes[axes[-1]] % 2 == 0 and self.chance(0.5):
            name = self.tensor("In", axes, self.pick("u4", "i4"))
            indices = map(self.index, axes)
        else:
            groups = [self.pick(1, 2, 8, 32, 128) for _ in axes]
            name, indices = (
                self.tensor("In", axes, self.pick("f32", "f16", "u8"), None, groups),
                axes,
            )
        return self.define(f"{name}[{', '.join(indices)}]" + f".to({dtype})" * bool(dtype))

    def store(self, name):
        """Gives each element of each step a place of its own."""
        for axis in [x for x, extent in self.scope[name].shape.items() if extent == 1]:
            name = self.define(f"{name}.take({axis!r}, 0)")
        tile = self.scope[name]
        wider = (
            ("f32", "f16", "bf16", "fp8") if is_float(tile.dtype) else ("i32", "i64", "u8", "i1")
        )
        dtype = self.pick(tile.dtype, tile.dtype, self.pick(*wider))
        own = [x for x in self.ranges if x not in self.wholes or x in tile.shape]
        blocks = {axis: self.blocks[axis] for axis in own}
        is_natural = own and len(self.steps) == len(set(own) - set(self.wholes))
        is_natural = is_natural and math.prod(blocks.values()) <= MOST_ELEMENTS
        if is_natural and tile.shape.items() <= blocks.items() and self.chance(0.85):
            self.random.shuffle(own)
            kind = self.pick("Out", "Out", "InOut")
            indices = [self.index(x, is_distinct=True) if self.chance(0.4) else x for x in own]
            place = f"{self.tensor(kind, own, dtype)}.at[{', '.join(indices)}]"
            mask = self.condition() if self.chance(0.15) else None
            if mask and not eval(mask, self.scope).shape.items() <= blocks.items():
                mask = None
            if kind == "InOut" and self.chance(0.5):
                self.write(f"{place}.store({name})")
                name = f"{place}.load() + {place}.load()" if dtype != "i1" else f"~{place}.load()"
            self.write(f"{place}.store({name}{f', mask={mask}' * bool(mask)})")
            return
        slot, count = "0", 1
        for number, steps in self.steps:
            slot, count = f"({slot}) * {steps} + {number}".removeprefix("(0) * "), count * steps
            slot = number if count == steps else slot
        extents = {f"a{next(self.counter)}": n for n in (count, *tile.shape.values())}
        self.sizes |= extents
        indices = [slot, *(f"arange({axis}={n})" for axis, n in tile.shape.items())]
        self.write(f"{self.tensor('InOut', [*extents], dtype)}[{', '.join(indices)}] = {name}")
        for axis in extents:
            del self.sizes[axis]

    def atomic(self):
        name = self.value(lambda tile: tile.shape)
        dtype = "f32" if is_float(self.scope[name].dtype) else self.pick("i32", "u32", "i64")
        kind = self.pick("add", "min", "max", *["or", "xor"] * (dtype != "f32"))
        keys = self.define(f"full({self.value()}.to(i32), {name})")
        self.used.add(keys)
        axis = self.pick(*self.blocks)
        target = self.tensor(self.pick("Out", "InOut"), [axis], dtype)
        self.write(f"{target}.at[{keys}].atomic_{kind}({name})")

    # Expressions

    def elementwise(self):
        a, b = self.value(), self.pick(self.value(), self.value(), self.pick(1, 2, 3, -1, 0.5, "s"))
        sign = self.pick("+", "-", "*", "+", "-", "*", "<", ">=", "==", "!=")
        options = [f"{a} {sign} {b}", f"{b} {sign} {a}", f"{a} * {b} - {self.value()}"] * 2
        options += [f"maximum({a}, {b})", f"minimum({b}, {a})", f"-{a}", f"abs({a})", f"{a} / 2"]
        options += [f"where({self.condition()}, {a}, {b})", f"{a}.to({self.pick(*DTYPES)})"] * 2
        options += [f"{a} {self.pick('//', '%')} {self.pick(3, 4, -3, '(s | 1)')}", f"{a} ** 2"]
        if not is_float(numpy_tiles.promoted(self.scope[a], eval(str(b), self.scope))):
            options += [f"{a} {x} {b}" for x in "&|^"] + [f"~{a}", f"{a} << 2", f"{a} >> 1"]
        if numpy_tiles.for_sums(dtype := self.scope[a].dtype) == dtype:
            options.append(f"explicit(lambda x: x + x, {a}, like={a})")
        self.define(self.pick(*options))

    def reduction(self):
        name, axis, _ = self.along()
        axes = repr(self.pick([axis], [axis], [axis], [], [*self.scope[name].shape][:2]))[1:-1]
        kind = self.pick("sum", "sum", "max", "min", "prod", "any", "all", "mean", "arg", "pair")
        if kind == "pair":
            tiles = f"({name}.to(f32), {self.value()}.to(i32))"
            combine = "lambda a, b: (a[0] + b[0], maximum(a[1], b[1]))"
            self.define(f"reduce({tiles}, {combine}, {axis!r}, neutral=(0, -(2**31)))", 2)
        elif kind == "arg":
            self.define(f"{name}.arg{self.pick('max', 'min')}({axis!r})")
        elif kind == "mean":
            self.define(f"{name}.mean({axes}) >= {self.pick(0.5, 1, 2)}")
        else:
            self.define(f"{name}.{kind}({axes})")

    def ordering(self):
        (name, axis, extent), flag = self.along(), self.chance(0.5)
        match self.pick("cumsum", "cumsum", "scan", "sort", "top_k"):
            case "cumsum":
                self.define(f"{name}.cumsum({axis!r}, reverse={flag})")
            case "scan":
                combine = self.pick(
                    "maximum, {!r}, neutral=-(2**31)", "operator.xor, {!r}, neutral=0"
                )
                self.define(f"scan({name}.to(i32), {combine.format(axis)}, reverse={flag})")
            case "sort":
                require(extent <= 128)
                self.define(f"sort(({name}, {self.value()}), {axis!r}, descending={flag})", 2)
            case _:
                self.define(f"{name}.top_k({axis!r}, {min(self.pick(1, 2, 3, 8), extent)})", 2)

    def reshaping(self):
        (name, axis, extent), new = self.along(), self.pick("i", "j")
        match self.pick("split", "groups", "parts", "rename", "take", "slice", "stack"):
            case "split":
                self.define(f"{name}.split({axis!r}, {new}={self.pick(2, 4, 16)})")
            case "groups":
                self.used.add(x := self.define(f"{name}.split({axis!r}, {new}={self.pick(2, 8)})"))
                inner = self.pick(
                    f"{x}.sum({new!r})", f"{x}.take({new!r}, 1)", f"{x}.cumsum({new!r})"
                )
                self.define(f"({x} - {inner}).merge({axis!r}, {new!r})")
            case "parts":
                parts = f"{name}.split({axis!r}, {new}=4).split({axis!r}, h=2)"
                self.define(f"{parts}.{self.pick('sum', 'max')}('h').merge({axis!r}, {new!r})")
            case "rename":
                other = self.pick(new, *self.scope[name].shape)
                swap = f", {other}={axis!r}" * (other != axis and other in self.scope[name].shape)
                self.define(f"{name}.rename({axis}={other!r}{swap})")
            case "take":
                index = self.pick(0, extent - 1, "s", f"{self.value()}.to(i32)", f"arange({new}=4)")
                require(math.prod(self.scope[name].shape.values()) <= 512 or index in (0, "s"))
                require(extent <= 32 or "v" not in str(index))
                self.define(f"{name}.take({axis!r}, {index})")
            case "slice":
                size = min(self.pick(1, 2, 3, 4, 8, max(extent // 2, 1)), extent)
                start = self.pick(0, extent - size, self.random.randint(0, extent - size))
                require(size * math.prod(self.scope[name].shape.values()) <= 4 * MOST_ELEMENTS)
                self.define(f"{name}.slice({axis!r}, {start}, {start + size})")
            case _:
                ending = self.pick("", f".merge({axis!r}, {new!r})")
                self.define(f"stack({new}=({name}, {self.value()})){ending}")

    def product(self):
        wide = [axis for axis in self.ranges if self.blocks[axis] > 1]
        require(len(wide) >= 3)
        m, n, k = self.random.sample(wide, 3)
        if wide[-1] not in self.grid and self.chance(0.7):
            (m, n), k = self.random.sample(wide[:-1], 2), wide[-1]
        dtype = self.pick("f16", "f16", "bf16", "bf16", "i8", "fp8", "bf8", "fp8_fnuz", "f32")
        self.options["waves"] *= numpy_tiles.bits(dtype) > 8  # Their instructions may be larger.

        def operand(axis):
            shape = {x: self.blocks[x] for x in (axis, k)}
            if any(self.scope[x].shape == shape for x in self.pool) and self.chance(0.6):
                return f"({self.value(lambda tile: tile.shape == shape)}.to(i32) % 4).to({dtype})"
            self.used.add(name := self.load(self.random.sample([axis, k], 2), dtype))
            return self.pick(name, name, name, f"({name} + 1).to({dtype})")

        plus = self.pick("", "", " + 1", f" + {self.value(lambda x: x.shape.keys() <= {m, n})}")
        self.define(f"dot({operand(m)}, {operand(n)}, over={k!r}){plus}")
