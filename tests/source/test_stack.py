"""Call stacks are interned, and tell whose each frame is wherever the package's files lie."""

import gc
import pathlib
import weakref

import jax
import jax.numpy as jnp

import toolkit
from toolkit._compat import jaxprs, tracing
from toolkit._source import CallStack, is_user_file


def here():
    return CallStack.from_raw(jaxprs.raw_frames(tracing.traceback_here()))


def test_a_line_keeps_its_stack_when_python_specialises_it():
    def through_a_builtin():
        return next(iter(here, None))

    first, *rest = [through_a_builtin() for _ in range(200)]
    assert all(stack is first for stack in rest)
    assert first is not here()


def test_interning_keeps_no_code_alive():
    code = compile("stack = here()", "<cell>", "exec")
    exec(code, space := {"here": here})
    assert code in [frame.code for frame in space["stack"].frames]
    alive = weakref.ref(code)
    del code, space
    gc.collect()
    assert alive() is None


def test_all_of_the_package_and_nothing_beside_it_is_ours():
    root = pathlib.Path(toolkit.__file__).parent
    assert [path for path in root.rglob("*.py") if is_user_file(str(path))] == []
    assert is_user_file(__file__)
    assert is_user_file(f"{root}_experiments/train.py")


def test_a_vjp_that_lazy_mode_calls_is_not_another_differentiation():
    stacks = []

    @jax.custom_vjp
    def identity(x):
        return x

    def forward(x):
        stacks.append(here())
        return x, None

    identity.defvjp(forward, lambda _, cotangent: (cotangent,))

    def differentiations():
        stacks.clear()
        jax.grad(lambda x: identity(jnp.sin(x)))(1.0)
        return {len(stack.differentiations) for stack in stacks}

    assert differentiations() == {1}
    with toolkit.lazy():
        assert differentiations() == {1}
