"""Any tensor, at any depth, has the value that plain JAX gives it."""

import dataclasses
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import toolkit
from toolkit import _progress, name, runtime
from toolkit._compat.meshes import enable_x64
from toolkit.debugger._replay._locate import renumber
from toolkit.errors import UnavailableError
from toolkit.graph import Loop, Missing

X = np.array([1.0, 2.0, 3.0], np.float32)


def replayed(fn, *args, results=None):
    """A debugger on a graph and its inputs alone: `fn` does not run, and nothing is stored."""
    graph = dataclasses.replace(toolkit.trace(fn, *args), arguments=tuple(jax.tree.leaves(args)))
    unknown = (Missing("it never ran."),) * len(graph.outputs)
    return toolkit.Debugger(runtime.Recording(graph, results or unknown))


def counter(length, **options):
    def fn(x):
        def body(carry, row):
            seen = name(carry + 0 * row, "seen")
            return seen + row, None

        return lax.scan(body, x, jnp.arange(length, dtype=jnp.float32), **options)[0]

    return fn


def test_only_ancestors_are_computed_and_only_once():
    def fn(x):
        a = jnp.sin(x)
        b = jnp.cos(a)
        return jnp.exp(b) + jnp.tan(x)

    debugger = replayed(fn, X)
    assert_allclose(debugger.value("b"), np.cos(np.sin(X)), rtol=1e-6)
    assert debugger.replay.memory.computed == 2
    debugger.value("a"), debugger.value("b"), debugger.command("pt b -s")
    assert debugger.replay.memory.computed == 2


def test_sees_inside_jit_checkpoint_custom_rules_and_libraries():
    @jax.custom_vjp
    def double(x):
        doubled = 2 * x
        return doubled

    double.defvjp(lambda x: (double(x), None), lambda _, g: (2 * g,))

    @jax.jit
    def fn(x):
        y = jax.checkpoint(lambda x: name(x + 1, "shifted"))(x)
        return jnp.linalg.norm(double(y))

    debugger = replayed(fn, X)
    assert_array_equal(debugger.value("shifted"), X + 1)
    assert_array_equal(debugger.value("doubled"), 2 * X + 2)
    assert_allclose(debugger.value("sqrt"), np.linalg.norm(2 * X + 2), rtol=1e-6)


@pytest.mark.parametrize("length", [0, 5, 40])
@pytest.mark.parametrize("reverse", [False, True])
def test_scan_by_iteration_and_stacked(length, reverse):
    debugger = replayed(counter(length, reverse=reverse), np.float32(1))
    rows = np.arange(length)[:: -1 if reverse else 1]
    expected = 1 + np.cumsum(rows) - rows
    if length:
        assert_array_equal(debugger.value("seen"), expected)
        assert [debugger.value("seen", i) for i in (3, 0, 4, -1)] == list(expected[[3, 0, 4, -1]])
    else:
        assert debugger.value(debugger.graph.outputs[0]) == 1


@pytest.mark.parametrize("length", [4, 20])
def test_a_backward_scan_is_numbered_as_the_forward_one(length):
    def loss(xs):
        return lax.scan(lambda total, x: (total + jnp.sin(x), None), 0.0, xs)[0]

    xs = np.arange(length, dtype=np.float32)
    debugger = replayed(jax.grad(loss), xs)
    backward = [node for node in debugger.graph.nodes if isinstance(node.inner, Loop)][-1]
    row = backward.inner.body.results[-1]
    assert renumber(backward, 0) == length - 1
    assert_allclose(debugger.value(row), np.cos(xs), rtol=1e-6)
    assert_allclose(debugger.value(row, iteration=1), np.cos(1), rtol=1e-6)


def test_nested_loops_take_a_tuple():
    def fn(x):
        def outer(i, x):
            return lax.fori_loop(0, i + 1, lambda j, x: x + name(10 * i + j, "both"), x)

        return lax.fori_loop(0, 3, outer, x)

    debugger = replayed(fn, np.int32(0))
    assert debugger.value("both", (2, 1)) == 21
    assert_array_equal(debugger.value("both", 2), [20, 21, 22])
    with pytest.raises(UnavailableError, match="length varies"):
        debugger.value("both")
    links = [link.command for link in debugger.command("pt both").links()]
    assert [debugger.command(line).data for line in links] == [0, 10, 11, 20, 21, 22]


@pytest.mark.parametrize(
    ("iteration", "kind"),
    [(5, IndexError), (-6, IndexError), ((0, 0), ValueError), (1.5, TypeError)],
)
def test_a_bad_iteration_is_refused(iteration, kind):
    with pytest.raises(kind) as raised:
        replayed(counter(5), np.float32(0)).value("seen", iteration)
    assert isinstance(raised.value, toolkit.ToolkitError)


def halving(x):
    def test(x):
        large = x > 1
        return large

    def body(x):
        half = x / 2
        return half

    return lax.while_loop(test, body, x)


def test_while_loop_and_its_test():
    debugger = replayed(halving, np.float32(8))
    assert_array_equal(debugger.value("half"), [4, 2, 1])
    assert_array_equal(debugger.value("large"), [True, True, True, False])
    assert replayed(halving, np.float32(0)).value("half").shape == (0,)


def test_under_vmap_a_finished_example_keeps_its_carry():
    xs = np.array([2, 8, 0.5], np.float32)
    debugger = replayed(jax.vmap(halving), xs)
    assert_array_equal(debugger.value("half"), [[1, 4, 0.25], [0.5, 2, 0.25], [0.5, 1, 0.25]])
    assert_array_equal(debugger.replay.results()[0], jax.vmap(halving)(xs))


def test_only_the_taken_branch_has_values():
    def pick(x):
        return lax.cond(x > 1.5, lambda x: name(x * 10, "big"), lambda x: name(-x, "small"), x)

    debugger = replayed(pick, np.float32(2))
    assert debugger.value("big") == 20
    with pytest.raises(UnavailableError, match="not taken"):
        debugger.value("small")
    debugger = replayed(lambda xs: lax.map(pick, xs), X)
    assert debugger.value("big", 2) == 30
    assert [link.text for link in debugger.command("pt big").links()] == ["1", "2"]


def test_a_long_scan_is_walked_backwards_in_bounded_memory():
    debugger = replayed(counter(10_000), np.zeros(256, np.float32))
    debugger.budget = 200_000
    for i in range(9_999, 9_699, -1):
        assert_allclose(debugger.value("seen", i)[0], i * (i - 1) / 2, rtol=1e-3)
        assert debugger.replay.memory.used <= 100_000
    assert debugger.replay.memory.computed < 300 * 8


def deep_loss(x):
    for _ in range(40):
        x = jnp.sin(x) * 1.1
    return x.sum()


@pytest.mark.parametrize("budget", [0, 300_000])
def test_a_small_budget_costs_a_few_passes_and_changes_nothing(budget):
    x = np.linspace(0, 1, 10_000, dtype=np.float32)
    roomy, tight = replayed(jax.grad(deep_loss), x), replayed(jax.grad(deep_loss), x)
    tight.budget = budget
    expected, held = roomy.replay.results()[0], []
    before = sum(array.nbytes for array in jax.live_arrays())
    with _progress.watching(lambda *_: held.append(sum(a.nbytes for a in jax.live_arrays()))):
        assert_array_equal(tight.replay.results()[0], expected)
    assert max(held) - before < 16 * x.nbytes  # The 40 residuals are never all there.
    assert tight.replay.memory.computed < 6 * roomy.replay.memory.computed


def test_no_effect_is_repeated(capsys):
    calls = []

    def noisy(x):
        jax.debug.print("seen {}", x)
        jax.debug.callback(calls.append, x)
        jax.experimental.io_callback(calls.append, None, x, ordered=True)
        return x + 1

    ruled = jax.custom_jvp(noisy)
    ruled.defjvp(lambda xs, ts: (noisy(*xs), ts[0]))

    def fn(x):
        x = jax.jit(noisy)(ruled(x))
        x = lax.cond(x > 0, noisy, noisy, x)
        x = lax.while_loop(lambda x: noisy(x) < 9, noisy, x)
        return lax.scan(lambda x, _: (ruled(x), x), x, None, 20)[0]

    debugger = toolkit.debug(fn, jnp.float32(0))
    jax.effects_barrier()
    count, _ = len(calls), capsys.readouterr()
    debugger.add_tensor_filter("any", lambda tensor, value: False)
    for line in "lt -f has_inf_or_nan", "lt -f any":
        assert debugger.command(line).blocks == []
    for tensor in debugger.command("lt").data:
        debugger.command(f"ni {tensor.name} -d")
    jax.effects_barrier()
    assert debugger.replay.results() == [28]
    assert len(calls) == count > 0
    assert capsys.readouterr().out == ""


def test_what_depends_on_a_callback_is_unavailable_and_the_rest_is_not():
    def ask(x):
        return jax.pure_callback(pytest.fail, jax.ShapeDtypeStruct((), np.float32), x)

    def fn(x):
        def body(carry, _):
            clean, spoiled = name(carry[0] + 1, "clean"), name(carry[1] + 1, "spoiled")
            return (clean, ask(spoiled)), None

        a, b = lax.scan(body, (x, x), None, 30)[0]
        return name(a * 2, "a"), name(lax.while_loop(lambda b: b < 1, lambda b: b, b), "b")

    debugger = replayed(fn, np.float32(0))
    assert debugger.value("a") == 60
    assert_array_equal(debugger.value("clean"), np.arange(1, 31))
    assert debugger.value("spoiled", 0) == 1
    for args in ("b",), ("spoiled", 1), ("spoiled",):
        with pytest.raises(UnavailableError, match="never run a second time"):
            debugger.value(*args)
    assert "could not be tested" in str(debugger.command("lt -f has_inf_or_nan"))


def test_a_stored_callback_result_is_used():
    calls = []

    def ask(x):
        calls.append(x)
        return np.float32(7)

    def fn(x):
        answer = jax.pure_callback(ask, jax.ShapeDtypeStruct((), np.float32), x)
        return name(answer + 1, "after") * 2

    assert toolkit.debug(fn, jnp.float32(0)).value("after") == 8
    assert len(calls) == 1


def test_error_if_passes_its_value_through():
    def fn(x):
        def body(x, _):
            return name(eqx.error_if(x, x < 1, "too small") - 1, "less"), None

        return lax.scan(body, x, None, 3)[0]

    debugger = replayed(fn, np.float32(1))
    assert_array_equal(debugger.value("less"), [0, -1, -2])
    assert debugger.replay.results() == [-2]


def test_refs_are_replayed_in_order():
    def fn(x):
        ref = jax.new_ref(x)
        first = name(ref[...], "first")
        ref[0] = 10.0

        def body(_, row):
            ref[...] += row
            return None, name(ref[0], "during")

        lax.scan(body, None, x)
        lax.cond(x[0] > 0, lambda: jax.ref.addupdate(ref, 1, 100.0), lambda: None)

        def grow():
            ref[2] += 1.0
            return ()

        lax.while_loop(lambda _: ref[2] < 12, lambda _: grow(), ())
        return first, name(ref[...], "last")

    debugger = replayed(fn, X)
    assert_array_equal(debugger.value("last"), [16, 108, 12])
    assert_array_equal(debugger.value("during"), [11, 13, 16])
    assert_array_equal(debugger.value("first"), X)
    assert debugger.command("lt -f has_inf_or_nan").data == []


def test_the_users_ref_is_never_written():
    def fn(ref):
        ref[...] += 1
        return name(ref[...] * 2, "twice") + 1

    ref = jax.new_ref(jnp.zeros(2))
    debugger = toolkit.debug(fn, ref)
    assert_array_equal(debugger.value("twice"), [2, 2])
    assert_array_equal(ref[...], [1, 1])


def test_a_missing_input_spoils_only_what_reads_it():
    def fn(x, y):
        return name(x + 1, "a"), name(y + 1, "b")

    graph = toolkit.trace(fn, X, X)
    gone = Missing("it left the history budget.")
    debugger = toolkit.debug(dataclasses.replace(graph, arguments=(X, gone)))
    assert_array_equal(debugger.value("a"), X + 1)
    with pytest.raises(UnavailableError, match="b:0 is unavailable: it left the history"):
        debugger.value("b")


def test_a_replay_that_departs_says_so():
    def fn(x):
        return name(x + 1, "y")

    close = replayed(fn, X, results=(jnp.asarray(X + 1.000001),))
    assert "reproduce" not in str(close.command("pt y"))
    for line in "pt y", "lt -f has_inf_or_nan":
        far = replayed(fn, X, results=(jnp.array([2, 3, jnp.nan]),))
        assert "does not reproduce" in str(far.command(line))
    with pytest.warns(RuntimeWarning, match="1 of its 3 elements differ"):
        far.value("y")


def test_debug_nans_does_not_stop_a_replay():
    debugger = replayed(lambda x: name(jnp.log(-x), "bad"), X)
    with jax.debug_nans(True):
        assert np.isnan(debugger.value("bad")).all()


def test_cancelling_leaves_the_debugger_usable():
    def cancel(what, done, total):
        if done:
            raise _progress.Cancelled

    debugger = replayed(deep_loss, X)
    with pytest.raises(_progress.Cancelled), _progress.watching(cancel):
        debugger.replay.results()
    assert_allclose(debugger.replay.results()[0], deep_loss(X), rtol=1e-5)


def test_close_frees_every_tensor():
    x = jnp.arange(4.0)
    debugger = toolkit.debug(lambda x: name(jnp.sin(x), "y") + 1, x)
    alive = [weakref.ref(x), weakref.ref(debugger.value("y"))]
    debugger.command("lt -f has_inf_or_nan")
    debugger.close()
    del x
    assert [ref() for ref in alive] == [None, None]
    with pytest.raises(UnavailableError, match="closed"):
        debugger.value("y")


def test_a_run_in_64_bits_is_replayed_in_64_bits():
    with enable_x64(True):
        debugger = toolkit.debug(counter(3), jnp.float64(1e-12))
    assert_array_equal(debugger.value("seen"), np.array([1e-12, 1e-12, 1 + 1e-12]), strict=True)


def test_donation_before_or_after_loses_nothing():
    step = jax.jit(lambda x: name(x + 1, "y") * 2, donate_argnums=0)
    debugger = toolkit.debug(step, jnp.zeros(2))
    step(debugger.value("y"))
    assert_array_equal(debugger.value("y"), [1, 1])


def test_listing_a_long_loop_computes_only_the_rows_shown():
    def body(x, _):
        return lax.cond(x >= 0, lambda: name(x + 1, "next"), lambda: x), None

    debugger = replayed(lambda x: lax.scan(body, x, None, 100_000)[0], np.int32(0))
    listing = debugger.command("pt next")
    assert [link.text for link in listing.links()] == list(map(str, range(200)))
    assert debugger.replay.memory.computed < 1000
