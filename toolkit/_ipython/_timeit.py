"""Making `%time` and `%timeit` include the work that lazy mode would leave pending."""

from __future__ import annotations

import ast
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from .. import runtime

_HOLD, _SETTLE = "_toolkit_hold", "_toolkit_settle"


class _Awaiting(ast.NodeTransformer):
    """Rewrites timed code, so that it keeps the values that it would drop, and waits for them."""

    def visit_Expr(self, node: ast.Expr) -> ast.Expr:
        return ast.copy_location(ast.Expr(_call(_HOLD, node.value)), node)

    def visit_Module(self, node: ast.Module) -> ast.Module:
        self.generic_visit(node)
        if node.body and isinstance(last := node.body[-1], ast.Expr):
            last.value = _call(_SETTLE, last.value)
        else:
            node.body.append(ast.Expr(_call(_SETTLE, ast.Constant(None))))
        return ast.fix_missing_locations(node)

    def visit_FunctionDef(self, node: ast.AST) -> ast.AST:
        return node  # It outlives the timer.

    visit_AsyncFunctionDef = visit_ClassDef = visit_FunctionDef


def _call(name: str, argument: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(name, ast.Load()), [argument], [])


def _awaiting(shell: Any, magic: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(magic)
    def timer(*args: Any, **kwargs: Any) -> Any:
        if not runtime.is_active():
            return magic(*args, **kwargs)
        held: list[Any] = []

        def hold(value: Any) -> Any:
            held.append(value)
            return settle(value) if len(held) > 256 else value

        def settle(value: Any) -> Any:
            runtime.wait_for_pending()
            held.clear()
            return value

        runtime.wait_for_pending()  # Earlier work is not this statement's.
        shell.user_ns.update({_HOLD: hold, _SETTLE: settle})
        shell.ast_transformers.append(transformer := _Awaiting())
        try:
            return magic(*args, **kwargs)
        finally:
            shell.ast_transformers.remove(transformer)
            del shell.user_ns[_HOLD], shell.user_ns[_SETTLE]

    return timer


@contextlib.contextmanager
def honest_timers(shell: Any) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for kind, table in shell.magics_manager.magics.items():
            for name in "time", "timeit":
                original = shell.find_magic(name, kind)
                table[name] = _awaiting(shell, original)
                undo.callback(table.__setitem__, name, original)
        yield
