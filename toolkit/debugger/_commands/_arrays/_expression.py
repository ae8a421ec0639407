"""The Python expressions of `ev` and `set`, in which a name in backticks is a tensor."""

from __future__ import annotations

import re
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from ...._compat import Value
from ....errors import ToolkitError, UsageError


def evaluated(expression: str, value_of: Callable[[str], Value], **variables: Value) -> Value:
    """`value_of` is given the text between each pair of backticks."""
    scope: dict[str, object] = {"np": np, "jnp": jnp, "jax": jax, **variables}

    def variable(match: re.Match[str]) -> str:
        scope[name := f"_tensor_{len(scope)}"] = value_of(match[1].strip())
        return name

    code = re.sub("`([^`]+)`", variable, expression).strip()
    if "`" in code:
        raise UsageError(f"A backtick in {expression[:80]!r} is never closed, or holds no name.")
    try:
        with np.errstate(all="ignore"):
            return eval(code, scope)
    except jax.errors.TracerArrayConversionError:
        raise UsageError(
            f"{expression[:200]!r} gives NumPy a value that JAX is tracing. Use jnp in place of np."
        ) from None
    except (Exception, SystemExit) as error:
        if isinstance(error, ToolkitError):
            raise
        hint = " Put a tensor's name in backticks." * isinstance(error, NameError | SyntaxError)
        reason = f"{type(error).__name__}: {getattr(error, 'msg', error)}".rstrip(".")
        raise UsageError(f"{expression[:200]!r} failed with {reason}.{hint}") from None
