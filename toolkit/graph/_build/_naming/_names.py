"""Giving nodes the names that their authors would recognise."""

from __future__ import annotations

import collections
import operator
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ...._compat import jaxprs
from ..._ir import CONSTANT, INPUT, PARAMETER, Body, Branch, Loop, Node, Tensor, set_fields, walk
from ..._lookup import GRADIENTS, RECOMPUTED, Leaves, Scope, Tree, TreePath
from .._origins import Origin
from ._claims import BodyFindings, Claim, ScopeFinding, Survey, TreeClaim
from ._library_calls import LibraryCall, wrap_calls

# When two things want one name, the lower rank gets it.
_CHOSEN, _ARGUMENT, _MODULE, _VARIABLE, _HELD = range(5)


class Names(NamedTuple):
    """The fields of a `Graph` that hold names, apart from those of its nodes."""

    aliases: dict[str, Tensor]
    scopes: dict[str, Scope]
    trees: dict[str, Tree]


class _Candidate(NamedTuple):
    """A name that a node or a tensor would take if it is free."""

    rank: int
    scope: str
    leaf: str
    owner: Node | Tensor | TreeClaim  # A tensor takes the name as an alias.


class Namer:
    """Hands out the names of one graph, once a `Survey` has studied it."""

    def __init__(self, origins: Mapping[Node, Origin], survey: Survey) -> None:
        self.chosen: dict[Node, str] = {}  # By `name`.
        self.titles: dict[Node, str] = {}  # What to call some nodes in place of their `op`.
        self._origins, self._survey = origins, survey
        self._held, self._scopes = survey.held, survey.scope_of
        self._claims = collections.defaultdict[Node, list[Claim]](list)
        self._trees = collections.defaultdict[Node, list[TreeClaim]](list)  # By their last nodes.
        self._tree_names: dict[TreeClaim, Tree] = {}
        self._aliased: dict[Tensor, str] = {}  # The first alias of each.
        self._modules: set[str] = set()  # Their scopes.
        self._roots: set[str] = set()  # The arguments, whose names no other tree may take.
        self._names = Names({}, {}, {})
        self._taken: dict[str, Node | Tensor | Tree] = {}
        self._reserved: set[str] = set()
        self._repeats: collections.Counter[str] = collections.Counter()
        self._kept: set[Node] = set()
        self._wanted: set[Node] = set()  # Those that something of the user's may name.
        self._findings: dict[Body, BodyFindings] = {}

    def name(self, body: Body) -> Names:
        """Make nodes of the library's functions, and name every node."""
        findings = self._findings = {**self._survey.inner, body: self._survey.top}
        for part, found in findings.items():
            self._wrap_library_calls(part, found.library_calls)
        nodes = list(walk(body))
        self._kept = set(nodes)
        self._reserved = {self.chosen[node] for node in nodes if node in self.chosen}
        for claim in self._survey.claims:
            self._claims[claim.tensor.node].append(claim)
        self._wanted = {*self.chosen, *self._claims, *(tensor.node for tensor in self._held)}
        self._name_forward(body, "")
        self._name_derived(body, self._kept)
        for node in nodes:
            if origin := self._origins.get(node):
                set_fields(node, stack=origin.stack.shown)
        self._names.aliases.update((n, t) for n, t in self._taken.items() if isinstance(t, Tensor))
        return self._names

    def _wrap_library_calls(self, body: Body, calls: Sequence[LibraryCall]) -> None:
        for node in wrap_calls(body, calls, self.chosen) if calls else ():
            (inner,) = node.bodies
            last = inner.results[0].node
            self._scopes[node] = self._scopes.get(last, "")
            if last in self.chosen:
                self.chosen[node] = self.chosen.pop(last)
            for member in inner.nodes:
                self._scopes.pop(member, None)

    def _name_forward(self, body: Body, prefix: str) -> None:
        nodes = [n for n in body.nodes if n.phase != "backward" and not self._is_recomputed(n)]
        candidates: list[_Candidate] = []
        leaves: Mapping[Node, tuple[TreeClaim, TreePath]] = {}
        if findings := self._findings.get(body):
            for node in reversed(nodes):
                for tensor in node.inputs:
                    if tensor.node.op == CONSTANT and tensor not in self._held:
                        self._scopes[tensor.node] = self._scopes.get(node, "")
            candidates = self._name_scopes(findings.scopes, nodes, prefix)
            leaves = self._place_trees(findings.trees, nodes)
        wanted, plain = self._wanted, []
        for node in nodes:
            own = self._candidate(node) if node in wanted and node not in leaves else None
            if own:
                candidates.append(own)
            elif node not in leaves:
                plain.append(node)
            if node in wanted:
                candidates += self._aliases(node, own.leaf if own else self._word(node))
        derived = (node for node in body.nodes if node.phase == "backward" and node in wanted)
        candidates += [candidate for node in derived for candidate in self._aliases(node, None)]
        candidates.sort(key=operator.attrgetter("rank"))
        self._grant(prefix, candidates, plain)
        self._grant(prefix, [self._leaf(node, *leaves[node]) for node in nodes if node in leaves])
        for node in (node for node in nodes if node.inner):
            if node.is_library_call and len(node.outputs) > 1:
                self._label_results(node)
            for inner, inner_prefix in _bodies(node):
                self.titles.update(zip(inner.parameters, self._parameter_names(node, inner)))
                self._name_forward(inner, inner_prefix)

    def _name_scopes(
        self, scopes: Sequence[ScopeFinding], nodes: Sequence[Node], prefix: str
    ) -> list[_Candidate]:
        """Note the scopes that have nodes, and what they returned. A module's gets an alias."""
        paths = {self._scopes.get(node, "") for node in nodes}
        used = {path[:end] for path in paths for end, c in enumerate(path) if c == "/"}
        candidates, runs = [], collections.Counter[str]()
        for path, scope, leaves in scopes:
            if path in used:
                self._names.scopes.setdefault(prefix + path, scope)
                self._modules.update([path + "/"] if scope.module is not None else ())
                runs[path] += 1
                name = prefix + path + f"_{runs[path] - 1}" * (runs[path] > 1)
                if not (tree := self._tree(name, leaves)):
                    continue
                if scope.module is not None and (tensor := tree.leaves.get(())):
                    candidates.append(_Candidate(_MODULE, "", path, tensor))
                elif self._names.trees.setdefault(name, tree) is tree and scope.module is not None:
                    self._taken.setdefault(name, tree)
        return candidates

    def _tree(self, name: str, leaves: Leaves | None) -> Tree | None:
        kept = {p: t if t and t.node in self._kept else None for p, t in (leaves or {}).items()}
        return Tree(name, kept) if any(kept.values()) else None

    def _place_trees(
        self, claims: Sequence[TreeClaim], nodes: Sequence[Node]
    ) -> dict[Node, tuple[TreeClaim, TreePath]]:
        """Have each tree named along with its last node. Give the nodes that it will name."""
        leaves: dict[Node, tuple[TreeClaim, TreePath]] = {}
        self._roots.update(
            self._held[n.outputs[0]][0].split("/")[0] for n in nodes if n.op == INPUT
        )
        for claim in claims:
            made = [(p, t) for p, t in claim.leaves.items() if t and t.node in self._kept]
            if not made:
                continue
            self._trees[made[-1][1].node].append(claim)
            self._wanted.add(made[-1][1].node)
            is_one_node = claim.whole and len({tensor.node for _, tensor in made}) == 1
            for path, tensor in made:
                node = tensor.node
                has_name = node in self.chosen or any(c.whole for c in self._claims.get(node, ()))
                if has_name or node.op in (INPUT, PARAMETER, CONSTANT):
                    continue
                if sum(t.phase == "forward" for t in node.outputs) > 1:
                    leaves.update({node: (claim, ())} if is_one_node and node not in leaves else {})
                elif claim.names_nodes or not all(str(key).isdigit() for key in path):
                    leaves.setdefault(node, (claim, path))
        return leaves

    def _leaf(self, node: Node, claim: TreeClaim, path: TreePath) -> _Candidate:
        """Such as `new/dense/kernel`. The elements of a comprehension are `heads`, `heads_1`."""
        tree = self._tree_names[claim]
        label = tree.name.rpartition("/")[2]
        if not claim.is_repeated:
            label = "/".join(map(str, (label, *path)))
        elif node is not tree.tensors[0].node:
            label = claim.variable
        return _Candidate(_HELD, self._scopes.get(node, ""), label, node)

    def _label_results(self, node: Node) -> None:
        """Tell apart the many results of a library's jitted function, by their paths."""
        called = node.params.get("jaxpr")
        if called is None or jaxprs.defined_in(called).startswith(jaxprs.JAX_DIR):
            return
        paths = jaxprs.result_paths(called)
        if all(key.isdigit() for path in paths for key in path):
            return
        trees = (self._tree_names[claim] for claim in self._trees.get(node, ()))
        named = {t: n for tree in reversed([*trees]) for n, t in tree.named().items()}
        for tensor, path in zip(node.outputs, paths):
            name = self._aliased.get(tensor) or named.get(tensor)
            name = name or "/".join((node.name, "result", *path))
            if self._taken.setdefault(name, tensor) is tensor:
                set_fields(tensor, label=name)

    def _is_recomputed(self, node: Node) -> bool:
        return node in self._origins and self._origins[node].recomputed

    def _candidate(self, node: Node) -> _Candidate | None:
        """The user's word for a node, if there is one."""
        scope = self._scopes.get(node, "")
        claim = next((claim for claim in self._claims.get(node, ()) if claim.whole), None)
        held = self._held.get(node.outputs[0]) if len(node.outputs) == 1 else None
        if node in self.chosen:
            return _Candidate(_CHOSEN, scope, self.chosen[node], node)
        if held and node.op == INPUT:
            return _Candidate(_ARGUMENT, "", held[0], node)
        if claim:
            return _Candidate(_VARIABLE, scope, claim.variable, node)
        return _Candidate(_HELD, scope, held[0], node) if held else None

    def _aliases(self, node: Node, leaf: str | None) -> Iterator[_Candidate]:
        if node in self._trees:
            yield from (_Candidate(_VARIABLE, c.scope, c.variable, c) for c in self._trees[node])
        if node not in self._claims and self._held.keys().isdisjoint(node.outputs):
            return
        claims = self._claims.get(node, ())
        candidates = [_Candidate(_VARIABLE, c.scope, c.variable, c.tensor) for c in claims]
        candidates += [
            _Candidate(_HELD, "", name, t) for t in node.outputs for name in self._held.get(t, ())
        ]
        # For `h = self.linear(x)` the node is `linear/h`, and `h` is wanted in the caller too.
        scope = self._scopes.get(node, "")
        by_scope = scope in self._modules
        seen: set[object] = {(scope * by_scope, leaf, tensor) for tensor in node.outputs[:1]}
        for candidate in candidates:
            if (key := (candidate.scope * by_scope, candidate.leaf, candidate.owner)) not in seen:
                seen.add(key)
                yield candidate

    def _word(self, node: Node) -> str:
        return self.titles.get(node) or ("const" if node.op == CONSTANT else node.op)

    def _grant(
        self, prefix: str, candidates: Iterable[_Candidate], plain: Sequence[Node] = ()
    ) -> None:
        """Give out names: first those that are free, so that a suffix never takes a real `h_1`.

        The `plain` nodes come last, and take the names of their operations.
        """
        late: list[tuple[str, bool, Node | Tensor | TreeClaim]] = []
        for candidate in candidates:
            name = prefix + candidate.scope + candidate.leaf
            if isinstance(owner := candidate.owner, Tensor) and self._taken.get(name) is owner:
                continue
            is_reserved = candidate.rank != _CHOSEN and candidate.leaf in self._reserved
            if is_reserved or not self._is_free(name, owner):
                late.append((name, False, owner))
            else:
                self._give(name, owner)
        taken, reserved, scope_of = self._taken, self._reserved, self._scopes.get
        for node in plain:
            word = self._word(node)
            if (name := prefix + scope_of(node, "") + word) in taken or word in reserved:
                late.append((name, node.op == PARAMETER, node))
            else:
                self._give(name, node)
        for name, is_parameter, owner in late:
            self._give(self._free(name + "_in" * is_parameter, not is_parameter), owner)

    def _is_free(self, name: str, owner: Node | Tensor | TreeClaim) -> bool:
        """A node may take over the name of its one output, or share that of a tree it begins."""
        if (holder := self._taken.get(name)) is None:
            return not (isinstance(owner, TreeClaim) and name in self._roots)
        if isinstance(holder, Tensor):
            return isinstance(owner, Node) and owner.outputs == (holder,)
        return isinstance(holder, Tree) and holder.tensors[0].node is owner

    def _free(self, base: str, suffixed: bool = False) -> str:
        name = base
        while suffixed or name in self._taken or name.rpartition("/")[2] in self._reserved:
            self._repeats[base] += 1
            name, suffixed = f"{base}_{self._repeats[base]}", False
        return name

    def _give(self, name: str, owner: Node | Tensor | TreeClaim) -> None:
        if isinstance(owner, TreeClaim):
            tree = self._tree(name, owner.leaves)
            assert tree
            self._taken[name] = self._names.trees[name] = self._tree_names[owner] = tree
            return
        self._taken[name] = owner
        if isinstance(owner, Node):
            set_fields(owner, name=name)
        else:
            self._aliased.setdefault(owner, name)

    def _name_derived(self, body: Body, kept: Container[Node], outer: str = "") -> None:
        """Name derivative and recomputed code after the forward code, which has its names."""
        for node in body.nodes:
            if not node.name:
                self._give(self._free(self._derived_name(node, kept, outer)), node)
            for inner, prefix in _bodies(node) if node.inner else ():
                derived = node.name.startswith((GRADIENTS, RECOMPUTED))
                self._name_derived(inner, kept, prefix if derived else GRADIENTS + prefix)

    def _derived_name(self, node: Node, kept: Container[Node], outer: str) -> str:
        original, word = node.differentiates, self._word(node)
        if node.repeats is not None and node.repeats in kept and node.repeats.name:
            return RECOMPUTED + node.repeats.name.removeprefix(RECOMPUTED)
        if node.phase == "forward":
            return (outer if outer.startswith(RECOMPUTED) else RECOMPUTED) + word
        if (
            original is None
            or not original.name
            or (node.parent and original is node.parent.differentiates)
        ):
            return GRADIENTS + outer.removeprefix(GRADIENTS) + word
        name = GRADIENTS + original.name.removeprefix(GRADIENTS)
        return name if node.inner and original.inner else f"{name}/{word}"

    def _parameter_names(self, node: Node, body: Body) -> list[str]:
        """A loop's state is named as its body calls it, and anything else as it is outside."""
        loop = node.inner if isinstance(node.inner, Loop) else None
        names = [self._outside(tensor) for tensor in node.operands_for(body)]
        own = [self.titles.get(parameter) for parameter in body.parameters]
        if loop and body is loop.body and not all(own[loop.consts :]):
            own[loop.consts :] = self._state_names(loop)
        return [mine or outside for mine, outside in zip(own, names)]

    def _outside(self, tensor: Tensor) -> str:
        node = tensor.node
        claims = (c.variable for c in self._claims.get(node, ()) if c.tensor is tensor)
        if node.op == INPUT:
            return node.name
        return next(claims, None) or node.name.rpartition("/")[2] or self._word(node)

    def _state_names(self, loop: Loop) -> list[str]:
        """Names from the body's code, for a loop whose own were lost to a transformation."""
        origins = (self._origins[node] for node in loop.body.nodes if node in self._origins)
        frames = (p.stack.frames[d] for p in origins for d in p.stack.user_depths if d >= p.base)
        code = next((frame.code for frame in frames), None)
        carry, row = "carry", "x"
        if code and code.co_argcount == 2 and loop.test is None:
            carry, row = code.co_varnames[:2]
        counts = (
            (carry, loop.carries),
            (row, len(loop.body.parameters) - loop.consts - loop.carries),
        )
        return [
            f"{word}/{i}" if count > 1 else word for word, count in counts for i in range(count)
        ]


def _bodies(node: Node) -> list[tuple[Body, str]]:
    """The bodies of a node, each with the prefix of its names."""
    inner, prefix = node.inner, node.name + "/"
    if isinstance(inner, Branch):
        words = ["false", "true"] if len(inner.bodies) == 2 else range(len(inner.bodies))
        return [(body, f"{prefix}{word}/") for body, word in zip(inner.bodies, words)]
    if isinstance(inner, Loop) and inner.test:
        return [(inner.test, prefix + "test/"), (inner.body, prefix)]
    return [(body, prefix) for body in node.bodies]
