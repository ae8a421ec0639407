"""Write the badges and each notebook's install cell: `python binder/links.py`.

They are made from the repository's public address, which is kept in address.txt beside this file.
"""

import json
import pathlib
import re
import sys
import urllib.parse

ROOT = pathlib.Path(__file__).parents[1]
BRANCH = "main"
FIRST = "tutorials/01_a_spike_in_hindsight.ipynb"
PACKAGES = {"sklearn": "scikit-learn"}  # Those that are not named after their module.
INCLUDED = {"jax", "numpy", "toolkit", *sys.stdlib_module_names}

_FROM_CLONE = """\
from importlib.util import find_spec
from pathlib import Path

if not find_spec("toolkit"):
    if not Path("../binder/links.py").exists():
        raise RuntimeError("Run `%pip install PATH` first, with the path of a copy of the project.")
    %pip install -q .."""

_FROM_ANYWHERE = """\
from importlib.util import find_spec
from pathlib import Path

if not find_spec("toolkit"):
    if Path("../binder/links.py").exists():
        %pip install -q ..
    else:
        %pip install -q git+https://github.com/{repository}"""


def repository_of(address: str) -> str:
    """`owner/name` from a GitHub address, or nothing from an empty one."""
    address = address.strip()
    pattern = r"(?:https://github\.com/|git@github\.com:)([\w-]+/[\w.-]+?)(?:\.git)?/?"
    if match := re.fullmatch(pattern, address):
        return match[1]
    if address:
        raise SystemExit(
            f"binder/address.txt holds {address!r}. Colab opens notebooks only from GitHub, "
            "so write https://github.com/OWNER/NAME, or leave the file empty."
        )
    return ""


def badges(repository: str, notebook: str) -> str:
    if not repository:
        return ""
    colab, binder = "https://colab.research.google.com", "https://mybinder.org"
    query = urllib.parse.urlencode({"labpath": notebook})
    return (
        f"[![Open in Colab]({colab}/assets/colab-badge.svg)]"
        f"({colab}/github/{repository}/blob/{BRANCH}/{notebook})\n"
        f"[![Open in Binder]({binder}/badge_logo.svg)]"
        f"({binder}/v2/gh/{repository}/{BRANCH}?{query})\n"
    )


def with_badges(text: str, repository: str, notebook: str) -> str:
    between = r"(?<=<!-- badges -->\n).*?(?=<!-- /badges -->)"
    return re.sub(between, badges(repository, notebook), text, flags=re.DOTALL)


def install_cell(repository: str, code: str) -> str:
    """Code that installs toolkit, and what `code` uses, where they are missing."""
    modules = set(re.findall(r"^(?:import|from) (\w+)", code, flags=re.MULTILINE)) - INCLUDED
    if "toolkit.tensorboard(" in code:
        modules.add("tensorboard")
    lines = [
        "# This cell installs what is missing, and otherwise does nothing.",
        _FROM_ANYWHERE.format(repository=repository) if repository else _FROM_CLONE,
    ]
    if names := sorted(modules):
        needs = f"needs = {json.dumps(names)}"
        if len(needs) > 100:  # As Ruff formats it.
            needs = "".join(["needs = [\n", *(f'    "{name}",\n' for name in names), "]"])
        lines += [
            needs,
            "if not all(map(find_spec, needs)):",
            f"    %pip install -q {' '.join(PACKAGES.get(name, name) for name in names)}",
        ]
    return "\n".join(lines)


def files(root: pathlib.Path) -> dict[pathlib.Path, str]:
    """What each file that depends on the address should hold."""
    repository = repository_of((root / "binder" / "address.txt").read_text("utf-8-sig"))
    readme = root / "README.md"
    texts = {readme: with_badges(readme.read_text("utf-8"), repository, FIRST)}
    for path in sorted([*root.glob("tutorials/*.ipynb"), *root.glob("notebooks/*.ipynb")]):
        notebook = json.loads(path.read_text("utf-8"))
        title, install, *rest = notebook["cells"]
        if install.get("id") != "install":
            raise SystemExit(f'The second cell of {path} must have the id "install".')
        code = "\n".join("".join(cell["source"]) for cell in rest if cell["cell_type"] == "code")
        text = with_badges("".join(title["source"]), repository, path.relative_to(root).as_posix())
        title["source"] = text.splitlines(keepends=True)
        install["source"] = install_cell(repository, code).splitlines(keepends=True)
        texts[path] = json.dumps(notebook, indent=1, sort_keys=True, ensure_ascii=False) + "\n"
    return texts


if __name__ == "__main__":
    for file, content in files(ROOT).items():
        if file.read_text("utf-8") != content:
            file.write_text(content, "utf-8")
            print(f"Wrote {file.relative_to(ROOT)}")
