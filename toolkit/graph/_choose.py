"""Which tensors of a graph a pattern asks for."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable
from typing import TypeAlias

from .._display import close_matches, did_you_mean
from ..errors import ArgumentTypeError, SlotError, UnknownNameError, UsageError
from ._graph import Graph
from ._ir import CONSTANT, INPUT, PARAMETER, Tensor, is_float
from ._lookup import GRADIENTS, RECOMPUTED, Scope

Patterns: TypeAlias = str | re.Pattern[str] | Iterable[str | re.Pattern[str]]

_DERIVED = GRADIENTS, RECOMPUTED


def compiled_patterns(patterns: Patterns) -> list[re.Pattern[str]]:
    """A regular expression, or each in a list of them."""
    if isinstance(patterns, str | bytes) or not isinstance(patterns, Iterable):
        patterns = [patterns]
    found = []
    for pattern in patterns:
        if not isinstance(pattern, str | re.Pattern):
            raise ArgumentTypeError(
                f"A pattern is a string such as 'blocks/.*/attn', not {type(pattern).__name__}."
            )
        try:
            found.append(re.compile(pattern))
        except (re.error, OverflowError, RecursionError) as error:
            hint = " For any text, write `.*`." if str(pattern).startswith("*") else ""
            raise UsageError(
                f"{pattern!r:.80} is not a regular expression: {error}.{hint}"
            ) from None
    return found


def find_all(graph: Graph, patterns: Patterns) -> dict[str, Tensor]:
    """What the patterns find, by name. Each must find something, as a pattern or else as a name."""
    tensors, found = _with_leaves(graph), dict[str, Tensor]()
    for pattern in compiled_patterns(patterns):
        try:
            chosen = choose(tensors, pattern) or choose_otherwise(graph, pattern)
            found |= chosen or {pattern.pattern: graph.tensor(pattern.pattern)}
        except (SlotError, UnknownNameError):
            hint = did_you_mean(suggestions(tensors, pattern)[:3])
            raise UnknownNameError(f"No tensor matches {pattern.pattern!r:.200}. {hint}") from None
    return found


def choose_otherwise(graph: Graph, pattern: re.Pattern[str]) -> dict[str, Tensor]:
    """What a pattern finds among the leaves of variables, or with modules spelled another way.

    Linen's `blocks_4` is also `blocks/4`, and Equinox's `blocks/4` is also `Block_4`.
    """
    tensors = _with_leaves(graph)
    spellings = (_respelled(graph, tensors, label) for label in (_attribute, _class))
    found = (choose(named, pattern) for named in itertools.chain([tensors], spellings))
    return next(filter(None, found), {})


def _with_leaves(graph: Graph) -> dict[str, Tensor]:
    tensors = named_tensors(graph)
    for tree in graph.trees.values():
        tensors |= {name: tensor for name, tensor in tree.named().items() if name not in tensors}
    return tensors


def _attribute(scope: Scope) -> str:
    return next((x for x in scope.other_labels[:1] if x[0].islower()), scope.label)


def _class(scope: Scope) -> str:
    labels = scope.label, *scope.other_labels
    return next((x for x in labels if scope.module and x.startswith(scope.module)), scope.label)


def _respelled(
    graph: Graph, tensors: dict[str, Tensor], label: Callable[[Scope], str]
) -> dict[str, Tensor]:
    paths = {"": ""}
    for path, scope in graph.scopes.items():
        outer = path.removesuffix(scope.label)
        paths[path + "/"] = f"{paths.get(outer, outer)}{label(scope)}/"

    def respelled(tag: str) -> str:
        if derived := next((word for word in _DERIVED if tag.startswith(word)), ""):
            return derived + respelled(tag.removeprefix(derived))
        scope, slash, leaf = tag.rpartition("/")
        return paths.get(tag + "/", "")[:-1] or paths.get(scope + slash, scope + slash) + leaf

    return {respelled(tag): tensor for tag, tensor in tensors.items()}


def named_tensors(graph: Graph) -> dict[str, Tensor]:
    """Each tensor under its tag. The gradient with respect to `x` is also `gradients/x`."""
    found = {
        tensor.name if len(node.outputs) > 1 else node.name: tensor
        for node in graph.nodes
        for tensor in node.outputs
        if tensor.dtype is not None and tensor.dtype.itemsize and node.op != CONSTANT
    }
    found |= graph.aliases
    return found | {f"gradients/{tag}": t.cotangent for tag, t in found.items() if t.cotangent}


def choose(
    tensors: dict[str, Tensor], pattern: re.Pattern[str] | None, by_start: bool | None = None
) -> dict[str, Tensor]:
    """The tensors with a piece of their tag that matches, or else those whose tag begins so.

    `by_start` settles which of the two it is.
    """
    if pattern is None:
        losses = {tensor.loss for tensor in tensors.values()}
        return _once({n: t for n, t in tensors.items() if t in losses or _is_users_number(n, t)})
    found = (tag for tag in tensors if any(map(pattern.fullmatch, _pieces(tag, tensors))))
    whole = {} if by_start else _once({tag: tensors[tag] for tag in found})
    if whole or by_start is False:
        return whole
    return {tag: tensor for tag, tensor in tensors.items() if pattern.match(tag)}


def _once(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """`h = self.linear(x)` is both `linear/h` and `h`. Where both are found, keep the second."""
    others = {(tensor, _stem(tag)) for tag, tensor in tensors.items() if tag != tensor.node.name}
    return {
        tag: t for tag, t in tensors.items() if tag != t.node.name or (t, _stem(tag)) not in others
    }


def _stem(tag: str) -> str:
    return re.sub(r"(_[0-9]+)?(:[0-9]+)?$", "", tag.rpartition("/")[2], count=1)


def _pieces(tag: str, tensors: dict[str, Tensor]) -> list[str]:
    """A name, its scopes and its tails. `loss` then finds `step/loss`, but not `loss_fn/add`."""
    tensor, cuts = tensors[tag], [match.start() for match in re.finditer("/", tag)]
    scopes = [tag[:end] for cut in cuts for end in (cut, cut + 1)]
    tails = [] if tag.startswith(_DERIVED) else [tag[cut + 1 :] for cut in cuts]
    if tag.startswith("gradients/") and tag.removeprefix("gradients/") in tensors:
        tails = [f"gradients{tag[cut:]}" for cut in cuts]  # `gradients/h` finds that of `step/h`.
    slots = [tensor.name, tensor.node.name] if tag in (tensor.name, tensor.node.name) else []
    return [tag, *scopes, *tails, *slots]


def _is_users_number(tag: str, tensor: Tensor) -> bool:
    """Whether it is a computed scalar that has a variable's name, and not its operation's."""
    node = tensor.node
    if tensor.shape or not is_float(tensor) or node.op in (INPUT, PARAMETER) or node.parent:
        return False
    return not tag.startswith(_DERIVED) and _stem(tag) != node.op


def suggestions(tensors: dict[str, Tensor], pattern: re.Pattern[str] | None) -> list[str]:
    """Names close to the words in a pattern or, failing that, some that the user chose."""
    by_leaf = {tag.rpartition("/")[2]: tag for tag in reversed(tensors)}
    words = re.findall(r"\w+", pattern.pattern[:200]) if pattern else []
    close = [by_leaf[leaf] for word in words for leaf in close_matches(word, by_leaf)]
    inputs = [tag for tag, tensor in tensors.items() if tensor.node.op == INPUT and tensor.shape]
    return list(dict.fromkeys(close or [*choose(tensors, None), *inputs, *tensors]))[:8]
