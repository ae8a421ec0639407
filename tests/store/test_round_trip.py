"""What comes back from a file."""

import collections
import dataclasses
import pathlib
import zipfile

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import export, lax

import toolkit
from toolkit.debugger._commands import COMMANDS
from toolkit.errors import ToolkitError, UsageError
from toolkit.graph import _store, walk

from ..summary.processes import run_on_two_processes
from .programs import X, everything, halve_gradient

VERSION_1 = pathlib.Path(__file__).with_name("version_1.run")  # From programs.py, on jax 0.7.2.


@pytest.fixture
def again(tmp_path):
    def again(saved):
        saved.save(tmp_path / "saved.run")
        return toolkit.load(tmp_path / "saved.run")

    return again


def outline(graph):
    def name(part):
        return part and part.name

    return [
        (
            *(node.name, node.op, node.phase, node.file, node.line, node.effectful, node.from_rule),
            *map(name, (node.parent, node.differentiates, node.repeats, *node.inputs)),
            [(t.type, t.phase, name(t.loss), name(t.cotangent)) for t in node.outputs],
        )
        for node in walk(graph.body)
    ]


def assert_close(found, expected):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-3)


def test_no_field_is_forgotten():
    """A new field of the graph needs a place in the file, or a reason to have none."""
    code = "".join(path.read_text() for path in pathlib.Path(_store.__file__).parent.glob("*.py"))
    kinds = toolkit.Graph, toolkit.Node, toolkit.Tensor
    fields = {field.name for kind in kinds for field in dataclasses.fields(kind)}
    # A loaded node is never pending, and its parent follows from the body that it is in.
    # `call_tree` is there for its classes, which a file does not hold.
    unsaved = {"pending", "parent", "call_tree"}
    assert {name for name in fields if f".{name}" not in code} == unsaved


def test_version_1_always_opens():
    debugger = toolkit.load(VERSION_1)
    assert_close(debugger.graph(), debugger.recording.results)
    diagnosis = debugger.why()
    assert (diagnosis.tensor, diagnosis.index) == ("logs:0", (1, 3))
    assert "logs = jnp.log(shifted)" in str(diagnosis)


def test_every_program_runs_as_it_did(again):
    graph = toolkit.trace(everything, X)
    loaded = again(again(graph))
    assert outline(loaded) == outline(graph)
    assert_close(loaded(X), toolkit.load(VERSION_1).recording.results)


STEPS = [
    lambda a, b: a * b,
    lambda a, b: jnp.tanh(a @ b),
    lambda a, b: jnp.where(a > b, a, 0.5),
    lambda a, b: jax.nn.relu(a - b),
    lambda a, b: jnp.concatenate(jnp.split(a, 2)[::-1]),
    lambda a, b: toolkit.name((a, b), "pair")[1],
    lambda a, b: lax.scan(lambda c, row: (c + row, c), a[0], b)[1],
    lambda a, b: lax.cond(a[0, 0] > 0.4, jnp.sin, lambda x: x * a, b),
]


@settings(max_examples=12)
@given(
    st.lists(st.tuples(st.sampled_from(STEPS), st.integers(), st.integers()), max_size=6),
    st.booleans(),
)
def test_random_graphs_come_back(tmp_path_factory, steps, differentiate):
    def program(x):
        values = [x]
        for step, i, j in steps:
            values.append(step(values[i % len(values)], values[j % len(values)]))
        return values[-1].sum()

    graph = toolkit.trace(jax.grad(program) if differentiate else program, X)
    graph.save(path := tmp_path_factory.mktemp("random") / "graph")
    loaded = toolkit.load(path)
    assert outline(loaded) == outline(graph)
    assert_close(loaded(X), graph(X))


def test_every_command_says_the_same_without_the_code(again, tmp_path):
    source = tmp_path / "model.py"
    lines = ["PASSWORD = 'private'", *[""] * 20, "def loss(w, x):", "    h = jax.nn.relu(x @ w)"]
    source.write_text("\n".join([*lines, "    root = jnp.sqrt(h)", "    return root.sum()"]))
    exec(compile(source.read_text(), str(source), "exec"), code := {"jax": jax, "jnp": jnp})
    debugger = toolkit.debug(jax.grad(code["loss"]), jnp.asarray(X) * jnp.arange(4), jnp.asarray(X))
    commands = ["lt", "lt -f has_inf_or_nan", "ni root", "li -r root", "lo h", "pt root -s", "pf w"]
    commands += ["ev `h`.sum()", "ls", "path w root", "grad h", "why", "ps model.py -b 22", "help"]
    commands += ["check -i stale-jit", "set h[0] 1", "stats"]
    expected = [str(debugger.command(line)) for line in commands]
    loaded = again(debugger)
    source.unlink()
    assert [str(loaded.command(line)) for line in commands] == expected
    assert "root" in str(loaded.command("lp -n root"))
    assert loaded.command("graph root").title
    assert loaded.command("ri").title
    with pytest.raises(UsageError, match="no run with steps"):
        loaded.command("step +1")
    with pytest.raises(ToolkitError, match="step"):
        loaded.command("plot h")
    commands += ["lp", "graph", "ri", "run", "step", "plot"]
    tried = {COMMANDS[line.split()[0]].names for line in commands}
    assert tried == {command.names for command in COMMANDS.values()}
    assert b"private" not in zipfile.ZipFile(tmp_path / "saved.run").read("graph.json")


def test_custom_rules_and_libraries_primitives_are_kept(again):
    def program(x):
        return (jax.nn.relu(x) + halve_gradient(3 * x)).sum() * eqx.internal.unvmap_any(x[2] > 0)

    x = jnp.array([-1.0, 0.0, 1.0])
    np.testing.assert_array_equal(jax.grad(again(toolkit.trace(program, x)))(x), [1.5, 1.5, 2.5])


def test_symbolic_sizes_stay_symbolic(again):
    def program(x):
        return (
            jax.grad(lambda x: jax.nn.relu(x).mean())(x),
            x.reshape(-1),
            jnp.frexp(x),
        )

    shape = export.symbolic_shape("b, 4", constraints=["b <= 100"])
    loaded = again(toolkit.trace(program, jax.ShapeDtypeStruct(shape, np.float32)))
    assert loaded.inputs[0].type == "f32[b,4]"
    for rows in 1, 3:
        assert_close(loaded(X[:rows]), program(X[:rows]))


def test_refs_are_saved_as_the_step_found_them(again):
    captured = jax.new_ref(jnp.ones(2))

    def program(given):
        given[0] += 1
        captured[...] *= 3
        total = given[...] + captured[...]
        return total

    for fn, expected in (program, [4, 3]), (jax.jit(program), [10, 9]):
        loaded = again(toolkit.debug(fn, jax.new_ref(jnp.zeros(2))))
        assert loaded.value("total").tolist() == expected


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class State:
    weights: jax.Array
    bias: jax.Array


def test_pytrees_and_dtypes(again):
    pair = collections.namedtuple("Pair", "left right")

    def program(state, values, *, mode):
        return {"state": state, "pair": pair(values, None), "mode": mode}

    names = ["bfloat16", "int4", "bool", "complex64", "float8_e5m2"]
    values = [jnp.ones((2, 0 if name == "bool" else 3), name) for name in names]
    values += [jax.random.key(1, impl="rbg")]
    state = State(jnp.ones(2), jnp.zeros(()))
    found = again(toolkit.trace(program, state, values, mode="train"))(state, values, mode="train")
    assert (list(found["state"]), found["mode"]) == (["weights", "bias"], "train")
    for new in found["pair"].left, again(toolkit.debug(lambda v: v, values)).graph():
        assert all(a.dtype == b.dtype and (a == b).all() for a, b in zip(new, values, strict=True))


def test_64_bits_survive_in_a_32_bit_process(tmp_path):
    jax.config.update("jax_enable_x64", True)
    try:
        toolkit.debug(lambda x: jnp.exp(x) - 1, jnp.array([1e-12, 100])).save(tmp_path / "wide")
    finally:
        jax.config.update("jax_enable_x64", False)
    value = np.asarray(toolkit.load(tmp_path / "wide").value("exp"))
    np.testing.assert_allclose(value, np.exp([1e-12, 100]), rtol=1e-14)


def test_a_callback_is_replaced_by_its_results(again):
    def program(x):
        asked = jax.pure_callback(np.negative, jax.ShapeDtypeStruct((2,), np.float32), x)
        logs = jnp.log(asked)
        return logs

    with pytest.warns(UserWarning, match=r"asked \(pure_callback\).*results are saved") as caught:
        loaded = again(toolkit.debug(program, jnp.ones(2)))
    assert caught[0].filename == __file__
    assert loaded.value("asked").tolist() == [-1, -1]
    assert loaded.why().tensor == "logs:0"
    with pytest.warns(UserWarning, match="will be unavailable") as caught:
        graph = again(toolkit.trace(program, jnp.ones(2)))
    assert caught[0].filename == __file__
    with pytest.raises(toolkit.ToolkitError, match="cannot hold"):
        graph(jnp.ones(2))


def checked(x):
    return eqx.error_if(x, (x <= 0).any(), "It must be positive.")


def solved(x):
    return lx.linear_solve(lx.MatrixLinearOperator(jnp.diag(x * x)), x**3).value


@pytest.mark.filterwarnings("ignore:.*cannot hold the Python code")
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("same", [checked, solved])
def test_a_check_that_passes_needs_no_callback(again, same, wrap):
    def program(x):
        shifted = same(x) + 1
        return (shifted**2).sum()

    x = jnp.array([1.0, 2.0])
    loaded = again(again(toolkit.debug(wrap(program), x)))
    assert_close(loaded.value("shifted"), x + 1)
    graph = again(toolkit.trace(wrap(program), x))
    assert_close(graph(3 * x), program(3 * x))
    with pytest.raises(Exception, match="cannot hold"):  # JAX wraps a callback's error.
        graph(0 * x).block_until_ready()


def test_platform_dependent_branches_stay_so(again):
    def program(x):
        return lax.platform_dependent(x, tpu=jnp.sin, default=jnp.negative)

    graph = again(toolkit.trace(program, jnp.ones(2)))
    (branch,) = (node for node in graph.nodes if node.op == "cond")
    assert branch.params["branches_platforms"] == (("tpu",), None)
    assert graph(jnp.ones(2)).tolist() == [-1, -1]


def test_the_step_that_went_bad_comes_along(again):
    with toolkit.lazy():
        x = jnp.full(2, 2.5)
        for _ in range(8):
            shrunk = x - 1
            x = shrunk + 0 * jnp.sqrt(shrunk)
            toolkit.barrier()
    diagnosis = again(toolkit.debug(x)).why()
    assert (diagnosis.step, diagnosis.tensor) == (2, "sqrt:0")


PROCESS = """
rows = np.array([2, 3, 4, -5], "float32")
x = jax.make_array_from_callback((4,), split, rows.__getitem__)
local = lambda x: jax.lax.psum(jnp.log(x).sum(), "data")
step = jax.shard_map(local, mesh=mesh, in_specs=split.spec, out_specs=jax.P())
toolkit.debug(jax.jit(step), x).save(f"{folder}/{index}.run")
"""


def test_each_process_saves_its_part(tmp_path):
    run_on_two_processes(PROCESS, tmp_path)
    with pytest.warns(UserWarning, match="other processes held parts of x") as caught:
        part = toolkit.load(tmp_path / "1.run")
    assert caught[0].filename == __file__
    whole = toolkit.load(tmp_path / "0.run", tmp_path / "1.run")
    assert whole.value("x").tolist() == [2, 3, 4, -5]
    for debugger in part, whole:
        diagnosis = debugger.why()
        assert (debugger.graph.node(diagnosis.tensor).op, diagnosis.shard.number) == ("log", 1)
    assert whole.why().sure and not part.why().sure
    part.save(tmp_path / "again.run")
    for debugger in part, toolkit.load(tmp_path / "again.run"):
        with pytest.warns(RuntimeWarning, match="in doubt: other processes held parts of x"):
            debugger.value("x")
        assert "in doubt" in str(debugger.command("pt x"))
    with pytest.raises(toolkit.ToolkitError, match="not parts of one run"):
        toolkit.load(tmp_path / "0.run", VERSION_1)
