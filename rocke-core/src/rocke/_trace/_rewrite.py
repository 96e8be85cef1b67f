"""Rewrites a function's source so that its control flow can meet traced values.

First `break`, `continue` and `return` become flags, which guard the statements that they would
skip. Then each `if`, `for`, `while`, `and`, `or`, `not` and `assert` becomes calls of `_control`.
The statements stay where they are, so the function keeps its scopes and its line numbers.
"""

from __future__ import annotations

import ast
import contextlib
import copy
import functools
import inspect
import itertools
import linecache
import re
import traceback
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

from rocke._errors import IRError
from rocke._trace import _control
from rocke._trace._control import JUMP, RESULT
from rocke._trace._graph import TRACED
from rocke._trace._variables import CONTROL
from rocke.lang._tracer import here

F = TypeVar("F", bound=Callable[..., Any])

_RUNTIME, _RETURNED = f"{CONTROL}_flow", f"{JUMP}_returned"
_SCOPES = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda


def _filled(template: str, at: ast.AST, **parts: Any) -> list[ast.stmt]:
    """The statements of a template, on the line of `at`. Each name in `parts` is replaced."""

    class Filler(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> Any:
            return parts.get(node.id, node)

        def visit_Expr(self, node: ast.Expr) -> Any:
            block = parts.get(getattr(node.value, "id", ""))
            return (block or ast.copy_location(ast.Pass(), at)) if block is not None else node

    tree = ast.parse(template.replace("flow.", f"{_RUNTIME}."))
    for node in ast.walk(tree):
        if "lineno" in node._attributes:
            ast.copy_location(node, at).end_lineno = at.lineno  # type: ignore[attr-defined]
            node.end_col_offset = at.col_offset  # type: ignore[attr-defined]
    return list(Filler().visit(tree).body)


def _expression(template: str, at: ast.AST, **parts: Any) -> ast.expr:
    (statement,) = _filled(f"_ = {template}", at, **parts)
    return cast(ast.Assign, statement).value


def _own_nodes(nodes: Sequence[ast.AST]) -> Iterator[ast.AST]:
    """Those and all in them, but for what has a scope of its own."""
    for node in nodes:
        yield node
        if not isinstance(node, _SCOPES):
            inner = ast.iter_child_nodes(node)
            target = node.target if isinstance(node, ast.comprehension) else None
            yield from _own_nodes([each for each in inner if each is not target])


def _bound_name(node: ast.AST) -> str | None:
    """The variable that it assigns or deletes, if any."""
    match node:
        case ast.Name(ctx=ast.Store() | ast.Del()):
            return node.id
        case ast.alias():
            return node.asname or node.name.partition(".")[0]
        case ast.MatchMapping():
            return node.rest
    return getattr(node, "name", None)


def _has_own_binding(node: ast.AST) -> bool:
    """Whether it would mean something else inside a lambda."""
    return any(isinstance(x, ast.NamedExpr | ast.Yield | ast.YieldFrom) for x in ast.walk(node))


def _may_end(block: Sequence[ast.stmt]) -> bool:
    """Whether it may run to its end, by its form alone."""
    match block[-1:]:
        case [ast.Return() | ast.Raise()]:
            return False
        case [ast.If(body=first, orelse=second)]:
            return _may_end(first) or _may_end(second)
        case [ast.With(body=body) | ast.Try(body=body, orelse=[])]:
            return _may_end(body)
        case [ast.For(body=body, orelse=rest) | ast.While(body=body, orelse=rest) as loop]:
            is_endless = getattr(getattr(loop, "test", None), "value", None) is True
            breaks = any(isinstance(node, ast.Break) for node in _own_nodes(body))
            return breaks or (not is_endless and _may_end(rest))
    return True


class _Function(ast.NodeTransformer):
    """Rewrites the body of one function."""

    def __init__(self, node: ast.FunctionDef) -> None:
        self._has_result = any(isinstance(x, ast.Return) and x.value for x in _own_nodes(node.body))
        if self._has_result and _may_end(node.body):
            node.body += _filled("return", node.body[-1])
        own = list(_own_nodes(node.body))
        bound = list(filter(None, map(_bound_name, own)))
        bound += (x.arg for x in ast.walk(node.args) if isinstance(x, ast.arg))
        shared = {name for x in own if isinstance(x, ast.Global) for name in x.names}
        self._names = [name for name in dict.fromkeys(bound) if name not in shared]
        self._declarations = [x for x in own if isinstance(x, ast.Global | ast.Nonlocal)]
        self._numbers = itertools.count()
        self._returns = any(isinstance(x, ast.Return) and x is not node.body[-1] for x in own)
        self._names += [RESULT, _RETURNED] * self._returns
        jumps = (ast.Break, ast.Continue, *[ast.Return] * self._returns)
        loops = (x for x in own if isinstance(x, ast.For | ast.While))
        self._left = {x for x in loops if any(isinstance(y, jumps) for y in _own_nodes(x.body))}
        self._flags = {
            loop: (f"{JUMP}_ended_{loop.lineno}", f"{JUMP}_skipped_{loop.lineno}")
            for loop in own
            if loop in self._left
        }
        self._names += (flag for pair in self._flags.values() for flag in pair)
        self._open: list[tuple[str, str]] = []

    def body(self, node: ast.FunctionDef) -> list[ast.stmt]:
        body = self._block(node.body)
        if self._returns:
            template = f"{RESULT} = flow.ANYTHING\n{_RETURNED} = False\nBODY\n"
            body = _filled(f"{template}return flow.result({RESULT})", node, BODY=body)
        return [*self._declarations, *body]

    def _statement(self, template: str, at: ast.AST, own: str, **parts: Any) -> list[ast.stmt]:
        """`ALL` is filled like a part, so that no variable is taken for one."""
        (every,) = _filled(f"[{', '.join(self._names)}] = ()", at)
        text = template.format(own=own, names=tuple(self._names))
        return _filled(text, at, ALL=cast(ast.Assign, every).targets[0], **parts)

    def _unless_jumped(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        at, flag = statements[0], self._open[-1][1] if self._open else _RETURNED
        test = _expression(f"flow.negation({flag})", at)
        return self._branch(at, test, statements, [], has_jumped=True)

    def _block(self, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        block: list[ast.stmt] = []
        for at, statement in enumerate(statements):
            may_jump = self._may_jump(statement)
            new = self.visit(statement)
            block += new if isinstance(new, list) else [new]
            if may_jump and (rest := statements[at + 1 :]):
                return block + self._unless_jumped(self._block(rest))
        return block

    def _may_jump(self, node: ast.AST, *, is_in_loop: bool = False) -> bool:
        """Whether it may skip the statements that follow it."""
        if isinstance(node, ast.Return):
            return self._returns
        if isinstance(node, ast.Break | ast.Continue):
            return not is_in_loop
        body = node.body if isinstance(node, ast.For | ast.While) else ()
        children = () if isinstance(node, _SCOPES) else ast.iter_child_nodes(node)
        return any(self._may_jump(x, is_in_loop=is_in_loop or x in body) for x in children)

    def generic_visit(self, node: ast.AST) -> ast.AST:
        blocks = {
            name: value
            for name, value in ast.iter_fields(node)
            if isinstance(value, list) and value and isinstance(value[0], ast.stmt)
        }
        for name in blocks:
            setattr(node, name, [])
        super().generic_visit(node)
        for name, block in blocks.items():
            setattr(node, name, self._block(block))
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.body = _Function(node).body(node)
        return node

    def visit_ClassDef(self, node: ast.AST) -> ast.AST:
        return node

    visit_AsyncFunctionDef = visit_ClassDef

    def visit_Global(self, node: ast.AST) -> ast.AST:
        """It goes to the top, since the statements that are added assign every variable."""
        return ast.copy_location(ast.Pass(), node)

    visit_Nonlocal = visit_Global

    def visit_Try(self, node: ast.Try) -> ast.AST:
        for each in filter(self._may_jump, node.finalbody):
            raise SyntaxError(f"{each.lineno}: a `finally` cannot be left early in a kernel")
        may_skip_else = node.orelse and any(map(self._may_jump, node.body))
        self.generic_visit(node)
        node.orelse = self._unless_jumped(node.orelse) if may_skip_else else node.orelse
        return node

    def _raised(self, node: ast.stmt, *flags: str) -> list[ast.stmt]:
        return _filled(f"{' = '.join(flags)} = True", node)

    def visit_Break(self, node: ast.Break) -> Any:
        return self._raised(node, *self._open[-1])

    def visit_Continue(self, node: ast.Continue) -> Any:
        return self._raised(node, self._open[-1][1])

    def visit_Return(self, node: ast.Return) -> Any:
        if not self._returns:
            return self.generic_visit(node)
        value = self.visit(node.value) if node.value else _expression("None", node)
        result = _filled(f"{RESULT} = VALUE", node, VALUE=value) * self._has_result
        return [*result, *self._raised(node, _RETURNED, *itertools.chain(*self._open))]

    def _branch(
        self,
        at: ast.AST,
        test: ast.expr,
        first: list[ast.stmt],
        second: list[ast.stmt],
        *,
        has_jumped: bool = False,
    ) -> list[ast.stmt]:
        own = f"{CONTROL}_{next(self._numbers)}"
        jumped = _expression(repr(has_jumped), at)
        return self._statement(
            _BRANCH, at, own, TEST=test, JUMPED=jumped, FIRST=first, SECOND=second
        )

    def visit_If(self, node: ast.If) -> Any:
        test = self.visit(node.test)
        return self._branch(node, test, self._block(node.body), self._block(node.orelse))

    def visit_For(self, node: ast.For | ast.While) -> Any:
        own, flags = f"{CONTROL}_{next(self._numbers)}", self._flags.get(node)
        is_for = isinstance(node, ast.For)
        head = self.visit(node.iter if isinstance(node, ast.For) else node.test)
        outer, self._open = self._open, [*self._open, *filter(None, [flags])]
        body, self._open = self._block(node.body), outer
        if isinstance(node, ast.For):
            body[:0] = _filled(f"TARGET = {own}.item", node, TARGET=node.target)
        before, after, proceeds = [], self._block(node.orelse), "True" if is_for else "HEAD"
        if flags:
            before, going = _filled(f"{flags[0]} = False", node), f"flow.negation({flags[0]})"
            if not is_for and _has_own_binding(head):
                proceeds = f"{flags[0]} is not True and flow.both(HEAD, lambda: {going})"
            else:
                proceeds = f"flow.both({going}, lambda: {proceeds})"
            lowered = [*flags, *itertools.chain(*outer), *[_RETURNED] * self._returns]
            body[:0] = _filled(f"{' = '.join(lowered)} = False", node)
            test = _expression(f"{own}.guard({going})", node)
            body = self._branch(node, test, body, [], has_jumped=True)
            after = after and self._branch(node, _expression(going, node), after, [])
        template = _LOOP.replace("ITEMS", "HEAD" * is_for).replace("PROCEEDS", proceeds)
        return [*before, *self._statement(template, node, own, HEAD=head, BODY=body), *after]

    visit_While = visit_For

    def visit_Assert(self, node: ast.Assert) -> Any:
        self.generic_visit(node)
        template = "_ = flow.check(TEST, lambda: TEXT)" if node.msg else "_ = flow.check(TEST)"
        call = cast(ast.Assign, _filled(template, node, TEST=node.test, TEXT=node.msg)[0]).value
        return ast.copy_location(ast.Expr(call), node)

    def _is_deferrable(self, node: ast.expr) -> bool:
        return not _has_own_binding(self.generic_visit(node))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        if not self._is_deferrable(node):
            return node
        template = f"flow.{'both' if isinstance(node.op, ast.And) else 'either'}(A, lambda: B)"
        return functools.reduce(lambda a, b: _expression(template, node, A=a, B=b), node.values)

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        if not self._is_deferrable(node):
            return node
        template = "flow.choice(TEST, lambda: A, lambda: B)"
        return _expression(template, node, TEST=node.test, A=node.body, B=node.orelse)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        is_not = isinstance(node.op, ast.Not)
        return _expression("flow.negation(A)", node, A=node.operand) if is_not else node

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        if not self._is_deferrable(node) or len(node.ops) == 1:
            return node
        call = cast(ast.Call, _expression("flow.chain(A)", node, A=node.left))
        for op, right in zip(node.ops, node.comparators, strict=True):
            test = ast.unparse(ast.Compare(ast.Name("a"), [op], [ast.Name("b")]))
            call.args.append(_expression(f"lambda a, b: {test}, lambda: B", node, B=right))
        return call

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.func, ast.Name) and node.func.id in _control.BUILTINS:
            node.func = _expression(f"flow.builtin({node.func.id!r}, A)", node, A=node.func)
        return node


_BRANCH = """\
{own} = flow.Branch({names}, TEST, JUMPED)
if {own}.takes_first(locals()):
    FIRST
if {own}.is_traced:
    ALL = {own}.switch(locals())
if {own}.takes_second:
    SECOND
if {own}.is_traced:
    ALL = {own}.join(locals())
"""

_LOOP = """\
{own} = flow.Loop({names}, ITEMS)
while True:
    _rocke_control_go = PROCEEDS
    {own}.advance(_rocke_control_go, locals())
    if {own}.values:
        ALL = {own}.values
    if {own}.is_done:
        break
    BODY
"""

_parsed = functools.lru_cache(maxsize=16)(ast.parse)
_inlined = weakref.WeakSet[Callable[..., Any]]()
_FUTURE = annotations.compiler_flag


def _definition(code: types.CodeType, lines: Sequence[str]) -> ast.FunctionDef | None:
    with contextlib.suppress(SyntaxError):
        for node in ast.walk(_parsed("".join(lines))):
            if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
                first = min([node.lineno, *(each.lineno for each in node.decorator_list)])
                if first == code.co_firstlineno:
                    return copy.deepcopy(node)
    return None


def _inner_codes(code: types.CodeType) -> Iterator[types.CodeType]:
    for each in (x for x in code.co_consts if isinstance(x, types.CodeType)):
        yield each
        yield from _inner_codes(each)


def _rewritten(function: Any, node: ast.FunctionDef) -> Callable[..., Any]:
    """It is compiled inside a function that has its free variables, and then given their cells."""
    code = function.__code__
    try:
        node.decorator_list, node.body = [], _Function(node).body(node)
    except SyntaxError as error:
        raise IRError(f"{Path(code.co_filename).name}:{error}") from None
    vars(node).update(type_params=[], name=f"{code.co_name}'")  # Its own name is no variable there.
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    cells[_RUNTIME] = types.CellType(_control)
    outer = _filled(f"def outer({', '.join(cells)}):\n    BODY", node, BODY=[node])
    if owners := re.findall(r"(\w+)\.(?!<)", code.co_qualname):  # Private names are its class's.
        outer = _filled(f"class {owners[-1]}:\n    BODY", node, BODY=outer)
    module = compile(ast.Module(outer, []), code.co_filename, "exec", code.co_flags & _FUTURE, True)
    made = next(each for each in _inner_codes(module) if each.co_name == node.name)
    closure = tuple(cells[name] for name in made.co_freevars)
    made = made.replace(co_name=code.co_name, co_qualname=code.co_qualname)
    new = types.FunctionType(made, function.__globals__, None, function.__defaults__, closure)
    new.__kwdefaults__ = function.__kwdefaults__
    return new


def _as_it_is(function: Any, /, *arguments: Any, **named: Any) -> Any:
    """Runs a function that cannot be rewritten. If its control flow meets a tile, it says why."""
    try:
        return function(*arguments, **named)
    except IRError as error:
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        own = [x.f_code for x in frames if x.f_globals.get("__name__", "")[:6] != "rocke."]
        if "@inline" not in str(error) or own[-1] is not function.__code__:
            raise
        place, name = str(error).partition(" ")[0], function.__name__
        cause = f"the source of {name} cannot be found, so it has no traced control flow"
        raise IRError(f"{place} {cause}; `def` it in a file, or in a notebook's cell") from None


def inline(function: F) -> F:
    """Lets a function that kernels call have loops and branches that depend on tiles.

    Its source must be in a file, or in a notebook's cell. A function with no such control flow
    needs no decorator, and neither does one that is defined inside a kernel. Outside a kernel it
    runs as it is.
    """
    if not inspect.isfunction(function):
        raise IRError(f"{here()}: this takes a function that `def` made, not {function!r:.60}")
    if function in _inlined:
        return function
    code = function.__code__
    linecache.checkcache(code.co_filename)
    lines = linecache.getlines(code.co_filename, function.__globals__)  # Now, before any edit.

    @functools.cache
    def traced() -> Callable[..., Any]:
        node = _definition(code, lines)
        return _rewritten(function, node) if node else functools.partial(_as_it_is, function)

    @functools.wraps(function)
    def call(*arguments: Any, **named: Any) -> Any:
        return (traced() if TRACED.get() else function)(*arguments, **named)

    _inlined.add(call)
    return cast(F, call)
