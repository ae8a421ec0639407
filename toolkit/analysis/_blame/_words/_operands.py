"""The elements that an operation read, under the names that the user knows."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from ...._compat import Value, libraries
from ...._source import is_user_file, statement_at
from ...._values import NON_FINITE, is_numeric
from ....errors import UnavailableError
from ....graph import (
    CONSTANT,
    INPUT,
    PARAMETER,
    Call,
    Node,
    Sources,
    Tensor,
    Trait,
    inputs_across,
    operands_of,
    ops_with,
)
from ..._match import is_chosen
from .._element_rules import SLOTWISE
from .._elements import Index, first, only
from .._trail import Cause, Element, Position

_MOVES = ops_with(Trait.SHAPES | Trait.SELECTS | Trait.CASTS) | SLOTWISE | {"slice"}
_OPERATORS = dict(
    lt=ast.Lt, le=ast.LtE, gt=ast.Gt, ge=ast.GtE, eq=ast.Eq, ne=ast.NotEq, div=ast.Div
)
_UNNAMED = re.compile(r"(^|/)(const|input)(_\d+)?$")
_LONGEST_NAME = 40
_MOST_OPERANDS = 2
_MOST_VARIABLES = 3
_MOST_VISITS = 2000


@dataclasses.dataclass(frozen=True)
class Operand:
    """The elements of an operand that one element was computed from."""

    first: Element  # The first of them, where the user would look for it.
    values: np.ndarray
    spelling: str = ""  # How the source writes it, for one that has no name of the user's.

    @property
    def tensor(self) -> Tensor:
        return self.first.tensor

    @property
    def is_literal(self) -> bool:
        return self.tensor.node.op == CONSTANT and not self.tensor.shape

    @property
    def name(self) -> str:
        index = list(self.first.at) if self.first.at else ""
        is_spelled = self.spelling and not _is_users(self.tensor.node)
        return f"{self.spelling if is_spelled and not index else short(self.tensor)}{index}"

    def __str__(self) -> str:
        if self.values.size == 1:
            name = "the constant" if self.is_literal else f"`{self.name}`"
            return f"{name} is {number(self.values[0])}"
        sizes = np.abs(self.values) if np.iscomplexobj(self.values) else self.values
        low, high = number(sizes.min()), number(sizes.max())
        spread = f"are all {low}" if low == high else f"lie between {low} and {high}"
        return f"the {sizes.size:,} elements read from `{short(self.tensor)}` {spread}"


Operands = Mapping[int, Operand]  # By their positions.


def label(tensor: Tensor) -> str:
    return tensor.node.name if len(tensor.node.outputs) == 1 else tensor.name


def short(tensor: Tensor) -> str:
    """A label for a sentence. One from deep in a library keeps only its end."""
    name = label(tensor)
    is_long = len(name) > _LONGEST_NAME and "/" in name and tensor.node.op != INPUT
    *_, before, last = f"/{name}".split("/")
    return f"…/{f'{before}/{last}' if last[:1].isdigit() else last}" if is_long else name


def element(tensor: Tensor, index: Index) -> str:
    return f"`{label(tensor)}{list(index) if index else ''}`"


def number(value: Value) -> str:
    """Six digits, or more where those would round it to a whole number that it is not."""
    item = np.asarray(value).item()
    if isinstance(item, int):
        return str(item)
    if item != item:
        return "NaN"
    text = f"{item + 0:.6g}"
    return f"{item:.9g}" if text in ("1", "-1") else text


def operands_at(position: Position, tensor: Tensor, index: Index) -> dict[int, Operand]:
    """What one element was computed from."""
    node, found = tensor.node, {}
    read, _ = position.reads(tensor, only(index, tensor.shape))
    if node.op == "gather":
        read = {1: _stray_indices(position, node)}
    for i, mask in read.items():
        source = node.inputs[i]
        if mask.any() and is_numeric(source.dtype):
            with contextlib.suppress(UnavailableError):
                values = position.array(source)[mask]
                if node.op == "gather" or NON_FINITE.count(values):
                    worst = int(
                        np.argmax(np.abs(values.astype(np.result_type(values, np.float32))))
                    )
                    mask = only(tuple(np.argwhere(mask)[worst]), mask.shape)
                    values = values[worst : worst + 1]
                found[i] = Operand(_familiar(position, source, first(mask)), values)
    return found


def as_spelled(operands: Operands, cause: Cause, sources: Sources) -> list[Operand]:
    """An operator's two operands, each spelled as its line has it.

    Where the line has several of that operator, they are paired with its nodes in order.
    """
    node, found = cause.node, list[tuple[ast.expr, ast.expr]]()
    in_jax = any(call.is_library_call and call.stack == node.stack for call in node.enclosing())
    if node.stack and node.op in _OPERATORS and len(operands) == 2 and not in_jax:
        text = statement_at(sources.lines(node.stack[-1].file), node.stack[-1].line)
        with contextlib.suppress(SyntaxError, ValueError):
            found = list(_uses(ast.parse(text.lstrip("&| ")), _OPERATORS[node.op]))
    nodes = cause.position.replay.body.nodes if found else ()
    alike = [n for n in nodes if (n.op, n.stack, n.phase) == (node.op, node.stack, "forward")]
    if node not in alike or len(alike) % len(found):
        return list(operands.values())
    left, right = found[alike.index(node) % len(found)]
    first, second = operands.values()
    may_be_swapped = node.op in ("eq", "ne") and not isinstance(right, ast.Constant)  # As `3 == x`.
    if may_be_swapped and second.is_literal and first.values[0] != second.values[0]:
        return [first, second]
    sides = map(ast.unparse, (left, right))
    return [
        dataclasses.replace(x, spelling=side) if len(side) <= _LONGEST_NAME else x
        for x, side in zip(operands.values(), sides)
    ]


def _uses(tree: ast.AST, operator: type) -> Iterator[tuple[ast.expr, ast.expr]]:
    """The two sides of each use of an operator, in the order in which they are computed."""
    for child in ast.iter_child_nodes(tree):
        yield from _uses(child, operator)
    if isinstance(tree, ast.BinOp) and isinstance(tree.op, operator):
        yield tree.left, tree.right
    elif isinstance(tree, ast.Compare) and [type(op) for op in tree.ops] == [operator]:
        yield tree.left, tree.comparators[0]


def listed(operands: Iterable[Operand]) -> str:
    """Such as "`x[1]` is 0 and the constant is 2"."""
    return " and ".join(list(dict.fromkeys(map(str, operands)))[:_MOST_OPERANDS])


def lineage(operands: Iterable[Operand]) -> str:
    """A sentence with the user's variables behind the operands that a library made."""
    shown = [x for x in operands if not x.is_literal][:_MOST_OPERANDS]
    strange = [x for x in shown if not _is_users(x.tensor.node)]
    if not (variables := _variables_behind([x.tensor for x in strange])):
        return ""
    *_, top = strange[0].first.position.outward()
    *others, last = (f"`{short(t)}`{_zeros(top, t)}" for t in variables)
    names = f"{', '.join(others)} and {last}" if others else last
    subject = f"`{strange[0].name}` is" if len(shown) > 1 else "It is"
    return f" {'They are' if len(strange) > 1 else subject} computed from {names}."


def _zeros(top: Position, tensor: Tensor) -> str:
    with contextlib.suppress(UnavailableError):
        if not tensor.node.parent and is_numeric(tensor.dtype) and not top.array(tensor).any():
            return " (all 0)" if tensor.shape else " (0)"
    return ""


def _variables_behind(tensors: list[Tensor]) -> list[Tensor]:
    """The nearest tensors of the user's that these depend on."""
    queue, seen, found = list(tensors), set(tensors), list[Tensor]()
    for tensor in queue:
        node = tensor.node
        if _is_users(node):
            found.append(tensor)
        elif len(seen) < _MOST_VISITS:
            bodies = (b for b in node.bodies if b is not getattr(node.inner, "test", None))
            sources = [body.results[tensor.slot] for body in bodies] or operands_of(tensor)
            fresh = dict.fromkeys(t for t in sources or inputs_across(node) if t not in seen)
            seen.update(fresh)
            queue += fresh
    return found[:_MOST_VARIABLES]


def _is_users(node: Node) -> bool:
    """Whether its name is that of one of the user's variables or arguments."""
    if node.op in (CONSTANT, INPUT):
        return not _UNNAMED.search(node.name)
    if _is_hidden(node) or not is_chosen(node):
        return False
    if node.has_custom_rule and node.stack and libraries.is_plumbing(node.stack[-1].file):
        return False  # It is named after a library's wrapper.
    return node.op != PARAMETER or not node.stack or is_user_file(node.stack[-1].file)


def _is_hidden(node: Node) -> bool:
    """Whether it is a part of a function that the user's line only calls."""
    calls = (outer for outer in node.enclosing() if isinstance(outer.inner, Call))
    return any(call.is_library_call or call.frame == node.frame for call in calls)


def _familiar(position: Position, tensor: Tensor, index: Index) -> Element:
    """The same element under the name that the user knows it by, before it was moved about."""
    while True:
        position, tensor = position.source(tensor)
        node = tensor.node
        if _is_users(node):
            break
        if node.is_library_call and _is_hidden(node):
            position = position.enter(node)
            tensor = position.replay.body.results[tensor.slot]
            continue
        narrows = node.op == "convert_element_type" and node.inputs[0].dtype != tensor.dtype
        if node.inner or node.op not in _MOVES or narrows:
            break
        read = position.reads(tensor, only(index, tensor.shape))[0]
        i = next(i for i, mask in read.items() if mask.any())
        tensor, index = node.inputs[i], first(read[i])
    return Element(position, tensor, index)


def _stray_indices(position: Position, node: Node) -> np.ndarray:
    """A mask of the indices of a `gather` that are out of bounds."""
    indices = position.array(node.inputs[1])
    axes = list(node.params["dimension_numbers"].start_index_map)
    last = np.subtract(node.inputs[0].shape, node.params["slice_sizes"])[axes]
    return (indices < 0) | (indices > last)
