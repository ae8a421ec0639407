"""How the derivative code of a graph stands to one forward tensor.

For `y = exp(x)`, the VJP of `exp` reads `y`, and so do the VJPs of the operations that read `y`.
After an edit of `y`, the first must still get the old value, and the others the new one. They may
read it through the outputs of one loop and the operands of another, or compute it again under
`checkpoint`.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator

from .._edges import flows, inputs_across
from .._ir import CONSTANT, IDENTITY, PARAMETER, Body, Loop, Node, Tensor
from .._op_traits import Trait, ops_with
from .._walk import upstream
from ._draft import HOLDS_NAME, Draft, Use

# With a result of the operand's own type, these may be transposed to nothing.
_UNCHANGING = ops_with(
    Trait.COPIES | Trait.CASTS | Trait.PLACES | Trait.RESHAPES | Trait.BROADCASTS
)
_UNCHANGING |= {"reduce_sum", "reduce_precision", "sub"}


class Unclear(Exception):
    """The graph does not settle what an edit does to its backward pass. The message says why."""


class Derivatives:
    """The derivative code of each node of a draft, as it is now."""

    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self.position = {node: i for i, node in enumerate(draft.nodes())}
        self._code = collections.defaultdict[Node, list[Node]](list)
        self._uses = collections.defaultdict[Tensor, list[Use]](list)
        bodies = [draft.graph.body]
        for node in self.position:
            owner = node.differentiates
            if owner and not (node.parent and node.parent.differentiates is owner):
                self._code[owner].append(node)
            bodies += node.bodies
            for position, tensor in enumerate(node.inputs):
                self._uses[tensor].append(Use(node, position))
        for body in bodies:
            for position, tensor in enumerate(body.results):
                self._uses[tensor].append(Use(body, position))
        self.losses = {t.loss for node in self.position for t in node.outputs if t.loss}

    def uses(self, tensor: Tensor) -> list[Use]:
        return self._uses.get(tensor, [])

    def forward_uses(self, tensor: Tensor) -> list[Use]:
        """Its uses by the program's own code, and as a result that is not just a residual."""
        return [use for use in self.uses(tensor) if self._is_forward(use)]

    def _is_forward(self, use: Use) -> bool:
        reader = use.reader
        if isinstance(reader, Node) and reader.params == HOLDS_NAME:
            return bool(self.forward_uses(reader.outputs[use.position]))
        if isinstance(reader, Node):
            return reader.phase == "forward" and not is_recomputed(reader)
        holder = self.draft.holder(reader)
        if holder is None or (isinstance(holder.inner, Loop) and reader is holder.inner.test):
            return True
        return holder.outputs[use.position].phase == "forward"

    def forward_readers(self, tensor: Tensor) -> list[Node]:
        return [use.reader for use in self.forward_uses(tensor) if isinstance(use.reader, Node)]

    def sums_of(self, tensor: Tensor) -> list[Tensor]:
        """The tensors that hand their cotangent to this one just as it is."""
        outputs = (t for reader in self.forward_readers(tensor) for t in reader.outputs)
        return [total for total in outputs if tensor in passed_to(total)]

    def given_to(self, tensor: Tensor) -> list[Tensor]:
        """For a parameter, its operand and any result that is carried to it."""
        return inputs_across(tensor.node) if tensor.node.op == PARAMETER else []

    def taken_from(self, result: Use) -> list[Tensor]:
        """What a body's result becomes: an output, and for a carry the next parameter too."""
        assert isinstance(result.reader, Body)
        holder = self.draft.holder(result.reader)
        found = (to for source, to in flows(holder) if source is result.tensor) if holder else ()
        return list(found)

    def runs_of_line(self, node: Node) -> list[Node]:
        """The forward nodes that do the same at the same place in the code, this one included."""
        alike = (n for n in self.position if (n.op, n.stack) == (node.op, node.stack))
        return [n for n in alike if n.phase == "forward" and not is_recomputed(n)]

    def code(self, node: Node) -> list[Node]:
        return self._code.get(node, [])

    def parts(self, node: Node) -> list[Tensor]:
        """The cotangents that a node's derivative code gives its operands, before any sum."""
        code = [part for part in self.code(node) if part.op != CONSTANT]
        own = {
            part
            for part in code
            if part.op != "add_any" or {t.node for t in part.inputs} <= {*code}
        }

        def leaves(use: Use) -> bool:
            if isinstance(use.reader, Node):
                return use.reader not in own
            holder = self.draft.holder(use.reader)
            is_residual = holder and (holder.phase == "forward" and self.code(holder))
            return not is_residual

        made = (tensor for part in code if part in own for tensor in part.outputs)
        return [tensor for tensor in made if any(map(leaves, self.uses(tensor)))]

    def totals(self, part: Tensor) -> list[Tensor]:
        """A part of a cotangent, and the running totals that it goes into."""
        found = [part]
        for total in found:
            readers = (use.reader for use in self.uses(total))
            found += [n.outputs[0] for n in readers if isinstance(n, Node) and n.op == "add_any"]
        return found

    def is_differentiated(self, node: Node) -> bool:
        """Whether it has derivative code that is not dead. In forward mode that lies inside it."""
        own = [t for t in node.outputs if t.phase == "backward" and node.phase == "forward"]
        code = self.code(node)
        uses = (use for part in code for tensor in part.outputs for use in self.uses(tensor))
        return any(use.reader not in code for use in uses) or any(map(self._is_read, own))

    def _is_read(self, tensor: Tensor) -> bool:
        return any(getattr(use.reader, "params", None) != HOLDS_NAME for use in self.uses(tensor))

    def own_reads(self, tensor: Tensor, owner: Node) -> list[Use]:
        """Where the derivative code of a node reads a tensor."""
        return [
            Use(node, position)
            for node in self.code(owner)
            for position, operand in enumerate(node.inputs)
            if tensor in self.sources(operand)
        ]

    def stray_reads(self, tensor: Tensor) -> list[Use]:
        """Where the code of a custom rule reads a tensor, and the graph does not say whose rule."""
        return [
            Use(node, position)
            for node in filter(is_stray, self.position)
            for position, operand in enumerate(node.inputs)
            if tensor in self.sources(operand)
        ]

    def sources(self, tensor: Tensor) -> Iterator[Tensor]:
        """A tensor, and those that were only handed on to make it, as a residual is."""
        yield tensor
        node, holder = tensor.node, tensor.node.parent
        if node.op == PARAMETER and holder:
            body = self.draft.body(node)
            position, loop = body.parameters.index(node), holder.inner
            if not (isinstance(loop, Loop) and 0 <= position - loop.consts < loop.carries):
                yield from self.sources(holder.operands_for(body)[position])
        elif node.op == "reduce_precision":  # `checkpoint` puts one on each value that it saves.
            yield from self.sources(node.inputs[0])
        elif not (isinstance(node.inner, Loop) and tensor.slot < node.inner.carries):
            for body in node.bodies:
                yield from self.sources(body.results[tensor.slot])

    def recomputations(self, tensor: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """The tensors that compute it again, and those that may, for all that is known."""
        first, known, possible = tensor.node, list[Tensor](), list[Tensor]()
        for node in filter(is_recomputed, self.position):
            alike = [t for t in node.outputs if (t.shape, t.dtype) == (tensor.shape, tensor.dtype)]
            if first_run(node) is first:
                same = self._same_outputs(node, tensor)
                known += same or ()
                possible += alike if same is None else ()
            elif not node.repeats and (node.op, node.stack) == (first.op, first.stack):
                pairs = zip(node.inputs, first.inputs)
                possible += alike if all(self._may_repeat(*pair) for pair in pairs) else ()
        return known, possible

    def _same_outputs(self, node: Node, tensor: Tensor) -> list[Tensor] | None:
        """The outputs of a recomputed node that repeat a tensor, or None if that is unclear.

        A loop or a branch that is run again lacks the outputs that the backward pass can spare.
        """
        if not node.inner:
            return [node.outputs[tensor.slot]]
        ours, theirs = (
            [t for t in n.outputs if t.type == tensor.type and self._is_users(t)]
            for n in (tensor.node, node)
        )
        if len(ours) == len(theirs):
            return [theirs[ours.index(tensor)]] if tensor in ours else None
        return None if theirs else []

    def _is_users(self, output: Tensor) -> bool:
        """Whether an output of a node with a body is more than a residual of that node."""
        loop, first = output.node.inner, first_run(output.node)
        if isinstance(loop, Loop) and output.slot < loop.carries:
            return True
        return any(not is_code_of(use.reader, first) for use in self.uses(output))

    def _may_repeat(self, again: Tensor, first: Tensor) -> bool:
        if again.node.op == CONSTANT and first.node.op == CONSTANT:
            return True
        found = [tensor.node for tensor in self.sources(again)]
        if any(is_recomputed(node) and not node.repeats and node.inputs for node in found):
            return True
        return not {*map(first_run, found)}.isdisjoint(t.node for t in self.sources(first))


def is_recomputed(node: Node) -> bool:
    return node.op != CONSTANT and bool(node.repeats or node.name.startswith("recomputed/"))


def is_code_of(reader: Node | Body, node: Node) -> bool:
    return isinstance(reader, Node) and reader.differentiates is node


def first_run(node: Node) -> Node:
    while node.repeats:
        node = node.repeats
    return node


def is_stray(reader: Node | Body) -> bool:
    """Whether it is backward code that is no forward node's, as that of a custom rule can be."""
    if not isinstance(reader, Node) or reader.phase != "backward" or reader.op == "add_any":
        return False
    around = reader.parent and reader.parent.differentiates
    return reader.differentiates in (None, around) and reader.op not in (PARAMETER, CONSTANT)


def is_literal(tensor: Tensor) -> bool:
    """Whether it is a literal, which unlike a captured array cannot have been differentiated."""
    return tensor.node.op == CONSTANT and not tensor.shape and not tensor.loss


def passed_to(tensor: Tensor) -> list[Tensor]:
    """The operands that get a tensor's cotangent just as it is."""
    node = tensor.node
    if node.op == IDENTITY:
        operands = node.inputs[tensor.slot :][:1]
    elif node.op in ("add", "add_any") and not node.inner:
        operands = node.inputs
    else:
        operands = node.inputs[:1] if node.op in _UNCHANGING and not node.inner else ()
    return [t for t in operands if t.type == tensor.type and not is_literal(t)]


def terms_of(tensor: Tensor) -> list[Tensor]:
    """A tensor, and then all that were only added up or copied to make it."""
    return list(upstream([tensor], passed_to))
