"""Each tutorial runs from top to bottom, and shows what its text says that it shows."""

import json
import os
import pathlib

import nbclient
import nbformat
import numpy as np
import pytest

from tests.summary.reading import load

ROOT = pathlib.Path(__file__).parents[2]
FIRST, *LATER = sorted(ROOT.glob("tutorials/*.ipynb"))

# For each tutorial, words that the output of the cell with that id must have.
SHOWS = {
    "01": {"graph": "Dense_0/kernel", "debug": "Step 131", "tensorboard": "<iframe"},
    "02": {
        "pending": "Computed: False",
        "recompiles": "keeps changing",
        "metrics": "went from f32[1] to f32[2]",
        "answer": "0.4290 before, and 0.4290 now",
    },
    "03": {"slots": "read by ['add']", "scopes": "block_11", "answer": "f32[8,8]"},
    "04": {"li": "dot_general", "pt": "iteration 5", "answer": "Iteration 20"},
    "05": {
        "why": "at step 37",
        "look": "1 of 16 elements",
        "why-backward": "`sqrt` has an infinite derivative",
        "watch": "Step 37",
        "answer": "Nothing is wrong",
    },
    "06": {"view": "<iframe"},
    "07": {"run": "0.4537, and its graph gives 0.4537", "save": "0.4537", "symbolic": "(3, 8)"},
    "08": {"choose": "id=1", "why": "shard 2 of 4", "answer": "Nothing is wrong"},
}


def run(path, folder, *more):
    """The text of each cell's output by its id. `more` is code to run afterwards, as `more-N`."""
    notebook = nbformat.read(path, as_version=4)
    notebook.cells += [nbformat.v4.new_code_cell(c, id=f"more-{i}") for i, c in enumerate(more)]
    private = dict.fromkeys(("TMPDIR", "IPYTHONDIR", "JUPYTER_DATA_DIR"), str(folder))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {**private, "PYTHONPATH": str(ROOT)}.items():
            patch.setenv(name, value)
        nbclient.execute(notebook, cwd=os.fspath(folder), timeout=600, startup_timeout=300)

    texts = {cell.id: "".join(map(text_of, cell.get("outputs", ()))) for cell in notebook.cells}
    assert not texts["install"]
    assert not [text for cell, text in texts.items() if "Warning" in text and cell != "recompiles"]
    for cell, words in SHOWS[path.name[:2]].items():
        assert words in texts[cell]
    return texts


def text_of(output):
    data = output.get("data", {})
    return output.get("text", "") + data.get("text/plain", "") + data.get("text/html", "")


def test_the_first_tutorial_learns_as_eager_jax_does(tmp_path):
    (train,) = (c.source for c in nbformat.read(FIRST, as_version=4).cells if c.id == "train")
    report = "print([accuracy, toolkit.metrics().ops, np.array(losses).tolist()])"
    texts = run(FIRST, tmp_path, "%lazy off", report, train, report)
    accuracy, ops, lazy = json.loads(texts["more-1"])
    _, ops_after_eager, eager = json.loads(texts["more-3"])

    assert accuracy >= 0.95
    assert ops == ops_after_eager > 0
    np.testing.assert_allclose(lazy, eager, rtol=1e-3)
    curve = load(tmp_path / "runs" / "digits").Scalars("loss")
    assert [event.step for event in curve] == list(range(len(lazy)))
    np.testing.assert_allclose([event.value for event in curve], lazy, rtol=1e-4)


@pytest.mark.parametrize("path", LATER, ids=lambda path: path.stem)
def test_a_later_tutorial(path, tmp_path):
    run(path, tmp_path)
    if path.stem.endswith("tensorboard"):
        by_name, by_hand, gradients = (
            load(tmp_path / "runs" / "disc" / name).Tags()
            for name in ("by_name", "by_hand", "gradients")
        )
        assert (len(by_name["scalars"]), len(by_name["histograms"])) == (1, 2)
        assert by_hand["images"] == ["belief"]
        assert len(gradients["histograms"]) == 3
