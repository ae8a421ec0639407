"""Finding nodes and tensors by name."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from ..._display import close_matches, counted, plural
from ...errors import ArgumentTypeError, SlotError, UnknownNameError
from .._ir import CONSTANT, INPUT, PARAMETER, Node, Tensor
from ._scopes import GRADIENTS, RECOMPUTED, Scope, Spellings, Tree

_SLOT = re.compile(r"(.*):([0-9]+)", re.DOTALL)
_MOST_SUGGESTIONS = 5
# When a tail fits several names, the lower kind is meant.
_MODULE, _UNKNOWN_MODULE, _VARIABLE, _SCOPE, _GIVEN, _PART, _UNKNOWN_SCOPE = range(7)


def parse_name(text: str) -> tuple[str, str | None]:
    """A node's name and the digits of its slot, if any: `a:b:2` is slot 2 of `a:b`."""
    text = text.removeprefix("^")
    match = _SLOT.fullmatch(text)
    return (match[1], match[2]) if match else (text, None)


class Directory:
    """The names of one graph. A unique tail of a path is enough."""

    def __init__(
        self,
        nodes: Iterable[Node],
        aliases: Mapping[str, Tensor],
        dropped: Mapping[str, str],
        scopes: Mapping[str, Scope],
        trees: Mapping[str, Tree],
    ) -> None:
        self._dropped, self._scopes, self._trees = dropped, scopes, trees
        self._nodes = {node.name: node for node in nodes}
        self._entries: dict[str, Node | Tensor] = {**aliases, **self._nodes}

    @functools.cached_property
    def parts(self) -> Mapping[str, Tensor | Tree]:
        """The subtrees and the leaves of every tree, those of the inputs among them."""
        inputs = (node for node in self._nodes.values() if node.op == INPUT)
        given = Tree("", {tuple(node.name.split("/")): node.outputs[0] for node in inputs})
        return {
            n: part for tree in (*self._trees.values(), given) for n, part in tree.parts().items()
        }

    @functools.cached_property
    def _by_leaf(self) -> Mapping[str, list[str]]:
        found = defaultdict(list)
        for name in {**self._entries, **self._trees, **self._scopes, **self.parts}:
            found[name.rpartition("/")[2]].append(name)
        return dict(found)

    @functools.cached_property
    def _spellings(self) -> Spellings:
        return Spellings(self._scopes)

    def find(self, text: str) -> tuple[Node, int | None]:
        """The node that `text` means, and its slot if `text` picks one."""
        name, digits = self._resolve(text)
        entry = self._entries.get(name) or self._leaf(self._value(name, digits, text), text)
        node, slot = (entry.node, entry.slot) if isinstance(entry, Tensor) else (entry, None)
        if digits is None or name not in self._entries:
            return node, slot
        digits, count = digits.lstrip("0") or "0", len(node.outputs)
        if slot is not None and digits == "0":
            return node, slot
        if len(digits) > 9 or int(digits) >= count:
            raise SlotError(
                f"There is no {text:.80}: {node.name} has {count} {plural(count, 'output')}, "
                f"counted from 0. Try `ni {node.name}`."
            )
        return node, int(digits)

    def value(self, text: str) -> Tensor | Tree:
        """The tensor that `text` means, or the tree of them."""
        name, digits = self._resolve(text)
        if name not in self._entries:
            return self._value(name, digits, text)
        node, slot = self.find(f"^{name}:0" if digits is None else text)
        tensor, tree = node.outputs[slot or 0], self._trees.get(name)
        is_tree = digits is None and tree and tree.tensors[0].node is node and () not in tree.leaves
        return tree if tree and is_tree and name not in self._scopes else tensor

    def tensor(self, text: str) -> Tensor:
        """The one tensor that `text` means. A tree that is just a node's outputs means slot 0."""
        found = self.value(text)
        node = self._nodes.get(found.name) if isinstance(found, Tree) else None
        if isinstance(found, Tree) and node and all(t.node is node for t in found.tensors):
            return node.outputs[0]
        return self._leaf(found, text)

    def scope(self, text: str) -> str | None:
        """The path of the scope that `text` means, if it means one."""
        name = text.strip("/")
        found = [path for path in self._scopes if f"/{path}".endswith(f"/{name}")]
        found = found or [path for path in self._spellings.paths(name) if path in self._scopes]
        return name if name in self._scopes else found[0] if len(found) == 1 else None

    def _leaf(self, found: Tensor | Tree, text: str) -> Tensor:
        if isinstance(found, Tensor):
            return found
        raise UnknownNameError(
            f"{text[:200]!r} is a tree of {counted(len(found.tensors), 'array')}, and one is "
            f"wanted here. Pick a leaf: {_listed(list(found.named()))}."
        )

    def _value(self, name: str, digits: str | None, text: str) -> Tensor | Tree:
        """What a name holds that is no node's: that of a scope, a tree or a part of one."""
        found: Tensor | Tree | None = self._trees.get(name)
        if name not in self._scopes:
            found = found or self.parts.get(name.rstrip("/"))
        if found is None:
            inside = [full for full in self._nodes if full.startswith(name + "/")]
            raise UnknownNameError(
                f"What {name} returned cannot be told from what was recorded. Give it a name with "
                f"`toolkit.name`, or pick one of its last nodes: {_listed(inside[::-1])}."
            )
        found = found.leaves.get(()) or found if isinstance(found, Tree) else found
        if digits is None or (isinstance(found, Tensor) and not digits.strip("0")):
            return found
        if (part := self.parts.get(f"{name}/{digits.lstrip('0') or 0}")) is None:
            raise SlotError(f"There is no {text:.80}: {name} holds no array in that place.")
        return part

    def _resolve(self, text: str) -> tuple[str, str | None]:
        """The whole of the name that `text` is a tail or another spelling of, and its slot."""
        if not isinstance(text, str):
            raise ArgumentTypeError(f"A name is a string such as 'x:1', not {type(text).__name__}.")
        name, digits = parse_name(text)
        if name in self._entries:
            return name, digits
        matches = self._matches(name)
        best = min(map(self._obscurity, matches), default=None)
        matches = [full for full in matches if self._obscurity(full) == best]
        if len(set(map(self._identity, matches))) == 1:
            return matches[0], digits
        if matches:
            raise UnknownNameError(
                f"{name!r} could be any of {len(matches)} nodes. "
                f"Give more of its path: {_listed(matches)}."
            )
        leaf = name.rpartition("/")[2]
        if leaf in self._dropped and leaf not in self._by_leaf:
            raise UnknownNameError(
                f"There is no node named {name!r}, though {self._dropped[leaf]} has one. "
                "`grad` drops unused tensors from the body of a `scan`, a `cond` or a jitted "
                "function, as dead code. Return it from the body, or debug the loss without `grad`."
            )
        close = self.suggest(name)
        hint = f"Did you mean {_listed(close)}?" if close else "`lt` lists the names."
        raise UnknownNameError(f"There is no node named {name[:200]!r}. {hint}")

    def _matches(self, name: str) -> list[str]:
        """What `name` may stand for. With a slash at its end, it is a layer's weights."""
        if name.endswith("/") and (path := name.rstrip("/")):
            found = [path] if path in self.parts else self._tails(path)
            return [full + "/" for full in found if isinstance(self.parts.get(full), Tree)]
        own = self._trees.get(name)
        if name in self._scopes or (own and not _is_given(own)):
            return [name]
        tails = self._tails(name)
        respelled = [p for p in self._spellings.paths(name) if self._tails(p, whole=True)]
        if own or name in self.parts:
            found = tails + respelled * ("/" in name)
            return [full for full in found if full in self._scopes] or [name]
        if any(self._obscurity(full) < (False, False, False, _GIVEN) for full in tails):
            return tails
        return list(dict.fromkeys((*tails, *respelled, *self._library_calls(name))))

    def _tails(self, name: str, whole: bool = False) -> list[str]:
        leaf = name.rpartition("/")[2]
        names = self._by_leaf.get(leaf, ())
        found = [full for full in names if (full == name if whole else full.endswith("/" + name))]
        return [n for n in found if name != leaf or not _is_a_librarys_word(self._entries.get(n))]

    def _library_calls(self, name: str) -> list[str]:
        """For `probs = jax.nn.softmax(x)`, `softmax` finds `probs`, and `softmax/exp` its part."""
        found = []
        for node in self._nodes.values():
            if node.is_library_call and node.phase == "forward" and node.op in name:
                scope, slash, _ = node.name.rpartition("/")
                before, _, rest = name.rpartition(node.op)
                paths = (before, *(path + "/" for path in self._spellings.paths(before[:-1])))
                fits = any(f"/{scope}{slash}".endswith(f"/{path}") for path in paths)
                if fits and rest[:1] in ("", "/") and node.name + rest in self._entries:
                    found.append(node.name + rest)
        return found

    def _identity(self, name: str) -> object:
        """Equal for two names of one thing."""
        found = self._entries.get(name) or self._trees.get(name) or self.parts.get(name.rstrip("/"))
        if isinstance(found, Tree):
            return _first(found.leaves.get(())) or tuple(found.tensors)
        return _first(found) or name

    def _obscurity(self, name: str) -> tuple[bool, bool, bool, int]:
        """Tensors that the user wrote come before those that only share a word with them."""
        entry, scope = self._entries.get(name), self._scopes.get(name)
        node = entry.node if isinstance(entry, Tensor) else entry
        hidden = bool(node and node.parent and node.parent.is_library_call)
        is_known, part = bool(entry) or name in self._trees, self.parts.get(name)
        if scope and scope.module is not None:
            kind = _MODULE if is_known else _UNKNOWN_MODULE
        elif scope and not entry:
            kind = _SCOPE if is_known else _UNKNOWN_SCOPE
        elif part is None or (node and node.op in (INPUT, CONSTANT)):
            kind = _VARIABLE
        else:
            kind = _GIVEN if _is_given(part) else _PART
        derived = name.startswith((GRADIENTS, RECOMPUTED))
        return derived, hidden, bool(node and node.op == PARAMETER), kind

    def suggest(self, name: str) -> list[str]:
        """Names that are close to `name`, the best first."""
        path = "/".join(re.findall(r"[\w~]+", name)).removeprefix("self/")  # `self.blocks[4].attn`
        if path and path != name and (meant := self._matches(path)):
            return sorted(meant, key=self._obscurity)
        inside = [full for full in self._entries if full.startswith(name + "/")]
        leaves = close_matches(name.rpartition("/")[2], self._by_leaf, cutoff=0.5)
        close = [full for leaf in leaves for full in self._by_leaf[leaf]]
        words = set(name.split("/")[:-1])
        return inside or sorted(
            close, key=lambda n: (-len(words & {*n.split("/")}), self._obscurity(n))
        )


def _is_given(part: Tensor | Tree) -> bool:
    tensors = part.tensors if isinstance(part, Tree) else [part]
    return all(tensor.node.op in (INPUT, CONSTANT) for tensor in tensors)


def _is_a_librarys_word(entry: Node | Tensor | None) -> bool:
    """Whether it is a parameter in a library's function, whose `a` or `x` is not the user's."""
    if not isinstance(entry, Node) or entry.op != PARAMETER:
        return False
    return any(outer.is_library_call for outer in entry.enclosing())


def _first(entry: Node | Tensor | None) -> Node | Tensor | None:
    return entry.node if isinstance(entry, Tensor) and not entry.slot else entry


def _listed(names: list[str]) -> str:
    more = ", …" if len(names) > _MOST_SUGGESTIONS else ""
    return ", ".join(names[:_MOST_SUGGESTIONS]) + more
