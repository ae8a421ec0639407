"""Causes that build up: growth, data that drifts, an optimizer that forgets, or bad updates."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._compat import Value
from ..._display import Curve
from ...graph import Tensor, variable_of
from ._batch import Batch, batches, columns_differ, range_text
from ._cause import CauseKind, SpikeCause, names, times
from ._code import Values
from ._inquiry import LONGEST_RERUN, Inquiry, moved
from ._sizes import Gauge, distances, reading
from ._steps import OpenStep

GROWN = 3.0  # Times its early size.
_SAMPLES = 12
_POWERS = "exp", "exp2", "expm1", "integer_pow", "pow", "square"


class Trend(NamedTuple):
    """A gauge over the whole run."""

    gauge: Gauge
    values: np.ndarray
    early: float  # As far out as it went in the first steps.
    since: int  # The first of the sampled steps from which it is beyond that for good.

    @property
    def folds(self) -> np.ndarray:
        return self.early / self.values if self.gauge.is_divisor else self.values / self.early


class Trends:
    """The tensors of the forward pass that grew, the first and fastest of them first."""

    def __init__(self, inquiry: Inquiry) -> None:
        self.inquiry, onset, end = inquiry, inquiry.spike.step, inquiry.step.number
        before = inquiry.spread(onset // 10, onset - 1, _SAMPLES)
        self.numbers = sorted({*before, *inquiry.spread(onset, end, _SAMPLES // 2)})
        self.onset = len(before) - 1  # The last sample at which the loss was usual.
        readings, found = inquiry.readings(self.numbers), []
        for gauge in self._candidates():
            values, early = readings[gauge], readings[gauge][: max(len(before) // 4, 1)]
            trend = Trend(gauge, values, early.min() if gauge.is_divisor else early.max(), 0)
            if np.isfinite(folds := trend.folds).all() and folds[-1] > GROWN:
                since = np.flatnonzero(folds <= GROWN)[-1] + 1
                found.append(trend._replace(since=self.numbers[since]))
        self.all = found
        if found:
            # The fastest is judged before the loss rises, if anything has grown much by then.
            leads = self.onset >= 0 and max(x.folds[self.onset] for x in found) > GROWN**2
            at = self.onset if leads else -1
            best = max(trend.folds[at] for trend in found)
            fastest = [trend for trend in found if trend.folds[at] >= best**0.85]
            line = fastest[0].gauge.tensor.node.frame
            nodes = ((trend, trend.gauge.tensor.node) for trend in fastest)
            first = next((x for x, n in nodes if n.frame == line and variable_of(n)), fastest[0])
            self.all = sorted(found, key=lambda x: (x is not first, x.since, -x.folds[at]))

    def _candidates(self) -> Iterator[Gauge]:
        """A square or an exponential grows faster than its operand, but tells nothing new."""
        code, powers = self.inquiry.code, set[Tensor]()
        gauges = self.inquiry.gauges().all
        for tensor in dict.fromkeys([*code.learned, *(gauge.tensor for gauge in gauges)]):
            operands = {t for t in tensor.node.inputs if t in code.learned or t.node.inputs}
            is_square = tensor.node.op == "mul" and len(set(tensor.node.inputs)) == 1
            if tensor.node.op in _POWERS or is_square or (operands and operands <= powers):
                powers.add(tensor)
        for gauge in gauges:
            is_computed = (
                gauge.tensor not in (*code.state, *code.given) and gauge.tensor not in powers
            )
            if gauge.is_divisor or is_computed:
                yield gauge

    @property
    def lead(self) -> float:
        """How much the first had grown while the loss was still usual."""
        return float(self.all[0].folds[self.onset]) if self.all and self.onset >= 0 else 0.0

    def known(self) -> SpikeCause:
        """What grew, with no claim that it is the cause."""
        inquiry, trend = self.inquiry, self.all[0]
        gauge, when = trend.gauge, inquiry.when
        lower = self.numbers[self.numbers.index(trend.since) - 1]
        between = [n for n in range(lower + 1, trend.since + 1) if inquiry.steps.has(n)]

        def has_grown(number: int) -> bool:
            return trend._replace(values=inquiry.readings([number])[gauge]).folds[0] > GROWN

        since = between[min(bisect.bisect_left(between, True, key=has_grown), len(between) - 1)]
        first = min(self.all, key=lambda x: x.since)
        how = "first and fastest" if first is trend else "fastest"
        subject = f"{names([gauge.tensor])} grows {how}: its largest value"
        if gauge.is_divisor:
            subject = f"{names([gauge.tensor])}, which is divided by, collapses: its smallest value"
        reason = (
            f"{subject} goes from {trend.early:.3g} early in the run to {trend.values[-1]:.3g} at "
            f"{when(self.numbers[-1])}. It has changed {GROWN:g}-fold by {when(since)}."
        )
        if first.since < trend.since:
            reason += f" The first to do so was {names([first.gauge.tensor])}."
        sizes = inquiry.sizes(self.numbers[-1])[gauge]
        if sizes.ndim == 1 and len(sizes) > 3 and sizes[-1] > GROWN * sizes[:2].max() > 0:
            gain = (sizes[-1] / sizes[len(sizes) // 2]) ** (1 / ((len(sizes) - 1) // 2))
            reason += f" In its loop, each iteration makes it about {gain:.3g} times as large."
        title = f"{'smallest' if gauge.is_divisor else 'largest'} of {gauge.tensor.node.name}"
        evidence = title, Curve("", np.array(self.numbers), trend.values)
        return SpikeCause(None, since, inquiry.code, gauge.tensor, reason, evidence=evidence)

    def explanations(self) -> Iterator[SpikeCause]:
        """Keep the few weights that drive the first of them as they were, and see what happens."""
        if not self.all:
            return
        inquiry, trend = self.inquiry, self.all[0]
        usable = [
            n for n in self.numbers if inquiry.stop - LONGEST_RERUN <= n <= inquiry.spike.step
        ]
        start = max((n for n in usable if n < trend.since), default=min(usable, default=None))
        if start is None:
            return
        then = inquiry.state_at(start)
        held = {tensor: then[tensor] for tensor in self._drivers(trend.gauge, then)}
        if not 0 < len(held) < len(inquiry.code.weights):
            return
        if rerun := inquiry.cures(start, lambda step, _: moved(held, inquiry.code, step.code)):
            known, verb = self.known(), "drives" if len(held) == 1 else "drive"
            repair = (
                "Keep it away from zero, with a floor or a larger epsilon."
                if trend.gauge.is_divisor
                else "Bound it: normalise it or its operands, or decay the weights behind it."
            )
            test = f"With {names(held)} kept as at {inquiry.when(start)}, {inquiry.outcome(rerun)}."
            yield SpikeCause(
                "growth",
                known.step,
                known.code,
                known.tensor,
                f"{known.reason} Of the state, {names(held)} {verb} that most.",
                test,
                repair,
                evidence=known.evidence,
                edited=rerun.curve,
            )

    def _drivers(self, gauge: Gauge, then: Values) -> list[Tensor]:
        """The weights whose old values bring a gauge back furthest."""
        inquiry, step = self.inquiry, self.inquiry.step
        outermost = [*gauge.tensor.node.enclosing()[:1]]
        behind = step.code.behind(outermost[0].inputs if outermost else [gauge.tensor])
        values, effects = {**step.state, **step.given()}, {}
        now = reading(gauge, inquiry.sizes(step.number)[gauge])
        for tensor in (t for t in step.code.weights if t in behind and t in then):
            size = reading(gauge, inquiry.gauges().read(values | {tensor: then[tensor]})[gauge])
            effects[tensor] = np.nan_to_num(np.log(size / now)) * (1 if gauge.is_divisor else -1)
        best = max(effects.values(), default=0)
        return sorted((t for t in effects if effects[t] > best / 2 > 0), key=lambda t: -effects[t])


def drifting_data(inquiry: Inquiry) -> Iterator[SpikeCause]:
    """The batches change little by little, so that the weights from before fail on them too."""
    step, onset, when = inquiry.step, inquiry.spike.step, inquiry.when
    earlier = inquiry.usual_steps(onset, 16)
    for batch in batches(inquiry, step):
        loss = step.loss(inquiry.state_at(earlier[-1]))
        if inquiry.spike.share(loss, inquiry.worst) < 0.75:
            return

        def as_before(step: OpenStep, _: Values, batch: Batch = batch) -> Values:
            other = inquiry.without_state(earlier[step.number % len(earlier)])
            twins = filter(None, (inquiry.code.twin(tensor, step.code) for tensor in batch.own))
            pairs = ((twin, other.value_like(twin, step.code)) for twin in twins)
            return step.given({t: x for t, x in pairs if x is not None and x.shape == t.shape})

        if rerun := inquiry.cures(onset, as_before):
            columns = {
                t: (x.reshape(-1, 1), batch.past(t).reshape(-1, 1)) for t, x in batch.own.items()
            }
            odd = [t for t, (x, was) in columns.items() if columns_differ(x.astype(float), was)[0]]
            reason = (
                f"The data changes. The weights of {when(earlier[-1])} do badly on the batch of "
                f"{when(step.number)} too, with {loss:.3g}."
            )
            for tensor in odd[:1]:
                now, was = map(range_text, columns[tensor])
                reason += f" There {names([tensor])} goes from {now}, where it went from {was}."
            test = f"With the batches from just before {when(onset)} fed over and over"
            test += f", {inquiry.outcome(rerun)}."
            tensor = [*odd, *batch.targets, batch.data][0]
            repair = "Shuffle the data, or normalise it."
            yield SpikeCause(
                "drift", onset, step.code, tensor, reason, test, repair, edited=rerun.curve
            )


@jax.jit
def _means(arrays: Sequence[Value]) -> Value:
    """NaN for an array that has a negative element, and so is no mean of squares."""
    real = [jnp.real(x).astype(np.float32) for x in arrays]
    return jnp.stack([jnp.where((x >= 0).all(), x.mean(), np.nan) for x in real])


@jax.jit
def _maxima(first: Sequence[Value], second: Sequence[Value]) -> list[Value]:
    return list(map(jnp.maximum, first, second))


def forgetful_optimizer(inquiry: Inquiry) -> Iterator[SpikeCause]:
    """Adam's second moment decays once gradients are small, and so its steps grow."""
    code, onset, when = inquiry.code, inquiry.spike.step, inquiry.when
    start = max(inquiry.first, onset - 16)
    if start == onset:
        return
    # The optimizer's state is what the next weights depend on. A running mean of the loss is not.
    step, after = inquiry.steps.open(start), inquiry.without_state(start + 1)
    used = step.code.behind(after.links[tensor] for tensor in after.code.weights)
    rest = [t for t in code.state if t not in code.weights and code.twin(t, step.code) in used]
    if not rest:
        return
    numbers, sizes = inquiry.spread(1, start, _SAMPLES), []
    for number in numbers:
        if not (state := inquiry.state_at(number)).keys() >= set(rest):
            return
        sizes.append(np.asarray(_means([state[tensor] for tensor in rest]), np.float64))
    table = np.array(sizes)
    falls = np.nan_to_num(table.max(axis=0) / table[-1], posinf=1e30)
    if not (fallen := [tensor for tensor, fall in zip(rest, falls) if fall > GROWN**2]):
        return
    which = int(falls.argmax())
    means = table[:, which]
    peak = numbers[int(means.argmax())]
    floors = [x for tensor, x in inquiry.state_at(peak).items() if tensor in fallen]

    def floored(step: OpenStep, state: Values) -> Values:
        own = moved(state, step.code, code)
        return moved(dict(zip(fallen, _maxima([own[t] for t in fallen], floors))), code, step.code)

    own, held = (inquiry.update_norm(step, x) for x in ({}, floored(step, step.state)))
    if own > GROWN * held and (rerun := inquiry.cures(start, floored)):
        reason = (
            f"The optimizer's steps are divided by {names([rest[which]])}, which has decayed as "
            f"the gradients became small: its mean went from {means.max():.3g} at {when(peak)} to "
            f"{means[-1]:.3g} at {when(start)}. The same gradient now moves the weights "
            f"{times(own / held)} as far, and that is too far."
        )
        test = f"With {names(fallen)} kept from falling below that, {inquiry.outcome(rerun)}."
        repair = "Raise `eps` or `b2`, decay the learning rate, or use `optax.amsgrad`."
        evidence = f"mean of {rest[which].node.name}", Curve("", np.array(numbers), means)
        yield SpikeCause(
            "optimizer",
            onset - 1,
            code,
            rest[which],
            reason,
            test,
            repair,
            evidence=evidence,
            edited=rerun.curve,
        )


@jax.jit
def _between(before: Sequence[Value], after: Sequence[Value], share: Value) -> list[Value]:
    return [(a + share * (b - a)).astype(a.dtype) for a, b in zip(before, after)]


class _Scaled:
    """The edit that scales each update to some weights."""

    def __init__(self, inquiry: Inquiry, weights: Sequence[Tensor], share: float) -> None:
        self._code, self._weights, self._share = inquiry.code, weights, share
        self._last: list[Value] | None = None

    def __call__(self, step: OpenStep, state: Values) -> Values:
        own = moved(state, step.code, self._code)
        arrays = [own[tensor] for tensor in self._weights]
        self._last = _between(self._last or arrays, arrays, self._share)
        return moved(dict(zip(self._weights, self._last)), self._code, step.code)


def wrong_steps(inquiry: Inquiry) -> Iterator[SpikeCause]:
    """Updates that go uphill, or that go downhill but so far that they come up the other side."""
    code, onset, when = inquiry.code, inquiry.spike.step, inquiry.when
    first = onset if inquiry.is_slow else max(onset - 3, inquiry.first)
    numbers = range(first, min(first + 6, inquiry.stop - 1))
    weights = [tensor for tensor in code.weights if tensor.cotangent] or code.weights
    if not numbers or not weights:
        return
    lines, total = [], np.zeros(len(weights))
    for number in numbers:
        step, after = inquiry.steps.open(number), inquiry.state_at(number + 1)
        before = moved(step.state, step.code, code)
        if not before.keys() & after.keys() >= set(weights):
            return
        old, new = ([state[t] for t in weights] for state in (before, after))
        along = functools.partial(_loss_along, inquiry, step, weights, old, new)
        lines.append([along(share) for share in (0.0, 0.1, 1.0)])
        total += distances(new, old) / np.maximum(distances(old, [0] * len(old)), 1e-30)
    start, little, whole = np.array(lines).T
    tensor, early = weights[int(np.nan_to_num(total).argmax())], max(inquiry.first, onset - 32)
    name, past = f"`{inquiry.steps.name}`", np.flatnonzero((little < start) & (whole > start))
    kind: CauseKind
    if inquiry.steps.is_loss and np.mean(little > start) > 0.8:
        kind, share, at, edit = "ascent", -1.0, 0, "each update reversed"
        reason = (
            f"The updates go uphill. That of {when(numbers[0])} takes {name} on its own batch from "
            f"{start[0]:.4g} to {whole[0]:.4g}, and a tenth of it raises that too."
        )
        repair = "Look for a wrong sign: Optax's updates are added, and gradients subtracted."
    elif past.size:
        kind, share, at, edit = "overshoot", 0.25, int(past[0]), "a quarter of each update"
        reason = (
            f"The updates overshoot. That of {when(numbers[at])} takes {name} on its own batch "
            f"from {start[at]:.4g} up to {whole[at]:.4g}, where a tenth of it gives "
            f"{little[at]:.4g}."
        )
        repair = "Lower the learning rate, or clip the gradient."
    else:
        return
    if rerun := inquiry.cures(early, _Scaled(inquiry, weights, share)):
        reason += f" For its size, {names([tensor])} moves most." * (len(weights) > 1)
        test = f"With {edit} from {when(early)} on, {inquiry.outcome(rerun)}."
        yield SpikeCause(kind, numbers[at], code, tensor, reason, test, repair, edited=rerun.curve)


def _loss_along(
    inquiry: Inquiry,
    step: OpenStep,
    weights: list[Tensor],
    old: list[Value],
    new: list[Value],
    share: float,
) -> float:
    values = dict(zip(weights, _between(old, new, share)))
    return step.loss(moved(values, inquiry.code, step.code))
