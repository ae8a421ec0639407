"""Small programs that end in NaN or inf, each modelled on a kind of public bug report.

Each function builds `(fn, args)`. `# <- origin` marks the line to blame, and `@case` gives the
phase and the iteration. A phase of None means that nothing is wrong. The labels are
model-labelled.
"""

import dataclasses
import inspect
from collections.abc import Callable

import diffrax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.experimental.ode import odeint


@dataclasses.dataclass(frozen=True)
class Case:
    build: Callable
    phase: str | None
    iteration: int | None

    @property
    def line(self):
        lines, start = inspect.getsourcelines(self.build)
        return next((start + i for i, text in enumerate(lines) if "# <- origin" in text), None)


CASES = {}


def case(phase, iteration=None):
    def register(build):
        CASES[build.__name__] = Case(build, phase, iteration)
        return build

    return register


def normal(*shape):
    return jnp.asarray(np.random.default_rng(0).normal(size=shape), jnp.float32)


def floats(values, dtype=np.float32):
    return jnp.asarray(np.array(values, dtype))


# Masks


@case("forward")
def attention_fully_masked_row():
    def attend(x, is_token):
        scores = jnp.einsum("bqd,bkd->bqk", x, x) / 2.0
        allowed = jnp.tril(jnp.ones(scores.shape[1:], bool)) & is_token[:, None, :]
        scores = jnp.where(allowed, scores, -jnp.inf)
        weights = jax.nn.softmax(scores, axis=-1)  # <- origin
        return jnp.mean(weights @ x, axis=1)

    return attend, (normal(2, 3, 4), jnp.array([[1, 1, 1], [0, 1, 1]], bool))


@case("forward")
def masked_row_through_logsumexp():
    def normalise(scores, allowed):
        scores = jnp.where(allowed, scores, -jnp.inf)
        log_norm = jax.nn.logsumexp(scores, axis=-1, keepdims=True)
        return jnp.exp(scores - log_norm)  # <- origin

    return normalise, (normal(2, 3), jnp.array([[1, 0, 1], [0, 0, 0]], bool))


@case("forward")
def entropy_of_masked_policy():
    def entropy(logits, legal):
        logits = logits + jnp.log(legal)
        log_p = jax.nn.log_softmax(logits)
        terms = jnp.exp(log_p) * log_p  # <- origin
        return -terms.sum()

    return entropy, (normal(3), jnp.array([True, False, True]))


@case("forward")
def mask_applied_by_multiplying():
    def attend(scores, blocked):
        bias = blocked * -jnp.inf  # <- origin
        return jax.nn.softmax(scores + bias)

    return attend, (normal(3), floats([0, 0, 1]))


@case("forward")
def captured_additive_mask():
    mask = np.triu(np.full((3, 3), -np.inf, np.float32))

    def attend(scores):
        scores = scores + mask
        return jax.nn.softmax(scores)  # <- origin

    return attend, (normal(3, 3),)


@case("forward")
def overflow_beside_a_mask():
    def attend(q, k):
        scores = q @ k.T  # <- origin
        scores = jnp.where(jnp.tri(2, dtype=bool), scores, -jnp.inf)
        return jax.nn.softmax(scores)

    x = floats([[1, 2], [300, 300]], np.float16)
    return attend, (x, x)


@case("forward")
def label_is_masked_out():
    def loss(logits, legal, label):
        logits = jnp.where(legal, logits, -jnp.inf)  # <- origin
        return -jax.nn.log_softmax(logits)[label]

    return loss, (normal(3), jnp.array([True, False, True]), jnp.int32(1))


@case(None)
def harmless_causal_mask():
    def loss(mix, x):
        scores = jnp.where(jnp.tri(len(x), dtype=bool), x @ mix @ x.T, -jnp.inf)
        weights = jnp.exp(scores - jax.nn.logsumexp(scores, axis=-1, keepdims=True))
        return jnp.mean((weights @ x) ** 2)

    return jax.value_and_grad(loss), (jnp.eye(3), normal(3, 3))


@case(None)
def harmless_unselected_branch():
    def divergence(p, q):
        return jnp.sum(jnp.where(p > 0, p * (jnp.log(p) - jnp.log(q)), 0.0))

    return divergence, (floats([0.5, 0.5, 0]), floats([0.3, 0.3, 0.4]))


@case("forward")
def vmap_empty_sequence_mean():
    def sequence_loss(probs, is_token):
        kept = jnp.where(is_token > 0, -jnp.log(probs) * is_token, 0.0)
        return jnp.sum(kept) / jnp.sum(is_token)  # <- origin

    probs = floats([[0.5, 0.2, 0], [0, 0, 0]])
    return lambda *xs: jax.vmap(sequence_loss)(*xs).mean(), (probs, jnp.ceil(probs))


# Domains, overflow and indices


@case("forward")
def cond_branch_negative_power():
    def gamma(pixels):
        return 1.055 * pixels ** (1 / 2.2)  # <- origin

    def tone_map(raw):
        pixels = raw - 0.02
        return lax.cond(pixels.max() > 1, jnp.log, gamma, pixels).mean()

    return tone_map, (floats([0.5, 0.01, 0.7]),)


@case("forward")
def softmax_written_by_hand():
    def softmax(logits):
        weights = jnp.exp(logits)  # <- origin
        return weights / weights.sum()

    return softmax, (floats([1, 120, 3]),)


@case("forward")
def saturated_sigmoid_cross_entropy():
    def loss(logits, y):
        p = jax.nn.sigmoid(logits)
        positive = y * jnp.log(p)
        negative = (1 - y) * jnp.log(1 - p)  # <- origin
        return -jnp.mean(positive + negative)

    return jax.value_and_grad(loss), (floats([0.5, 40, -1]), floats([0, 1, 1]))


@case("forward")
def variance_by_cancellation():
    def deviation(x):
        variance = jnp.mean(x**2) - jnp.mean(x) ** 2 - 1e-3
        return x / jnp.sqrt(variance)  # <- origin

    return deviation, (floats([3, 3, 3]),)


@case("forward")
def cast_to_float16():
    def layer(x):
        half = (x * 1e5).astype(jnp.float16)  # <- origin
        return half - half.mean()

    return layer, (floats([0.1, 0.9, 0.2]),)


@case("forward")
def gather_label_out_of_range():
    def loss(logits, labels):
        each = optax.softmax_cross_entropy_with_integer_labels(logits, labels)  # <- origin
        return jnp.mean(each)

    return loss, (normal(3, 3), jnp.array([1, 3, 2]))


@case("forward")
def embedding_out_of_vocabulary():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            x = nn.Embed(3, 3)(tokens)  # <- origin
            return nn.LayerNorm(use_bias=False, use_scale=False)(x)

    return Model().apply, ({"params": {"Embed_0": {"embedding": normal(3, 3)}}}, jnp.array([0, 5]))


@case("forward")
def adam_epsilon_in_float16():
    def step(params, grads):
        scale = jnp.sqrt(grads**2) + 1e-8
        return params - 0.1 * grads / scale  # <- origin

    return step, (floats([1, 2], np.float16), floats([1, 0], np.float16))


@case("forward")
def median_passes_nan_on():
    def centre(x):
        logs = jnp.log(x)  # <- origin
        return jnp.median(logs)

    return centre, (floats([1, -2, 3]),)


@case("forward")
def empty_segment_max():
    def pool(x, segments):
        top = jax.ops.segment_max(x, segments, 3)
        return top - top.min()  # <- origin

    return pool, (normal(3), jnp.array([0, 0, 2]))


@case("forward")
def singular_solve():
    def fit(x, y):
        weights = jnp.linalg.solve(x.T @ x, x.T @ y)  # <- origin
        return x @ weights

    return fit, (floats([[1, 1], [2, 2], [3, 3]]), normal(3))


@case("forward")
def convolution_reads_one_of_two():
    def smooth(image):
        unused = jnp.log(image[:, :, :4] - 5)
        used = jnp.sqrt(image[:, :, 4:])  # <- origin
        joined = jnp.concatenate([unused, used], axis=2)
        blurred = lax.conv(joined, jnp.ones((1, 1, 2)), (1,), "VALID")
        return nn.max_pool(blurred[0].T, (2,))[5]

    return smooth, (floats([[[1, 1, 1, 1, 1, 1, -1, 1]]]),)


@case("input")
def nan_padding_in_input():
    def loss(slope, data):
        each = (data["response"] - slope * data["dose"]) ** 2
        return jnp.sum(jnp.where(data["observed"], each, 0.0))

    response = floats([0.9, np.nan, 4.2])
    data = {"dose": normal(3), "response": response, "observed": ~jnp.isnan(response)}
    return jax.value_and_grad(loss), (jnp.float32(1), data)


@case("input")
def inf_in_input():
    return lambda x: (x - x.mean()) / x.std(), (floats([1, np.inf, 2]),)


# Derivatives


@case("backward")
def where_sqrt_unselected_grad():
    def drag(velocity):
        speed_sq = jnp.sum(velocity * velocity, axis=-1)
        speed = jnp.sqrt(speed_sq)  # <- origin
        return jnp.mean(jnp.where(speed_sq > 1e-6, speed, 0.0))

    return jax.value_and_grad(drag), (floats([[0.5, -1], [0, 0], [2, 1]]),)


@case("backward")
def where_x_log_x_grad():
    def entropy(p):
        terms = p * jnp.log(p)  # <- origin
        return -jnp.where(p > 0, terms, 0.0).sum()

    return jax.value_and_grad(entropy), (floats([0.5, 0, 0.5]),)


@case("backward")
def norm_at_zero_grad():
    def energy(nodes):
        length = jnp.linalg.norm(nodes[1:] - nodes[:-1], axis=-1)  # <- origin
        return jnp.sum((length - 1) ** 2)

    return jax.value_and_grad(energy), (floats([[0, 0], [2, 1], [2, 1]]),)


@case("backward")
def custom_jvp_rule_log_zero():
    @jax.custom_jvp
    def plogp(p):
        return jnp.where(p > 0, p * jnp.log(p), 0.0)

    @plogp.defjvp
    def plogp_jvp(primals, tangents):
        slope = jnp.log(primals[0]) + 1.0  # <- origin
        return plogp(primals[0]), slope * tangents[0]

    return jax.value_and_grad(lambda p: -plogp(p).sum()), (floats([0.5, 0, 0.5]),)


@case("backward")
def custom_vjp_normalises_zero():
    @jax.custom_vjp
    def unit_gradient(x):
        return x

    def backward(_, g):
        return (g / jnp.abs(g).max(),)  # <- origin

    unit_gradient.defvjp(lambda x: (x, None), backward)
    return jax.grad(lambda x: jax.nn.relu(unit_gradient(x)).sum()), (floats([-1, -2, -3]),)


@case("backward")
def arccos_of_parallel_vectors():
    def angle(u, v):
        cosine = jnp.clip(u @ v, -1, 1)
        return jnp.arccos(cosine) ** 2  # <- origin

    return jax.value_and_grad(angle), (floats([1, 0, 0]), floats([1, 0, 0]))


@case("backward")
def arctan2_at_the_origin():
    def phase(z):
        angles = jnp.arctan2(z[1], z[0])  # <- origin
        return jnp.cos(angles).sum()

    return jax.grad(phase), (floats([[1, 0, 2], [1, 0, 1]]),)


@case("backward")
def std_of_a_constant_row():
    def whiten(x):
        spread = jnp.std(x, axis=-1, keepdims=True)  # <- origin
        return jnp.sum(x / (spread + 1e-5))

    return jax.value_and_grad(whiten), (floats([[1, 2, 3], [4, 4, 4]]),)


@case("backward")
def eigh_with_repeated_eigenvalues():
    def first_mode(matrix):
        _, vectors = jnp.linalg.eigh(matrix)  # <- origin
        return vectors[:, 0].sum()

    return jax.value_and_grad(first_mode), (jnp.eye(3),)


@case("backward")
def svd_with_repeated_values():
    def polar(matrix):
        u, _, vt = jnp.linalg.svd(matrix, full_matrices=False)  # <- origin
        return (u @ vt)[0, 1]

    return jax.grad(polar), (jnp.diag(floats([1, 1, 2])),)


@case("backward")
def forward_mode_cube_root():
    def size(volume):
        side = jnp.cbrt(volume)  # <- origin
        return 6 * side

    return jax.jacfwd(size), (floats([8, 0, 1]),)


@case("backward")
def second_derivative_of_a_power():
    def potential(x):
        contact = x**1.5  # <- origin
        return contact.sum()

    return jax.hessian(potential), (floats([1, 0, 4]),)


@case("backward")
def checkpointed_sqrt():
    @jax.checkpoint
    def block(x):
        root = jnp.sqrt(jax.nn.relu(x) * x)  # <- origin
        return jnp.tanh(root)

    return jax.value_and_grad(lambda x: block(x).sum()), (floats([1, 0, 4]),)


@case("forward")
def softplus_overflow_in_unselected_branch():
    def softplus(x):
        grown = jnp.exp(x)  # <- origin
        return jnp.where(x > 20, x, jnp.log1p(grown)).sum()

    return jax.value_and_grad(softplus), (floats([1, 100, 4]),)


@case("backward")
def meta_gradient_through_adam():
    optimizer = optax.adam(0.1)

    def outer(w):
        grads = w * floats([1, 0])
        updates, _ = optimizer.update(grads, optimizer.init(w))  # <- origin
        return jnp.sum((w + updates) ** 2)

    return jax.grad(outer), (floats([1, 2]),)


@case("forward")
def gamma_density_on_the_boundary():
    def log_density(x, shape):
        prior = jax.scipy.stats.norm.logpdf(shape)
        likelihood = jax.scipy.stats.gamma.logpdf(x, shape)  # <- origin
        return prior + likelihood.sum()

    return log_density, (floats([1, 0, 4]), jnp.float32(0.5))


# Loops


@case("forward", 6)
def cholesky_indefinite_in_scan():
    def step(cov, y):
        factor = jnp.linalg.cholesky(cov)  # <- origin
        white = jax.scipy.linalg.solve_triangular(factor, y, lower=True)
        return cov - 0.125 * jnp.eye(2), white @ white

    cov = floats([[1, 0.3], [0.3, 1]])
    return lambda cov, ys: lax.scan(step, cov, ys)[1].sum(), (cov, normal(10, 2))


@case("forward", 4)
def euler_step_overflow_in_scan():
    def step(x, _):
        force = -(x**3)  # <- origin
        return x + 0.5 * force, jnp.mean(x)

    return lambda x: lax.scan(step, x, length=12), (floats([2.1, 2.5, -1]),)


@case("backward", 2)
def gradient_through_scan():
    def step(total, x):
        distance = jnp.sqrt((total - x) ** 2)  # <- origin
        return total + 1, distance

    def loss(start, xs):
        return lax.scan(step, start, xs)[1].sum()

    return jax.value_and_grad(loss), (jnp.float32(0), floats([5, 5, 2, 5, 5, 7, 9]))


@case("backward", 1)
def gradient_through_scan_divides_late():
    def step(total, x):
        surprise = jnp.log(total * x)  # <- origin
        return total + jnp.where(x > 0, surprise, 0.0), None

    return jax.grad(lambda t, xs: lax.scan(step, t, xs)[0]), (2.0, floats([5, 0, 2, 5, 5]))


@case("forward", 3)
def newton_in_while_loop():
    def step(state):
        x, count = state
        return x - 1 / (3.0 - count), count + 1  # <- origin

    return lambda x: lax.while_loop(lambda s: s[1] < 8, step, (x, 0.0))[0], (floats([1, 2]),)


@case("forward", 4)
def batched_while_with_a_finished_example():
    def count_down(x, stop):
        def step(state):
            total, x = state
            unused = jnp.sqrt(x - stop)
            return total + unused + jnp.log(x), x - 1  # <- origin

        return lax.while_loop(lambda s: s[1] > stop, step, (0.0, x))[0]

    return jax.vmap(count_down), (floats([1.5, 3.5]), floats([1, -3]))


@case("forward", 1)
def nested_loops():
    def inner(j, state):
        x, i = state
        return x + 1 / (jnp.abs(i - 2.0) + jnp.abs(j - 1)), i  # <- origin

    def outer(i, x):
        return lax.fori_loop(0, 3, inner, (x, i))[0]

    return lambda x: lax.fori_loop(0, 4, outer, x), (jnp.float32(0),)


@case("forward", 700)
def buffer_filled_with_nan_beforehand():
    def fill(i, buffer):
        return buffer.at[i].set(jnp.sqrt(jnp.abs(i - 700) - 0.5))  # <- origin

    return lambda: lax.fori_loop(0, 1000, fill, jnp.full(1000, jnp.nan)), ()


@case("forward", 900)
def harmless_episode_before_the_fault():
    def step(x, t):
        x = x + jnp.log(jnp.abs(t - 100) - 0.5) * 0
        x = x + jnp.sqrt(jnp.abs(t - 900) - 0.5) * 0  # <- origin
        return jnp.where(t == 800, 0.0, x), None

    return lambda x: lax.scan(step, x, jnp.arange(1000.0))[0], (jnp.float32(1),)


@case("forward", 300)
def nan_goes_round_a_ring():
    def step(ring, t):
        kick = jnp.sqrt(jnp.abs(t - 300) - 0.5)  # <- origin
        return jnp.roll(ring, 1).at[0].add(0 * kick), None

    return lambda x: lax.scan(step, x, jnp.arange(1000.0))[0], (normal(3),)


@case("forward", 6)
def ode_state_goes_negative():
    def drain(t, level, _):
        return -jnp.sqrt(level)  # <- origin

    def solve(level):
        term = diffrax.ODETerm(drain)
        return diffrax.diffeqsolve(term, diffrax.Euler(), 0, 3, 0.3, level, max_steps=16).ys

    return solve, (jnp.float32(1),)


@case("forward")
def quantile_of_one():
    def gaussianise(p):
        z = jax.scipy.stats.norm.ppf(p)  # <- origin
        return z - z.mean()

    return gaussianise, (floats([1, 0.5]),)


@case("forward")
def log_determinant_of_a_singular_matrix():
    def centred(kernels):
        sizes = jnp.linalg.slogdet(kernels)[1]  # <- origin
        return sizes - sizes.mean()

    return centred, (jnp.stack([jnp.ones((4, 4)), jnp.eye(4)]),)


@case("forward", 250)
def infinity_beside_a_mask_in_every_row():
    def step(scale, x):
        logits = jnp.where(jnp.array([True, False]), scale, -jnp.inf)
        return scale / x, logits  # <- origin

    return lambda xs: lax.scan(step, 1.0, xs)[1], (jnp.ones(400).at[250].set(0),)


@case("forward")
def nan_step_size_stops_the_solver():
    def drain(level, _):
        return -jnp.sqrt(level)  # <- origin

    return lambda level: odeint(drain, level, floats([0, 1])), (floats([-1]),)


if jax.__version_info__ < (0, 12):  # There `ndtri` is no call, and looks like a user's `where`.
    del CASES["quantile_of_one"]
