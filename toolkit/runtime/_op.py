"""An operation: the unit that lazy mode records, compiles and differentiates."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any

from .._compat import Aval, Jaxpr, config, jaxprs
from ._executable import Executable
from ._structure import Contents, is_users

JVP, VJP = ("jvp",), ("transpose", "jvp")  # As a name stack has them.


@functools.lru_cache(maxsize=4096)
def _shared(aval: Aval) -> Aval:
    """One object for equal types, which are slow to compare before jax 0.10."""
    return aval


class Op:
    """A small jaxpr that lazy mode records as one instruction."""

    def __init__(self, jaxpr: Jaxpr, found: Contents, settings: config.Settings) -> None:
        self.jaxpr, self.contents, self.settings = jaxpr, found, settings
        opened = jaxprs.open_jaxpr(jaxpr)[0]
        self.ins = tuple(var.aval for var in opened.invars)
        self.outs = tuple(
            _shared(config.on_mesh(x.aval, self.ins, settings)) for x in opened.outvars
        )
        self.place = found.devices or config.mesh_devices(settings)
        self.users_jit = False
        # If JAX had to trace that function again for it, this takes the seconds of its compiles.
        self.note_compile: Callable[[float], None] | None = None
        self.on_tape = not (found.control_flow or found.users_code)  # If not, JAX transforms it.
        self.put_off = 0.0  # The milliseconds of fused compiles that stood in for its own.
        self.programs: dict[Hashable, Executable] = {}  # The operation alone, by placement.
        self.derived: dict[Hashable, Any] = {}  # What transformations and the compiler work out.
        self.recomputed: Container[int] = ()  # The equations of a derivative that are forward code.
        self.transforms: tuple[str, ...] = ()  # For a derivative, those that made it.

    @functools.cached_property
    def label(self) -> str:
        eqns = self.jaxpr.eqns
        return eqns[-1].params.get("name", eqns[-1].primitive.name) if eqns else "identity"

    @functools.cached_property
    def elements(self) -> int:
        return sum(aval.size for aval in self.outs)

    @functools.cached_property
    def parameter_names(self) -> Sequence[str]:
        """What a user's jitted function calls each operand. Any other operation has no names."""
        eqn = self.jaxpr.eqns[0] if len(self.jaxpr.eqns) == 1 else None
        if eqn and eqn.primitive.name == "jit" and is_users(eqn.params):
            names = jaxprs.parameter_names(jaxprs.open_jaxpr(eqn.params["jaxpr"])[0])
            if len(names) == len(self.ins):
                return names
        return [""] * len(self.ins)
