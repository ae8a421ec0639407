"""Each command and flag, on its data."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ipykernel.compiler import XCachingCompiler
from IPython.core.compilerop import CachingCompiler
from IPython.core.interactiveshell import InteractiveShell
from jax import lax
from numpy.testing import assert_array_equal

import toolkit
from toolkit import name
from toolkit.debugger import is_command
from toolkit.debugger._commands import COMMANDS

A = np.array([[-1, 0, 1], [2, 3, 4]], np.float32)


def model(a, b):
    total = lax.add(a, b)
    x = name((lax.neg(total), lax.log(a)), "x")
    left = lax.abs(x[0])
    right = lax.exp(x[1])
    both = lax.mul(left, left)
    top = lax.reduce_max(both, (0, 1))
    return top, right


@functools.cache
def opened():
    return toolkit.debug(model, jnp.asarray(A), jnp.ones((2, 3)))


def data(line):
    return opened().command(line).data


def text(line):
    return str(opened().command(line))


def names(line):
    return [tensor.name for tensor in data(line)]


ORDER = ["a:0", "b:0", "total:0", "neg:0", "log:0", "x:0", "x:1"]
ORDER += ["left:0", "right:0", "both:0", "top:0"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("lt -a", ORDER),
        ("lt", [name for name in ORDER if name not in ("neg:0", "log:0")]),
        ("list_tensors --all --reverse", ORDER[::-1]),
        ("lt -n l", ["log:0", "left:0"]),
        ("lt -n eft", []),
        ("lt -t 'abs|exp'", ["left:0", "right:0"]),
        ("lt -n l -t abs", ["left:0"]),
        ("lt -a -s tensor_name", sorted(ORDER)),
        ("lt -n t -s dump_size", ["top:0", "total:0"]),
        ("lt -n '[lr]' --sort_by=op_type -r", ["log:0", "right:0", "left:0"]),
        ("lt -f has_inf_or_nan", ["log:0", "x:1", "right:0"]),
        ("lt -f has_inf_or_nan -fenn 'x|log'", ["right:0"]),
        ("lt -rf has_inf_or_nan -n[lx]", ["x:1", "log:0"]),
    ],
)
def test_lt(line, expected):
    assert names(line) == expected
    assert text(line).startswith(f"{len(expected)} tensor")


def test_custom_filters():
    debugger = toolkit.debug(model, jnp.asarray(A), jnp.ones((2, 3)))
    debugger.add_tensor_filter("large", lambda tensor, value: tensor.shape and (value > 20).any())
    debugger.add_tensor_filter("broken", lambda tensor, value: value > 0)
    assert [tensor.name for tensor in debugger.command("lt -f large").data] == ["both:0"]
    assert "large" in str(debugger.command("ri"))
    with pytest.raises(toolkit.ToolkitError, match=r"raised ValueError on a:0 .* one truth value"):
        debugger.command("lt -f broken")
    with pytest.raises(toolkit.ToolkitError):
        debugger.add_tensor_filter("none", None)


def test_ni():
    assert data("ni x:1") is opened().graph.node("x")
    for part in "2 inputs", "2 outputs", "2 recipients", "Op:", "Device:":
        assert part in text("ni x:1")
    for flag, part in ("-a", "axes"), ("-d", "1 positive"), ("-t", "model  top = lax.reduce_max"):
        assert part in text(f"ni top {flag}")
        assert part not in text("ni top")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("li x", [(1, "neg:0"), (1, "log:0")]),
        ("li x:0", [(1, "neg:0")]),
        ("li x:1", [(1, "log:0")]),
        ("li a", []),
        ("li -r right", [(1, "x:1"), (2, "log:0"), (3, "a:0")]),
        ("li -r -d 2 top", [(1, "both:0"), (2, "left:0"), (2, "left:0")]),
        ("lo x", [(1, "left"), (1, "right")]),
        ("lo x:1", [(1, "right")]),
        ("lo top", []),
        ("lo -r log", [(1, "x"), (2, "right")]),
        ("lo -rd2 total", [(1, "neg"), (2, "x")]),
    ],
)
def test_trees(line, expected):
    assert data(line) == expected


def test_trees_mark_operations_cuts_and_empty_lists():
    assert "(1) [mul] both:0" in text("li -t top")
    assert "left:0  ..." in text("li -r -d 2 top")
    assert "[None]" in text("li a")


def test_a_tree_grows_linearly_and_hides_nothing_within_its_depth():
    def doubling(x, y):
        for _ in range(2000):
            x = lax.add(x, x)
        near = lax.neg(y)
        return name(lax.add(lax.add(lax.sin(lax.sin(near)), near), x), "end")

    debugger = toolkit.debug(toolkit.trace(doubling, 1.0, 1.0))
    assert len(debugger.command("li -r -d 9999 end").data) == 2 * 2000 + 7
    assert (3, "y:0") in debugger.command("li -r -d 4 end").data
    assert len(debugger.command("path x end").data) == 2002


def test_control_edges_order_effects():
    def fn(x):
        jax.debug.callback(lambda x: None, x)
        jax.debug.callback(lambda x: None, x)

    debugger = toolkit.debug(toolkit.trace(fn, 1.0))
    first, second = (node.name for node in debugger.graph.nodes if node.effectful)
    assert debugger.command(f"li {second}").data == [(1, "x:0")]
    assert debugger.command(f"li -c {second}").data == [(1, "x:0"), (1, first)]
    assert f"(Ctrl) {second}" in str(debugger.command(f"lo -c {first}"))


def test_path():
    assert data("path a right") == ["a:0", "log:0", "x:1", "right:0"]
    assert data("path b right") == data("path x:0 right") == []
    assert "other way" in text("path top a")


def test_path_follows_the_carry_round_a_loop():
    def fn(p, q):
        def body(carry, _):
            return (name(lax.sin(carry[1]), "first"), name(lax.cos(carry[1]), "second")), None

        return name(lax.neg(lax.scan(body, (p, q), None, 3)[0][0]), "end")

    debugger = toolkit.debug(toolkit.trace(fn, 1.0, 1.0))
    assert debugger.graph.tensor("first").name in debugger.command("path second end").data
    assert debugger.command("path p end").data == []
    assert (2, "q:0") in debugger.command("li -r first").data


@pytest.mark.parametrize("cut", ["0", "-1, ::-2", "..., None, 1", ":, 1:100", "1,2", "()", "0,"])
def test_slices(cut):
    expected = eval(f"A[{cut}]")
    for line in f"pt a[{cut}]", f"pt a:0[{cut}]", f'pt "a[{cut}]"', f"pf a[{cut}]":
        assert_array_equal(data(line), expected, strict=True)


def test_pt_lists_the_slots_of_a_node_with_several():
    assert [link.command for link in opened().command("pt x").links()] == ["pt x:0", "pt x:1"]
    assert_array_equal(data("pt x:0 -n 0"), -A - 1)


@pytest.mark.parametrize(
    ("ranges", "count"),
    [("[0,2]", 3), ("0,1e-8", 1), ("-1,0", 2), ("[[-inf, -1], [3, inf]]", 3), ('"[5, 6]"', 0)],
)
def test_ranges(ranges, count):
    output = text(f"pt a -r {ranges}")
    assert f"{count} of 6 elements" in output
    assert output.rpartition("\n\n")[2].count("*") == count


def test_numeric_summary():
    rows = [row.split() for row in text("pt log -s").splitlines()]
    counts = rows.index(["NaN", "-inf", "negative", "zero", "positive", "+inf", "total"]) + 1
    assert rows[counts] == ["1", "1", "0", "1", "3", "0", "6"]
    finite = np.log([1, 2, 3, 4])
    expected = [0, finite.max(), finite.mean(), finite.std()]
    assert list(map(float, rows[counts + 2])) == pytest.approx(expected)


def test_writing_and_redirecting(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text("pt a[0] -w 'my row'"), text("ev `a` * 2 -w twice.bin")
    assert_array_equal(np.load("my row"), A[0])
    assert_array_equal(np.load("twice.bin"), 2 * A)
    for line in "lt > out", "lt >out", "lt>out", "ev '`a` > 0' > out", "ev `a`.sum() > out":
        text(line)
        assert (tmp_path / "out").read_text() == text(line.rpartition(">")[0]) + "\n"
    assert {path.name for path in tmp_path.iterdir()} == {"my row", "twice.bin", "out"}


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ('"np.sum(`a:0` > 0)"', 4),
        ('"`top` > 0"', True),
        ("`top` > 30", False),
        ("`top` >= 25", True),
        ("`top` > `a[1, 2]`", True),
        ("-`top` - 1", -26),
        ("`x:0`[0, -1] + `b`.astype('int32').sum()", 4),
        ("'a > b'.split()", ["a", ">", "b"]),
    ],
)
def test_ev(expression, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert data(f"ev {expression}") == expected
    assert not any(tmp_path.iterdir())


def test_ps_and_ls():
    line = model.__code__.co_firstlineno
    assert data("ps test_commands.py")[line + 2] == ["neg", "log", "x"]
    assert data(f"ps {__file__} -t")[line + 2] == ["neg:0", "log:0", "x:0", "x:1"]
    rows = text(f"ps test_commands.py -b {line + 2} -m 1").splitlines()
    assert "x = name(" in rows[1]
    assert [row.split(None, 1)[1] for row in rows[2:4]] == ["neg", "... and 2 more"]
    assert data("ls") == data("ls -p .*commands") == {__file__: 8}
    assert data("ls -n l") == {__file__: 2}
    assert data("ls -p commands") == {}


@pytest.mark.parametrize("compiler", [CachingCompiler, XCachingCompiler])  # Jupyter has the second.
def test_a_cell_is_a_source(compiler, monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    shell = InteractiveShell.instance()
    monkeypatch.setattr(shell, "compile", compiler())
    try:
        number = shell.execution_count
        shell.run_cell("def fn(x):\n    y = -x  # <b>\n    return y", store_history=True)
        debugger = toolkit.debug(shell.user_ns["fn"], jnp.ones(2))
        assert debugger.command("ls").data == {f"cell {number}": 1}
        for line in f"ps {number}", f"ps cell {number}", f"ps 'cell {number}'":
            assert "y = -x  # &lt;b&gt;" in debugger.command(line)._repr_html_()
    finally:
        InteractiveShell.clear_instance()


def test_ri():
    assert [tensor.name for tensor in data("ri")["feeds"]] == ["a:0", "b:0"]
    assert [tensor.name for tensor in data("ri")["fetches"]] == ["top:0", "right:0"]
    assert "reproduces all 2 results" in text("ri -c")


def test_help_covers_every_command_and_flag():
    for word, command in COMMANDS.items():
        assert is_command(word)
        assert word in text("help")
        assert all(flag.long in text(f"h {word}") for flag in command.flags)
    assert text("pt --help") == text("help pt")
    assert not is_command("loss")


@pytest.mark.parametrize("line", ["lt", "ni x -d -t", "li -r -d 1 top", "lo a", "ls", "ri", "help"])
def test_every_link_runs(line):
    links = list(opened().command(line).links())
    assert links
    assert all(opened().command(link.command).title for link in links)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("list_o", ["list_outputs"]),
        ("li --rec", ["--recursive"]),
        ("li -r to", ["total", "top"]),
        ("lt -f ", ["has_inf_or_nan"]),
        ("lt -s t", ["timestamp", "tensor_name"]),
        ("pf ", ["a", "b"]),
        ("help pa", ["path"]),
        ("ev 2*`rig", ["2*`right`"]),
        ("pt 'un", []),
    ],
)
def test_completion(line, expected):
    assert opened().complete(line) == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("list_tensor", "Did you mean list_tensors"),
        ("li --recursve top", "Did you mean --recursive"),
        ("li -z top", "no flag -z"),
        ("li", "NAME is missing"),
        ("li top both", "one word too many"),
        ("li top -d", "needs a value"),
        ("li top -d -1", "negative"),
        ("li totl", "Did you mean total"),
        ("pt x:99999999999999999999", "has 2 outputs"),
        ("lt -n (", "not a regular expression"),
        ("lt -s size", "one of timestamp"),
        ("lt -f has_nan", "Did you mean has_inf_or_nan"),
        ("lt -fenn x", "only with -f"),
        ("pt a[2]", "outside axis 0"),
        ("pt a[0,0,0]", "indexes 3 axes"),
        ("pt a[::0]", "cannot be 0"),
        ("pt a[1.5]", "not an index"),
        ("pt a[0", "one pair of brackets"),
        ("pt a -r [2,1]", "holds no number"),
        ("pt a -r [1]", "not a range"),
        ("pt a -n 1", "inside no loop"),
        ("pt a -w /", "Cannot write"),
        ("pt x -w out", "nothing was saved"),
        ("pf top", "not an input"),
        ("ev top", "backticks"),
        ("ev `top", "never closed"),
        ("ev 1/0", "ZeroDivisionError"),
        ("ev 'top", "never closed"),
        ("ps other.py", "No source"),
        ("ps test_commands.py -b 99999", "past its end"),
        ("lt >", "name of the file"),
        ("run", "debug\\(generator\\)"),
    ],
)
def test_one_clear_error(line, message):
    with pytest.raises(toolkit.ToolkitError, match=message):
        opened().command(line)
    assert data("pt top") == 25
