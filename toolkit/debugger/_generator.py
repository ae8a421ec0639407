"""Advancing a loop that yields once a step."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax

from .. import runtime
from .._source import leaf_names
from .._values import Health, has_inf_or_nan, health
from ..replay import Recording

_END = object()


@dataclasses.dataclass(eq=False)
class Taken:
    """One step that has run. Its graph is built only if someone looks."""

    number: int
    yielded: list[Any]  # The leaves.
    assigned: dict[str, Any]  # The arrays that it left in the generator's variables, by path.
    error: Exception | None
    finish: Callable[[], Recording]

    @functools.cached_property
    def _whole(self) -> Recording:
        return self.finish()

    @functools.cached_property
    def _before(self) -> dict[str, Any]:
        """What the carried variables held. Those are the ones that the step read and assigned."""
        graph = self._whole.graph
        inputs = zip((tensor.node.name for tensor in graph.inputs), graph.arguments or ())
        return {name: value for name, value in inputs if name in self.assigned}

    @functools.cached_property
    def recording(self) -> Recording:
        """Its results are what it yielded and carried or, with no array yielded, all it set."""
        whole, count = self._whole, len(_arrays(self.yielded))
        kept = [True] * count + [not count or name in self._before for name in self.assigned]
        results = {t: x for t, x, keep in zip(whole.graph.outputs, whole.results, kept) if keep}
        body = dataclasses.replace(whole.graph.body, results=tuple(results))
        out_tree = jax.tree.structure((0,) * len(results))
        graph = dataclasses.replace(whole.graph, body=body, out_tree=out_tree)
        values = tuple(results.values())
        return dataclasses.replace(whole, graph=graph, results=values, step=self.number)

    def went_bad(self, harmless: dict[str, Health]) -> bool:
        """Whether it yielded NaN or inf, or a carried array gained some. A mask does neither.

        `harmless` remembers what each variable has held, so that a mask is looked into only once.
        """
        if any(has_inf_or_nan(None, leaf) for leaf in self.yielded):
            return True
        for name, value in self.assigned.items():
            now = health(value) if has_inf_or_nan(None, value) else None
            if now and _gained(harmless.get(name, Health()), now):
                before = health(self._before.get(name))
                if _gained(before, now) if before else now.nan and not self.yielded:
                    return True
                harmless[name] = now
        return False


def _gained(before: Health, now: Health) -> bool:
    return now.nan > before.nan or now.bad > before.bad


class Stepper:
    """A generator, and how far it has come."""

    def __init__(self, steps: Iterator[Any]) -> None:
        self._steps = steps
        self._seen: dict[str, weakref.ref[Any]] = {}
        self.count = 0

    def skip(self) -> bool:
        """Take a step without recording it. False when there are no more."""
        more = next(self._steps, _END) is not _END
        self.count += more
        return more

    def take(self) -> Taken | None:
        """Take a step in lazy mode. None when there are no more."""
        yielded, assigned = list[Any](), dict[str, Any]()

        def step() -> list[Any]:
            yielded.extend(jax.tree.leaves(next(self._steps, _END)))
            assigned.update(self._assigned())
            return [*_arrays(yielded), *assigned.values()]

        _, error, finish = runtime.record_later(step)
        if yielded and yielded[0] is _END:
            return None
        self.count += 1
        return Taken(self.count - 1, yielded, assigned, error, finish)

    def _assigned(self) -> dict[str, Any]:
        held: dict[str, Any] = {}
        steps: Any = self._steps
        while frame := getattr(steps, "gi_frame", None):
            for variable, tree in frame.f_locals.items():
                held.update(_lazy_leaves(variable, tree))
            steps = getattr(steps, "gi_yieldfrom", None)
        seen, self._seen = self._seen, {name: weakref.ref(x) for name, x in held.items()}
        return {name: x for name, x in held.items() if name not in seen or seen[name]() is not x}


def _lazy_leaves(variable: str, tree: Any) -> list[tuple[str, Any]]:
    try:
        leaves = jax.tree.leaves(tree)
    except (TypeError, ValueError, RecursionError):  # Not every dict or list is a tree.
        return []
    if not any(map(runtime.is_lazy, leaves)):
        return []
    pairs = zip(leaf_names(variable, tree), leaves)
    return [(name, x) for name, x in pairs if runtime.is_lazy(x) and not x.is_deleted()]


def _arrays(leaves: list[Any]) -> list[Any]:
    return [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
