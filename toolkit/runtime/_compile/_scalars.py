"""Python's numbers as inputs of a program. They travel together, one array for each dtype."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from ..._compat import DType, Value
from .._executable import Resident
from .._instructions import Instruction, index_of, is_scalar
from ._fusion import window_scalars

_SHARING_PAYS = 64  # Instructions.


class WrongGuess(Exception):
    """A program took some scalars to be equal, or constant, and they are not."""


class Pack:
    """The scalars of one dtype.

    A first compile may guess. Scalars that are equal and used alike are read from one place, so
    that XLA compiles one kernel for all of a model's parameters, and those of windows are baked in.
    """

    def __init__(
        self, dtype: DType, roles: dict[int, Hashable], baked: set[int], scalars: Sequence[Value]
    ) -> None:
        self._dtype, self._operands = dtype, list(roles)
        self._pick = operator.itemgetter(*map(index_of, roles))
        self._first = np.array(self._pick(scalars), dtype, ndmin=1)
        leaders: dict[Hashable, int] = {}
        keys = zip(roles.values(), (value.tobytes() for value in self._first))
        self._sources = np.array([leaders.setdefault(key, i) for i, key in enumerate(keys)])
        self._shares = len(leaders) < len(roles)
        self._baked = [i for i, operand in enumerate(roles) if operand in baked]
        self._checked = b""
        self._resident = Resident()

    def fill(self, scalars: Sequence[Value], placed: bool) -> Any:
        pack, baked = np.array(self._pick(scalars), self._dtype, ndmin=1), self._baked
        if (data := pack.tobytes()) != self._checked:
            if self._shares and pack[self._sources].tobytes() != data:
                raise WrongGuess
            if baked and pack[baked].tobytes() != self._first[baked].tobytes():
                raise WrongGuess
            self._checked = data
        return pack if placed else self._resident.get(pack, data)

    def unpack(self, pack: Any) -> dict[int, Any]:
        """The value of each operand, inside the program."""
        read = {
            i: jax.lax.index_in_dim(pack, i, keepdims=False)
            for i in sorted({*self._sources.tolist()})
        }
        values: list[Value] = [read[i] for i in self._sources.tolist()]
        for i in self._baked:
            values[i] = np.asarray(self._first[i])
        return dict(zip(self._operands, values))


def packs_of(
    instructions: Sequence[Instruction], scalars: Sequence[Value], guess: bool
) -> list[Pack]:
    share = guess and len(instructions) >= _SHARING_PAYS
    roles: dict[Any, dict[int, Hashable]] = {}
    for op, operands, _ in instructions:
        for position, (operand, aval) in enumerate(zip(operands, op.ins)):
            if is_scalar(operand):
                roles.setdefault(aval.dtype, {})[operand] = (op, position) if share else operand
    baked = window_scalars(instructions) if guess else set()
    return [Pack(dtype, used, baked, scalars) for dtype, used in roles.items()]
