"""Reading and running jaxprs, whose parameters drift from one JAX release to the next."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from types import CodeType
from typing import Any, NamedTuple, TypeAlias

import jax
from jax.extend import core

from . import private
from .aliases import Aval, Eqn, Jaxpr, Params, Primitive, Value

VERSION = jax.__version_info__
JAX_DIR = os.path.dirname(jax.__file__) + os.sep

AbstractRef = jax.ref.AbstractRef
Literal = core.Literal
Ref = jax.Ref
ShapedArray = jax.core.ShapedArray
Tracer = jax.core.Tracer
typeof = jax.typeof
eagerly = jax.core.eval_context  # Operations run at once, even in lazy mode or under `jit`.

Traceback: TypeAlias = Any  # jaxlib's. Two are equal if they have the same frames.
RawFrame = tuple[CodeType, int]  # A code object, and the offset of its running instruction.

_TRACERS_FILE = os.path.join(JAX_DIR, "_src", "interpreters", "partial_eval.py")
_TRACING_STARTS = {"trace_to_jaxpr_dynamic", "trace_to_jaxpr", "trace_to_jaxpr_nocache"}
_CALLS = {"jit", "remat2", "shard_map", "closed_call", "call", "eval_jaxpr"}
_CALLS |= {"custom_jvp_call", "custom_vjp_call"}
_KEY = re.compile(r"\['(.*?)'\]|\[<flat index ([0-9]+)>\]|(\w+)")
# The parameters that hold a call's custom derivative. They never change its results.
RULE_PARAMETERS = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"}


class LoopForm(NamedTuple):
    """A `scan` or `while`. The operands are the test's constants, the body's, the carry and xs."""

    body: Any
    test: Any
    test_consts: int
    consts: int
    carries: int
    length: Any
    reverse: bool


def open_jaxpr(jaxpr: Jaxpr) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and its constants. Before jax 0.12 some primitives held closed ones, some open."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def call_body(op: str, params: Params) -> Any:
    """The jaxpr that a call-like primitive runs once, or None for any other primitive."""
    return params.get("call_jaxpr", params.get("jaxpr")) if op in _CALLS else None


def loop_form(op: str, params: Params) -> LoopForm | None:
    """The parts of a loop, or None for any other primitive."""
    if op == "while":
        body, test = params["body_jaxpr"], params["cond_jaxpr"]
        counts = params["cond_nconsts"], params["body_nconsts"], len(body.out_avals)
        return LoopForm(body, test, *counts, None, False)
    if op != "scan":
        return None
    if "ft_in" in params:  # jax 0.12 replaced the counts by a tree.
        consts, carries, _ = map(len, params["ft_in"].unpack())
    else:
        consts, carries = params["num_consts"], params["num_carry"]
    return LoopForm(params["jaxpr"], None, 0, consts, carries, params["length"], params["reverse"])


def is_backward_checkpoint(eqn: Eqn) -> bool:
    """Whether an equation is the backward pass of a `jax.checkpoint`."""
    return eqn.primitive.name == "remat2" and eqn.params["differentiated"]


def is_inlined(params: Params) -> bool:
    """Whether JAX dissolves this `jit` call when it traces it. `inline` is an enum in jax 0.12."""
    inline = params["inline"]
    return inline is True or getattr(inline, "name", "").startswith("JAX_")


def is_placed(params: Params) -> bool:
    """Whether a `jit` call donates, or has options for the devices, layouts or compiler."""
    names = "in_shardings", "out_shardings", "in_layouts", "out_layouts"
    given = (x for name in names for x in params[name])
    if not all(x is None or isinstance(x, private.UnspecifiedValue) for x in given):
        return True
    return any(params["donated_invars"]) or bool(params["compiler_options_kvs"])


def donated(primitive: Primitive, params: Params) -> Sequence[bool]:
    """Which of its arguments a call deletes."""
    if primitive.name == "device_put":
        return ["DONATE" in str(semantics) for semantics in params["copy_semantics"]]
    return params.get("donated_invars", ())


def only_marks_a_collective(effect: object) -> bool:
    return isinstance(effect, private.NamedAxisEffect)


def without_compiler_options(params: Params) -> Mapping[str, Any]:
    """A primitive's parameters, fit for use inside a `jit`. Only the outermost may have options."""
    return {**params, "compiler_options_kvs": ()} if params.get("compiler_options_kvs") else params


def defined_in(jaxpr: Jaxpr) -> str:
    """The file of the function that was traced, or "" when JAX does not know."""
    return open_jaxpr(jaxpr)[0].debug_info.func_filename or ""


def source_of(jaxpr: Jaxpr) -> str:
    """The name, the file and the line of the function that was traced."""
    return open_jaxpr(jaxpr)[0].debug_info.func_src_info


def function_name(jaxpr: Jaxpr) -> str:
    return open_jaxpr(jaxpr)[0].debug_info.func_name


def parameter_names(jaxpr: Jaxpr) -> Sequence[str]:
    """Such as `carry/0`. One may be empty, and there are none after most transformations."""
    names = ["/".join(_keys(name)) for name in jaxpr.debug_info.arg_names or ()]
    return names if len(names) == len(jaxpr.invars) else ()


def result_paths(jaxpr: Jaxpr) -> Sequence[tuple[str, ...]]:
    """Where each result lies in what the function returned. Differentiation loses these."""
    jaxpr = open_jaxpr(jaxpr)[0]
    paths = jaxpr.debug_info.result_paths
    found = [_keys(path)[1:] for path in paths] if isinstance(paths, tuple) else []
    return found if len(set(found)) == len(jaxpr.outvars) else ()


@functools.lru_cache(maxsize=65536)
def _keys(path: str) -> tuple[str, ...]:
    """The parts of `state.params['w'][0]`. The `.value` of a Flax variable is not one."""
    return tuple(
        "".join(groups) for groups in _KEY.findall(re.sub(r"\]\.(raw_)?value$", "]", path))
    )


def is_jaxpr(value: Value) -> bool:
    return isinstance(getattr(value, "jaxpr", value), core.Jaxpr)


def jaxprs_in(params: Params) -> Iterator[Any]:
    """The jaxprs among a primitive's parameters."""
    for value in params.values():
        yield from filter(is_jaxpr, value if isinstance(value, tuple) else (value,))


def map_constants(
    change: Callable[[Any], Any], params: Params, done: MutableMapping[Any, Any]
) -> dict[str, Any]:
    """A primitive's parameters, with `change` applied to all that their jaxprs captured.

    `done` remembers what each jaxpr became.
    """

    def atoms(items: Sequence[Any]) -> list[Value]:
        return [Literal(change(x.val), x.aval) if isinstance(x, Literal) else x for x in items]

    def equation(eqn: Eqn) -> Any:
        inner = {name: rebuilt(value) for name, value in eqn.params.items()}
        return eqn.replace(invars=atoms(eqn.invars), params=inner)

    def rebuilt(value: Value) -> Any:
        if isinstance(value, tuple) and any(map(is_jaxpr, value)):
            return getattr(value, "_make", tuple)(map(rebuilt, value))
        if not is_jaxpr(value):
            return value
        if value not in done:
            jaxpr, consts = open_jaxpr(value)
            new = jaxpr.replace(eqns=[*map(equation, jaxpr.eqns)], outvars=atoms(jaxpr.outvars))
            if jaxpr is not value or consts:
                new = value.replace(jaxpr=new, consts=[*map(change, consts)])
            done[value] = new
        return done[value]

    return {name: rebuilt(value) for name, value in params.items()}


def has_own_jvp_rule(params: Params) -> bool:
    """Whether a custom derivative is known to be JAX's. `defjvps` hides whose its rules are."""
    rule = params.get("jvp_jaxpr_fun")
    file = (rule and rule.debug_info.func_filename) or ""
    return file.startswith(JAX_DIR) and not file.endswith("custom_derivatives.py")


def has_effects(eqn: Eqn) -> bool:
    """Whether a user could see an equation run. JAX calls some callbacks pure, but they count."""
    harmless = private.NamedAxisEffect | private.ShapeAssertionEffect
    return any(not isinstance(effect, harmless) for effect in eqn.effects) or _calls_back(eqn)


def _calls_back(eqn: Eqn) -> bool:
    """Nothing else inside an equation shows: a Pallas kernel writes to refs, but to its own."""
    inner = (inner for jaxpr in jaxprs_in(eqn.params) for inner in open_jaxpr(jaxpr)[0].eqns)
    return eqn.primitive.name.endswith(("_callback", "debug_print")) or any(map(_calls_back, inner))


def jvp_rule(params: Params, operands: int) -> tuple[list[Any], list[Any]]:
    """The equations of a `custom_jvp_call`'s rule that read no tangent, and those that do."""
    count = operands - params["num_consts"]
    try:
        jaxpr = params["jvp_jaxpr_fun"].call_wrapped(*[False] * count)[0]
    except Exception:  # The rule is the user's code, and may hold tracers that are long gone.
        return [], []
    linear, parts = set(map(id, jaxpr.invars[-count:])), (list[Any](), list[Any]())
    for eqn in jaxpr.eqns:
        if reads := not linear.isdisjoint(map(id, eqn.invars)):
            linear.update(map(id, eqn.outvars))
        parts[reads].append(eqn)
    return parts


def label(value: Value, name: str) -> Any:
    """`value`, through the primitive behind `checkpoint_name`, which has every rule and no cost."""
    return private.name_p.bind(value, name=name)


def raw_frames(traceback: Traceback) -> list[RawFrame]:
    """A traceback's frames, outermost first."""
    return list(zip(*traceback.raw_frames()))[::-1]


def traced_frames(traceback: Traceback | None) -> list[RawFrame]:
    """A traceback's frames, outermost first, from where JAX last began to trace a function.

    Anything further out belongs to whoever called that function first, as its jaxpr is cached.
    """
    frames = []
    for code, offset in zip(*traceback.raw_frames()) if traceback else ():
        if code.co_name in _TRACING_STARTS and code.co_filename == _TRACERS_FILE:
            break
        frames.append((code, offset))
    return frames[::-1]


def line_of(frame: RawFrame) -> int:
    return private.Traceback.code_addr2line(*frame)


def name_stack(stack: Any) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The named scopes in a name stack, and its transformations such as "jvp"."""
    scopes = [part.name for part in stack.stack if isinstance(part, private.Scope)]
    others = [part.name for part in stack.stack if not isinstance(part, private.Scope)]
    return tuple(scopes), tuple(others)


def bind(primitive: Primitive, args: Sequence[Value], params: Params) -> list[Value]:
    """Apply a primitive, given its parameters as a jaxpr holds them."""
    bound = primitive.get_bind_params(params)
    if isinstance(bound, tuple):  # Before jax 0.10, sub-functions came first, as arguments.
        results = primitive.bind(*bound[0], *args, **bound[1])
    else:
        results = primitive.bind(*args, **bound)
    return list(results) if primitive.multiple_results else [results]


def compile_eager(primitive: Primitive, avals: Sequence[Aval], params: Params) -> None:
    """Compile the program that an eager `bind` on uncommitted arrays will run, if it has one."""
    if getattr(primitive.impl, "func", None) is private.apply_primitive:
        private.xla_primitive_callable(primitive, **params).lower(*specs_of(avals)).compile()


def specs_of(avals: Sequence[Aval]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in avals]


def stacked_type(aval: Aval, length: int) -> Aval:
    """The type of what a `scan` stacks from rows of this type."""
    sharding = aval.sharding.update(spec=jax.P(None, *aval.sharding.spec))
    return aval.update(shape=(length, *aval.shape), sharding=sharding)


def row_type(aval: Aval) -> Aval:
    sharding = aval.sharding.update(spec=jax.P(*aval.sharding.spec[1:]))
    return aval.update(shape=aval.shape[1:], sharding=sharding)


def with_weak_type(value: Value, aval: Aval) -> Any:
    """`value`, weakly typed exactly when `aval` is."""
    if getattr(typeof(value), "weak_type", False) == getattr(aval, "weak_type", False):
        return value
    convert = core.primitives.convert_element_type_p
    return convert.bind(value, new_dtype=aval.dtype, weak_type=aval.weak_type, sharding=None)
