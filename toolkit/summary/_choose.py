"""Which tensors of a step a pattern asks for."""

from __future__ import annotations

import re

from .._display import close_matches
from ..graph import CONSTANT, INPUT, PARAMETER, Graph, Tensor, is_float

_DERIVED = ("gradients/", "recomputed/")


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


def choose(tensors: dict[str, Tensor], pattern: re.Pattern[str] | None) -> dict[str, Tensor]:
    """The tensors with a piece of their tag that matches, or else those whose tag begins so."""
    if pattern is None:
        losses = {tensor.loss for tensor in tensors.values()}
        return {tag: t for tag, t in tensors.items() if t in losses or _is_users_number(tag, t)}
    found = (tag for tag in tensors if any(map(pattern.fullmatch, _pieces(tag, tensors))))
    whole = {tag: tensors[tag] for tag in found}
    return whole or {tag: tensor for tag, tensor in tensors.items() if pattern.match(tag)}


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
    leaf = re.sub(r"(_[0-9]+)?(:[0-9]+)?$", "", tag.rpartition("/")[2], count=1)
    return not tag.startswith(_DERIVED) and leaf != node.op


def suggestions(tensors: dict[str, Tensor], pattern: re.Pattern[str] | None) -> list[str]:
    """Names close to the words in a pattern or, failing that, some that the user chose."""
    by_leaf = {tag.rpartition("/")[2]: tag for tag in reversed(tensors)}
    words = re.findall(r"\w+", pattern.pattern[:200]) if pattern else []
    close = [by_leaf[leaf] for word in words for leaf in close_matches(word, by_leaf)]
    inputs = [tag for tag, tensor in tensors.items() if tensor.node.op == INPUT and tensor.shape]
    return list(dict.fromkeys(close or [*choose(tensors, None), *inputs, *tensors]))[:8]
