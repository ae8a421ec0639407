"""Advancing a loop that yields once a step."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator

import jax

from .. import runtime
from .._compat import Value
from .._progress import uncancelled
from .._source import generator_variables, named_leaves
from .._values import NON_FINITE, BadCount, count_bad, has_inf_or_nan, is_numeric
from ..replay import Recording

_END = object()


@dataclasses.dataclass(eq=False)
class Taken:
    """One step that has run. Its graph is built only if someone looks."""

    number: int
    yielded: list[Value]  # The leaves.
    assigned: dict[str, Value]  # The arrays that it left in the generator's variables, by path.
    error: Exception | None
    finish: Callable[[], Recording]

    @functools.cached_property
    def _whole(self) -> Recording:
        return self.finish()

    @functools.cached_property
    def _before(self) -> dict[str, Value]:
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

    def went_bad(self, harmless: dict[str, BadCount]) -> bool:
        """Whether it yielded NaN or inf, or a carried array gained some. A mask does neither.

        `harmless` remembers what each variable has held, so that a mask is looked into only once.
        """
        if any(has_inf_or_nan(None, leaf) for leaf in self.yielded):
            return True
        for name, value in self.assigned.items():
            if not NON_FINITE.got_worse(harmless.get(name, BadCount()), now := count_bad(value)):
                continue
            if is_numeric(getattr(before := self._before.get(name), "dtype", None)):
                if NON_FINITE.got_worse(count_bad(before), now):
                    return True
            elif now.nan and not self.yielded:  # It is not carried, but it is all there is to test.
                return True
            harmless[name] = now
        return False


class Stepper:
    """It advances a generator, and counts the steps."""

    def __init__(self, steps: Iterator[object]) -> None:
        self.count = 0
        self._generator = steps
        self._seen: dict[str, weakref.ref[Value]] = {}

    @uncancelled()
    def skip(self) -> bool:
        """Take a step without recording it. False when there are no more."""
        more = next(self._generator, _END) is not _END
        self.count += more
        return more

    @uncancelled()
    def take(self) -> Taken | None:
        """Take a step in lazy mode. None when there are no more."""
        yielded, assigned = list[Value](), dict[str, Value]()

        def step() -> list[Value]:
            yielded.extend(jax.tree.leaves(next(self._generator, _END)))
            assigned.update(self._assigned())
            return [*_arrays(yielded), *assigned.values()]

        _, error, finish = runtime.record_later(step)
        if yielded and yielded[0] is _END:
            return None
        self.count += 1
        return Taken(self.count - 1, yielded, assigned, error, finish)

    def _assigned(self) -> dict[str, Value]:
        """The lazy arrays in the generator's variables that were not there after the last step."""
        held = dict(named_leaves(generator_variables(self._generator), _is_live_and_lazy))
        seen, self._seen = self._seen, {name: weakref.ref(x) for name, x in held.items()}
        return {name: x for name, x in held.items() if name not in seen or seen[name]() is not x}


def _is_live_and_lazy(leaf: Value) -> bool:
    return runtime.is_lazy(leaf) and not leaf.is_deleted()


def _arrays(leaves: list[Value]) -> list[Value]:
    return [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
