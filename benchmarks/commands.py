"""Every command and click of the debugger, the first time and again.

`python -m benchmarks.commands [--cpu] [tiny] [scan] [gpt] [nuts] [tiny-run] [transformer-run]`

Each action gets a debugger that has no values yet. Programs that earlier rows compiled are kept,
as in a session. "Silent" is the longest time in which the action reported no progress, and so the
longest that Cancel may wait. With `--cpu` all are seconds of CPU, for a machine that is busy.
"""

import functools
import itertools
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output

import toolkit
from toolkit import _progress

from . import edits, series

STEPS = 200

Action = tuple[str, Callable[[], Any]]


class Case(NamedTuple):
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    name: str  # Of a tensor in the middle.


def tiny() -> Case:
    optimizer = optax.adam(1e-2)

    def loss(params, x):
        hidden = jnp.tanh(x @ params["first"])
        return jnp.mean((hidden @ params["second"]) ** 2)

    @jax.jit
    def step(params, moments, x):
        value, grads = jax.value_and_grad(loss)(params, x)
        updates, moments = optimizer.update(grads, moments)
        return optax.apply_updates(params, updates), moments, value

    rng = np.random.default_rng(0)
    first, second, x = jax.device_put(list(rng.standard_normal((3, 8, 8), np.float32)))
    params = {"first": first, "second": second}
    return Case(step, (params, optimizer.init(params), x), "hidden")


def scan() -> Case:
    """The run has no gradient for `h`, and a rule makes each iteration be worked out by itself."""
    damped = jax.custom_vjp(lambda x: jnp.tanh(x))
    damped.defvjp(lambda x: (jnp.tanh(x), None), lambda _, g: (0.5 * g,))

    def loss(w, xs):
        def cell(state, x):
            h = jnp.sin(x)
            return 0.9 * damped(state @ w + h), None

        return jnp.sum(jax.lax.scan(cell, xs[0], xs)[0] ** 2)

    return Case(jax.jit(jax.value_and_grad(loss)), (jnp.eye(8), jnp.ones((3000, 8)) / 9), "h")


def gpt() -> Case:
    tokens = jnp.asarray(np.random.default_rng(1).integers(edits.WORDS, size=32))
    return Case(jax.jit(edits.loss), (edits.weights()[0], tokens), "block_3/mixed")


def nuts() -> Case:
    import numpyro
    from numpyro import distributions, infer

    def schools(sigma, y):
        mean = numpyro.sample("mean", distributions.Normal(0, 5))
        spread = numpyro.sample("spread", distributions.HalfCauchy(5))
        scale = jnp.sqrt(spread**2 + sigma**2)
        numpyro.sample("y", distributions.Normal(mean, scale), obs=y)

    def fit(key, sigma, y):
        mcmc = infer.MCMC(infer.NUTS(schools), num_warmup=20, num_samples=20, progress_bar=False)
        mcmc.run(key, sigma, y)
        return mcmc.get_samples()["mean"].mean()

    return Case(fit, (jax.random.key(0), jnp.linspace(9, 18, 8), jnp.linspace(-3, 28, 8)), "scale")


def transformer() -> Case:
    params = series.MODEL.init(jax.random.key(0), series.BATCHES[0])
    args = params, series.OPTIMIZER.init(params), series.BATCHES[0]
    return Case(series.train_step, args, "logits")


@functools.cache
def shell() -> InteractiveShell:
    found = InteractiveShell.instance()
    found.extension_manager.load_extension("toolkit")
    return found


def magic(word: str, line: str) -> None:
    with capture_output():
        shell().display_formatter.format(shell().run_line_magic(word, line))


def deepest(debugger: toolkit.Debugger, name: str) -> str:
    """Of the tensors that a variable held, the one inside the most loops."""
    listed = debugger.command(f"lt -a -n '(.*/)?{name}(_\\d+)?$'").data
    return max(listed, key=lambda tensor: len(tensor.node.enclosing())).name


def actions(debugger: toolkit.Debugger, case: Case, folder: str) -> Iterator[Action]:
    name, graph = deepest(debugger, case.name), debugger.graph
    start, end = graph.inputs[-1].name, graph.outputs[-1].name
    file = os.path.basename(graph.node(name).frame.file)
    lines = (
        f"help; ri; lt; lt -a; ni X; li -r X; lo -r X; path {start} {end}; ls; ps {file}; graph; "
        f"graph X; pt X; pt X -s; pf {start}; ev `X`.sum(); lt -f has_inf_or_nan; why; ri -c; "
        "grad X; grad; stats; set X 0; check; lp"
    )
    for line in lines.split("; "):
        yield line, functools.partial(debugger.command, line.replace("X", name))
    yield ".value", lambda: debugger.value(name)
    yield ".gradient", lambda: debugger.gradient(name)
    yield ".edit.value", lambda: debugger.edit(name, lambda x: 2 * x).value(end)
    yield ".profile", lambda: str(debugger.profile().report(xla=False))
    yield ".save", lambda: debugger.save(f"{folder}/run")
    yield "load", lambda: toolkit.load(f"{folder}/run")
    yield "diff", lambda: toolkit.diff(debugger, debugger.edit(name, lambda x: 2 * x))
    backend = debugger.widget().backend
    clicks: dict[str, dict[str, Any]] = {
        "open": {},
        "rows": {},
        "draw": {},
        "node": {"name": name},
        "value": {"name": name},
        "numbers": {},
        "health": {"numbers": list(range(min(30, len(debugger.command("lt").data))))},
        "scan": {},
        "search": {"text": case.name},
        "complete": {"line": f"pt {name[:2]}"},
        "export": {"format": "svg"},
    }
    for kind, args in clicks.items():
        yield f"click: {kind}", functools.partial(backend.handlers()[kind].answer, **args)
    shell().user_ns.update(fn=case.fn, args=case.args)
    for word in "graph", "why", "dbg":
        yield f"%{word}", functools.partial(magic, word, "fn(*args)")
    yield "%dbg lt", functools.partial(magic, "dbg", "lt")


def measure(work: Callable[[], Any], clock: Callable[[], float]) -> tuple[float, float]:
    """The time that it takes, and the longest time between two reports."""
    times = [clock()]
    with _progress.watching(lambda *_: times.append(clock())):
        result = work()
        if isinstance(result, jax.Array):
            result.block_until_ready()
        elif hasattr(result, "blocks"):
            str(result)
    times.append(clock())
    return times[-1] - times[0], max(b - a for a, b in itertools.pairwise(times))


def row(what: str, work: Callable[[], Any], clock: Callable[[], float]) -> None:
    try:
        (first, silent), (later, _) = measure(work, clock), measure(work, clock)
    except toolkit.errors.ToolkitError as error:
        print(f"{what:<28.28} refused: {error!s:.70}", flush=True)
    else:
        print(f"{what:<28.28}{first:8.2f} s{later:8.2f} s{silent:8.2f} s", flush=True)


def one_call(case: Case, folder: str) -> Iterator[Action]:
    yield "The call, in plain JAX", lambda: jax.block_until_ready(case.fn(*case.args))
    opened = []
    yield "debug", lambda: opened.append(toolkit.debug(case.fn, *case.args))
    debugger = opened.pop()
    opened.clear()
    for action in actions(debugger, case, folder):
        debugger.release()
        yield action


def whole_run(case: Case, folder: str) -> Iterator[Action]:
    """What is asked of a training loop, whose step takes and gives weights and moments."""

    def losses() -> Iterator[jax.Array]:
        params, moments, x = case.args
        for _ in range(STEPS):
            params, moments, loss = case.fn(params, moments, x)
            yield loss

    yield f"{STEPS} steps, in plain JAX", lambda: [*losses()][-1]
    stepping = toolkit.debug(losses())
    for line in "run", "run -t 20", "run -t 20 -n", "run -t 20 -f has_inf_or_nan":
        yield line, functools.partial(stepping.command, line)
    with toolkit.lazy():
        *_, loss = losses()
    shell().user_ns["loss"] = loss
    for line in "history loss", "dbg loss", "why loss", "check loss":
        yield f"%{line}", functools.partial(magic, *line.split(" ", 1))
    debugger = toolkit.debug(loss)
    lines = f"step {STEPS // 3}; step +1; step -1; plot loss; plot X; plot gradients/params"
    for line in lines.split("; "):
        yield line, functools.partial(debugger.command, line.replace("X", case.name))
    for options in "", f"--tensors {case.name} --every 10":
        line = f"{folder} {options} --of loss"
        yield f"%summaries --of {options}", functools.partial(magic, "summaries", line)


TABLES = {make.__name__: (make, one_call) for make in (tiny, scan, gpt, nuts)}
TABLES |= {"tiny-run": (tiny, whole_run), "transformer-run": (transformer, whole_run)}

if __name__ == "__main__":
    clock = time.process_time if "--cpu" in sys.argv else time.perf_counter
    usual = [name for name in TABLES if name != "nuts"]  # That needs NumPyro.
    for chosen in [word for word in sys.argv[1:] if word != "--cpu"] or usual:
        make, table = TABLES[chosen]
        print(f"\n{chosen:28}{'First':>10}{'Again':>10}{'Silent':>10}")
        with tempfile.TemporaryDirectory() as scratch:
            for action in table(make(), scratch):
                row(*action, clock)
