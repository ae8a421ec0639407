"""Files that are damaged, foreign, too new or too large, and writes that fail."""

import contextlib
import json
import os
import pickle
import random
import resource
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import toolkit
from toolkit._compat import primitives
from toolkit.errors import FileFormatError


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    def program(x):
        y = jax.lax.scan(lambda c, v: (jax.nn.relu(c * v), c), 1.0, x)[1]
        positive = y[0] > 0
        return jax.lax.cond(positive, jnp.sin, jnp.cos, y.at[jnp.array([0])].add(1)).sum()

    path = tmp_path_factory.mktemp("good") / "good.run"
    toolkit.debug(jax.jit(jax.grad(program)), jnp.ones(3)).save(path)
    return path


def rewritten(good, path, **members):
    with zipfile.ZipFile(good) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, members.get(name.partition(".")[0]) or old.read(name))
    return path


def document_of(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("graph.json"))


def test_each_kind_of_bad_file_is_named(good, tmp_path):
    path = tmp_path / "bad"
    np.savez(tmp_path / "other.npz", x=1)
    contents = {
        b"": "was not written by",
        pickle.dumps([1]): "was not written by",
        (tmp_path / "other.npz").read_bytes(): "was not written by",
        good.read_bytes()[:-100]: "truncated or damaged",
    }
    for data, message in contents.items():
        path.write_bytes(data)
        with pytest.raises(FileFormatError, match=message):
            toolkit.load(path)
    members = {
        "version 2, and this toolkit": {"format": '{"format": "jax-lazy-toolkit", "version": 2}'},
        "past the limit": {"graph": " " * 50_000_000},
        "levels of nesting": {"graph": "[" * 100_000},
    }
    for message, changed in members.items():
        with pytest.raises(FileFormatError, match=message):
            toolkit.load(rewritten(good, path, **changed))
    for absent in tmp_path / "absent", tmp_path:
        with pytest.raises(toolkit.ToolkitError, match="Cannot open"):
            toolkit.load(absent)


@pytest.mark.parametrize("change", [-64, -1, 1, 64])
def test_arrays_of_the_wrong_length_are_refused(good, tmp_path, change):
    with zipfile.ZipFile(good) as archive:
        data = archive.read("arrays.bin")
    wrong = data[:change] if change < 0 else bytes(change) + data
    with pytest.raises(FileFormatError, match=r"arrays\.bin has"):
        toolkit.load(rewritten(good, tmp_path / "odd", arrays=wrong))


def test_a_url_is_not_taken_for_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graph = toolkit.trace(jnp.negative, 1.0)
    with pytest.raises(toolkit.ToolkitError, match="a local file"):
        graph.save("gs://bucket/step.run")
    graph.save(f"file://{tmp_path}/step.run")
    assert os.listdir() == ["step.run"]


def test_an_operation_that_this_jax_lacks_spoils_only_what_needs_it(good, tmp_path):
    document = document_of(good)
    node = next(node for node in document["nodes"] if node["name"].endswith("positive"))
    node["op"] = "ffi_call"
    debugger = toolkit.load(rewritten(good, tmp_path / "odd", graph=json.dumps(document)))
    tensor = debugger.graph.tensor(node["name"])
    assert debugger.value(tensor.node.inputs[0]) == 1
    with pytest.raises(toolkit.ToolkitError, match="has no ffi_call"):
        debugger.value(tensor)


def test_a_file_cannot_name_a_primitive_that_calls_out():
    words = "callback", "call", "ffi", "print", "feed"
    assert [name for name in primitives.by_name() if any(word in name for word in words)] == []


def test_fuzzing_finds_only_our_own_errors(good, tmp_path):
    rng, path, data = random.Random(0), tmp_path / "fuzzed", good.read_bytes()
    for _ in range(300):
        at = rng.randrange(len(data))
        path.write_bytes(data[:at] + rng.randbytes(rng.randrange(3)) + data[at + 1 :])
        with contextlib.suppress(toolkit.ToolkitError):
            toolkit.load(path)
    opened = 0
    for _ in range(400):
        part = document = document_of(good)
        key = rng.choice([*document, *["nodes", "runs", "bodies"] * 4])
        while isinstance(part[key], dict | list) and part[key] and rng.random() < 0.9:
            part = part[key]
            key = rng.choice(list(part) if isinstance(part, dict) else range(len(part)))
        part[key] = rng.choice([None, -1, 0, 1, 7, 10**30, 0.5, "", "x", True, [], {}, [[0]]])
        with contextlib.suppress(toolkit.ToolkitError):
            loaded = toolkit.load(rewritten(good, path, graph=json.dumps(document)))
            opened += 1
            if isinstance(loaded, toolkit.Debugger):
                for line in "lt", "ls", f"li -r {loaded.graph.outputs[0].name}":
                    str(loaded.command(line))
    assert 0 < opened < 400


def test_a_failed_save_leaves_the_old_file(tmp_path):
    path, limits = tmp_path / "run", resource.getrlimit(resource.RLIMIT_FSIZE)
    path.write_text("old")
    debugger = toolkit.debug(jnp.sin, jnp.ones(100_000))
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(toolkit.ToolkitError, match="Cannot save"):
            debugger.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (os.listdir(tmp_path), path.read_text()) == (["run"], "old")
