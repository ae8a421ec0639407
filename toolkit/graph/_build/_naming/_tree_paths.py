"""Which leaf of which pytree a tensor is, or was made from."""

from __future__ import annotations

import collections
from collections.abc import Callable, Container, Iterable, Iterator, Sequence

from ...._display import shared_start
from ..._edges import inputs_across
from ..._ir import CONSTANT, PARAMETER, Loop, Node, Tensor, is_float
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
        self._differentiated: set[Tensor] = set()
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

    def weight_names(self, tensor: Tensor) -> Sequence[Words]:
        """The names of a floating-point array, or of the one that it is a cast or a slice of."""
        weight = self._weight(tensor)
        return self._names[weight] if weight and is_float(weight) else ()

    def _weight(self, tensor: Tensor) -> Tensor | None:
        while tensor not in self._names:
            if tensor.node.op == PARAMETER:
                tensor = _operand(tensor)
            elif tensor.node.op in _KEEPS_WEIGHT and not tensor.node.inner and tensor.node.inputs:
                tensor = tensor.node.inputs[0]
            else:
                return None
        return tensor

    def like_sources(self, leaves: Sequence[Tensor], argument: str | None) -> Leaves | None:
        """The results of a `tree.map`, with the paths of the leaves that they were made from."""
        sources = list(map(self._like, leaves))
        for tree in self._trees_with([t for t in sources if t], len(leaves), argument):
            if len(tree) > len(leaves):  # An optimizer leaves out what is no parameter.
                tree = {path: t for path, t in tree.items() if t in self._differentiated}
            paths = {tensor: path for path, tensor in tree.items()}
            found = [paths[t] for t in sources if t in paths]
            in_order = found in (list(tree), sorted(tree, key=_as_flattened))
            if in_order and len(found) == len(leaves):
                return dict(zip(found, leaves))
        return None

    def gradient(
        self,
        made: Callable[[Tensor], bool],
        results: Sequence[Tensor],
        unread: Sequence[Tensor],
        argument: str | None,
    ) -> Leaves | None:
        """The cotangents that one call of `grad` has `made`, with the paths of their primals.

        Later code reads the `results`. What is `unread` is another of them, or else dead code.
        """
        returned = {*results, *unread}
        linked = {t: c for t in self._names if (c := t.cotangent) and made(c) and t.loss is not t}
        linked = {t: c for t, c in linked.items() if c in returned} or linked
        known = self._by_readers(returned.difference(linked.values()), linked) | linked
        primals = [tensor for tensor in self._names if tensor in known]
        for tree in self._trees_with(primals, max(len(results), len(known)), argument):
            found = {t: known.get(t) or t.cotangent for t in tree.values() if is_float(t)}
            found = {t: c if c and made(c) else None for t, c in found.items()}
            spare = returned.difference(found.values())
            lacking = [tensor for tensor, cotangent in found.items() if cotangent is None]
            types = collections.Counter(t.type for t in (*spare, *lacking))
            by_type = {t.type: t for t in spare if types[t.type] == 2}
            found |= {tensor: by_type.get(tensor.type) for tensor in lacking}
            if set(results).issubset(found.values()):  # The rest were not differentiated.
                found = {tensor: cotangent for tensor, cotangent in found.items() if cotangent}
            self._likes.update({c: tensor for tensor, c in found.items() if c})
            self._differentiated.update(found)
            return {path: found[tensor] for path, tensor in tree.items() if tensor in found}
        return None

    def _by_readers(
        self, cotangents: set[Tensor], linked: Container[Tensor]
    ) -> dict[Tensor, Tensor]:
        """Primals for unlinked cotangents: the weight that the differentiated operation read."""
        claims = collections.defaultdict[Tensor, list[Tensor]](list)
        for cotangent in cotangents:
            read = (self._weight(t) for node in _differentiated(cotangent) for t in node.inputs)
            fitting = {t for t in read if t and t not in linked and t.type == cotangent.type}
            for primal in fitting:
                claims[primal] += [cotangent] * len(fitting)
        return {primal: found[0] for primal, found in claims.items() if len(found) == 1}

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
            tensor = (
                next(named, None)
                or next(computed, None)
                or (_operand(tensor) if tensor.node.op == PARAMETER else None)
            )
        found = self._likes.get(tensor, tensor) if tensor else None
        self._likes.update(dict.fromkeys(trail, found))
        return found


def _operand(parameter: Tensor) -> Tensor:
    return inputs_across(parameter.node)[0]


def _differentiated(cotangent: Tensor) -> Iterator[Node]:
    """The forward operations whose derivative code made the parts of a cotangent."""
    pending, seen = [cotangent], set[Tensor]()
    while pending:
        seen.add(tensor := pending.pop())
        node = tensor.node
        if node.op == "add_any":
            pending += set(node.inputs) - seen
        elif node.inner and not node.is_library_call:
            bodies = (node.inner.body,) if isinstance(node.inner, Loop) else node.bodies
            pending += {body.results[tensor.slot] for body in bodies} - seen
        elif node.differentiates and node.op not in (PARAMETER, CONSTANT):
            yield from () if isinstance(node.differentiates.inner, Loop) else [node.differentiates]


def _as_flattened(path: TreePath) -> list[str]:
    """Sorts paths as JAX orders the leaves of dicts and lists."""
    return [key.zfill(12) if key.isdigit() else key for key in map(str, path)]
