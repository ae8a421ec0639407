"""Finding nodes and tensors by name."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from .._display import close_matches, plural
from ..errors import ArgumentTypeError, SlotError, UnknownNameError
from ._ir import PARAMETER, Node, Tensor

_SLOT = re.compile(r"(.*):([0-9]+)", re.DOTALL)
_MOST_SUGGESTIONS = 5


def parse_name(text: str) -> tuple[str, str | None]:
    """A node's name and the digits of its slot, if any: `a:b:2` is slot 2 of `a:b`."""
    text = text.removeprefix("^")
    match = _SLOT.fullmatch(text)
    return (match[1], match[2]) if match else (text, None)


class Directory:
    """The names of one graph. A unique tail of a path is enough."""

    def __init__(
        self, nodes: Iterable[Node], aliases: Mapping[str, Tensor], dropped: Mapping[str, str]
    ) -> None:
        self._dropped = dropped
        self._entries: dict[str, Node | Tensor] = {**aliases, **{node.name: node for node in nodes}}
        self._by_leaf: defaultdict[str, list[str]] = defaultdict(list)
        for name in self._entries:
            self._by_leaf[name.rpartition("/")[2]].append(name)

    def find(self, text: str) -> tuple[Node, int | None]:
        """The node that `text` means, and its slot if `text` picks one."""
        if not isinstance(text, str):
            raise ArgumentTypeError(f"A name is a string such as 'x:1', not {type(text).__name__}.")
        name, digits = parse_name(text)
        entry = self._entries.get(name) or self._by_tail(name)
        node, slot = (entry.node, entry.slot) if isinstance(entry, Tensor) else (entry, None)
        if digits is None:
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

    def _by_tail(self, name: str) -> Node | Tensor:
        leaf = name.rpartition("/")[2]
        matches = [full for full in self._by_leaf.get(leaf, ()) if full.endswith("/" + name)]
        if name == leaf:
            matches = [full for full in matches if not _is_a_librarys_word(self._entries[full])]
        best = min(map(self._obscurity, matches), default=None)
        matches = [full for full in matches if self._obscurity(full) == best]
        if len({_first(self._entries[full]) for full in matches}) == 1:
            return self._entries[matches[0]]
        if matches:
            raise UnknownNameError(
                f"{name!r} could be any of {len(matches)} nodes. "
                f"Give more of its path: {_listed(matches)}."
            )
        if leaf in self._dropped and leaf not in self._by_leaf:
            raise UnknownNameError(
                f"There is no node named {name!r}, though {self._dropped[leaf]} has one. "
                "`grad` drops unused tensors from the body of a `scan`, a `cond` or a jitted "
                "function, as dead code. Return it from the body, or debug the loss without `grad`."
            )
        close = self.suggest(name)
        hint = f"Did you mean {_listed(close)}?" if close else "`lt` lists the names."
        raise UnknownNameError(f"There is no node named {name[:200]!r}. {hint}")

    def _obscurity(self, name: str) -> tuple[bool, bool, bool]:
        """Tensors that the user wrote come before those that only share a word with them."""
        entry = self._entries[name]
        node = entry.node if isinstance(entry, Tensor) else entry
        hidden = node.parent is not None and node.parent.is_library_call
        derived = name.startswith(("gradients/", "recomputed/"))
        return derived, hidden, node.op == PARAMETER

    def suggest(self, name: str) -> list[str]:
        """Names that are close to `name`, the best first."""
        inside = [full for full in self._entries if full.startswith(name + "/")]
        leaves = close_matches(name.rpartition("/")[2], self._by_leaf, cutoff=0.5)
        return inside or [full for leaf in leaves for full in self._by_leaf[leaf]]


def _is_a_librarys_word(entry: Node | Tensor) -> bool:
    """Whether it is a parameter in a library's function, whose `a` or `x` is not the user's."""
    if isinstance(entry, Tensor) or entry.op != PARAMETER:
        return False
    return any(outer.is_library_call for outer in entry.enclosing())


def _first(entry: Node | Tensor) -> Node | Tensor:
    return entry.node if isinstance(entry, Tensor) and not entry.slot else entry


def _listed(names: list[str]) -> str:
    more = ", …" if len(names) > _MOST_SUGGESTIONS else ""
    return ", ".join(names[:_MOST_SUGGESTIONS]) + more
