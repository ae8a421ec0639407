"""Run the notebooks of real work, and save them with their outputs: `python -m notebooks`."""

import argparse
import pathlib
import sys
import time

import nbclient
import nbformat


def run(source: pathlib.Path, folder: pathlib.Path) -> bool:
    """Run one notebook in `folder`, and save it there, as far as it got."""
    notebook = nbformat.read(source, as_version=4)

    def report(cell: nbformat.NotebookNode, cell_index: int) -> None:
        print(f"{source.stem}: cell {cell_index + 1} of {len(notebook.cells)}", flush=True)

    try:
        nbclient.execute(notebook, cwd=str(folder), on_cell_execute=report)
    except (nbclient.exceptions.CellExecutionError, nbclient.exceptions.DeadKernelError) as error:
        print(error, file=sys.stderr)
        return False
    finally:
        nbformat.write(notebook, folder / source.name)
    return True


def main() -> int:
    here = pathlib.Path(__file__).parent
    sources = {path.stem: path for path in sorted(here.glob("*.ipynb"))}
    parser = argparse.ArgumentParser(prog="python -m notebooks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(sources)}")
    parser.add_argument("--out", type=pathlib.Path, default="runs/notebooks", metavar="FOLDER")
    given = parser.parse_args()
    names = [pathlib.Path(name).stem for name in given.names] or list(sources)
    if unknown := [name for name in names if name not in sources]:
        parser.error(f"there is no notebook {unknown[0]!r}. Choose from {', '.join(sources)}.")
    if given.out.resolve() == here.resolve():
        parser.error("--out would overwrite the notebooks themselves. Choose another folder.")

    given.out.mkdir(parents=True, exist_ok=True)
    failures = 0
    for name in names:
        start = time.monotonic()
        passed = run(sources[name], given.out)
        failures += not passed
        outcome = f"{'ran in' if passed else 'FAILED after'} {time.monotonic() - start:.0f} s"
        print(f"{given.out / sources[name].name} {outcome}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
