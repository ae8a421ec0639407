"""Timelines, and the search for the step at which an array went bad."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

import toolkit
from toolkit._values import NON_FINITE
from toolkit.errors import NoHistoryError
from toolkit.replay import Recording, Versions, first_bad_step

NAN, INF = np.nan, np.inf


@pytest.fixture(scope="module")
def graph():
    return toolkit.trace(lambda w: w, jnp.zeros(1))


class Listed:
    """A loop whose one carried array had these values. It stores every `every`th."""

    def __init__(self, graph, values, every=1):
        self.graph, self.values, self.every, self.read = graph, values, every, set()

    def value(self, step):
        self.read.add(step)
        return jnp.array(self.values[step], float)

    def versions(self, recording, input):
        size = len(self.values)
        stored = functools.partial(range, 0, size, self.every)
        return Versions(size, stored, self.value, functools.partial(Recording, self.graph, ()))

    def first_bad(self, element=None):
        last = Recording(self.graph, (), timeline=self)
        return first_bad_step(last, self.graph.inputs[0], NON_FINITE, element).step


@pytest.mark.parametrize(
    ("values", "element", "step"),
    [
        ([[0, 0], [0, NAN], [NAN, NAN]], None, 1),
        ([[0, 0], [0, NAN], [NAN, NAN]], (0,), 2),
        ([[-INF, 0], [-INF, 0], [-INF, INF]], None, 2),  # A mask.
        ([[0, 0], [INF, 0], [NAN, 0]], None, 2),  # The search is for the worst grade.
        ([[0, 0], [NAN, 0], [0, 0], [NAN, 0]], None, 3),  # It recovered once.
        ([[NAN, 0], [NAN, 0]], None, 0),
        ([[NAN] * n + [0] * (5 - n) for n in (5, 4, 3, 3, 2)], None, 3),  # A buffer that fills.
    ],
)
def test_the_first_bad_step_is_found(graph, values, element, step):
    assert Listed(graph, values).first_bad(element) == step


@pytest.mark.parametrize("step", [1, 64, 65, 150, 199])
def test_only_one_stretch_between_stored_versions_is_bisected(graph, step):
    loop = Listed(graph, [[0]] * step + [[NAN]] * (200 - step), every=64)
    assert loop.first_bad() == step
    assert len(loop.read) <= 5 + 6


def test_a_saved_file_offers_the_steps_that_it_holds(tmp_path):
    with toolkit.lazy():
        w = jnp.ones(2)
        for x in 2.0, 2.0, -1.0, 2.0, 2.0:
            w = w * jnp.log(jnp.full(2, x))
            toolkit.barrier()
    toolkit.debug(w).save(tmp_path / "w.run")
    timeline = toolkit.load(tmp_path / "w.run").recording.timeline
    assert timeline.steps() == [2, 4]
    assert np.isfinite(timeline.recording(2).graph.arguments[0]).all()
    with pytest.raises(NoHistoryError, match=r"Step 3 is not .* kept are 2, 4\.$"):
        timeline.recording(3)
