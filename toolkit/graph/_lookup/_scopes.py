"""Names that stand for more than one node: scopes, and pytrees of tensors."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import jax
from jax.tree_util import PyTreeDef

from ..._compat import PyTree, Value
from ..._source import leaf_names
from .._ir import Tensor

GRADIENTS = "gradients/"
RECOMPUTED = "recomputed/"
RESULT = "result"  # The tree that a traced function returned, as JAX calls it.

TreePath = tuple[str | int, ...]  # A key is a number where only the order of the leaves is known.
# One array has the path `()`. A leaf is None where it is no array, or is not in the graph.
Leaves = Mapping[TreePath, Tensor | None]


class Scope(NamedTuple):
    """One run of a module, of a jitted function or of a named scope."""

    label: str  # The end of its path, such as `blocks/4`.
    other_labels: tuple[str, ...]  # These may stand in its place, as `Block_4` may.
    module: str | None  # A module's class, or "" if that is not known.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tree:
    """The tensors of a pytree that a variable held, or that a scope returned."""

    name: str
    leaves: Leaves

    @functools.cached_property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in self.leaves.values() if tensor]

    def named(self) -> dict[str, Tensor]:
        """Each tensor under its whole name, such as `grads/dense/kernel`."""
        return {self._name_of(path): tensor for path, tensor in self.leaves.items() if tensor}

    def parts(self) -> dict[str, Tensor | Tree]:
        """The subtrees and the leaves, by their whole names."""
        below = collections.defaultdict[TreePath, dict[TreePath, Tensor | None]](dict)
        for path, tensor in self.leaves.items():
            for end in range(1, len(path) + 1):
                below[path[:end]][path[end:]] = tensor
        trees = (Tree(self._name_of(path), leaves) for path, leaves in below.items())
        return {tree.name: tree.leaves.get(()) or tree for tree in trees if tree.tensors}

    def unflatten(
        self, value_of: Callable[[Tensor], Value], structures: Iterable[PyTreeDef]
    ) -> PyTree:
        """The values in a part of `structures` that has these paths, or in dicts and tuples."""
        values = {path: tensor and value_of(tensor) for path, tensor in self.leaves.items()}
        if any(isinstance(key, int) for path in values for key in path):
            return _nested(values)
        by_name = {"/".join(map(str, path)): value for path, value in values.items()}
        arrays = {name for name, value in by_name.items() if value is not None}
        for structure in (part for whole in structures for part in _subtrees(whole)):
            if structure.num_leaves in (len(arrays), len(by_name)):
                with contextlib.suppress(Exception):  # A class may check its children.
                    names = leaf_names("", structure.unflatten([0] * structure.num_leaves))
                    if set(names) in (arrays, set(by_name)):
                        return structure.unflatten([by_name[name] for name in names])
        return _nested(values)

    def _name_of(self, path: TreePath) -> str:
        return "/".join(map(str, (self.name, *path) if self.name else path))

    def __repr__(self) -> str:
        return f"<Tree {self.name} of {len(self.tensors)} tensors>"


def kept_trees(
    trees: Mapping[str, Tree], copy_of: Callable[[Tensor], Tensor | None]
) -> dict[str, Tree]:
    """The trees of a graph that is copied from another, in whole or in part."""
    copies = (Tree(n, {p: t and copy_of(t) for p, t in x.leaves.items()}) for n, x in trees.items())
    return {tree.name: tree for tree in copies if tree.tensors}


def _subtrees(structure: PyTreeDef) -> Iterator[PyTreeDef]:
    pending = [structure]
    while pending:
        yield (part := pending.pop())
        pending += jax.tree_util.treedef_children(part)


def _nested(values: Mapping[TreePath, Value]) -> PyTree:
    if () in values:
        return values[()]
    below = collections.defaultdict[str | int, dict[TreePath, Value]](dict)
    for (key, *rest), value in values.items():
        below[key][tuple(rest)] = value
    parts = {key: _nested(part) for key, part in below.items()}
    if all(isinstance(key, int) for key in parts):
        return list(parts.values())
    positions = list(map(str, range(len(parts))))
    return tuple(parts[key] for key in positions) if set(positions) == set(parts) else parts


class Spellings:
    """Turns a name such as `Block_4/Attention/h` into `Net/blocks/4/attn/h`."""

    def __init__(self, scopes: Mapping[str, Scope]) -> None:
        # By the first word of a label: all its words, the path before it, and the scope's own.
        self._labels = collections.defaultdict[str, list[tuple[list[str], str, str]]](list)
        for path, scope in scopes.items():
            for label in scope.label, *scope.other_labels:
                words = label.split("/")
                self._labels[words[0]].append((words, path.removesuffix(scope.label), path + "/"))

    def paths(self, name: str) -> list[str]:
        """The whole names that `name` may be a tail of, if they exist."""
        derived = next((word for word in (GRADIENTS, RECOMPUTED) if name.startswith(word)), "")
        words = name.removeprefix(derived).split("/")
        reached: list[dict[str, None]] = [{"": None}, *({} for _ in words)]  # After each word.
        for at, word in enumerate(words):
            reached[at + 1].update((f"{path}{word}/", None) for path in reached[at])
            for label, before, path in self._labels.get(word, ()):
                if words[at : at + len(label)] == label and (not at or before in reached[at]):
                    reached[at + len(label)][path] = None
        return [derived + path[:-1] for path in reached[-1] if derived + path[:-1] != name]
