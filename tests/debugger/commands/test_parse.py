"""Whatever is typed, the answer is a document or one of our own errors."""

import functools
import shlex

import jax.numpy as jnp
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import toolkit
from toolkit._display import Document
from toolkit.debugger._commands import COMMANDS, split

NAMES = ["<script>", "it's", 'a "b"', "c\\d", "e:f", "名前", "-r", "g[0]", "h > i", "(", "j`k"]


@functools.cache
def opened():
    def fn(x):
        return [toolkit.name(x + i, name) for i, name in enumerate(NAMES)]

    return toolkit.debug(fn, jnp.zeros((2, 2)))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("  pt\tx:1[0, :]\u00a0 -s\r\n", ["pt", "x:1[0, :]", "-s"]),
        (r'lt -n "a b\.c" -t \w+', ["lt", "-n", r"a b\.c", "-t", r"\w+"]),
        ("lp -o [1ms, 1s) -e (1ms,2s]", ["lp", "-o", "[1ms, 1s)", "-e", "(1ms,2s]"]),
        ("lt>'a > b'", ["lt", ">", "a > b"]),
        ("pt a[ -n ''", ["pt", "a[", "-n", ""]),
    ],
)
def test_words(line, words):
    assert [word.text for word in split(line)] == words


@given(st.lists(st.text(max_size=8), max_size=4))
def test_a_links_words_survive_quoting(words):
    assert [word.text for word in split(shlex.join(words))] == words


def test_any_name_is_reached_through_its_links():
    debugger = opened()
    links = list(debugger.command("lt -t add").links())[4:]
    nodes = [debugger.command(link.command).data.name for link in links[::2]]
    values = [debugger.command(link.command).data[0, 0] for link in links[1::2]]
    assert (nodes, values) == (NAMES, list(range(len(NAMES))))
    assert [
        debugger.command(link.command).data.name for link in debugger.command("lo x").links()
    ] == NAMES
    assert "<script>" not in debugger.command("lt")._repr_html_()


FLAGS = sorted({f.short or f.long for command in COMMANDS.values() for f in command.flags})
PIECES = [*NAMES, *FLAGS, *" " * 30, *"[](),:'\"`>=^-*.019", "x", "x", "x[", "...", "None", "inf"]
PIECES += ["\0", "\n", "٣", "9" * 30, "\ud800", "has_inf_or_nan"]
OURS = ["lt", "ni", "li", "lo", "pt", "pf", "ev", "ps", "ls", "ri", "run", "path", "help", ""]


@settings(max_examples=1000, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(OURS), st.lists(st.sampled_from(PIECES), max_size=10))
def test_fuzz(monkeypatch, tmp_path, word, pieces):
    monkeypatch.chdir(tmp_path)
    rest = "".join(pieces)
    if "**" in rest or "9*" in rest or "*9" in rest:  # `ev` would really compute that.
        return
    assert all(isinstance(word, str) for word in opened().complete(f"{word} {rest}"))
    for ask, line, kind in (
        (opened().command, f"{word} {rest}", Document),
        (opened().command, f"{word} x{rest}", Document),
        (opened().graph.tensor, rest, toolkit.Tensor),
    ):
        try:
            assert isinstance(ask(line), kind)
        except toolkit.ToolkitError as error:
            assert str(error)


@pytest.mark.parametrize("piece", ["[", "(", "`", "' '", ">", "-", "[0,1],", " x"])
def test_a_huge_line_is_refused(piece):
    for times in 10_000, 1_000_000:
        with pytest.raises(toolkit.ToolkitError):
            opened().command("pt x -r " + piece * times + "!")
