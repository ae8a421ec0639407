"""Any tensor, at any depth, has the value that plain JAX gives it."""

import dataclasses
import logging
import weakref

import equinox as eqx
import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.experimental import pallas as pl
from numpy.testing import assert_allclose, assert_array_equal

import toolkit
from toolkit import _progress, name
from toolkit._compat.meshes import enable_x64
from toolkit.debugger._diff import _moved
from toolkit.errors import UnavailableError
from toolkit.graph import Loop, Missing
from toolkit.replay import Recording
from toolkit.replay._position import renumber

X = np.array([1.0, 2.0, 3.0], np.float32)


def replayed(fn, *args, results=None):
    """A debugger on a graph and its inputs alone: `fn` does not run, and nothing is stored."""
    graph = dataclasses.replace(toolkit.trace(fn, *args), arguments=tuple(jax.tree.leaves(args)))
    unknown = (Missing("it never ran."),) * len(graph.outputs)
    return toolkit.Debugger(Recording(graph, results or unknown))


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
    for tensor in debugger.command("lt -a").data:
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


def spy_on(record):
    """An identity that passes for pure, and that notes each value that it runs on."""
    spy = jax.extend.core.Primitive("spy")
    spy.def_abstract_eval(lambda x: x)
    spy.def_impl(jax.jit(spy.bind))

    def lowered(x):
        return jax.pure_callback(lambda x: record(x.tolist()) or x, x, x)

    jax.interpreters.mlir.register_lowering(spy, jax.interpreters.mlir.lower_fun(lowered, False))
    return spy.bind


def varied(x):
    for fn in [jnp.sin, jnp.cos, jnp.tanh, jnp.exp, jnp.sqrt, jnp.log1p, jnp.arctan, jnp.sinh] * 5:
        x = fn(x)
    return x


def test_compiling_ahead_runs_nothing_and_compiles_nothing_twice(caplog):
    seen = []
    spy = spy_on(seen.append)

    def fn(x):
        solved = lax.custom_linear_solve(lambda v: v, varied(x), lambda _, b: spy(b))
        return jnp.linalg.norm(spy(solved) * 3)

    x = np.ones(13, np.float32)  # No other test has compiled for this shape.
    with caplog.at_level(logging.DEBUG, "jax._src.dispatch"):
        replayed(fn, x).replay.results()
    assert_allclose(seen, [varied(x)] * 2, rtol=1e-6)
    compiles = [r for r in caplog.records if "Finished XLA compilation" in r.getMessage()]
    for op in "sinh", "mul", "replay":
        (compiled,) = (r for r in compiles if f"jit({op})" in r.getMessage())
        assert compiled.threadName != "MainThread"


def test_nothing_runs_in_place_of_a_callbacks_result():
    seen = []
    spy = spy_on(seen.append)

    def body(carry, _):
        asked = jax.pure_callback(pytest.fail, carry[1], carry[1])
        looped = lax.while_loop(lambda x: x < 1, lambda x: 2 * x, asked)  # It never ends on 0.
        picked = lax.cond(asked > 0, spy, spy, carry[0])
        return (name(carry[0] + 1, "count"), spy(asked) + looped + picked), None

    debugger = replayed(lambda x: lax.scan(body, (x, x), None, 30)[0], np.float32(0))
    assert debugger.value(debugger.graph.outputs[0]) == 30
    assert_array_equal(debugger.value("count"), np.arange(1, 31))
    with pytest.raises(UnavailableError, match="never run a second time"):
        debugger.value(debugger.graph.outputs[1])
    assert seen == []


def through_ref(a, b):
    ref = jax.new_ref(a)
    lax.fori_loop(0, 2, lambda *_: jax.ref.addupdate(ref, ..., b), None)
    return ref[...]


def count_up(a, b):
    return lax.while_loop(lambda c: c[0] < 2 + a % 2, lambda c: (c[0] + 1, c[1] + 1), (0.0, b))[1]


# Each way to combine two numbers, with the positions of those that its result depends on.
COMBINATIONS = [
    (lambda a, b: a + b, (0, 1)),
    (lambda a, b: lax.cond(a > 2, lambda: b, lambda: b + 1), (0, 1)),
    (lambda a, b: lax.cond(a > 2, lambda: (a + 1, b), lambda: (a, b * 2))[0], (0,)),
    (lambda a, b: lax.scan(lambda c, x: (c + 1, c + x), a, jnp.stack([b, b]))[0], (0,)),
    (lambda a, b: lax.fori_loop(0, 2, lambda _, c: (c[1] + 1, c[0]), (a, b))[0], (0, 1)),
    (count_up, (0, 1)),
    (lambda a, b: jax.vmap(count_up)(jnp.stack([a, a + 1]), jnp.stack([b, b])).sum(), (0, 1)),
    (through_ref, (0, 1)),
    (lambda a, b: jax.pure_callback(np.negative, a, a), None),
]
SLOTS = st.integers(0, 3)


@settings(max_examples=25)
@given(st.lists(st.tuples(SLOTS, st.sampled_from(COMBINATIONS), SLOTS, SLOTS), max_size=4))
def test_exactly_what_needs_no_callback_is_replayed(assignments):
    assignments = [(0, COMBINATIONS[-1], 0, 0), *assignments]

    def body(state, _):
        for target, (combine, _), a, b in assignments:
            state[target] = combine(state[a], state[b]) % 7
        return state, None

    def fn(*state):
        return lax.scan(body, list(state), None, 4)[0]

    lost = [False] * 4
    for target, (_, reads), *operands in assignments * 4:
        lost[target] = reads is None or any(lost[operands[i]] for i in reads)
    args = np.arange(4, dtype=np.float32)
    debugger = replayed(fn, *args)
    for tensor, expected, is_lost in zip(debugger.graph.outputs, fn(*args), lost):
        (value,) = debugger.replay.fetch([tensor])
        assert "never run a second time" in value.reason if is_lost else value == expected


def test_why_steers_no_inner_loop_with_a_value_of_its_own():
    def body(x, _):  # On NaN the inner loop ends at once, and on a positive number never.
        return lax.while_loop(lambda x: x > 0, lambda x: x + 1, x), None

    found = toolkit.why(lambda x: lax.scan(body, jnp.log(x), None, 8)[0], jnp.float32(-1))
    assert "logarithm of a negative" in found.reason


def test_why_jumps_through_a_long_loop_that_also_carries_a_callbacks_result():
    def body(carry, _):
        level, asked = carry[0] - 1, jax.pure_callback(np.negative, carry[1], carry[1])
        return (level + 0 * jnp.sqrt(level), asked), None

    debugger = toolkit.debug(lambda x: lax.scan(body, (x, x), None, 900)[0][0], jnp.float32(100))
    assert debugger.why().iteration == 100
    assert debugger.replay.memory.computed < 100


def layered(x):
    def body(x, _):
        inner = jnp.cos(x)
        return inner, None

    ramp = jnp.arange(3.0)
    hidden = jnp.sin(ramp + x)
    return (lax.scan(body, hidden, None, 3)[0] * 2).sum()


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit])
@pytest.mark.parametrize("committed", [False, True])
def test_a_run_is_replayed_on_its_own_device(wrap, committed):
    device = jax.devices()[1]
    with jax.default_device(jax.devices()[0 if committed else 1]):
        x = jax.device_put(X, device) if committed else jnp.asarray(X)
        debugger = toolkit.debug(wrap(layered), x)
        traced = toolkit.debug(toolkit.trace(layered, x), x)
    with jax.default_device(jax.devices()[2]):
        for run in debugger, traced:
            values = run.value("hidden"), run.value("inner"), run.gradient("hidden")
            assert {value.device for value in values} == {device}
        ramp = debugger.value("ramp")
    assert ramp.device == jax.devices()[int(debugger.graph.node("ramp").device.partition(":")[2])]


def test_diff_moves_all_of_a_run_to_the_other_device():
    debugger = toolkit.debug(layered, jnp.asarray(X))
    moved = _moved(debugger, jax.devices()[3])
    assert moved.value("ramp").device == moved.value("inner").device == jax.devices()[3]


@pytest.mark.parametrize("level", ["disallow", "disallow_explicit"])
def test_a_transfer_guard_stops_no_question(level, tmp_path):
    @jax.jit
    def step(x, key):
        scaled = x * np.float32([1, 2, -3]) + 0 * jax.random.normal(key)
        return layered(jnp.log(scaled)), jax.grad(layered)(x)

    def steps():
        while True:
            yield step(*args)

    def answers():
        debugger = toolkit.debug(step, *args)
        lines = "lt -f has_inf_or_nan", "pt scan/inner -s", "pt scaled[1]", "pf key", "ni x -d"
        lines += "ev jnp.sum(`scaled`)", "ri -c", "why", "why scan/inner", "grad scaled --of scaled"
        found = [str(debugger.command(line)) for line in lines]
        found.append(len(debugger.command("lp -n scaled").data))
        found.append(str(toolkit.diff(debugger, toolkit.debug(step, other, args[1]))))
        found.append(toolkit.diff(debugger, device="cpu:1"))
        found.append(debugger.gradient("x", of="scaled").tolist())
        found.append(str(toolkit.why(step, *args)))
        found.append(str(toolkit.debug(steps).command("run -f has_inf_or_nan")))
        for fn in step, lambda *args: step(*args):
            with pytest.raises(toolkit.Alarm) as caught:
                toolkit.watch(fn)(*args)
            found.append(caught.value.why().reason)
        debugger.save(tmp_path / "step.run")
        return [*found, toolkit.load(tmp_path / "step.run").value("scaled").tolist()]

    args, other = (jnp.asarray(X), jax.random.key(0)), jnp.asarray(2 * X)
    with jax.transfer_guard(level):
        guarded = answers()
    assert guarded == answers()


def test_the_users_own_step_stays_under_their_transfer_guard():
    def steps():
        yield jnp.sin(X)

    with jax.transfer_guard("disallow"), pytest.raises(toolkit.ToolkitError, match="Disallowed"):
        toolkit.debug(steps).command("run")


def doubling_kernel(x, interpret, prints=False):
    def kernel(x, out):
        if prints:
            jax.debug.print("in the kernel")
        out[...] = x[...] * 2 + pl.program_id(0)

    shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return pl.pallas_call(kernel, shape, grid=(1,), interpret=interpret)(x)


def test_a_pure_pallas_kernel_is_replayed():
    @jax.jit
    def step(x):
        def body(x, _):
            return name(doubling_kernel(x, True), "doubled"), None

        return jnp.log(lax.scan(body, x, None, 2)[0] - 5).sum()

    debugger = toolkit.debug(step, X)
    assert_array_equal(debugger.value("doubled"), [2 * X, 4 * X])
    assert "logarithm of a negative" in debugger.why().reason


def test_a_pallas_kernel_that_prints_is_not():
    with pytest.raises(UnavailableError, match="never run a second time"):
        replayed(lambda x: name(doubling_kernel(x, True, prints=True), "y"), X).value("y")


def test_no_other_platforms_branch_is_compiled():
    kernel = jax.custom_jvp(lambda x: doubling_kernel(x, False))  # A CPU cannot compile it.
    kernel.defjvps(lambda tangent, *_: 2 * tangent)

    def body(x, _):
        return lax.platform_dependent(x, tpu=kernel, default=lambda x: name(x + x, "twice")), None

    def fn(x):
        return lax.scan(body, x, None, 2)[0].sum()

    assert toolkit.trace(fn, X)(X) == 24
    debugger = toolkit.debug(jax.jit(fn), jnp.asarray(X))
    assert_array_equal(debugger.value("twice"), [2 * X, 4 * X])
    assert_array_equal(debugger.gradient("twice"), [[2] * 3, [1] * 3])
    assert "reproduces all 1 result" in str(debugger.command("ri -c"))


def test_the_check_counts_only_what_was_recomputed():
    def ask(x):
        return jax.pure_callback(np.sin, x, x)

    def check(fn):
        return str(toolkit.debug(fn, jnp.asarray(X)).command("ri -c"))

    unrun = str(replayed(jnp.sin, X).command("ri -c"))
    for text in unrun, check(jax.jit(ask)), check(ask), check(lambda x: x):
        assert "Nothing was checked" in text and "reproduces" not in text
    text = check(jax.jit(lambda x: (ask(x), x + 1)))
    assert "reproduces 1 of 2 results" in text and "Not compared (1)" in text


def test_a_graph_on_new_inputs_does_not_show_the_old_result_of_its_callback():
    with toolkit.lazy():
        x = jnp.asarray(np.float32([1]))
        negated = jax.pure_callback(np.negative, x, x)
        total = negated + x * 3
    graph = toolkit.graph_of(total)
    for runnable in graph, graph.subgraph(["x"], ["total"]):
        debugger = toolkit.debug(runnable, jnp.float32([5]))
        assert debugger.value("total").tolist() == [10]
        with pytest.raises(UnavailableError, match="never run a second time"):
            debugger.value("negated")
    assert toolkit.debug(graph).value("negated").tolist() == [-1]
