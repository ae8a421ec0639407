"""A file holds what its graph needs, and nothing else of the user's."""

import os
import stat
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import toolkit
from toolkit.errors import UnavailableError, UsageError

DATA = np.arange(1000, 1240, dtype=np.float32).reshape(20, 4, 3)

SOURCE = '''\
API_KEY = "secret above"


def layer(params, x, token="secret default"):
    """A secret docstring."""
    password = "secret neighbour"
    # A secret comment.
    hidden = jnp.einsum("i,i->i", params["w"], x)  # A secret remark.
    key = "secret on the line"; doubled = 2 * hidden
    settings = {"scale": jnp.exp(doubled), "key": "secret value",
                "note": """a secret
                of two lines""", "url": f"secret {API_KEY!r}"}
    if password == "secret test":
        return "secret branch"
    return jnp.sum(  # A secret within.
        settings["scale"],
    )


def model(params, x):
    return layer(params, x, token="secret argument")


AFTER = "secret below"
'''

KEPT = """\
    hidden = jnp.einsum("i,i->i", params["w"], x)
    key = "..."; doubled = 2 * hidden
    settings = {"scale": jnp.exp(doubled), "key": "...",
                "note": "..."
, "url": "..."}
    return jnp.sum(
        settings["scale"],
    )
def model(params, x):
    return layer(params, x, token="...")"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.run"


def contents(path):
    with zipfile.ZipFile(path) as archive:
        return b"".join(map(archive.read, archive.namelist()))


def saved_elements(path):
    """The elements of `DATA` that are anywhere among the file's arrays."""
    with zipfile.ZipFile(path) as archive:
        return set(np.frombuffer(archive.read("arrays.bin"), np.float32)) & set(DATA.flat)


@pytest.mark.parametrize("record", [toolkit.trace, toolkit.debug])
@pytest.mark.parametrize("prelude", ["", "!echo it's a secret (\n"])
def test_only_the_statements_that_made_nodes_are_kept(tmp_path, path, record, prelude):
    source = tmp_path / "model.py"
    source.write_text(prelude + SOURCE)
    python = "\n" * len(prelude.splitlines()) + SOURCE
    exec(compile(python, str(source), "exec"), code := {"jnp": jnp})
    saved = record(code["model"], {"w": jnp.ones(2)}, jnp.ones(2))
    for _ in range(2):
        saved.save(path)
        assert b"secret" not in contents(path)
        saved = toolkit.load(path)
        lines = getattr(saved, "graph", saved).sources[str(source)]
        assert "\n".join(filter(None, lines)) == KEPT


def test_string_arguments_are_checked_but_not_kept(path):
    def step(x, config):
        jax.debug.print(f"With {config['password']}")
        return x * (2 if config["mode"] == "train" else 3), config

    config = {"mode": "train", "password": "retnuh"[::-1]}
    saved = toolkit.trace(step, jnp.ones(()), config)
    for _ in range(2):
        saved.save(path)
        assert b"hunter" not in contents(path)
        saved = toolkit.load(path)
        assert saved(jnp.ones(()), config) == (2, config)
        assert saved(jnp.ones(()), {"mode": "train", "password": ...})[0] == 2
        with pytest.raises(UsageError, match="now given 'eval'"):
            saved(jnp.ones(()), config | {"mode": "eval"})


INDEXINGS = {
    "static": lambda data, i: data[3],
    "dynamic": lambda data, i: data[i],
    "clamped": lambda data, i: jax.lax.dynamic_slice_in_dim(data, i + 100, 2),
    "rows": lambda data, i: data[i + jnp.array([0, 5, 5, -9])],
    "strided": lambda data, i: data[2:9:3, :, 1],
    "twice": lambda data, i: jnp.stack([data[i], data[0]]),
    "take": lambda data, i: jnp.take(data, i + jnp.array([0, 99]), axis=0, fill_value=0),
    "named": lambda data, i: toolkit.name(data, "all")[i],
}


@pytest.mark.parametrize("how", ["eager", "jit", "captured"])
@pytest.mark.parametrize("index", INDEXINGS.values(), ids=INDEXINGS)
def test_only_the_elements_that_were_read_are_kept(path, index, how):
    def step(data, i):
        scaled = index(data, i) / 4096
        return scaled.sum()

    data, i = jnp.asarray(DATA), jnp.int32(7)
    if how == "captured":
        saved = toolkit.debug(jax.jit(lambda i: step(data, i)), i)
    else:
        saved = toolkit.debug(jax.jit(step) if how == "jit" else step, data, i)
    read = np.asarray(index(data, i))
    for _ in range(2):
        saved.save(path)
        assert saved_elements(path) == set(read.flat) - {0}
        saved = toolkit.load(path)
        np.testing.assert_array_equal(saved.value("scaled"), read / 4096)
        assert saved.graph() == pytest.approx(read.sum() / 4096)
    whole = next(t for n in saved.graph.nodes for t in n.outputs if t.shape == DATA.shape)
    with pytest.raises(UnavailableError, match="of its 240 elements"):
        saved.value(whole)
    with pytest.raises(UnavailableError, match="of its 240 elements"):
        saved.command(f"why {whole.name}")


@settings(max_examples=15)
@given(st.lists(st.tuples(*[st.slices(size) for size in DATA.shape]), min_size=1, max_size=2))
def test_any_slices_of_a_lazy_graph_come_back(tmp_path_factory, indices):
    data, path = jnp.asarray(DATA), tmp_path_factory.mktemp("slices") / "graph"
    with toolkit.lazy():
        total = sum((data[index] / 4096).sum() for index in indices)
    toolkit.graph_of(total).save(path)
    assert saved_elements(path) == {x for index in indices for x in DATA[index].flat}
    assert toolkit.load(path)() == pytest.approx(float(total))


def test_an_array_that_no_operation_read_is_not_kept(path):
    toolkit.debug(lambda x, unused: 2 * x, jnp.ones(2), jnp.asarray(DATA)).save(path)
    assert saved_elements(path) == set()
    assert toolkit.load(path).graph().tolist() == [2, 2]


def test_why_names_the_same_element_of_the_data(path):
    def loss(w, data, i):
        return (w * jnp.take(data, i, axis=0)).sum()

    data = jnp.asarray(DATA).at[7, 2, 1].set(jnp.nan).at[0, 0, 0].set(jnp.nan)
    toolkit.debug(jax.grad(loss), jnp.ones(3), data, jnp.array([9, 7])).save(path)
    diagnosis = toolkit.load(path).why()
    assert (diagnosis.tensor, diagnosis.index, diagnosis.sure) == ("data:0", (7, 2, 1), True)
    assert "1 of its 24 saved elements" in diagnosis.reason


def test_gradients_reach_an_array_that_was_saved_in_part(path):
    toolkit.debug(lambda p: p[0] * p[2], jnp.array([2.0, 3.0, 5.0])).save(path)
    assert toolkit.load(path).gradient("p").tolist() == [5, 0, 2]


def test_other_arguments_never_read_what_was_left_out(path):
    data = jnp.asarray(DATA)
    row = jax.jit(lambda i: data[i].sum())
    toolkit.debug(row, jnp.int32(1)).save(path)
    for run in toolkit.load(path).graph, lambda i: toolkit.debug(toolkit.load(path).graph, i):
        with pytest.raises(UnavailableError, match="could read others"):
            run(jnp.int32(2))
    toolkit.trace(row, jnp.int32(1)).save(path)
    assert toolkit.load(path)(jnp.int32(2)) == DATA[2].sum()
    toolkit.debug(lambda data, i: data[i].sum(), data, jnp.int32(1)).save(path)
    assert toolkit.load(path).graph(data, jnp.int32(2)) == DATA[2].sum()
    toolkit.trace(lambda x: x * data[5].sum(), 1.0).save(path)
    assert saved_elements(path) == set(DATA[5].flat)
    graph = toolkit.load(path)
    assert graph(2.0) == 2 * DATA[5].sum()
    with pytest.raises(UnavailableError, match="could read others"):
        graph.subgraph([], ["data"])


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
def test_saving_over_a_file_keeps_its_mode(path, mode):
    path.touch()
    path.chmod(mode)
    toolkit.trace(jnp.sin, 1.0).save(path)
    assert stat.S_IMODE(path.stat().st_mode) == mode


def test_a_new_file_follows_the_umask(path):
    before = os.umask(0o027)
    try:
        toolkit.trace(jnp.sin, 1.0).save(path)
    finally:
        os.umask(before)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_row_of_sharded_data_under_a_transfer_guard(path, kind):
    mesh = jax.make_mesh((2,), ("columns",), (kind,), devices=jax.devices()[:2])
    data = jax.device_put(DATA, jax.NamedSharding(mesh, jax.P(None, "columns")))

    def step(data, i):
        scaled = data[i] / 4096
        return scaled.sum()

    with jax.set_mesh(mesh):
        debugger = toolkit.debug(jax.jit(step), data, jnp.int32(7))
    with jax.transfer_guard("disallow"):
        debugger.save(path)
    assert saved_elements(path) == set(DATA[7].flat)
    np.testing.assert_array_equal(toolkit.load(path).value("scaled"), DATA[7] / 4096)
