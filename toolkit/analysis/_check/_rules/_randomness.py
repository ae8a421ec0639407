"""Keys that give the same numbers where independent ones are meant."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Iterator, Sequence

from ...._values import is_key
from ....graph import CONSTANT, INPUT, Loop, Node, Shards, Tensor, Trait, is_float, traits
from .._flow import (
    PRODUCTS,
    SAME,
    Flow,
    is_elementwise,
    is_forward,
    is_rescaled,
    is_users,
    is_users_loop,
    user_stack,
)
from .._probes import Probe, Sighting, observe
from .._subject import Subject
from .._table import Breach, Results, Skip, rule

_SPLIT = "Make a key for each use, with `jax.random.split` or `jax.random.fold_in`."
_ADVANCE = (
    "Split the key in each step and hand the new one on, or use `jax.random.fold_in(key, step)`."
)


@dataclasses.dataclass(frozen=True, eq=False)
class _Draw:
    """A call of one of JAX's samplers, such as `normal`."""

    node: Node
    key: Tensor
    bits: Tensor  # The random bits inside it.
    probe: Probe
    window: Node | None  # If it is a shuffle of which only a slice is used, that slice.

    @property
    def result(self) -> Tensor:
        return self.node.outputs[0]

    def seen_keys(self) -> Iterator[tuple[bytes, Sighting]]:
        """Each key that it was seen with. Under `vmap` there are many in one run."""
        for at in self.probe.sightings:
            (words,) = at.values(self.key)
            yield from ((row.tobytes(), at) for row in words.reshape(-1, words.shape[-1]))

    def part(self, at: Sighting) -> Hashable:
        """Where its window lies. Other parts of one shuffle, such as batches, are no repeat."""
        if not (node := self.window):
            return None
        return node.params.get("start_indices") or tuple(
            x.tobytes() for x in at.values(*node.inputs[1:])
        )


def _window(flow: Flow, shuffle: Node) -> Node | None:
    rows = shuffle.outputs[0].shape[:1]

    def is_whole(tensor: Tensor) -> bool:
        return tensor.shape[:1] == rows and tensor.node.op not in PRODUCTS

    whole = flow.downstream(shuffle.outputs, is_whole)
    ends = [n for t in whole for n in flow.readers(t) if n.outputs and n.outputs[0] not in whole]
    return ends[0] if ends and all(n.op in ("slice", "dynamic_slice") for n in ends) else None


def _draws(flow: Flow) -> list[_Draw]:
    found: dict[Node, _Draw] = {}
    for bits in flow.forward("random_bits", "random_gamma"):
        calls = (n for n in bits.enclosing() if n.is_library_call and n.stack == bits.stack)
        node = next((call for call in calls if any(map(is_key, call.inputs))), bits)
        if node not in found and (key := next(filter(is_key, node.inputs), None)):
            window = _window(flow, node) if node.op == "shuffle" else None
            found[node] = _Draw(node, key, bits.outputs[0], Probe([key]), window)
    return list(found.values())


@rule("key-reuse")
def key_reuse(subject: Subject) -> Results:
    """Two draws with the same key, or one draw with the same key in each iteration of a loop."""
    flow = subject.flow
    draws = _draws(flow)
    yield [draw.probe for draw in draws]
    first: dict[bytes, tuple[_Draw, Sighting]] = {}
    for draw in draws:
        judged: set[_Draw] = set()
        for key, at in draw.seen_keys():
            earlier, then = first.setdefault(key, (draw, at))
            if (earlier is draw and then is at) or earlier in judged:
                continue
            judged.add(earlier)
            if earlier.window and draw.window and earlier.part(then) != draw.part(at):
                continue
            if earlier is not draw and not _is_shared_on_purpose(flow, earlier, draw):
                yield Breach(
                    draw.result,
                    draw.node,
                    "A key is used twice",
                    f"`{flow.name(draw.result)}` is drawn with the key that already gave "
                    f"`{flow.name(earlier.result)}`, so the two are not independent.",
                    _SPLIT,
                    choice=at.choice,
                    related=[("First used at", earlier.node)],
                )
            elif earlier is draw and (loop := _users_loop(draw, then, at)):
                yield Breach(
                    draw.result,
                    draw.node,
                    "A loop draws with the same key again",
                    f"`{flow.name(draw.result)}` has the same key, and so the same random "
                    f"numbers, in iterations {then.choice[loop]} and {at.choice[loop]} of "
                    f"`{loop.name}`.",
                    _ADVANCE,
                    choice=at.choice,
                )


def _users_loop(draw: _Draw, first: Sighting, second: Sighting) -> Node | None:
    """The loop in which two sightings part, if the user wrote it or its body."""
    loop = next(node for node in second.choice if first.choice[node] != second.choice[node])
    return loop if is_users_loop(loop, draw.node) and not isinstance(loop.inner, Shards) else None


def _is_shared_on_purpose(flow: Flow, a: _Draw, b: _Draw) -> bool:
    if user_stack(a.node) == user_stack(b.node) and not is_users(b.node):
        in_library = any(isinstance(n.inner, Loop) and not is_users(n) for n in b.node.enclosing())
        if in_library or a.node.stack != b.node.stack:
            return True  # One call of a library, which knows what it does with its key.
    alike = a.node.op == b.node.op and a.result.shape == b.result.shape
    picked = _picked_from(flow, a), _picked_from(flow, b)
    if alike and all(picked) and picked[0] != picked[1]:
        return True  # The same shuffle, crop or flip of images and their labels.
    after_a, after_b = flow.downstream(a.node.outputs), flow.downstream(b.node.outputs)
    both = (t.node for t in after_a if t in after_b and t.node.inputs)
    meeting = min(both, key=flow.position.__getitem__, default=None)
    if meeting is None or a.result in after_b or b.result in after_a:
        return False
    if meeting.op == "select_n":  # Only one is ever used.
        predicate = flow.source(meeting.inputs[0])
        return predicate not in after_a and predicate not in after_b
    # Common random numbers: two runs of one simulation are compared.
    reduced = any(Trait.REDUCES in traits(t.node) for t in after_a if t not in after_b)
    return meeting.op == "sub" and a.node.frame == b.node.frame and reduced


def _picked_from(flow: Flow, draw: _Draw) -> set[Tensor]:
    """The arrays from which a draw only chooses: which rows, which window, or one of two."""
    if draw.node.op == "shuffle":
        shuffled = flow.behind(draw.node.inputs[1])
        if shuffled.node.op != "iota":
            return {shuffled}
    single = math.prod(draw.result.shape) == math.prod(draw.key.shape) or 1 in draw.result.shape

    def is_choice(tensor: Tensor) -> bool:
        return not is_float(tensor) and not traits(tensor.node) & Trait.INDEXES

    choices, arrays = flow.downstream(draw.node.outputs, is_choice), set()
    for node in (reader for tensor in choices for reader in flow.readers(tensor)):
        operands = flow.inputs(node)
        if traits(node) & Trait.INDEXES and operands[0] not in choices:
            arrays.add(flow.behind(operands[0]))
        elif node.op in ("select_n", "cond") and single:
            arrays.update(flow.behind(t) for t in operands[1:] if t not in choices)
        elif node.outputs and node.outputs[0] not in choices:
            return set()
    return arrays


@rule("key-shared-by-examples")
def key_shared_by_examples(subject: Subject) -> Results:
    """Every example of a `vmap` gets the same random numbers."""
    flow = subject.flow
    draws = [draw for draw in _draws(flow) if "vmap" in draw.node.transforms]
    batched = [draw for draw in draws if math.prod(draw.key.shape) > 1]
    yield [draw.probe for draw in batched]
    for draw in draws:
        count = 0
        if len(draw.key.shape) < draw.node.transforms.count("vmap"):
            count = _examples_sharing(flow, draw)
        elif draw in batched and len({key for key, _ in draw.seen_keys()}) == 1:
            count = math.prod(draw.key.shape)
        if count > 1:
            yield Breach(
                draw.result,
                draw.node,
                "The examples of a vmap share one key",
                f"`{flow.name(draw.result)}` is drawn inside `vmap` with the same key for all "
                f"{count:,} examples, so they all get the same random numbers.",
                "Map over keys too: `jax.vmap(f)(xs, jax.random.split(key, len(xs)))`.",
            )


def _examples_sharing(flow: Flow, draw: _Draw) -> int:
    """Over how many examples `vmap` repeats a draw, to combine it with them or to return it."""
    steps, rank = SAME | {"bitcast_convert_type"}, len(draw.bits.shape)
    noise = flow.downstream([draw.bits], lambda t: is_elementwise(t) or t.node.op in steps)
    depth = draw.node.transforms.count("vmap")
    for tensor in (t for t in noise if t in flow.live and len(t.shape) > rank):
        node, count = tensor.node, math.prod(tensor.shape[: len(tensor.shape) - rank])
        if count > 1 and (node.transforms.count("vmap") >= depth or node.op == "broadcast_in_dim"):
            return count
    return 0


@rule("key-every-step")
def key_every_step(subject: Subject) -> Results:
    """Every step of a run draws with the same key."""
    flow = subject.flow
    draws = [draw for draw in _draws(flow) if not _is_fixed_weight(flow, draw)]
    if flow.losses:  # Validation often has a key of its own, which stays the same on purpose.
        updated = (update.new for update in subject.updates if update.gradients)
        noised = flow.downstream(updated, lambda t: t.node.op in ("add", "sub"))
        trained = flow.upstream([*flow.losses, *noised])
        draws = [draw for draw in draws if flow.source(draw.result) in trained]
    if draws and (other := subject.neighbour):
        yield [draw.probe for draw in draws]
        yield from _same_in_both(subject, draws, other)
        return
    is_training = any(update.kept and update.gradients for update in subject.updates)
    fixed = is_training and subject.called is not None and subject.called.has_fixed_constants
    unknown = False
    for draw in draws:
        if not (reason := _why_constant(flow, draw, fixed)):
            unknown = True
            continue
        yield Breach(draw.result, draw.node, "Every step draws with the same key", reason, _ADVANCE)
    if unknown:
        yield Skip("It compares steps, and only one can be had. Check the result of a lazy loop.")


def _is_fixed_weight(flow: Flow, draw: _Draw) -> bool:
    """Whether a draw is only a matrix to multiply by, such as that of a random projection."""
    scaled = flow.downstream(draw.node.outputs, lambda t: t.node.op in SAME or is_rescaled(t))
    readers = [
        n for t in scaled for n in flow.readers(t) if n.outputs and n.outputs[0] not in scaled
    ]
    return bool(readers) and all(n.op in PRODUCTS and flow.inputs(n)[1] in scaled for n in readers)


def _uses(draw: _Draw) -> set[Hashable]:
    return {(draw.node.frame, key, draw.part(at)) for key, at in draw.seen_keys()}


def _same_in_both(subject: Subject, draws: Sequence[_Draw], other: Subject) -> Iterator[Breach]:
    theirs = _draws(other.flow)
    observe(other.flow, other.replay, [draw.probe for draw in theirs])
    seen = {use for draw in theirs for use in _uses(draw)}
    steps = sorted([subject.recording.step or 0, other.recording.step or 0])
    for draw in draws:
        keys = _uses(draw)
        if keys and keys <= seen:
            yield Breach(
                draw.result,
                draw.node,
                "Every step draws with the same key",
                f"`{subject.flow.name(draw.result)}` has the same key, and so the same random "
                f"numbers, in steps {steps[0]} and {steps[1]}.",
                _ADVANCE,
            )


def _why_constant(flow: Flow, draw: _Draw, constants_are_fixed: bool) -> str | None:
    """Why one step alone shows that the next will have the same key."""
    behind, name = flow.upstream([draw.key]), flow.name(draw.result)
    inputs = [t for t in behind if t.node.op == INPUT]
    if any(not is_forward(t.node) or t.node.is_callback or t.is_ref for t in behind):
        return None
    if not inputs:
        reason = (
            f"The key of `{name}` is a constant of the jitted step, so its numbers never change."
        )
        return reason if constants_are_fixed else None
    # A Python number that the user folds in is a constant here, but may be the step's number.
    folds = (t.node for t in behind if t.node.op == "random_fold_in" and is_users(t.node))
    if any(flow.behind(node.inputs[1]).node.op == CONSTANT for node in folds):
        return None
    if not flow.results.issuperset(inputs):
        return None
    return (
        f"The key of `{name}` comes from `{flow.name(inputs[0])}`, which the step returns "
        "unchanged, so the next step draws the same numbers."
    )
