"""`diff` against another program's arrays, across shapes, and from a `scan` to unrolled layers."""

import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.graph.edit_programs import normal
from toolkit import debug, diff
from toolkit.errors import ArgumentTypeError, UsageError
from toolkit.graph import set_fields

X, WS, HEAD = normal(0, 6, 8), normal(1, 3, 8, 8), normal(2, 8, 5)


def layer(h, w, slope):
    mixed = h @ w
    bent = jnp.tanh(mixed * slope)
    stream = h + bent
    return stream


def unrolled(ws, x, slopes=(1.0, 1.0, 1.0)):
    h = x * 2
    for i in range(3):
        with jax.named_scope(f"blocks_{i}"):
            h = layer(h, ws[i], slopes[i])
    logits = h @ HEAD
    return logits


def scanned(ws, x, slopes=(1.0, 1.0, 1.0)):
    h = x * 2
    h = lax.scan(lambda h, row: (layer(h, *row), None), h, (ws, jnp.array(slopes)))[0]
    logits = h @ HEAD
    return logits


def reference(key=lambda i, word: f"blocks.{i}.{word}", wrong=lambda i, bent: bent):
    """The same model in NumPy's float64. `wrong` is what its port does not do."""
    h, found = np.float64(X) * 2, {}
    for i, w in enumerate(np.float64(WS)):
        found[key(i, "mixed")] = mixed = h @ w
        found[key(i, "bent")] = bent = wrong(i, np.tanh(mixed))
        found[key(i, "stream")] = h = h + bent
    return found | {key("", "logits").replace("blocks..", ""): h @ np.float64(HEAD)}


KEYS = {
    "paths": lambda i, word: f"blocks.{i}.{word}",
    "other words": lambda i, word: f"model.{word[::-1]}.{i}",
}
FAULTS = {
    "slight": lambda bent: bent + 1e-3 * bent**3,
    "scale": lambda bent: bent / 8,
    "gross": lambda bent: np.roll(bent, 7),
}


@pytest.mark.parametrize("keys", KEYS)
@pytest.mark.parametrize("model", [unrolled, scanned])
def test_the_first_wrong_layer_is_found(model, keys):
    run, key = debug(lambda ws, x: model(ws, x), WS, X), KEYS[keys]
    assert diff(run, reference(key)) is None
    for kind, fault in FAULTS.items():
        found = diff(run, reference(key, lambda i, x, fault=fault: fault(x) if i == 1 else x))
        assert found.other == key(1, "bent") and found.tensor.endswith("bent:0")
        assert found.iteration == 1 if model is scanned else "blocks_1" in found.tensor
        is_guess = keys == "other words" and kind != "slight"
        assert ("only its likeliest partner" in str(found)) == is_guess
        assert "bent = jnp.tanh" in str(found) and key(1, "mixed") in found.pairs.values()


def test_layers_that_are_counted_from_one_or_stacked():
    run = debug(scanned, WS, X)
    assert diff(run, reference(lambda i, word: f"{word}_{i + 1}" if i != "" else word)) is None
    arrays = reference(wrong=lambda i, x: x * 2 if i == 1 else x)
    stacked = {
        w: np.stack([arrays[f"blocks.{i}.{w}"] for i in range(3)]) for w in ("mixed", "bent")
    }
    found = diff(run, stacked)
    assert (found.other, found.iteration, found.index) == ("bent", 1, (0, 0))


def test_arrays_that_the_run_never_computes_are_passed_over():
    arrays = reference(KEYS["other words"])
    extra = {"gate": np.sin(np.float64(X)), "mask": np.ones((6, 6), bool)}
    run = debug(unrolled, WS, X)
    assert diff(run, extra | arrays | {"probabilities": np.full((6, 5), 0.2)}) is None
    wrong = reference(KEYS["other words"], lambda i, x: x * 1.01 if i == 2 else x)
    found = diff(run, extra | wrong)
    assert found.tensor == "blocks_2/bent:0" and found.only_in_b == ("gate", "mask")


def test_it_says_when_little_or_nothing_was_compared():
    run = debug(unrolled, WS, X)
    with pytest.raises(UsageError, match=r"No array could be paired.*f64\[7,7\]"):
        diff(run, {"scores": np.ones((7, 7))})
    with pytest.warns(UserWarning, match="agree as far as first"):
        assert diff(run, {"first": X * 2, "last": np.ones((7, 7))}) is None


@pytest.mark.parametrize("keys", [("0", "1", "2"), ("embed", "attn", "head")])
def test_a_key_that_only_happens_to_name_a_tensor(keys):
    def port(params, x):
        weights = params.values() if isinstance(params, dict) else params
        first, second = weights
        embedded = x @ first
        attn = jnp.tanh(embedded)
        merged = attn @ second
        return jnp.sin(merged)

    x, ws = np.float64(WS[2]), np.float64(WS)
    merged = np.tanh(x @ ws[0]) @ ws[1]
    arrays = dict(zip(keys, (x @ ws[0], merged, np.sin(merged))))
    for params in [WS[0], WS[1]], {"embed": WS[0], "head": WS[1]}:
        assert diff(debug(port, params, WS[2]), arrays) is None
        wrong = diff(debug(port, params, WS[2]), arrays | {keys[2]: np.sin(merged) * 1.001})
        assert wrong.other == keys[2]


def test_a_layer_of_another_shape_is_found_without_its_name():
    def port(x):
        doubled = x * 2
        steps = jnp.diff(doubled, axis=0)
        total = jnp.tanh(steps).sum(0)
        return total

    steps = np.diff(np.float64(X) * 2, axis=0, prepend=0)
    found = diff(debug(port, X), {"a": X * 2, "b": steps, "c": np.tanh(steps).sum(0)})
    assert (found.tensor, found.other, found.error) == ("steps:0", "b", np.inf)
    assert "only its likeliest partner" in str(found)


def test_a_residual_is_not_taken_for_a_layer():
    def loss(x):
        normed = jax.nn.standardize(x)
        mixed = normed @ WS[0]
        return jnp.sin(mixed).sum()

    normed = jax.nn.standardize(X)
    found = diff(debug(jax.jit(jax.grad(loss)), X), {"a": normed, "b": normed @ WS[0].T})
    assert found.tensor.endswith("mixed:0")


def test_layouts_and_shapes():
    def pooled(image):
        doubled = image * 2
        means = doubled.mean((1, 2))
        return means

    image = np.asarray(normal(0, 2, 4, 5, 3))
    run, means = debug(pooled, jnp.asarray(image)), image.mean((1, 2)) * 2
    assert (
        diff(run, {"doubled": (np.moveaxis(image, 3, 1) * 2, None), "means": means[None]}) is None
    )
    found = diff(run, {"doubled": image * 2, "means": means[..., None]})
    assert (found.tensor, found.error) == ("means:0", np.inf)
    assert "In b, means is f32[2,3,1]" in str(found) and "shapes differ" in str(found)


def test_pytorchs_tensors(monkeypatch):
    """Torch is too large for CI, so this has the few methods that are used. The notebook has it."""

    class Tensor:
        def __init__(self, array, dtype="float32", requires_grad=True):
            self.array, self.dtype, self.requires_grad = array, f"torch.{dtype}", requires_grad
            self.cpu, self.is_floating_point = lambda: self, lambda: True
            self.detach = lambda: Tensor(array, dtype, False)
            self.float = lambda: Tensor(array, "float32", requires_grad)
            self.element_size = lambda: jnp.dtype(dtype).itemsize

        def numpy(self, force=False):
            assert not self.requires_grad and self.dtype == "torch.float32"
            return np.float32(self.array)

    torch = types.SimpleNamespace(Tensor=Tensor, get_float32_matmul_precision=lambda: "highest")
    run, logits = debug(unrolled, WS, X), reference()["logits"] * 1.001
    monkeypatch.setitem(sys.modules, "torch", torch)
    assert diff(run, {"logits": Tensor(logits)}).tensor == "logits:0"
    assert diff(run, {"logits": Tensor(logits, "bfloat16")}) is None
    torch.get_float32_matmul_precision = lambda: "high"
    assert diff(run, {"logits": Tensor(logits)}) is None


@pytest.mark.parametrize(
    ("arrays", "error"),
    [
        ({}, UsageError),
        ({"h": None}, ArgumentTypeError),
        ({"h": "text"}, ArgumentTypeError),
        ([X], ArgumentTypeError),
    ],
)
def test_bad_arrays(arrays, error):
    with pytest.raises(error):
        diff(debug(jnp.sin, X), arrays)


def test_the_tolerance_follows_the_precision_of_products():
    def project(x, noise, precision=None):
        before = x * noise[0]
        after = jnp.dot(before, HEAD, precision=precision) * noise[1]
        return after

    def run(before, after, precision=None, device=None):
        found = debug(lambda x: project(x, (before, after), precision), X)
        for node in found.graph.nodes if device else ():
            set_fields(node, device=device)
        return found

    exact, arrays = run(1.0, 1.0), {"before": np.asarray(X), "after": np.asarray(X @ HEAD)}
    with jax.default_matmul_precision("tensorfloat32"):
        coarse = run(1.0, 1.001)
    for other in exact, arrays:
        assert diff(run(1.0, 1.001), other).tensor == "after:0"
        assert diff(coarse, other) is None and diff(run(1.0, 1.001, device="gpu:0"), other) is None
        assert diff(run(1.0, 1.001, "highest", "gpu:0"), other).tensor == "after:0"
        assert diff(run(1.001, 1.0, device="gpu:0"), other).tensor == "before:0"
        assert diff(run(1.0, 1.1, device="gpu:0"), other).tolerance == pytest.approx(0.0098, 0.01)
    assert diff(exact, coarse) is None


def test_a_change_of_shape_is_the_first_difference():
    def squared_error(prediction, y, column):
        error = (prediction[:, 0] if column else prediction) - y
        loss = jnp.mean(error**2)
        return loss

    good, bad = (debug(squared_error, X[:, :1], X[:, 1], column) for column in (True, False))
    found = diff(good, bad, tolerance=np.inf)
    assert found.tensor == "error:0" and "In b, error:0 is f32[6,6]" in str(found)


def test_a_forward_tensor_is_preferred_to_derivative_code():
    def loss(x, slope, factor):
        @jax.custom_jvp
        def bend(x):
            return jnp.sin(x)

        bend.defjvp(lambda xs, ts: (bend(xs[0]), ts[0] * (jnp.cos(xs[0]) * slope)))
        scaled = bend(x) * factor
        return scaled.sum()

    def step(slope, factor):
        return debug(jax.jit(lambda x: x - jax.value_and_grad(loss)(x, slope, factor)[1]), X)

    assert diff(step(1.0, 2.0), step(3.0, 2.5)).tensor.endswith("scaled:0")
    assert diff(step(1.0, 2.0), step(3.0, 2.0)).tensor.startswith("gradients/")


def test_unrolled_layers_are_paired_with_scanned_ones():
    def run(model, slopes, weights=WS):
        return debug(lambda ws, x: model(ws, x, slopes), weights, X)

    good = (1.0, 1.0, 1.0)
    assert diff(run(unrolled, good, list(WS)), run(scanned, good)) is None
    a, b = run(unrolled, good, list(WS)), run(scanned, (1.0, 1.0, 1.1))
    for found in diff(a, b), diff(b, a):
        assert found.iteration == 2 and "mixed * slope" in str(found)
        assert any(name.startswith("blocks_2/") for name in (found.tensor, found.other))
        assert not any("bent" in name for name in (*found.only_in_a, *found.only_in_b))
