"""One Transformer with one set of weights, written for each library, and its layers' outputs."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

LAYERS, WIDTH, HIDDEN, CLASSES = 3, 4, 6, 5
X = jnp.asarray(np.random.default_rng(0).normal(size=(7, WIDTH)), jnp.float32)
SIZES = {f"attn/{name}": (WIDTH, WIDTH) for name in ("q", "k", "v", "out")}
SIZES |= {"up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}
SIZES = {f"blocks/{i}/{path}": size for i in range(LAYERS) for path, size in SIZES.items()}
SIZES["head"] = WIDTH, CLASSES


@functools.cache
def weights(path):
    random = np.random.default_rng(list(SIZES).index(path))
    size = SIZES[path]
    return [random.normal(size=shape).astype("float32") / 2 for shape in (size, size[1:])]


@functools.cache
def outputs():
    """What each layer returns, by NumPy."""
    found = {}

    def dense(path, x):
        found[path] = x @ weights(path)[0] + weights(path)[1]
        return found[path]

    x = np.asarray(X)
    for block in (f"blocks/{i}" for i in range(LAYERS)):
        q, k, v = (dense(f"{block}/attn/{name}", x) for name in "qkv")
        scores = np.exp(q / 2 @ k.T)
        found[f"{block}/attn/softmax"] = probs = scores / scores.sum(-1, keepdims=True)
        found[f"{block}/attn"] = dense(f"{block}/attn/out", probs @ v)
        x = x + found[f"{block}/attn"]
        found[block] = x = x + dense(f"{block}/down", np.tanh(dense(f"{block}/up", x)))
    dense("head", x)
    return found


def attend(self, x):
    q = self.q(x) / 2  # The variable has the layer's name, and another value.
    probs = jax.nn.softmax(q @ self.k(x).T)
    return self.out(probs @ self.v(x))


def classes(base, linear):
    """The model for a library whose modules are built in `__init__`."""

    class Attention(base):
        def __init__(self, path):
            super().__init__()
            self.q, self.k, self.v, self.out = (linear(f"{path}/{n}") for n in (*"qkv", "out"))

        def __call__(self, x):
            return attend(self, x)

    class Block(base):
        def __init__(self, path):
            super().__init__()
            self.attn = Attention(f"{path}/attn")
            self.up, self.down = linear(f"{path}/up"), linear(f"{path}/down")

        def __call__(self, x):
            x = x + self.attn(x)
            return x + self.down(jnp.tanh(self.up(x)))

    class Transformer(base):
        def __init__(self, sequence=list):
            super().__init__()
            self.blocks = sequence([Block(f"blocks/{i}") for i in range(LAYERS)])
            self.head = linear("head")

        def __call__(self, x):
            for block in self.blocks:
                x = block(x)
            return self.head(x)

    return Transformer


# Each of these gives a function of the weights and the input, and the weights.


def in_plain_classes():
    class Linear:
        def __init__(self, path):
            self.kernel, self.bias = map(jnp.asarray, weights(path))

        def __call__(self, x):
            return x @ self.kernel + self.bias

    model = classes(object, Linear)()
    return lambda gain, x: model(x * gain), jnp.ones(())


def in_nnx():
    from flax import nnx

    def linear(path):
        layer = nnx.Linear(*SIZES[path], rngs=nnx.Rngs(0))
        layer.kernel[...], layer.bias[...] = map(jnp.asarray, weights(path))
        return layer

    graphdef, state = nnx.split(classes(nnx.Module, linear)(getattr(nnx, "List", list)))
    return lambda state, x: nnx.merge(graphdef, state)(x), state


def in_haiku():
    import haiku as hk

    def linear(path):
        kernel, bias = (hk.initializers.Constant(x) for x in weights(path))
        return hk.Linear(SIZES[path][1], w_init=kernel, b_init=bias)

    model = hk.without_apply_rng(hk.transform(lambda x: classes(hk.Module, linear)()(x)))
    return model.apply, model.init(jax.random.key(0), X)


def in_keras():
    import keras

    def linear(path):
        layer = keras.layers.Dense(SIZES[path][1])
        layer.build((None, SIZES[path][0]))
        layer.set_weights(weights(path))
        return layer

    class Attention(keras.Layer):
        def __init__(self, path):
            super().__init__()
            self.q, self.k, self.v, self.out = (linear(f"{path}/{n}") for n in (*"qkv", "out"))
            self.built = True

        def call(self, x):
            return attend(self, x)

    class Block(keras.Layer):
        def __init__(self, path):
            super().__init__()
            self.attn = Attention(f"{path}/attn")
            self.up, self.down = linear(f"{path}/up"), linear(f"{path}/down")
            self.built = True

        def call(self, x):
            x = x + self.attn(x)
            return x + self.down(jnp.tanh(self.up(x)))

    class Transformer(keras.Model):
        def __init__(self):
            super().__init__()
            self.blocks, self.head = [Block(f"blocks/{i}") for i in range(LAYERS)], linear("head")
            self.built = True

        def call(self, x):
            for block in self.blocks:
                x = block(x)
            return self.head(x)

    model = Transformer()
    state = [variable.value for variable in model.trainable_variables]
    return lambda state, x: model.stateless_call(state, [], x)[0], state


class LinenAttention(nn.Module):
    def setup(self):
        self.q, self.k, self.v, self.out = (nn.Dense(WIDTH) for _ in range(4))

    def __call__(self, x):
        return attend(self, x)


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = x + LinenAttention(name="attn")(x)
        return x + nn.Dense(WIDTH, name="down")(jnp.tanh(nn.Dense(HIDDEN, name="up")(x)))


class LinenTransformer(nn.Module):
    def setup(self):
        self.blocks, self.head = [LinenBlock() for _ in range(LAYERS)], nn.Dense(CLASSES)

    def __call__(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def in_linen():
    params = {}
    for path in SIZES:
        *outer, last = path.replace("blocks/", "blocks_").split("/")
        layer = dict(zip(("kernel", "bias"), map(jnp.asarray, weights(path))))
        functools.reduce(lambda tree, key: tree.setdefault(key, {}), outer, params)[last] = layer
    return lambda params, x: LinenTransformer().apply({"params": params}, x), params


def eqx_linear(path):
    layer, (kernel, bias) = eqx.nn.Linear(*SIZES[path], key=jax.random.key(0)), weights(path)
    return eqx.tree_at(lambda m: (m.weight, m.bias), layer, (jnp.array(kernel.T), jnp.array(bias)))


class Attention(eqx.Module):
    q: eqx.nn.Linear
    k: eqx.nn.Linear
    v: eqx.nn.Linear
    out: eqx.nn.Linear

    def __call__(self, x):
        q = jax.vmap(self.q)(x) / 2
        probs = jax.nn.softmax(q @ jax.vmap(self.k)(x).T)
        return eqx.filter_vmap(self.out)(probs @ jax.vmap(self.v)(x))


class Block(eqx.Module):
    attn: Attention
    up: eqx.nn.Linear
    down: eqx.nn.Linear

    def __call__(self, x):
        x = x + self.attn(x)
        return x + jax.vmap(self.down)(jnp.tanh(jax.vmap(self.up)(x)))


class Transformer(eqx.Module):
    blocks: list
    head: eqx.nn.Linear

    def __call__(self, x):
        for i in range(len(self.blocks)):
            x = self.blocks[i](x)
        return jax.vmap(self.head)(x)


def in_equinox():
    def block(path):
        attn = Attention(*(eqx_linear(f"{path}/attn/{name}") for name in (*"qkv", "out")))
        return Block(attn, eqx_linear(f"{path}/up"), eqx_linear(f"{path}/down"))

    model = Transformer([block(f"blocks/{i}") for i in range(LAYERS)], eqx_linear("head"))
    return lambda model, x: model(x), model
