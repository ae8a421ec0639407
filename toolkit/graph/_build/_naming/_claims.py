"""Gathering what the user's code calls each tensor, and which scope each node is in."""

from __future__ import annotations

import collections
import dataclasses
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from ...._compat import jaxprs
from ...._source import Result, Store
from ..._ir import CONSTANT, INPUT, PARAMETER, Body, Loop, Node, Tensor, walk
from ..._lookup import GRADIENTS, RESULT, Leaves, Scope, TreePath
from .._op_groups import is_number
from .._origins import Origin
from ._calls import CallRecord, CallTree, Event, Events, Returned, Transitions
from ._library_calls import LibraryCall, find_library_calls
from ._modules import Module, ModuleNamer, class_of
from ._results import Results
from ._tree_paths import TreePaths


class Renaming(NamedTuple):
    """A call of `name` that renames the node that made its value."""

    origin: Origin
    tensor: Tensor


class Claim(NamedTuple):
    """A variable that was given a tensor."""

    variable: str
    scope: str  # Of the function that has the variable.
    tensor: Tensor
    whole: bool  # It stands for the tensor's node, and not for one slot among several.


@dataclasses.dataclass(frozen=True, eq=False)
class TreeClaim:
    """A variable that was given a pytree."""

    variable: str
    scope: str
    leaves: Leaves
    whole: bool = False  # It is all that a call returned.
    names_nodes: bool = True  # If not, only a leaf whose path has a word in it names its node.
    is_repeated: bool = False  # One line made all the leaves, and they have no keys of their own.


class ScopeFinding(NamedTuple):
    path: str  # Within its body.
    scope: Scope
    returned: Leaves | None


@dataclasses.dataclass
class BodyFindings:
    """What is known of one body, apart from single tensors and nodes."""

    scopes: list[ScopeFinding] = dataclasses.field(default_factory=list)
    trees: list[TreeClaim] = dataclasses.field(default_factory=list)
    library_calls: Sequence[LibraryCall] = ()


class Survey:
    """Is told things while a graph is recorded, and then studies the calls behind its nodes."""

    def __init__(self, origins: Mapping[Node, Origin]) -> None:
        self.held: dict[Tensor, list[str]] = {}  # Arguments, and what the user's variables hold.
        self.parameters: list[tuple[Tensor, str]] = []  # The arguments of jitted functions.
        self.marks = collections.defaultdict[Node, list[Renaming]](list)  # By the node before.
        self.returns = collections.defaultdict[Node, list[Returned]](list)  # Likewise.
        self.outlive: dict[Node, Sequence[Tensor]] = {}  # What the program still had after a node.
        self.claims: list[Claim] = []  # For each tensor, the innermost function's come first.
        self.scope_of: dict[Node, str] = {}  # Such as `blocks/1/linear/`, within its body.
        self._origins = origins
        self._transitions: Transitions = {}
        self.top = BodyFindings()
        self.inner: dict[Body, BodyFindings] = {}  # A body comes after those in it.

    def hold(self, tensor: Tensor, name: str) -> None:
        self.held.setdefault(tensor, []).append(name)

    def holds(self, tensor: Tensor, name: str) -> bool:
        return name in self.held.get(tensor, ())

    def study(
        self, body: Body, returned: Leaves, search: Callable[[], Iterable[tuple[Tensor, str]]]
    ) -> None:
        """Study a body before anything is pruned. `search` finds names for its weights."""
        paths = TreePaths(search)
        for tensor, names in self.held.items():
            for name in names if tensor.node.op in (INPUT, CONSTANT) else ():
                paths.add(tensor, name)
        roots = {names[0].partition("/")[0] for names in self.held.values()}
        for tensor, name in self.parameters:  # A library's `jit` spells the same tree otherwise.
            if tensor not in self.held or name.partition("/")[0] not in roots:
                paths.add(tensor, name)
        self.top = self._study(body, body.results, returned, paths, None)
        if returned and () not in returned:
            self.top.trees.append(TreeClaim(RESULT, "", returned, names_nodes=False))
        self._claim_held(self.top.trees)
        self._drop_hoisted()

    def _drop_hoisted(self) -> None:
        """In a loop's `y = x + bias`, JAX may lift out the broadcast of `bias`. It is not `y`."""

        def key(tensor: Tensor, claim: Claim) -> object:
            origin = self._origins.get(claim.tensor.node)
            shown = (f.code for f in origin.op_stack.frames if f.is_shown) if origin else iter(())
            traced = next(shown, None)  # The function that JAX traced.
            return tensor, claim.variable, traced

        in_loops = {
            key(operand, claim)
            for claim in self.claims
            for node in claim.tensor.node.enclosing()
            if isinstance(node.inner, Loop) and "jvp" in node.transforms
            for operand in node.inputs[: node.inner.consts]
        }
        if in_loops:
            self.claims = [
                claim for claim in self.claims if key(claim.tensor, claim) not in in_loops
            ]

    def _study(
        self,
        body: Body,
        wanted: Sequence[Tensor],
        returned: Leaves | None,
        paths: TreePaths,
        outer: Module | None,
    ) -> BodyFindings:
        events = self._events(body, wanted)
        while True:
            tree = CallTree(events, self._transitions)
            modules = ModuleNamer(tree, paths, outer)
            modules.label()
            if modules.restarts.keys() <= events.restarts.keys():
                break
            events.restarts |= modules.restarts
        results, found = Results(tree, paths, self._origins), BodyFindings()
        tree.root.returned = returned
        self._visit(tree.root, tree, results, paths, found.trees)
        for scope in tree.scopes:
            facts = Scope(scope.label, scope.other_labels, class_of(scope))
            found.scopes.append(ScopeFinding(scope.path[:-1], facts, results.of_scope(scope)))
        found.library_calls = list(find_library_calls(tree))
        for (origin, node, _, backward), within in zip(events.items, tree.scope_of):
            self.scope_of[node] = within.path if within else ""
            if (
                node.inner
                and not backward
                and origin is self._origins[node]
                and self._is_deep(node)
            ):
                for inner in node.bodies:
                    results_of = _forward_results(node, inner)
                    module = modules.module_of(within)
                    self.inner[inner] = self._study(inner, results_of, None, paths, module)
        return found

    def _is_deep(self, node: Node) -> bool:
        """Whether a node's bodies may hold variables or scopes. Most of a library's do not."""
        if not node.is_library_call:
            return True
        if (called := node.params.get("jaxpr")) and jaxprs.defined_in(called).startswith(
            jaxprs.JAX_DIR
        ):
            return False
        return any(
            self._origins[inner].scopes for inner in walk(node.bodies[0]) if inner in self._origins
        )

    def _events(self, body: Body, wanted: Sequence[Tensor]) -> Events:
        events = Events()
        items, last_read, zeros = events.items, events.last_read, self._zeros_for_backward(body)
        for node in body.nodes:
            origin = self._origins.get(node)
            backward = node.phase == "backward"
            is_forward = not (backward or (origin and origin.recomputed))
            for tensor in node.inputs:
                if is_forward or tensor.phase == "backward":
                    last_read[tensor] = len(items)
                else:
                    events.saved.add(tensor)
            if origin is None or node.op in (CONSTANT, PARAMETER):
                pass
            elif is_forward and node in zeros:
                self.scope_of[node] = GRADIENTS
            elif is_forward:
                items.append(Event(origin, node, [t for t in node.outputs if t.phase == "forward"]))
            elif backward and (origin.transposed or "jvp" not in origin.transforms):
                items.append(Event(origin, node, node.outputs, backward=True))
            for mark in self.marks.get(node, ()):
                items.append(Event(mark.origin, mark.tensor.node, [mark.tensor]))
            if node in self.returns and items:
                events.returns.setdefault(len(items) - 1, []).extend(self.returns[node])
            if node in self.outlive:
                last_read.update((t, len(items)) for t in self.outlive[node] if _escapes(t))
        last_read.update(dict.fromkeys(wanted, sys.maxsize))
        return events

    def _zeros_for_backward(self, body: Body) -> set[Node]:
        """JAX makes these after the loss, with the stack of a loop that has long returned."""
        zeros = {
            node
            for node in body.nodes
            if node.op == "broadcast_in_dim" and "jvp" in node.transforms
            if is_number(node.inputs[0], 0) and not self._origins[node].stack.lacks_tangent
        }
        if zeros:
            zeros -= {t.node for node in body.nodes if node.phase == "forward" for t in node.inputs}
        return zeros.difference(tensor.node for tensor in body.results)

    def _visit(
        self,
        call: CallRecord,
        tree: CallTree,
        results: Results,
        paths: TreePaths,
        trees: list[TreeClaim],
    ) -> None:
        """Make the claims of the functions beneath a call."""
        if call.returned:
            results.pass_down(call)
        for run in call.runs:
            is_users = run.frame.is_users
            for position, inner in enumerate(run.calls):
                if inner.runs:
                    self._visit(inner, tree, results, paths, trees)
                if not (is_users or _updates_weights(inner, tree)):
                    continue
                scope = inner.scope.path if inner.scope else ""
                for store, leaves in results.assignments(run, position):
                    variable = store.variable.removeprefix(".")
                    if variable == "_":
                        continue
                    if (tensor := leaves.get(())) and is_users:
                        self.claims.append(Claim(variable, scope, tensor, _is_whole(store, tensor)))
                    elif not tensor and (is_users or _has_words(leaves)):
                        trees.append(self._tree_claim(variable, scope, store, leaves))
                        for path, leaf in leaves.items() if _has_words(leaves) else ():
                            if leaf:
                                paths.add(leaf, "/".join(map(str, (variable, *path))))
            # The history of a lazy array may have only some of a loop's iterations.
            if is_users and tree.root.returned:
                scope = run.calls[0].scope.path if run.calls[0].scope else ""
                for variable, leaves in results.filled_lists(run):
                    trees.append(TreeClaim(variable, scope, leaves, names_nodes=False))

    def _tree_claim(self, variable: str, scope: str, store: Store, leaves: Leaves) -> TreeClaim:
        origins = (self._origins.get(tensor.node) for tensor in leaves.values() if tensor)
        stacks = {origin and origin.stack.shown for origin in origins}
        is_repeated = len(stacks) == 1 and not _has_words(leaves) and max(map(len, leaves)) == 1
        return TreeClaim(
            variable, scope, leaves, isinstance(store.value, Result), True, is_repeated
        )

    def _claim_held(self, trees: list[TreeClaim]) -> None:
        """Make a tree of each variable in which the user holds results, or captured arrays."""
        by_variable = collections.defaultdict[str, dict[TreePath, Tensor]](dict)
        for tensor, names in self.held.items():
            for variable, *path in (name.split("/") for name in names):
                if path and tensor.node.op != INPUT:
                    by_variable[variable][tuple(path)] = tensor
        for variable, leaves in by_variable.items():
            held = set(leaves.values())
            same = [
                c
                for c in trees
                if (c.variable, c.scope) == (variable, "")
                and not held.isdisjoint(c.leaves.values())
            ]
            if not same:
                trees.append(TreeClaim(variable, "", leaves))
            elif len(leaves) >= len(same[-1].leaves):  # These paths were seen, and not worked out.
                trees[trees.index(same[-1])] = dataclasses.replace(same[-1], leaves=leaves)


def _updates_weights(call: CallRecord, tree: CallTree) -> bool:
    """Whether Flax is calling Optax, for a user whose code has no variable for the new weights."""
    if not (call.frame and call.frame.is_framework and call.runs):
        return False
    if call.runs[0].frame.is_users or call.runs[0].frame.is_framework:
        return False
    return len(call.results) + len(tree.unread(call.start, call.end)) > 1


def _escapes(tensor: Tensor) -> bool:
    """Whether the program's own code is what kept it, and not JAX for a backward pass."""
    return "jvp" not in tensor.node.transforms or "transpose" in tensor.node.transforms


def _has_words(leaves: Leaves) -> bool:
    return any(not str(key).isdigit() for path in leaves for key in path)


def _is_whole(store: Store, tensor: Tensor) -> bool:
    if isinstance(store.value, Result) or tensor.slot:
        return not tensor.slot
    return sum(other.phase == tensor.phase for other in tensor.node.outputs) == 1


def _forward_results(node: Node, body: Body) -> Sequence[Tensor]:
    """The results of one of a node's bodies, without the residuals that differentiation added."""
    if isinstance(node.inner, Loop) and body is node.inner.test:
        return body.results
    pairs = zip(body.results, node.outputs)
    return [result for result, output in pairs if output.phase == result.phase]
