"""Plots: what reaches the picture, whatever the numbers are."""

import re
from xml.etree import ElementTree

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from toolkit._display import Curve, Document, Mark, Plot, to_html, to_svg


def plot_of(values, **options):
    return Plot("loss", [Curve("loss", np.arange(len(values)), np.asarray(values))], **options)


def parts(plot, kind):
    return [x for x in ElementTree.fromstring(to_svg([plot])).iter() if x.get("class") == kind]


def points(plot):
    paths = " ".join(x.get("d").replace("h0", "") for x in parts(plot, "tk-curve"))
    return np.array(re.findall(r"[-\d.]+", paths), float).reshape(-1, 2)


def test_a_long_run_keeps_its_spikes_and_only_the_points_that_show():
    values = np.random.default_rng(0).normal(size=200_000)
    values[[1234, 150_001]], values[77_777] = 100, -100
    x, y = points(plot_of(values)).T
    (area,) = parts(plot_of(values), "tk-area")
    left, width = float(area.get("x")), float(area.get("width"))
    assert len(x) <= 2 * width + 4
    steps = (x - left) / width * 199_999
    np.testing.assert_allclose(steps[y == y.min()], [1234, 150_001], atol=20)
    np.testing.assert_allclose(steps[y == y.max()], [77_777], atol=20)


def test_a_line_is_not_drawn_across_a_gap():
    curve = Curve("loss", np.array([0, 1, 2, 5, 8, 9]), np.arange(6.0), among=np.arange(10))
    lines, dots = (x.get("d") for x in parts(Plot("loss", [curve]), "tk-curve"))
    assert (lines.count("M"), dots.count("M")) == (2, 1)
    (line,) = parts(Plot("loss", [curve._replace(among=None)]), "tk-curve")
    assert line.get("d").count("M") == 1


def test_nan_spikes_and_steps_that_were_let_go_are_marked():
    values = [3, 2, 9, 1, np.nan, np.inf, 1, np.nan]
    plot = plot_of(values, marks=[Mark(2, "a spike")], let_go=[range(2)])
    assert [x.get("data-step") for x in parts(plot, "tk-flag")] == ["2", "4"]
    assert [x.get("data-first") for x in parts(plot, "tk-not-finite")] == ["4", "7"]
    assert len(parts(plot, "tk-let-go")) == 1
    assert "▃▂█▁!!▁!" in str(Document("Run", [plot])) and "step 2: a spike" in plot.lines()[-1]


def test_names_stay_text():
    name = '<script>"&\x00'
    curves = [Curve(name, np.arange(2), np.ones(2))] * 2
    plot = Plot(name, curves, [Mark(0, name)], axis=name)
    assert "<script" not in to_html(Document("", [plot]))
    assert parts(plot, "tk-area")[0].get("data-axis") == '<script>"&\\x00'


@settings(max_examples=150)
@given(st.lists(st.floats(), max_size=6))
def test_any_numbers_are_drawn_inside_the_axes(values):
    plot = plot_of(values)
    (area,) = parts(plot, "tk-area")
    left, top, width, height = (float(area.get(key)) for key in ("x", "y", "width", "height"))
    found = points(plot)
    assert len(found) == np.isfinite(values).sum() and len(plot.lines()) == 2
    assert ((found >= (left, top)) & (found <= (left + width, top + height))).all()
