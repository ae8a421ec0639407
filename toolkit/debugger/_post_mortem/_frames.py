"""The frames that an error passed through, and their arrays."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Iterator
from types import FrameType

import jax

from ..._compat import jaxprs
from ..._source import PACKAGE_DIR, is_user_file
from ._held import held_arrays


def chain_of(error: BaseException) -> list[BaseException]:
    """An error, and then those that it was raised from or during."""
    found = [error]
    while (earlier := found[-1].__cause__ or found[-1].__context__) and earlier not in found:
        found.append(earlier)
    return found


def frames_of(error: BaseException) -> list[tuple[FrameType, int]]:
    """Each frame with the line that it was running, innermost first, without JAX's or ours."""
    steps = (step for e in chain_of(error) for step in [*traceback.walk_tb(e.__traceback__)][::-1])
    hidden = PACKAGE_DIR, jaxprs.JAX_DIR
    return [
        step for step in dict.fromkeys(steps) if not step[0].f_code.co_filename.startswith(hidden)
    ]


def arrays_of(error: BaseException) -> dict[str, jax.Array]:
    """The arrays in the variables of the frames that failed, by name, innermost frame first."""
    found: dict[int, tuple[str, jax.Array]] = {}
    for variable, value in _variables(error):
        for name, array in held_arrays(variable, value):
            found.setdefault(id(array), (name, array))
    arrays: dict[str, jax.Array] = {}
    for name, array in found.values():
        while name in arrays:  # Two frames may have variables of one name.
            name += "'"
        arrays[name] = array
    return arrays


def _variables(error: BaseException) -> Iterator[tuple[str, object]]:
    """The user's variables, and those of the library functions that the user's code called."""
    frames = [frame for frame, _ in frames_of(error)]
    while frames and not is_user_file(frames[-1].f_code.co_filename):
        frames.pop()  # Such as pytest's or IPython's.
    for frame in frames:
        code = frame.f_code
        names = dict(frame.f_locals)
        if code.co_flags & inspect.CO_OPTIMIZED and is_user_file(code.co_filename):
            names |= {
                name: frame.f_globals[name] for name in code.co_names if name in frame.f_globals
            }
        elif "get_ipython" in names:  # A notebook's variables outlive the cell that failed.
            names = {name: names[name] for name in code.co_names if name in names}
        yield from ((name, value) for name, value in names.items() if isinstance(name, str))
