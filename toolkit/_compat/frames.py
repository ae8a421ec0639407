"""What the frames of JAX and its libraries in a traceback say about its operation."""

from __future__ import annotations

import contextlib
import enum
import os
import traceback
from types import CodeType, FrameType
from typing import NamedTuple

import jax.numpy as jnp

from .aliases import Function, PyTree
from .jaxprs import JAX_DIR

RECOMPUTED_SCOPE = "rematted_computation"

_AD = os.path.join(JAX_DIR, "_src", "interpreters", "ad.py")
_API = os.path.join(JAX_DIR, "_src", "api.py")
_PJIT = os.path.join(JAX_DIR, "_src", "pjit.py")
_TREES = os.path.join(JAX_DIR, "_src", "tree_util.py")
_DECORATORS = contextlib.__file__
_NAMED_CALL = "ExtendNameStackContextManager.__call__.<locals>.wrapper"  # Not in jax 0.7.


def _paths(*paths: str) -> tuple[str, ...]:
    return tuple(path.replace("/", os.sep) for path in paths)


_LAYERS = _paths("/equinox/nn/", "/flax/nnx/nn/", "/flax/nnx/helpers.py")
_WRAPPERS = _paths("/equinox/", "/flax/nnx/")
# Each library that opens a named scope for a module, with the function that does so.
_SELF_NAMING = dict(
    zip(
        _paths("/flax/linen/", "/keras/src/", "/haiku/_src/", "/flax/"),
        ("Module._call_wrapped_method", "Layer.__call__", "wrap_method.<locals>.wrapped", ""),
    )
)
_FUNCTIONS = _paths(*(f"{JAX_DIR}_src/{part}/" for part in ("nn", "scipy", "image", "ops")))
_OPERATIONS = _paths(*(f"{JAX_DIR}_src/{part}" for part in ("numpy/", "lax/", "random")))


class Role(enum.Flag):
    NONE = 0
    BIND = enum.auto()  # A primitive is handed to a trace. What follows is machinery.
    PASS_ON = enum.auto()  # Straight after DIFFERENTIATE, it means that no operand has a tangent.
    DIFFERENTIATE = enum.auto()  # One operation is being differentiated.
    SHARDED = enum.auto()  # It is a `shard_map`, which is passed on with or without tangents.
    FORWARD_MODE = enum.auto()
    CUSTOM = enum.auto()  # A function with a custom derivative is being called.
    ENTER = enum.auto()  # A differentiation begins.
    GRAD = enum.auto()  # `grad` is running, whether or not JAX does the differentiating.
    GRAD_WITH_AUX = enum.auto()  # It returns `(gradient, aux)`.
    DERIVATIVE_ONLY = enum.auto()  # It returns derivatives, and not the function's value.
    CAPTURE = enum.auto()  # The traceback was taken here. What follows ran later, under it.
    FORI_LOOP = enum.auto()
    SCAN = enum.auto()
    TREE_MAP = enum.auto()
    SELF_NAMING = enum.auto()  # Linen, Haiku or Keras. They name their modules with named scopes.
    NAMES_MODULE = enum.auto()  # It opens that scope.
    LAYER = enum.auto()  # The code of a layer that comes with Equinox or Flax NNX.
    WRAPPER = enum.auto()  # Their other code. Their transformations return what JAX's do.


_ROLES_BY_NAME = {
    "bind": Role.BIND,
    "bind_with_trace": Role.PASS_ON,
    "current": Role.CAPTURE,
    "fori_loop": Role.FORI_LOOP,
    "scan": Role.SCAN,
}


def role_of(code: CodeType) -> Role:
    file = code.co_filename
    if file.startswith(JAX_DIR):
        return _role_in_jax(code)
    if any(path in file for path in _LAYERS):
        return Role.LAYER
    if any(path in file for path in _WRAPPERS):
        is_grad = code.co_qualname.startswith("_GradWrapper.")
        return Role.DERIVATIVE_ONLY if is_grad else Role.WRAPPER
    for path, opener in _SELF_NAMING.items():
        if path in file:
            return Role.SELF_NAMING | (
                Role.NAMES_MODULE if code.co_qualname == opener else Role.NONE
            )
    return Role.NONE


def is_decorator(code: CodeType) -> bool:
    """Whether it runs a function in a context, as `jax.named_call` has it do."""
    return code.co_filename == _DECORATORS or code.co_qualname == _NAMED_CALL


def is_backward_pass(code: CodeType) -> bool:
    return code.co_filename == _AD and code.co_name.startswith("backward_pass")


def uploads(code: CodeType) -> bool:
    """Whether it is one of JAX's functions that make an array of given numbers."""
    names = "array", "asarray", "device_put", "make_array_"
    return code.co_filename.startswith(JAX_DIR) and code.co_name.startswith(names)


def is_operation(code: CodeType) -> bool:
    return code.co_filename.startswith((*_FUNCTIONS, *_OPERATIONS))


def returns_several(code: CodeType) -> bool:
    """Whether it is a function of `jax.numpy` whose annotation allows a tuple or a list."""
    annotations = getattr(vars(jnp).get(code.co_name), "__annotations__", {})
    return any(word in str(annotations.get("return")) for word in ("tuple[", "list["))


def library_function(code: CodeType, is_library: bool) -> str:
    """The name of a function of a library, or of `jax.nn` and its like, but not of `jnp`."""
    is_public = is_library or code.co_filename.startswith(_FUNCTIONS)
    is_named = "<" not in code.co_qualname and not code.co_name.startswith("__")
    return code.co_name.strip("_") if is_public and is_named and not is_decorator(code) else ""


def _role_in_jax(code: CodeType) -> Role:
    name, role = code.co_name, Role.NONE
    if name in ("process_custom_jvp_call", "process_custom_vjp_call"):
        role = Role.CUSTOM
    if name in ("_shard_map_linearize", "_shard_map_jvp"):
        mode = Role.FORWARD_MODE if name.endswith("jvp") else Role.NONE
        return Role.DIFFERENTIATE | Role.SHARDED | mode
    if code.co_filename == _TREES and name.startswith("tree_map"):
        return Role.TREE_MAP
    if code.co_filename == _AD:
        if name.startswith("process_"):
            forward = code.co_qualname.startswith("JVPTrace.")
            return role | Role.DIFFERENTIATE | (Role.FORWARD_MODE if forward else Role.NONE)
        if name in ("linearize", "jvpfun", "jvp"):  # `jvpfun` became `jvp` in jax 0.10.
            return Role.ENTER
    if code.co_filename == _API and name in ("grad_f_aux", "value_and_grad_f"):
        return Role.GRAD_WITH_AUX if name == "grad_f_aux" else Role.GRAD
    if code.co_filename == _API and name in ("grad_f", "jacfun"):
        return Role.DERIVATIVE_ONLY
    return _ROLES_BY_NAME.get(name, role)


class JitCall(NamedTuple):
    """A call of a jitted function. `function` is the Python beneath the `jit`."""

    function: Function
    args: tuple[PyTree, ...]
    kwargs: dict[str, PyTree]


def forward_frames(error: BaseException) -> list[tuple[FrameType, int]]:
    """For an error in a backward pass, the forward code's stack, which JAX gives as its cause."""
    cause, steps = error.__cause__, list(traceback.walk_tb(error.__traceback__))
    callers = (frame.f_code for last, _ in steps[-1:] for frame, _ in traceback.walk_stack(last))
    is_backward = any(map(is_backward_pass, callers))
    has_stack = cause and type(cause).__name__ == "JaxStackTraceBeforeTransformation"
    return (
        list(traceback.walk_tb(cause.__traceback__)) if cause and is_backward and has_stack else []
    )


def jit_call_around(frame: FrameType, within: FrameType | None) -> JitCall | None:
    """The outermost call of a jitted function that a finished frame ran under, inside `within`.

    JAX cuts its own frames out of a traceback, but those that are left still lead to them.
    """
    found = None
    while (outer := frame.f_back) and outer is not within:
        frame = outer
        if frame.f_code.co_name == "cache_miss" and frame.f_code.co_filename == _PJIT:
            names = frame.f_locals
            if {"fun", "args", "kwargs"}.issubset(names):
                found = JitCall(names["fun"], names["args"], names["kwargs"])
    return found
