"""Reads a function's source to find the calls whose results it can never await."""

import ast
import linecache
import sys
from collections import defaultdict
from functools import lru_cache
from types import CodeType


class Source:
    """What one file does with the results of its calls."""

    def __init__(self, text: str) -> None:
        #: By line: the calls whose result is only discarded, tested or formatted.
        self.used_up: dict[int, list[ast.Call]] = defaultdict(list)
        #: By a function's first line: the calls that it puts in a variable that is only used so.
        self.kept: dict[int, list[tuple[str, ast.Call]]] = defaultdict(list)
        #: By a function's first line: the calls whose result it returns.
        self.returned: dict[int, list[ast.Call]] = defaultdict(list)
        self._passed_on: set[tuple[int, str]] = set()
        self._visit(ast.parse(text), [], ())
        for first, kept in self.kept.items():
            kept[:] = [(name, call) for name, call in kept if (first, name) not in self._passed_on]

    def _visit(self, node: ast.AST, above: list[ast.AST], functions: tuple[int, ...]) -> None:
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.Lambda():
                functions += ((getattr(node, "decorator_list", None) or [node])[0].lineno,)
            case ast.Nonlocal(names) | ast.Global(names):
                self._passed_on.update((first, name) for first in functions for name in names)
            case ast.Name(name, ast.Load()) if not _is_used_up(node, above):
                self._passed_on.update((first, name) for first in functions)
            case ast.Call() if functions:
                self._add(node, above, functions[-1])
        for child in ast.iter_child_nodes(node):
            self._visit(child, [node, *above], functions)

    def _add(self, call: ast.Call, above: list[ast.AST], function: int) -> None:
        if _is_used_up(call, above):
            # Which of a statement's lines Python reports for a test depends on its version.
            statement = next(node for node in above if isinstance(node, ast.stmt))
            for line in range(statement.lineno, (call.end_lineno or 0) + 1):
                self.used_up[line].append(call)
        if name := _variable_of(call, above):
            self.kept[function].append((name, call))
        elif isinstance(above[0], ast.Return | ast.Lambda):
            self.returned[function].append(call)


def _variable_of(call: ast.Call, above: list[ast.AST]) -> str | None:
    """The variable that gets the call's result, if nothing else does."""
    match above:
        case [ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)), *_]:
            return name
        case [ast.NamedExpr(ast.Name(name)) as parent, *rest] if _is_used_up(parent, rest):
            return name
        case [ast.Tuple(values), ast.Assign([ast.Tuple(targets)]), *_]:
            if not any(isinstance(node, ast.Starred) for node in (*targets, *values)):
                target = dict(zip(values, targets, strict=False)).get(call)
                return target.id if isinstance(target, ast.Name) else None
    return None


def _is_used_up(value: ast.AST, above: list[ast.AST]) -> bool:
    """Whether the value is discarded, tested or formatted. `above` starts with its parent."""
    match parent := above[0]:
        case ast.Expr() | ast.If() | ast.While() | ast.Assert() | ast.FormattedValue():
            return True
        case ast.match_case() | ast.UnaryOp(ast.Not()) | ast.Compare():
            return True
        case ast.BinOp(_, ast.Mod(), right):
            return value is right
        case ast.Call(ast.Name("str" | "repr" | "format" | "bool") | ast.Attribute(attr="format")):
            return value is not parent.func and not isinstance(above[1], ast.Await)
        case ast.comprehension(ifs=tests):
            return value in tests
        case ast.IfExp(test) if value is test:
            return True
        case ast.BoolOp(ast.And(), [*tests, _]) if value in tests:
            return True
        case ast.IfExp() | ast.BoolOp() | ast.keyword() | ast.Tuple() | ast.ListComp():
            return _is_used_up(parent, above[1:])
    return False


@lru_cache(maxsize=4096)
def source_of(code: CodeType, module: str | None) -> Source:
    """The file that the code came from, which is empty if it cannot be read."""
    linecache.checkcache(code.co_filename)  # the module may have been reloaded
    loaded = getattr(sys.modules.get(module or ""), "__dict__", None)  # it may be in a zip file
    return _parsed("".join(linecache.getlines(code.co_filename, loaded)))


@lru_cache(maxsize=256)
def _parsed(text: str) -> Source:
    try:
        return Source(text)
    except (SyntaxError, ValueError, RecursionError):  # edited since its import, or too deep
        return Source("")
