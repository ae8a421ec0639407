"""Making `%time` and `%timeit` include the work that lazy mode would leave pending."""

from __future__ import annotations

import ast
import contextlib
import functools
from collections.abc import Callable, Iterator

from IPython.core.interactiveshell import InteractiveShell

from .. import runtime

_HOLD, _WAIT = "_toolkit_hold", "_toolkit_wait"


class _Awaiting(ast.NodeTransformer):
    """Rewrites timed code, so that it keeps the values that it would drop, and waits for them."""

    def visit_Expr(self, node: ast.Expr) -> ast.Expr:
        return ast.copy_location(ast.Expr(_call(_HOLD, node.value)), node)

    def visit_Module(self, node: ast.Module) -> ast.Module:
        self.generic_visit(node)
        if node.body and isinstance(last := node.body[-1], ast.Expr):
            last.value = _call(_WAIT, last.value)
        else:
            node.body.append(ast.Expr(_call(_WAIT, ast.Constant(None))))
        return ast.fix_missing_locations(node)

    def visit_FunctionDef(self, node: ast.AST) -> ast.AST:
        return node  # It outlives the timer.

    visit_AsyncFunctionDef = visit_ClassDef = visit_FunctionDef


def _call(name: str, argument: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(name, ast.Load()), [argument], [])


def _awaiting(shell: InteractiveShell, magic: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(magic)
    def timer(*args: object, **kwargs: object) -> object:
        if not runtime.is_active():
            return magic(*args, **kwargs)
        held: list[object] = []

        def hold(value: object) -> object:
            held.append(value)
            return wait(value) if len(held) > 256 else value

        def wait(value: object) -> object:
            runtime.wait_for_pending()
            held.clear()
            return value

        runtime.wait_for_pending()  # Earlier work is not this statement's.
        shell.user_ns.update({_HOLD: hold, _WAIT: wait})
        shell.ast_transformers.append(transformer := _Awaiting())
        try:
            return magic(*args, **kwargs)
        finally:
            shell.ast_transformers.remove(transformer)
            del shell.user_ns[_HOLD], shell.user_ns[_WAIT]

    return timer


@contextlib.contextmanager
def waiting_timers(shell: InteractiveShell) -> Iterator[None]:
    """Within the block, both timers wait for the arrays that the timed code makes."""
    with contextlib.ExitStack() as undo:
        for kind, table in shell.magics_manager.magics.items():
            for name in "time", "timeit":
                original = shell.find_magic(name, kind)
                table[name] = _awaiting(shell, original)
                undo.callback(table.__setitem__, name, original)
        yield
