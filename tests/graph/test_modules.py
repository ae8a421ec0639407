"""A module is found by its attribute path, and gives what it returned."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import toolkit
from toolkit.errors import UnknownNameError

from . import models
from .models import X

KEY = jax.random.key(0)
LIBRARIES = [
    models.in_linen,
    models.in_equinox,
    models.in_plain_classes,
    pytest.param(models.in_nnx, marks=pytest.mark.nnx),
    pytest.param(models.in_haiku, marks=pytest.mark.libraries),
    pytest.param(models.in_keras, marks=pytest.mark.libraries),
]


def close(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected)):
        assert a.shape == b.shape
        np.testing.assert_allclose(a, b, rtol=2e-3, atol=2e-4)


def forward(apply, weights):
    return toolkit.debug(apply, weights, X)


def in_a_jitted_step(apply, weights):
    step = jax.jit(jax.value_and_grad(lambda weights, x: apply(weights, x).var()))
    with toolkit.lazy():
        loss, _ = step(weights, X)
    return toolkit.debug(loss)


def under_lazy_grad(apply, weights):
    return toolkit.debug(jax.value_and_grad(lambda weights, x: apply(weights, x).var()), weights, X)


@pytest.mark.parametrize("run", [forward, in_a_jitted_step, under_lazy_grad])
@pytest.mark.parametrize("library", LIBRARIES)
def test_each_layer_of_a_transformer_gives_its_output(library, run):
    debugger = run(*library())
    for path, expected in models.outputs().items():
        close(debugger.value(path), expected)


def test_names_follow_the_weights_and_classes_still_find_them():
    graph = toolkit.trace(*models.in_equinox(), X)
    for tensor in graph.inputs[:-1]:
        layer = tensor.node.name.removeprefix("model/").rpartition("/")[0]
        assert all(f"/{layer}/" in reader for reader in graph.consumers_of(tensor.name))
    for name in "Block_2/Attention/Linear_1", "blocks/2/Attention/k", "model/blocks/2/attn/k":
        assert graph.tensor(name) is graph.tensor("Transformer/blocks/2/attn/k")
    assert graph.node("Block_1/Attention/probs").name == "Transformer/blocks/1/attn/probs"
    assert list(graph.find("blocks/2/attn/k/").named()) == [
        *("model/blocks/2/attn/k/weight", "model/blocks/2/attn/k/bias")
    ]
    assert len(graph.find("model").tensors) == len(graph.inputs) - 1
    with pytest.raises(UnknownNameError, match="any of 3"):
        graph.tensor("attn")
    with pytest.raises(UnknownNameError, match=r"Did you mean Transformer/blocks/2/attn\b"):
        graph.tensor("blocks/2/atn")


def test_lt_lists_the_layers_and_pt_the_leaves_of_a_tree():
    debugger = toolkit.debug(*models.in_equinox(), X)
    listed = debugger.command("lt")
    links = {link.text: link.runs for link in listed.links()}
    for path in models.outputs():
        name = f"Transformer/{path.replace('softmax', 'probs')}:0"
        close(debugger.command(" ".join(links[name])).data, models.outputs()[path])
    assert "dot_general" not in str(listed) and links["lt -a"] == ("lt", "-a")
    assert debugger.command(" ".join(links["model"])).data == list(debugger.graph.inputs[:-1])


@pytest.mark.parametrize("library", LIBRARIES)
def test_layers_are_edited_and_collected_by_their_paths(library):
    apply, weights = library()
    run = toolkit.intervene(apply, {"blocks/2/attn/v": 0.0}, collect=r"blocks/\d/attn/out")
    collected = jax.jit(run)(weights, X)[1]
    first, last = (
        next(x for n, x in collected.items() if n.endswith(f"{i}/attn/out")) for i in "02"
    )
    close(first, models.outputs()["blocks/0/attn"])
    close(last, np.broadcast_to(models.weights("blocks/2/attn/out")[1], X.shape))


def linear(seed, bias=True):
    return eqx.nn.Linear(4, 4, use_bias=bias, key=jax.random.key(seed))


class Stage(eqx.Module):
    layers: list

    def __call__(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


class Mixed(eqx.Module):
    stages: list
    heads: dict
    pairs: list
    experts: list
    hidden: eqx.nn.Linear

    def __call__(self, x):
        for stage in self.stages:
            x = stage(x)
        for first, second in reversed(self.pairs):
            x = second(first(x))
        x = sum([expert(x) for expert in self.experts])
        x = getattr(self, "hid" + "den"[:3])(x)
        for name in "b", "a":
            x = self.heads[name](x)
        return self.experts[-1](x)


def test_each_way_of_reaching_a_module():
    silent, tanh = eqx.nn.Identity(), eqx.nn.Lambda(jnp.tanh)
    stages = [Stage([linear(0), silent, linear(1)]), Stage([tanh, linear(2), tanh, linear(3)])]
    heads, pairs = {"a": linear(4), "b": linear(5)}, [(linear(6), linear(7)), (linear(8), tanh)]
    model = Mixed(stages, heads, pairs, [linear(9), linear(10)], linear(11))
    debugger = toolkit.debug(lambda model, x: model(x), model, x := X[0])
    expected = {}
    for i, stage in enumerate(stages):
        for j, layer in enumerate(stage.layers):
            expected[f"stages/{i}/layers/{j}"] = x = layer(x)
        expected[f"stages/{i}"] = x
    expected["pairs/1/0"] = x = pairs[1][0](x)
    expected["pairs/0/1"] = x = pairs[0][1](pairs[0][0](tanh(x)))
    expected |= {f"experts/{i}": expert(x) for i, expert in enumerate(model.experts)}
    expected["hidden"] = x = model.hidden(expected["experts/0"] + expected["experts/1"])
    expected["heads/a"] = x = heads["a"](heads["b"](x))
    expected["experts/1_1"] = model.experts[1](x)
    del expected["stages/0/layers/1"]  # It computes nothing.
    for path, value in expected.items():
        close(debugger.value(path), value)


def test_a_layer_with_no_weights_is_not_given_an_index_that_may_be_wrong():
    model = Stage([linear(0), eqx.nn.Identity(), eqx.nn.Lambda(jnp.tanh)])
    assert list(toolkit.trace(model, X[0]).scopes) == ["layers/0", "Lambda"]


def test_two_variables_with_modules_of_one_class():
    def f(encoder, decoder, x):
        return decoder(encoder(x))

    graph = toolkit.trace(f, linear(0), linear(1), X[0])
    assert [node.name for node in graph.nodes if node.op == "dot_general"] == [
        *("encoder/dot_general", "decoder/dot_general")
    ]
    assert graph.tensor("decoder") is graph.tensor("Linear_1") is graph.outputs[0]


def test_weights_that_the_same_graph_made():
    with toolkit.lazy():
        model = Stage([linear(0), eqx.nn.Identity(), linear(1)])
        y = model(X[0])
    close(toolkit.debug(y).value("layers/2"), np.asarray(y))


def test_vmap_is_part_of_the_module_that_it_is_around():
    class Net(eqx.Module):
        project: eqx.nn.Linear
        attn: eqx.nn.MultiheadAttention

        def __call__(self, x):
            h = jax.vmap(self.project)(x)
            return self.attn(h, h, h)

    model = Net(linear(0, bias=False), eqx.nn.MultiheadAttention(2, 4, key=KEY))
    batch = jnp.stack([X, -X])
    debugger = toolkit.debug(lambda model, x: jax.vmap(model)(x), model, batch)
    h = batch @ model.project.weight.T
    close(debugger.value("project"), h)
    close(debugger.value("attn/key_proj"), h @ model.attn.key_proj.weight.T)
    close(debugger.value("attn"), jax.vmap(model)(batch))


class Cell:
    def __call__(self, x):
        y = jnp.tanh(x)
        probs = jnp.exp(x)
        out = y * probs
        self.mean = out.mean()  # It is made last, and is read later.
        return out, {"probs": probs, "given": x}

    def forward(self, x, both=False):
        y = jnp.sin(x)
        if both:
            return y, y * 2
        return y


class Observer:
    def __call__(self, x):
        self.peak = x.max()
        return x


class Holder:
    def __init__(self):
        self.cell, self.other, self.observer = Cell(), Cell(), Observer()

    def __call__(self, x):
        out, _ = self.cell(x)
        h = self.other.forward(self.observer(out))
        return h + self.cell.mean + self.observer.peak


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_module_gives_what_it_returned_and_not_what_it_kept(wrap):
    debugger = toolkit.debug(wrap(lambda x: Holder()(x)), X)
    out = jnp.tanh(X) * jnp.exp(X)
    close(debugger.value("cell"), (out, {"probs": jnp.exp(X), "given": None}))
    close(debugger.value("cell:0"), out)
    close(debugger.value("other"), jnp.sin(out))
    with pytest.raises(UnknownNameError, match=r"tree of 2 arrays.*cell/0"):
        debugger.graph.tensor("cell")
    with pytest.raises(UnknownNameError, match="What Holder/observer returned cannot be told"):
        debugger.value("observer")


def test_jitted_functions_and_named_scopes_give_their_results():
    @jax.jit
    def layer(x):
        return jnp.tanh(x) * 2

    def f(x):
        with jax.named_scope("encoder"):
            h = jnp.sin(layer(x)) + 1
        return layer(h)

    debugger = toolkit.debug(f, X)
    close(debugger.value("encoder/layer"), layer(X))
    close(debugger.value("encoder"), jnp.sin(layer(X)) + 1)
    close(debugger.value("layer"), f(X))


class Stateful(nn.Module):
    @nn.compact
    def __call__(self, x):
        shared = nn.Dense(4, name="shared")
        h = nn.BatchNorm(use_running_average=False, name="norm")(shared(shared(x)))
        return nn.Dropout(0.5, deterministic=True)(h)


def test_a_linen_module_with_state_and_one_that_runs_twice():
    def f(variables, x):
        y, updates = Stateful().apply(variables, x, mutable=["batch_stats"])
        return y.sum(), updates

    variables = Stateful().init(KEY, X)
    debugger = toolkit.debug(jax.jit(f), variables, X)
    dense = variables["params"]["shared"]
    once = X @ dense["kernel"] + dense["bias"]
    y, updates = Stateful().apply(variables, X, mutable=["batch_stats"])
    close(debugger.value("shared"), once)
    close(debugger.value("shared_1"), once @ dense["kernel"] + dense["bias"])
    close([debugger.value(name) for name in ("norm", "Stateful", "y")], [y] * 3)
    close(debugger.value("updates"), updates)


@pytest.mark.parametrize("checkpoint", [lambda f: f, jax.checkpoint])
def test_scanned_layers_under_grad(checkpoint):
    class Stack(eqx.Module):
        blocks: models.Block

        def __call__(self, x):
            return jax.lax.scan(checkpoint(lambda x, block: (block(x), None)), x, self.blocks)[0]

    model = Stack(jax.tree.map(lambda *xs: jnp.stack(xs), *models.in_equinox()[1].blocks))
    debugger = toolkit.debug(jax.jit(jax.value_and_grad(lambda m, x: m(x).var())), model, X)
    for path in "attn", "attn/q", "up":
        close(debugger.value(f"blocks/{path}", iteration=1), models.outputs()[f"blocks/1/{path}"])
    assert toolkit.trace(model, X).tensor("blocks/attn").node.parent.op == "scan"


@pytest.mark.nnx
def test_an_nnx_training_step_with_state():
    from flax import nnx

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.attn = nnx.MultiHeadAttention(2, 4, decode=False, rngs=rngs)
            self.mlp = nnx.Sequential(
                nnx.Linear(4, 6, rngs=rngs),
                nnx.gelu,
                nnx.BatchNorm(6, rngs=rngs),
                nnx.Dropout(0.0, rngs=rngs),
                nnx.Linear(6, 3, rngs=rngs),
            )

        def __call__(self, x):
            return self.mlp(self.attn(x))

    @nnx.jit
    def step(model, optimizer, x):
        loss, grads = nnx.value_and_grad(lambda model: model(x).var())(model)
        optimizer.update(model, grads)
        return loss

    model, twin = Net(nnx.Rngs(0)), Net(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param)
    with toolkit.lazy():
        loss = step(model, optimizer, X)
    debugger, layers = toolkit.debug(loss), twin.mlp.layers
    close(debugger.value("attn/query"), twin.attn.query(X))
    close(debugger.value("attn"), h := twin.attn(X))
    close(debugger.value("mlp/gelu"), h := nnx.gelu(layers[0](h)))
    close(debugger.value("mlp/layers/2"), h := layers[2](h))
    close([debugger.value("mlp/layers/4"), debugger.value("mlp")], [layers[4](h)] * 2)
    grads = nnx.grad(lambda model: model(X).var())(twin)
    close(debugger.value("grads/mlp/layers/4/kernel"), grads.mlp.layers[4].kernel[...])
    close(debugger.value("model/attn/query/kernel"), twin.attn.query.kernel[...])
    assert len(debugger.graph.find("grads").leaves) == len(jax.tree.leaves(grads))
    whole = toolkit.debug(step, model, optimizer, X)
    close(whole.value("new_params/attn/out/bias"), toolkit.materialize(model.attn.out.bias[...]))


@pytest.mark.nnx
def test_a_recurrent_layer_under_grad():
    from flax import nnx

    rnn = nnx.RNN(nnx.LSTMCell(4, 4, rngs=nnx.Rngs(0)))
    objective = nnx.value_and_grad(lambda model, x: model(x).var())
    debugger = toolkit.debug(nnx.jit(objective), rnn, X[None])
    with pytest.raises(UnknownNameError, match="cannot be told"):
        debugger.value("RNN")  # Its other `return` has the carry too, which nothing reads.
    close(debugger.value("cell:1", iteration=2), rnn(X[None])[:, 2])
    assert "RNN_1" not in debugger.graph.scopes


@pytest.mark.libraries
def test_a_haiku_module_is_found_by_the_path_of_its_weights():
    import haiku as hk

    net = hk.without_apply_rng(hk.transform(lambda x: hk.nets.MLP([3, 2])(x)))
    params = net.init(KEY, X)
    first = params["mlp/~/linear_0"]

    def f(params):
        grads = jax.grad(lambda p: net.apply(p, X).var())(params)
        return grads

    debugger = toolkit.debug(f, params)
    close(debugger.value("mlp/~/linear_0"), X @ first["w"] + first["b"])
    assert debugger.graph.find("grads").name == "grads"
    assert debugger.graph.scopes["mlp/linear_0"].module is not None


def test_a_variable_is_outside_the_named_call_that_it_holds_the_result_of():
    @jax.named_scope("encoder")
    def encode(x):
        h = jnp.einsum("ij,kj->ik", x, x)
        return {"low": h - 1, "high": h + 1}

    def f(x):
        coded = encode(x)
        return coded["low"] * coded["high"]

    graph = toolkit.trace(f, X)
    assert graph.node("h").name == "encoder/h" and graph.find("coded").name == "coded"


def test_patterns_find_modules_by_class_and_leaves_by_variable(tmp_path):
    model = eqx.nn.MLP(4, 2, 3, 1, key=KEY)
    found = toolkit.debug(lambda model: model(X[0]), model).values(r"Linear_\d")
    close(found, {"MLP/Linear_1": model(X[0])})

    with toolkit.summaries(tmp_path, r"loss|Linear_\d|grads/layers/0/.*"):
        for _ in range(2):
            loss, grads = eqx.filter_value_and_grad(lambda model: model(X[0]).sum())(model)
            model = eqx.apply_updates(model, grads)
            assert jnp.isfinite(loss)
    written = b"".join(file.read_bytes() for file in tmp_path.rglob("*tfevents*"))
    assert all(tag in written for tag in (b"loss", b"MLP/Linear_1", b"grads/layers/0/bias"))


def test_modules_in_a_dict_are_told_apart_by_their_weights():
    class Heads(eqx.Module):
        heads: dict

        def __call__(self, x):
            return sum(head(x) for head in self.heads.values())

    model = Heads({name: models.eqx_linear(f"blocks/0/attn/{name}") for name in "qk"})
    close(toolkit.debug(lambda model: model(X[0]), model).value("heads/k"), model.heads["k"](X[0]))


def test_pythons_spelling_of_a_module_gets_its_path_as_a_suggestion():
    graph = toolkit.trace(*models.in_equinox(), X)
    with pytest.raises(UnknownNameError, match=r"Did you mean Transformer/blocks/1/attn[,?]"):
        graph.tensor("self.blocks[1].attn")
