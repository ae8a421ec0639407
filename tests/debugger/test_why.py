"""What a diagnosis says, and the ways to ask for one."""

import anywidget
import equinox as eqx
import ipywidgets
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

import toolkit
from tests.analysis.blame.programs import CASES, floats
from toolkit.errors import NoHistoryError, UsageError


def source_of(found):
    return found.debugger.sources.line(found.file, found.line).strip()


def distance(d2):
    root = jnp.sqrt(d2)
    return root.sum()


def test_it_reads_as_a_colleague_would():
    found = toolkit.why(jax.grad(distance), floats([1, 4, 0]))
    assert found.reason == "`sqrt` has an infinite derivative at 0, and `d2[2]` is 0."
    assert (found.index, found.step, found.shard, found.sure) == ((2,), None, None, True)
    assert found.path[0] == found.tensor
    for part in "backward pass", "root = jnp.sqrt(d2)", "epsilon", "test_why.py":
        assert part in str(found)


def test_an_input_is_named_with_its_element():
    fn, args = CASES["nan_padding_in_input"].build()
    found = toolkit.why(fn, *args)
    assert (found.tensor, found.index) == ("data/response:0", (1,))
    assert toolkit.why(lambda x, rate: x * rate, jnp.ones(2), rate=np.nan).tensor == "rate:0"


def test_a_stray_index_is_named():
    found = toolkit.why(lambda table, ids: jnp.take(table, ids), floats([1, 2]), jnp.array([0, 7]))
    assert "`ids[1]` is 7" in found.reason


def test_a_mask_given_as_an_argument_is_blamed_where_it_turns():
    def attend(scores, bias):
        return jax.nn.softmax(scores + bias)

    found = toolkit.why(attend, jnp.ones((2, 2)), floats([[0, -np.inf], [-np.inf, -np.inf]]))
    assert (found.phase, found.index) == ("forward", (1, 0))
    assert "on purpose, in `bias`" in str(found)


def test_a_harmless_infinity_among_the_results_is_passed_over():
    def step(x):
        best = jnp.full(3, jnp.inf)
        return best, jnp.exp(x)

    assert source_of(toolkit.why(step, floats([1, 2, 100]))) == "return best, jnp.exp(x)"


def test_an_operation_with_no_rule_is_less_sure():
    def pooled(a):
        return lax.reduce_window(jnp.log(a), 1.0, lax.mul, (2,), (1,), "VALID")

    found = toolkit.why(pooled, floats([1, -1]))
    assert (found.sure, found.index) == (False, (1,))
    assert "less sure" in str(found)


def test_the_function_runs_once_and_a_callback_can_be_blamed():
    calls = []

    def host(x):
        calls.append(1)
        return np.float32([1, np.nan])

    def model(x):
        y = jax.pure_callback(host, x, x)
        return y.sum()

    found = toolkit.why(model, floats([1, 2]))
    assert (found.tensor, len(calls)) == ("y:0", 1)
    found = toolkit.why(jax.jit(model), floats([1, 2]))
    assert (found.sure, len(calls)) == (False, 2)
    assert "callback" in found.reason
    found = toolkit.why(jax.jit(lambda x: model(jnp.log(x))), floats([1, -2]))
    assert (found.tensor, found.sure) == ("log:0", False)


def test_a_loop_with_effects_is_opened_and_they_are_not_repeated():
    seen = []

    def step(x, t):
        jax.debug.callback(seen.append, t)
        return x + jnp.log(2.5 - t), None

    found = toolkit.why(lambda x: lax.scan(step, x, jnp.arange(5.0))[0], 1.0)
    jax.effects_barrier()
    assert (found.iteration, len(seen)) == (3, 5)


def test_a_result_that_went_through_the_host():
    assert toolkit.why(lambda x: {"loss": float(distance(x))}, floats([1, -4])).tensor == "root:0"


def test_a_value_that_went_through_a_ref():
    def total(x):
        logs = jnp.log(x)
        ref = jax.new_ref(jnp.zeros(2))
        ref[...] = logs
        ref[0] += 1
        return ref[...].sum()

    assert toolkit.why(jax.jit(total), floats([1, -4])).tensor == "logs:0"


def test_a_fault_of_the_compiled_program_alone_is_narrowed_down():
    @jax.jit
    def gap(a, b, c):
        excess = a * b - c  # One fused multiply-add keeps what the product alone rounds away.
        root = jnp.sqrt(excess)
        return jnp.tanh(root).sum() * 2

    a = np.linspace(1.1, 1.9, 64, dtype=np.float32)
    assert np.isnan(gap(a, a, a * a))
    found = toolkit.why(gap, a, a, a * a)
    assert (source_of(found), found.sure) == ("root = jnp.sqrt(excess)", False)
    assert "compiled" in found.reason


def test_a_long_scan_is_diagnosed_from_a_few_of_its_trips():
    def simulate(x):
        def step(x, t):
            return x + 0 * jnp.log(7000 - t), x.sum()

        return lax.scan(step, x, jnp.arange(10_000.0))

    found = toolkit.why(simulate, jnp.ones(4096))
    assert found.iteration == 7000
    assert found.debugger.replay.memory.computed < 300
    assert found.debugger.replay.memory.used < 100 * 4096 * 4


@pytest.mark.parametrize("wrap", [lambda fn: fn, eqx.filter_jit])
def test_error_if_opens_on_the_offending_values(wrap):
    def scale(x):
        variance = x - 2
        return jnp.sqrt(eqx.error_if(variance, variance < 0, "negative"))

    found = toolkit.why(wrap(scale), floats([3, 1, 4]))
    assert "`variance[1]` is -1" in found.reason
    assert found.debugger.value("variance")[1] == -1


def test_error_if_in_a_loop_leads_to_the_nan_behind_it():
    def step(x, t):
        y = jnp.log(x - t)
        return x, eqx.error_if(y, ~jnp.isfinite(y), "bad")

    found = toolkit.why(lambda x: lax.scan(step, x, jnp.arange(5.0)), jnp.float32(2.5))
    assert (source_of(found), found.iteration) == ("y = jnp.log(x - t)", 3)


@pytest.mark.parametrize("how", ["raises", "returns", "throws"])
def test_checkify_opens_on_the_offending_values(how):
    def model(x):
        mass = x - 2
        checkify.check(jnp.all(mass > 0), "no mass")
        return mass

    checked = jax.jit(checkify.checkify(model))
    fn = {"raises": model, "returns": checked, "throws": lambda x: checked(x)[0].throw()}[how]
    assert "mass[1]` is -1" in toolkit.why(fn, floats([3, 1, 4])).reason
    assert toolkit.why(fn, floats([3, 3, 4])) is None


def test_any_other_error_is_the_users_to_see():
    with pytest.raises(ZeroDivisionError):
        toolkit.why(lambda x: (jnp.log(x), 1 / 0), floats([-1]))


def test_debug_nans_does_not_get_in_the_way():
    with jax.debug_nans(True):
        assert toolkit.why(distance, np.float32([1, -4])).tensor == "root:0"


def test_bad_arguments():
    assert toolkit.why(jnp.ones(2)) is None
    with pytest.raises(NoHistoryError):
        toolkit.why(floats([np.nan]))
    with pytest.raises(UsageError, match=r"why\(\(a, b\)\)"):
        toolkit.why(jnp.ones(2), jnp.ones(2))


def test_the_command_starts_from_the_results_or_from_any_tensor():
    def model(x):
        logs = jnp.log(x)
        roots = lax.map(lambda v: jnp.sqrt(v - 2), logs)
        return jnp.nansum(roots)

    debugger = toolkit.debug(model, floats([9, -1, 2]))
    assert debugger.why() is None
    assert "no NaN" in str(debugger.command("why"))
    assert "no NaN" in str(debugger.command("why logs[0]"))
    assert debugger.command("why roots").data.tensor == "logs:0"
    assert debugger.command("why roots[2]").data.iteration == 2
    assert debugger.command("why sqrt -n 1").data.tensor == "logs:0"
    for link in debugger.command("why roots[2]").links():
        debugger.command(link.command)


def test_a_saved_run_is_diagnosed_alike(tmp_path):
    for name in (
        "gradient_through_scan",
        "convolution_reads_one_of_two",
        "gather_label_out_of_range",
    ):
        fn, args = CASES[name].build()
        debugger = toolkit.debug(fn, *args)
        debugger.save(tmp_path / name)
        expected = str(debugger.why()).replace("  # <- origin", "")  # A file keeps no comments.
        assert str(toolkit.load(tmp_path / name).why()) == expected


def test_a_notebook_gets_escaped_html_and_a_button():
    found = toolkit.why(lambda x: toolkit.name(jnp.log(x), "<b>"), floats([-1]))
    bundle, _ = found._repr_mimebundle_()
    assert bundle["text/plain"] == str(found)
    assert "&lt;b&gt;" in bundle["text/html"] and "<b>" not in bundle["text/html"]
    model = "IPY_MODEL_" + bundle["application/vnd.jupyter.widget-view+json"]["model_id"]
    widget = ipywidgets.widget_serialization["from_json"](model, None)
    assert isinstance(widget, anywidget.AnyWidget)


def mesh():
    return jax.sharding.Mesh(np.array(jax.devices()).reshape(4, 2), ("data", "model"))


def sharded(values):
    return jax.device_put(floats(values), jax.NamedSharding(mesh(), jax.P("data")))


def test_the_shard_is_named():
    found = toolkit.why(jax.jit(distance), sharded([1, 1, 1, 1, 1, -1, 1, 1]))
    assert (found.index, found.shard) == ((5,), (2, 4, jax.devices()[4]))
    assert "shard 2 of 4, on cpu:4" in str(found)


@pytest.mark.parametrize(
    "exchange",
    [
        lambda x: x,
        lambda x: lax.psum(x, "data"),
        lambda x: lax.ppermute(x, "data", [(i, (i + 1) % 4) for i in range(4)]),
        lambda x: lax.all_gather(x, "data").sum(0),
        lambda x: lax.fori_loop(0, 2, lambda _, v: v + lax.pmean(v, "data"), x),
    ],
)
def test_the_shard_is_found_inside_shard_map(exchange):
    def local(x):
        logs = jnp.log(x)
        return exchange(jnp.concatenate([logs[1:], logs[:1]]))

    mapped = jax.shard_map(local, mesh=mesh(), in_specs=jax.P("data"), out_specs=jax.P("data"))
    found = toolkit.why(jax.jit(mapped), sharded([1, 1, 1, 1, 1, -1, 1, 1]))
    assert (source_of(found), found.index) == ("logs = jnp.log(x)", (1,))
    assert found.shard == (4, 8, jax.devices()[4])
    found = toolkit.why(jax.jit(mapped), sharded([1, 1, 1, 1, 1, np.nan, 1, 1]))
    assert (found.phase, found.index, found.shard.number) == ("input", (5,), 2)


def test_a_root_that_a_rule_differentiates_again_is_explained_as_a_root():
    def root(x):
        return jnp.sqrt(x)

    solve = jax.custom_vjp(lambda x: x**0.5)  # As a checkpointed solver's adjoint does.
    solve.defvjp(lambda x: (x**0.5, x), lambda x, g: jax.vjp(root, x)[1](g))
    found = toolkit.why(jax.jit(jax.grad(solve)), jnp.float32(0))
    assert found.reason.startswith("`sqrt` has an infinite derivative at 0")
    assert "jnp.where(ok" in found.repair


def run_loop(step, state, batches):
    losses = []
    with toolkit.lazy():
        for batch in batches:
            state, loss = jax.jit(step)(state, batch)
            losses.append(loss)
            toolkit.barrier()
    return losses


def test_the_step_is_that_of_the_element_which_the_loss_reads(tmp_path):
    def step(w, batch):
        w = w + jnp.log(batch)
        return w, w[1]

    batches = [np.float32([-1 if i == 3 else 1, -1 if i == 17 else 1]) for i in range(30)]
    loss = run_loop(step, jnp.zeros(2), batches)[-1]
    toolkit.debug(loss).save(tmp_path / "loop.run")
    for found in toolkit.why(loss), toolkit.load(tmp_path / "loop.run").why():
        assert (found.step, found.index) == (17, (1,))


def test_a_nan_written_over_the_nan_that_filled_a_buffer():
    def step(buffer, batch):
        buffer = buffer.at[batch[0]].set(jnp.log(batch[1]))
        return buffer, jnp.where(jnp.arange(50) <= batch[0], buffer, 0).sum()

    batches = [(np.int32(i), np.float32(-1 if i == 17 else 2)) for i in range(30)]
    found = toolkit.why(run_loop(step, jnp.full(50, jnp.nan), batches)[-1])
    assert found.step == 17 and "logarithm" in found.reason


@pytest.mark.parametrize(("steps", "bad"), [(30, 17), (400, 112)])
def test_a_list_of_losses_gives_the_first_bad_step(steps, bad):
    def step(w, batch):
        return w + jnp.log(batch), (w + jnp.log(batch)).sum()

    batches = [np.float32([1, -1 if i == bad else 2]) for i in range(steps)]
    found = toolkit.why(run_loop(step, jnp.zeros(2), batches))
    assert (found.step, found.phase) == (bad, "forward")


def test_a_guarded_fault_has_one_phase_with_and_without_lazy_mode():
    def sinc(x):
        return jnp.where(x == 0, 1, jnp.sin(x) / x).sum()

    with toolkit.lazy():
        slope = jax.grad(sinc)(floats([0, 1]))
    assert (
        toolkit.why(slope).phase == toolkit.why(jax.grad(sinc), floats([0, 1])).phase == "backward"
    )


def test_a_function_compiled_ahead_of_time_gets_no_invented_cause():
    compiled = jax.jit(jnp.log).lower(floats([1, 1])).compile()
    found = toolkit.why(compiled, floats([1, -1]))
    assert not found.sure and "ahead of time" in found.reason
