"""The package's shape: its layers, its use of JAX's private modules, and what importing it does."""

import ast
import pathlib
import subprocess
import sys

import toolkit

ROOT = pathlib.Path(toolkit.__file__).parent
LAYERS = [
    {"_compat", "errors", "_progress"},
    {"graph", "_display"},
    {"runtime", "capture"},
    {"viz", "summary", "profile", "_timing", "_magic_fields"},
    {"debugger"},
    {"_magics", "__main__"},
    {"__init__"},
]
LEVEL = {part: level for level, parts in enumerate(LAYERS) for part in parts}
# `Graph` has methods, such as `to_graphviz`, that import a higher layer when they are called.
MAY_IMPORT_UPWARD_IN_A_METHOD = ROOT / "graph" / "_graph.py"


def imports(path):
    """The absolute name of each thing that a file imports, and whether that is at its top."""
    tree, package = ast.parse(path.read_text("utf-8")), path.relative_to(ROOT.parent).parts[:-1]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name.split("."), node in tree.body) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = list(package[: len(package) + 1 - node.level]) if node.level else []
            module = base + (node.module.split(".") if node.module else [])
            yield from (([*module, alias.name], node in tree.body) for alias in node.names)


def part_of(path):
    return path.relative_to(ROOT).parts[0].removesuffix(".py")


def test_layers_import_only_downward():
    upward = [
        f"{path.relative_to(ROOT)} imports {'.'.join(name)}"
        for path in ROOT.rglob("*.py")
        for name, at_top in imports(path)
        if name[0] == "toolkit" and name[1] != part_of(path)
        if LEVEL[name[1]] >= LEVEL[part_of(path)] and (LEVEL[name[1]] or LEVEL[part_of(path)])
        if at_top or path != MAY_IMPORT_UPWARD_IN_A_METHOD
    ]
    assert upward == []


def test_only_compat_imports_private_jax():
    users = {
        part_of(path)
        for path in ROOT.rglob("*.py")
        if "jax._src" in (text := path.read_text("utf-8")) or "jaxlib" in text
    }
    assert users == {"_compat"}


def test_importing_starts_no_backend_and_needs_no_notebook():
    script = """
import sys, toolkit
assert not {"IPython", "ipywidgets", "tensorflow", "tensorboardX"} & set(sys.modules)
assert str(toolkit.devices(cpus=3)).startswith("3 devices")
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT.parent)
