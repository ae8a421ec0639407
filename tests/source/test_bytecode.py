"""Loops are found in bytecode, on each version of Python, for both names and steps."""

import contextlib
import functools
import sys

import jax.numpy as jnp
import pytest

import toolkit
from toolkit._source import CallStack


def in_a_handler(call):
    try:
        raise KeyError
    except KeyError:
        for _ in range(2):
            call(1)
    call(0)


def after_a_handler(call):
    call(0)
    try:
        int("x")
    except ValueError as error:
        call(0 * len(error.args))
    call(0)


def ending_in_a_with(call):
    for _ in range(2):
        with contextlib.suppress(KeyError):
            call(1)
    with contextlib.suppress(KeyError):
        call(0)
    call(0)


def ending_in_a_handler(call):
    for _ in range(2):
        try:
            call(1)
        except KeyError:
            continue
    call(0)


def nested(call):
    for _ in range(2):
        call(1)
        count = 2
        while count:
            count -= 1
            call(2)
    [call(0) for _ in range(2)]


def frame_of(frame):
    return CallStack.from_raw([(frame.f_code, frame.f_lasti)]).frames[0]


@pytest.mark.parametrize(
    "program", [in_a_handler, after_a_handler, ending_in_a_with, ending_in_a_handler, nested]
)
def test_the_loop_statements_around_a_call(program):
    expected, found = [], []

    def call(loops):
        expected.append(loops)
        found.append(sum(loop.is_statement for loop in frame_of(sys._getframe(1)).loops))

    program(call)
    assert found == expected != []


def test_calls_that_hide_a_loop():
    found = []

    def call(*args):
        found.append(frame_of(sys._getframe(1)).hides_loop)

    call()
    list(map(call, [0]))
    functools.reduce(call, [0, 0])
    assert found == [False, True, True]


class Layer:
    def __call__(self, x):
        return jnp.tanh(x)


def test_a_loop_in_a_handler_numbers_its_layers():
    def f(x):
        try:
            raise KeyError
        except KeyError:
            for layer in Layer(), Layer():
                x = layer(x)
        return x

    graph = toolkit.trace(f, jnp.ones(2))
    assert [node.name for node in graph.nodes if node.op == "tanh"] == ["Layer/x", "Layer_1/x"]


def test_a_loop_in_a_handler_has_steps():
    x = jnp.ones(2)
    with toolkit.lazy():
        try:
            raise KeyError
        except KeyError:
            for _ in range(100):
                x = jnp.sin(x)
        graph = toolkit.graph_of(x)
    assert [node.op for node in graph.nodes].count("sin") == 1
