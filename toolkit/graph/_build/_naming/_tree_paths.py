"""Which leaf of which pytree a tensor is, or was made from."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Iterator, Sequence

from ...._display import shared_start
from ..._ir import PARAMETER, Node, Tensor, is_float
from ..._lookup import Leaves, TreePath
from ..._op_traits import Trait, ops_with

Words = tuple[str, ...]  # A name, split at its slashes.

_KEEPS_WEIGHT = ops_with(Trait.CASTS | Trait.SHAPES | Trait.COPIES | Trait.PLACES | Trait.INDEXES)


class TreePaths:
    """The names of the tensors that are leaves of arguments and of variables.

    `search` gives more names, which take longer to find.
    """

    def __init__(self, search: Callable[[], Iterable[tuple[Tensor, str]]]) -> None:
        self._search: Callable[[], Iterable[tuple[Tensor, str]]] | None = search
        self._names = collections.defaultdict[Tensor, list[Words]](list)
        self._by_root = collections.defaultdict[str, dict[Words, Tensor]](dict)
        self._operands: dict[Tensor, Tensor] = {}  # From which a body's parameter starts.
        self._likes: dict[Tensor, Tensor | None] = {}

    def add(self, tensor: Tensor, name: str) -> None:
        words = tuple(name.split("/"))
        if words not in (names := self._names[tensor]):
            names.append(words)
            self._by_root[words[0]][words] = tensor

    def search(self) -> bool:
        """Look for more names. It is false once that has been done."""
        search, self._search = self._search, None
        for tensor, name in search() if search else ():
            self.add(tensor, name)
        return search is not None

    def enter(self, node: Node) -> None:
        for body in node.bodies:
            parameters = (parameter.outputs[0] for parameter in body.parameters)
            self._operands.update(zip(parameters, node.operands_for(body)))

    def weight_names(self, tensor: Tensor) -> Iterator[Words]:
        """The names of a floating-point array, or of the one that it is a cast or a slice of."""
        while tensor not in self._names:
            if tensor.node.op == PARAMETER and tensor in self._operands:
                tensor = self._operands[tensor]
            elif tensor.node.op in _KEEPS_WEIGHT and tensor.node.inputs:
                tensor = tensor.node.inputs[0]
            else:
                return
        yield from self._names[tensor] if is_float(tensor) else ()

    def like_sources(self, leaves: Sequence[Tensor], argument: str | None) -> Leaves | None:
        """The results of a `tree.map`, with the paths of the leaves that they were made from."""
        sources = list(map(self._like, leaves))
        for tree in self._trees_with([t for t in sources if t], len(leaves), argument):
            paths = {tensor: path for path, tensor in tree.items()}
            found = [paths[t] for t in sources if t in paths]
            in_order = found in (list(tree), sorted(tree, key=_as_flattened))
            if in_order and len(found) == len(leaves):
                return dict(zip(found, leaves))
        return None

    def gradient(
        self, made: Callable[[Tensor], bool], results: Sequence[Tensor], argument: str | None
    ) -> Leaves | None:
        """The cotangents that one call of `grad` has `made`, with the paths of their primals."""
        primals = [t for t in self._names if t.cotangent and made(t.cotangent) and t.loss is not t]
        returned = set(results)
        primals = [t for t in primals if t.cotangent in returned] or primals
        for tree in self._trees_with(primals, max(len(results), len(primals)), argument):
            found = {
                p: t.cotangent if t.cotangent and made(t.cotangent) else None
                for p, t in tree.items()
            }
            spare = returned.difference(found.values())
            lacking = {path: tree[path] for path, cotangent in found.items() if cotangent is None}
            types = collections.Counter(t.type for t in (*spare, *lacking.values()))
            by_type = {t.type: t for t in spare if types[t.type] == 2}
            found |= {path: by_type.get(tensor.type) for path, tensor in lacking.items()}
            self._likes.update({c: tree[path] for path, c in found.items() if c})
            return {path: c for path, c in found.items() if c or is_float(tree[path])}
        return None

    def _trees_with(
        self, members: Sequence[Tensor], size: int, argument: str | None
    ) -> Iterator[dict[TreePath, Tensor]]:
        """Trees that have all of `members`: that of the `argument`, or one of about this `size`."""
        for name in self._names.get(members[0], ()) if members else ():
            named = [[w for w in self._names.get(t, ()) if w[0] == name[0]] for t in members]
            if not all(named):
                continue
            shared = shared_start([names[0] for names in named])
            roots = [name[:end] for end in range(1, len(shared) + 1)]
            for root in [root for root in roots if root[-1] == argument][:1] or roots:
                leaves = self._by_root[name[0]].items()
                tree = {w[len(root) :]: t for w, t in leaves if w[: len(root)] == root}
                is_last = root[-1] == argument or root is roots[-1]
                if is_last or sum(map(is_float, tree.values())) <= size:
                    yield tree  # type: ignore[misc]
                    break

    def _like(self, tensor: Tensor | None) -> Tensor | None:
        """The nearest named tensor from which this one was computed, with no change of shape."""
        trail = []
        while tensor and tensor not in self._likes and tensor not in self._names:
            trail.append(tensor)
            shape = tensor.shape
            alike = [t for t in tensor.node.inputs if t.shape == shape]
            named = (t for t in alike if t in self._names or t in self._likes)
            computed = (t for t in alike if t.node.inputs)
            tensor = next(named, None) or next(computed, None) or self._operands.get(tensor)
        found = self._likes.get(tensor, tensor) if tensor else None
        self._likes.update(dict.fromkeys(trail, found))
        return found


def _as_flattened(path: TreePath) -> list[str]:
    """Sorts paths as JAX orders the leaves of dicts and lists."""
    return [key.zfill(12) if key.isdigit() else key for key in map(str, path)]
