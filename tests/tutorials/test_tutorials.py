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
    "01": {
        "history": "step 170: a spike",
        "why": "Rows 5, 17 and 40 of 64",
        "debug": "Step 170",
        "plot": "zeros of hidden",
        "tensorboard": "<iframe",
        "answer": "grads/Dense_0/kernel",
    },
    "02": {
        "why": "at step 37",
        "look": "1 of 16 elements",
        "why-backward": "`sqrt` has an infinite derivative",
        "watch": "Step 37",
        "answer": "Nothing is wrong",
    },
    "03": {"slots": "read by ['add']", "scopes": "block_11", "answer": "f32[8,8]"},
    "04": {"li": "dot_general", "pt": "iteration 5", "answer": "Iteration 20"},
    "05": {
        "check": "3 findings",
        "repair": "Nothing found",
        "test": "read-out-of-bounds, on line 9\nouter-broadcast, on line 10",
        "answer": "params/limit gets no gradient",
    },
    "06": {"view": "<iframe"},
    "07": {
        "program": "0.4537",
        "intervene": "0.2014",
        "set": "to 0.3422",
        "diff": "part at clipped",
        "save": "0.4537",
        "answer": "in place of smooth: 14.57",
    },
    "08": {"choose": "id=1", "why": "shard 2 of 4", "answer": "Nothing is wrong"},
    "09": {
        "pending": "Computed: False",
        "recompiles": "keeps changing",
        "metrics": "went from f32[1] to f32[2]",
        "answer": "0.4290 before, and 0.4290 now",
    },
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


# The first tutorial's run again, in plain JAX and with the logging that it left out.
LOGGED = """
%lazy off
state, losses = TrainState.create(apply_fn=model.apply, params=params, tx=state.tx), []
for epoch in range(8):
    for batch in batches(epoch):
        state, loss = train_step(state, *batch)
        losses.append(float(loss))
print(losses)
"""


def test_the_first_tutorial_writes_in_hindsight_what_plain_jax_computes(tmp_path):
    texts = run(FIRST, tmp_path, LOGGED)
    losses, written = json.loads(texts["more-0"]), load(tmp_path / "runs" / "digits")

    curve = written.Scalars("train_step/loss")
    assert [event.step for event in curve] == list(range(200))
    np.testing.assert_allclose([event.value for event in curve], losses, rtol=1e-4)
    accuracy = written.Scalars("evaluate/accuracy")
    assert [event.step for event in accuracy] == list(range(24, 200, 25))
    weights = [tag for tag in written.Tags()["histograms"] if "params" in tag]
    assert [len(written.Histograms(tag)) for tag in weights] == [200] * 4
    assert accuracy[5].value > 0.9 > 0.8 > accuracy[6].value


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
