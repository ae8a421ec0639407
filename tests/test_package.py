"""The package's shape: its layers, its use of JAX's private modules, and what importing it does."""

import ast
import collections
import graphlib
import pathlib
import re
import subprocess
import sys

import toolkit

ROOT = pathlib.Path(toolkit.__file__).parent
LAYERS = [
    {"errors", "_cache"},
    {"_compat"},
    {"_display", "_progress", "_source", "_values"},
    {"graph"},
    {"replay"},
    {"runtime", "analysis"},
    {"viz", "summary", "profile"},
    {"debugger"},
    {"_api", "_ipython", "_runner"},
    {"__main__", "_pytest"},
    {""},
]
LEVEL = {part: level for level, parts in enumerate(LAYERS) for part in parts}
# `Graph` has methods, such as `to_graphviz`, that import what they need when they are called.
MAY_IMPORT_ANYTHING_IN_A_METHOD = "graph._graph"


def module_name(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(parts).removesuffix("__init__").rstrip(".")


FILES = {module_name(path): path for path in sorted(ROOT.rglob("*.py"))}
TREES = {name: ast.parse(path.read_text("utf-8")) for name, path in FILES.items()}
PACKAGES = {name for name, path in FILES.items() if path.name == "__init__.py"}


def folder_of(name):
    return name if name in PACKAGES else name.rpartition(".")[0]


def is_inside(name, package):
    return not package or f"{name}.".startswith(f"{package}.")


def imports(name):
    """The modules of toolkit that a module imports, in functions and for typing too."""
    for node in ast.walk(TREES[name]):
        if isinstance(node, ast.ImportFrom) and node.level:
            if name == MAY_IMPORT_ANYTHING_IN_A_METHOD and node not in TREES[name].body:
                continue
            folders = [part for part in folder_of(name).split(".") if part]
            base = [*folders[: len(folders) + 1 - node.level], *filter(None, [node.module])]
            for alias in node.names:
                module = ".".join([*base, alias.name])
                yield module if module in FILES else ".".join(base)


EDGES = [(name, other) for name in FILES for other in dict.fromkeys(imports(name))]


def test_layers_import_only_downward():
    parts = {(name, other): (name.split(".")[0], other.split(".")[0]) for name, other in EDGES}
    upward = [edge for edge, (a, b) in parts.items() if a != b and LEVEL[b] >= LEVEL[a]]
    assert upward == []


def test_there_is_no_import_cycle():
    sorter = graphlib.TopologicalSorter()
    for name, other in EDGES:
        sorter.add(name, other)
    assert len(list(sorter.static_order())) > 100  # It raises `CycleError`, which lists one.


def test_folders_import_only_what_other_folders_export():
    reaching_in = [
        (name, other)
        for name, other in EDGES
        if other.rpartition(".")[2].startswith("_")
        and not is_inside(folder_of(name), other.rpartition(".")[0])
    ]
    assert reaching_in == []


def test_each_folder_is_small_and_says_how_it_works():
    sizes = collections.Counter(folder_of(name) for name in FILES.keys() - PACKAGES)
    assert {folder: size for folder, size in sizes.items() if size > 14} == {}
    terse = [name for name in PACKAGES if len(ast.get_docstring(TREES[name]).split()) < 25]
    assert terse == []


def test_no_class_name_is_defined_twice():
    homes = collections.defaultdict(list)
    for name, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(name)
    assert {kind: names for kind, names in homes.items() if len(names) > 1} == {}


def test_only_compat_uses_private_jax():
    private = re.compile(r"jax\._src|import jaxlib|from jaxlib")
    users = {
        name.split(".")[0]
        for name, path in FILES.items()
        if private.search(path.read_text("utf-8"))
    }
    assert users == {"_compat"}


def test_importing_starts_no_backend_and_needs_no_notebook():
    script = """
import sys, toolkit
assert "jax" not in sys.modules
import toolkit.graph
from toolkit import *
assert why is toolkit.why and "why" in dir(toolkit) and toolkit.errors.ToolkitError is ToolkitError
assert not {"IPython", "ipywidgets", "tensorflow", "tensorboardX"} & set(sys.modules)
assert str(toolkit.devices(cpus=3)).startswith("3 devices")
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT.parent)


def test_no_public_name_is_hidden_by_a_module():
    assert FILES.keys().isdisjoint(toolkit.__all__)
