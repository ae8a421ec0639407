"""The scopes around each node, as a drawing nests them."""

from __future__ import annotations

from ..graph import CONSTANT, GRADIENTS, RECOMPUTED, Graph, Node


class Levels:
    """Splits names. `blocks/4` is one level, and the path of a variable's leaf is none."""

    def __init__(self, graph: Graph) -> None:
        self._scopes = graph.scopes
        self._trees = {
            tensor.node: tree.name.rpartition("/")[2]
            for tree in reversed(list(graph.trees.values()))
            for name, tensor in tree.named().items()
            if tree.name not in graph.scopes and tensor.node.name.endswith(_last(tree.name, name))
        }
        self._levels: dict[str, tuple[str, ...]] = {"": ()}

    def is_given(self, node: Node) -> bool:
        """Whether it is an input, or an array of a captured tree."""
        return node.phase == "input" or (node.op == CONSTANT and node in self._trees)

    def is_leaf(self, node: Node) -> bool:
        """Whether it is named as a leaf of a variable."""
        return node in self._trees

    def of(self, node: Node) -> tuple[str, ...]:
        path, slash, _ = node.name.rpartition("/")
        if self.is_given(node):
            return tuple(path.split("/")) if slash else ()
        if variable := self._trees.get(node):
            before, found, _ = f"/{node.name}".rpartition(f"/{variable}/")
            return self._of_path(before[1:] if found else path)
        return self._of_path(path) if path or not slash else ("",)

    def _of_path(self, path: str) -> tuple[str, ...]:
        if path not in self._levels:
            scope = self._scopes.get(path.removeprefix(GRADIENTS).removeprefix(RECOMPUTED))
            label = scope.label if scope else path.rpartition("/")[2]
            outer = path.removesuffix(label)
            around = self._of_path(outer[:-1]) or ("",) if outer else ()
            self._levels[path] = (*around, label)
        return self._levels[path]


def _last(tree: str, leaf: str) -> str:
    """A leaf's name from its variable on."""
    return leaf[len(tree.rpartition("/")[0]) :].lstrip("/")
