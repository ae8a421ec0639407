"""What is drawn, as data."""

import collections

import hypothesis
import jax
import jax.numpy as jnp
import pytest
from hypothesis import strategies as st

import toolkit
from tests.graph import models
from tests.viz.programs import by_hand, control_flow, training_step
from toolkit.graph import Body, walk
from toolkit.viz import _labels
from toolkit.viz._outline import Group, is_literal
from toolkit.viz._repeats import find_repeats
from toolkit.viz._with_values import picture_of


def names(picture):
    return {box.node.name for box in picture.view.boxes if box.node}


def links(picture):
    return {(e.source.node.name, e.target.node.name) for e in picture.view.edges}


def assert_nothing_is_lost(picture):
    """Each node is in just one box, and each tensor that crosses boxes is on an edge or a stub.

    In an overview it may be among the weights of the box that reads it.
    """
    view, held = picture.view, collections.Counter()
    for box in view.boxes:
        inside = walk(Body((), tuple(box.members), ()))
        held.update(box.members if box.ends_cluster else inside)
    assert held == collections.Counter(walk(picture.graph.body))
    arriving = {(t, link.target) for link in (*view.edges, *view.stubs) for t in link.tensors}
    arriving |= {(t, box) for box, weights in view.weights.items() for t in weights}
    for node, box in view.box_of.items():
        for tensor in () if box.ends_cluster else node.inputs:
            near = is_literal(tensor.node) or view.box_of[tensor.node] is box
            assert near or (tensor, box) in arriving


@pytest.mark.parametrize("make", [training_step, control_flow])
@pytest.mark.parametrize("budget", [1, 2, 10, 50, 300, 5000])
def test_collapsing_keeps_to_the_budget_and_loses_nothing(make, budget):
    picture = picture_of(make(), max_boxes=budget)
    assert len(picture.view.boxes) <= budget
    assert_nothing_is_lost(picture)


@st.composite
def graphs(draw):
    paths = st.lists(st.sampled_from(["a", "b_0", "b_1", "gradients", ""]), max_size=3)
    rows = []
    for i in range(draw(st.integers(1, 90))):
        reads = draw(st.lists(st.integers(0, i - 1), max_size=2)) if i else []
        rows.append(("/".join([*draw(paths), f"n{i}"]), reads, {}))
    return by_hand(rows)


@hypothesis.settings(max_examples=40)
@hypothesis.given(graphs(), st.integers(1, 60), st.randoms(use_true_random=False))
def test_any_graph_after_any_clicks_loses_nothing(graph, budget, random):
    picture = picture_of(graph, max_boxes=budget)
    assert len(picture.view.boxes) <= budget
    for _ in range(4):
        groups = [box.part for box in picture.view.boxes if isinstance(box.part, Group)]
        if groups := groups + [cluster.group for cluster in picture.view.clusters]:
            picture.toggle(random.choice(groups))
        assert_nothing_is_lost(picture)
        picture.reveal(node := random.choice(graph.nodes))
        assert node.name in names(picture)


def test_a_training_step_shows_its_model_with_like_layers_folded():
    picture = picture_of(training_step())
    assert len(picture.view.boxes) < 30
    counts = {c.group.label: c.group.count for c in picture.view.clusters}
    assert counts == {"Model": 1, "Block_0 … Block_5": 6, "Block_0": 1}
    closed = {box.part.label: box.part.count for box in picture.view.boxes if not box.node}
    assert closed["Block_1 … Block_5"] == 5
    assert {"params", "embed", "LayerNorm_0", "head", "gradients"} <= set(closed)
    assert "updates, moments = optimizer.update(grads, moments)" in closed


def rows_of(picture):
    boxes = (box for box in picture.view.boxes if box.members[-1].phase != "input")
    return [_labels.title(box).split("(")[0] for box in sorted(boxes, key=order_in(picture.graph))]


def order_in(graph):
    position = {node: i for i, node in enumerate(graph.nodes)}
    return lambda box: position[box.members[-1]]


def test_the_first_picture_of_a_model_has_its_layers_and_its_loss():
    apply, model = models.in_equinox()

    def objective(model, x):
        return jnp.square(apply(model, x) - 1).mean()

    def step(model, x):
        loss, grads = jax.value_and_grad(objective)(model, x)
        return loss, jax.tree.map(jnp.subtract, model, grads)

    picture = picture_of(toolkit.trace(step, model, models.X))
    assert {"q", "k", "v", "out"} <= set(rows_of(picture)[:-10])
    assert rows_of(picture)[-10:] == [
        *("x", "up", "tanh", "down", "x_1", f"blocks/1 … blocks/2  {_labels.TIMES}2"),
        *("head", "loss = jnp.square", "gradients", "return loss, jax.tree.map"),
    ]
    facts = {_labels.title(box): _labels.summary(box, picture.view) for box in picture.view.boxes}
    assert facts["up"] == "Linear · f32[7,6] · 30 weights"
    assert_nothing_is_lost(picture)
    opened = picture_of(picture.graph, open="Block_1/Attention")
    assert "Transformer/blocks/1/attn/dot_general_1" in names(opened)


def test_a_model_of_plain_functions_is_drawn_by_its_lines():
    def mix(w, x):
        return jax.nn.softmax(x @ w @ x.T / 2) @ x

    def block(w, x):
        x = x + mix(w, x * 2)
        x = x + jnp.tanh(x @ w) @ w
        return x

    def objective(ws, x):
        for w in ws:
            x = block(w, x)
        loss = jnp.square(x).mean()
        return loss

    picture = picture_of(toolkit.trace(objective, [jnp.eye(4)] * 8, models.X))
    assert rows_of(picture) == ["x = x + mix", "x = x + jnp.tanh", "x = block", "loss = jnp.square"]
    assert [(c.group.label, c.group.count) for c in picture.view.clusters] == [
        ("x = block(w, x)", 8)
    ]


def test_long_edges_into_the_backward_pass_are_stubs():
    view = picture_of(training_step(), max_boxes=400).view
    crossing = [
        link
        for link in (*view.edges, *view.stubs)
        if link.target.members[-1].phase == "backward" and link.tensors[0].phase == "forward"
    ]
    assert sum(link in view.stubs for link in crossing) > len(crossing) / 2


def test_loops_and_branches_are_clusters_and_library_calls_stay_closed():
    graph = control_flow()
    picture = picture_of(graph)
    owners = [c.group.owner.op for c in picture.view.clusters if c.group.owner]
    assert owners == ["scan", "cond", "while"]
    bodies = [c.group.label for c in picture.view.clusters if c.group.kind == "body"]
    assert bodies == ["false", "true", "test", "body"]
    h = graph.node("h")
    assert ("x", h.parent.bodies[0].parameters[1].name) in links(picture)
    assert h in [edge.source.node for edge in picture.view.edges if edge.carried]
    assert not picture.view.stubs
    qr = graph.node("q")
    assert not any(node.parent is qr for node in picture.view.box_of)
    assert any(node.parent is qr for node in picture_of(graph, open="q").view.box_of)


def test_scalar_constants_are_written_on_their_readers():
    picture = picture_of(control_flow())
    assert not any(box.node.op == "constant" for box in picture.view.boxes)
    assert ", 0.25)" in next(line for line in str(picture).splitlines() if "spare =" in line)


def test_a_scope_opens_by_its_path_or_a_tail():
    for name in "Model/Block_4/Dense_1", "Block_4/Dense_1":
        shown = names(picture_of(training_step(), open=name))
        assert "Model/Block_4/Dense_1/dot_general" in shown
        assert "Model/Block_4/Dense_0/dot_general" not in shown


def test_a_neighbourhood_reaches_as_far_as_its_radius():
    graph = by_hand([(f"n{i}", [i - 1] if i else [], {}) for i in range(9)])
    assert names(picture_of(graph, focus="n4", radius=1)) == {"n3", "n4", "n5"}
    picture = picture_of(graph, focus="n4:0")
    assert names(picture) == {"n2", "n3", "n4", "n5", "n6"}
    assert [t.name for stub in picture.view.stubs for t in stub.tensors] == ["n1:0"]


def test_a_path_holds_only_what_lies_between_in_either_order():
    reads = [[], [0], [0], [1, 2], [1], [], [3, 5]]
    graph = by_hand([(name, r, {}) for name, r in zip("abcdefg", reads)])
    for focus in ("a", "g"), ("g", "a"):
        assert names(picture_of(graph, focus=focus)) == set("abcdg")
    with pytest.raises(toolkit.ToolkitError, match="No path joins e and g"):
        picture_of(graph, focus=("e", "g"))


def test_focus_reaches_into_and_out_of_loops():
    graph = control_flow()
    h = graph.node("h")
    assert {h.name, h.parent.name} < names(picture_of(graph, focus="h"))
    for focus in ("x", "h"), ("h", "end"), (h.parent.name, "h"):
        shown = names(picture_of(graph, focus=focus))
        assert {graph.node(name).name for name in focus} <= shown
        assert "spare" not in shown


def test_every_node_can_be_focused_on():
    graph = control_flow()
    for node in walk(graph.body):
        picture = picture_of(graph, focus=node.name)
        assert node in picture.view.box_of
        assert picture.to_graphviz().source.count("penwidth=2.5") == 1


@pytest.mark.parametrize("shape", ["chain", "scopes", "fan"])
def test_a_huge_graph_is_still_a_small_picture(shape):
    rows = [
        (
            f"s{i // 3}/n{i}" if shape == "scopes" else f"n{i}",
            [0 if shape == "fan" else i - 1] if i else [],
            {"op": f"op{hash((i,)) % 1009}"},
        )
        for i in range(20_000)
    ]
    picture = picture_of(graph := by_hand(rows))
    assert 1 < len(picture.view.boxes) <= 50
    picture.reveal(graph.nodes[12_345])
    assert graph.nodes[12_345].name in names(picture) and len(picture.view.boxes) < 130
    assert len(picture_of(graph, focus=graph.nodes[0].name).view.boxes) <= 50


def test_an_unrolled_loop_folds_with_its_count():
    def unrolled(x):
        for _ in range(200):
            x = jnp.sin(x)
            x = x @ x
        return x

    picture = picture_of(toolkit.trace(unrolled, jnp.eye(2)))
    assert [cluster.group.count for cluster in picture.view.clusters] == [200]
    assert len(names(picture_of(picture.graph, fold=False, max_boxes=500))) == 401


@hypothesis.given(st.lists(st.integers(0, 2), max_size=40))
def test_repeats_are_real_and_do_not_overlap(items):
    done = 0
    for start, period, count in find_repeats(items):
        assert start >= done and count > 1
        done = start + period * count
        assert items[start:done] == items[start : start + period] * count


def test_a_graph_with_nothing_in_it_draws():
    assert "<svg" in toolkit.trace(lambda: None).to_graphviz().pipe("svg", encoding="utf-8")


def test_symbolic_sizes_are_shown():
    shape = jax.export.symbolic_shape("batch, 2*n")
    graph = toolkit.trace(lambda x: jnp.sin(x).sum(0), jax.ShapeDtypeStruct(shape, jnp.float32))
    assert "f32[batch,2*n]" in graph.to_graphviz().source
