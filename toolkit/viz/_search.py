"""Finding layers and nodes by any words that a drawing may show for them."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from .._source import Frame, is_user_file
from ..graph import PARAMETER, Graph, Node, Sources, walk
from ._labels import literal_text
from ._outline import body_label, is_literal


def has_words(text: str) -> Callable[[str], bool]:
    """A test for all the words of `text`, in any case and order."""
    patterns = [re.compile(_pattern(word)) for word in text.casefold().split()]
    return lambda words: all(pattern.search(words.casefold()) for pattern in patterns)


def _pattern(word: str) -> str:
    """A number stands for an index, so `4` is not found in `14`, in `f32[4]` or in `x:4`."""
    is_index = word.isascii() and word.isdigit()
    return rf"(?<![^\s/_]){word}(?![^\s/_:])" if is_index else re.escape(word)


class _Item(NamedTuple):
    name: str
    names: str  # That, with its operation and the classes of the modules around it.
    words: str  # Those, with its types, its numbers and its lines of source.
    obscurity: tuple[bool, bool]


class SearchIndex:
    """The words for each layer and node of a graph, gathered at the first search."""

    def __init__(self, graph: Graph, sources: Sources) -> None:
        self._graph, self._sources = graph, sources

    def search(self, text: str) -> list[str]:
        """The names of all that has each word. The best have them in order, and at their end."""
        if not (words := text.casefold().split()):
            return []
        matches, patterns = has_words(text), list(map(_pattern, words))
        # In `block 4 softmax`, the 4 is that of the block and not that of `softmax_4`.
        gaps = (r"[a-z]*[/_]" if word.isdigit() else ".*" for word in words[1:])
        ordered = re.compile(patterns[0] + "".join(map(str.__add__, gaps, patterns[1:])))
        has_numbers = has_words(" ".join(filter(str.isdigit, words)))
        ending = re.compile(patterns[-1] + r"(\s|$)")

        def rank(item: _Item) -> tuple[bool, ...]:
            names = item.names.casefold()
            fits = (
                matches(names),
                has_numbers(item.name),
                ordered.search(names),
                ending.search(names),
            )
            return (item.obscurity[0], *(not fit for fit in fits), item.obscurity[1])

        return [
            item.name for item in sorted((i for i in self._items if matches(i.words)), key=rank)
        ]

    @functools.cached_property
    def _items(self) -> list[_Item]:
        graph = self._graph
        items = {item.name: item for item in (*self._layers(), *map(self._node, walk(graph.body)))}
        for name, tensor in graph.aliases.items():
            items.setdefault(name, _Item(name, name, f"{name} {tensor.type}", (False, True)))
        literals = {node.name for node in walk(graph.body) if is_literal(node)}
        return [item for item in items.values() if item.name not in literals]

    def _layers(self) -> Iterator[_Item]:
        for path in self._graph.scopes:
            tree = self._graph.trees.get(path)
            if tensor := self._graph.aliases.get(path) or (tree and tree.leaves.get(())):
                names = f"{self._classes(path)} {path}"
                yield _Item(path, names, f"{names} {tensor.type}", (False, False))

    def _node(self, node: Node) -> _Item:
        names = f"{self._classes(node.name.rpartition('/')[0])} {node.name} {node.op}"
        numbers = (literal_text(tensor.node) for tensor in node.inputs)
        bodies = (body_label(node, i) for i in range(len(node.bodies)) if node.bodies[1:])
        facts = (
            *(tensor.type for tensor in node.outputs),
            *numbers,
            self._lines(node.stack),
            *bodies,
        )
        is_hidden = node.op == PARAMETER or bool(node.parent and node.parent.is_library_call)
        return _Item(
            node.name, names, " ".join((names, *facts)), (node.phase == "backward", is_hidden)
        )

    @functools.cached_property
    def _classes(self) -> Callable[[str], str]:
        @functools.cache
        def classes(path: str) -> str:
            scope = self._graph.scopes.get(path)
            own = [scope.module or "", *scope.other_labels] if scope else []
            return " ".join([classes(path.rpartition("/")[0]), *own]) if path else ""

        return classes

    @functools.cached_property
    def _lines(self) -> Callable[[tuple[Frame, ...]], str]:
        """A box for a line shows the user's text, or the name of a library's function."""

        def words(frame: Frame) -> str:
            is_users = is_user_file(frame.file)
            return self._sources.line(frame.file, frame.line) if is_users else frame.function

        return functools.cache(lambda stack: " ".join(map(words, stack)))
