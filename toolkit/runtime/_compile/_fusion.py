"""Steering XLA's fusion where it would make a program slower to compile or, on a CPU, to run."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from ...graph import Trait, ops_with
from .._instructions import Instruction, is_scalar, needed
from ._numerics import primitives

_LARGE = 4096  # Elements.
_SHORT = 128  # Instructions. Each fence is one more kernel to compile.
_SHIFTS = {"slice", "dynamic_slice", "pad", "concatenate", "rev", "gather", "split"}
_DEEPEST, _SHIFT_DEPTH = 32, 6
_FREE = ops_with(Trait.COPIES | Trait.RESHAPES | Trait.BROADCASTS | Trait.CASTS)
_ENDS_A_CHAIN = "dot_general", "conv_general", "reduce_", "scan", "while", "cond", "sort", "fft"
_SLOW = {"tanh", "exp", "expm1", "log", "log1p", "logistic", "sin", "cos", "erf", "pow"}


def fenced_slots(instructions: Sequence[Instruction], platform: str) -> set[int]:
    """The results to store, and not to compute inside their readers."""
    fenced: set[int] = set()
    if platform == "cpu":
        fenced = _with_shifted_readers(instructions) | _between_slow_functions(instructions)
    return fenced | _in_deep_chains(instructions, fenced)


def _in_deep_chains(instructions: Sequence[Instruction], fenced: set[int]) -> set[int]:
    """XLA's time to compile a chain grows faster than its depth, and with shifts exponentially."""
    depths: dict[int, int] = {}
    found = set()
    for op, operands, slots in instructions:
        names = primitives(op)
        if not op.users_jit and any(name.startswith(_ENDS_A_CHAIN) for name in names):
            continue
        own = _SHIFT_DEPTH if _SHIFTS.intersection(names) else sum(n not in _FREE for n in names)
        if own + max((depths.get(o, 0) for o in operands), default=0) > _DEEPEST:
            for operand in operands:
                if depths.get(operand, 0) > _DEEPEST // 4:
                    found.add(operand)
                    depths[operand] = 0
        depth = own + max((depths.get(o, 0) for o in operands), default=0)
        depths.update((slot, depth) for slot in slots if slot not in fenced)
    return found


def _with_shifted_readers(instructions: Sequence[Instruction]) -> set[int]:
    """XLA would compute each of these again for every reader."""
    readers: collections.Counter[int] = collections.Counter()
    source: dict[int, int] = {}  # Padding a value and then slicing it shifts the value itself.
    for op, operands, slots in instructions:
        names = set(primitives(op))
        if names & _SHIFTS:
            shifted = {source.get(o, o) for o, aval in zip(operands, op.ins) if aval.size >= _LARGE}
            if names & {"pad", "concatenate"} and len(shifted) == 1:
                source.update(dict.fromkeys(slots, *shifted))
            readers.update(shifted)
    return {slot for slot, count in readers.items() if count > 1 and slot >= 0}


def _between_slow_functions(instructions: Sequence[Instruction]) -> set[int]:
    """In one loop over elements, each such function waits for the last. Apart, they overlap."""
    readers = collections.Counter(o for made in instructions for o in set(made.operands))
    latest: dict[int, int] = {}  # For a result that follows a slow function: where to split.
    fenced, smallest = set(), 16 if len(instructions) <= _SHORT else 4 * _LARGE
    for op, operands, slots in instructions:
        names, (result, *others) = set(primitives(op)), op.outs
        if others or result.size < smallest or "dot_general" in names:
            continue
        alike = (o for o, aval in zip(operands, op.ins) if aval.shape == result.shape)
        splits = [latest[o] for o in alike if o in latest and latest[o] not in fenced]
        if names & _SLOW:
            fenced.update(splits)
            latest[slots[0]] = slots[0]
        elif splits:
            latest[slots[0]] = slots[0] if readers[slots[0]] > 1 else max(splits)
    return fenced


def window_scalars(instructions: Sequence[Instruction]) -> set[int]:
    """The offsets, the fill and the factors of a large window, as in `zeros.at[1:-1].set(4 * v)`.

    Given them as constants, XLA fuses the update with its neighbours, and vectorises it.
    """
    fixed, found = set(), False
    for op, operands, _ in instructions:
        if op.label.startswith("scatter") and len(op.ins) in (2, 3):
            *placing, (_, window) = zip(operands, op.ins)
            small_index = all(aval.size <= 8 for _, aval in placing[1:])
            if small_index and 4 * window.size >= max(op.ins[0].size, 4 * _LARGE):
                found = True
                for operand, _ in placing:
                    leaves = {o for made in needed(instructions, [operand]) for o in made.operands}
                    if not any(o < 0 and not is_scalar(o) for o in leaves):
                        fixed |= set(filter(is_scalar, leaves))
    factors = (o for op, operands, _ in instructions if op.label == "mul" for o in operands)
    return fixed.union(filter(is_scalar, factors)) if found else set()
