"""What JAX's own functions return, such as `tree.map`, `grad`, `scan` and `qr`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...._compat import jaxprs
from ...._compat.frames import Role
from ...._source import CodeFrame
from ..._ir import IDENTITY, Loop, Tensor
from ..._lookup import Leaves
from ._calls import CallRecord, CallTree, FunctionRun
from ._leaves import in_order, joined, only, tensors_of, tree_of, under
from ._statements import argument_word, expression_of, is_unpacked
from ._tree_paths import TreePaths

_IN_ORDER = {IDENTITY, "split", "unstack", "sort", "top_k", "approx_top_k", "qr", "eigh", "lu"}
_IN_ORDER |= {"optimization_barrier", "pure_callback", "io_callback", "pallas_call", "device_put"}
_GIVES_ALL = {"split", "unstack", "top_k", "cond"}  # No function of JAX's keeps one of these back.
_MOVES_BATCH = {"transpose", "broadcast_in_dim"}  # What `vmap` does to a result.


class JaxResults:
    """`of_run` gives what a function that JAX called returned. None means that it is not known."""

    def __init__(
        self, tree: CallTree, paths: TreePaths, of_run: Callable[[FunctionRun], Leaves | None]
    ) -> None:
        self._tree, self._events, self._paths, self._of_run = tree, tree.events, paths, of_run
        self.presumed: set[Tensor] = set()  # Taken for a whole result, for want of any other.

    def _beneath(self, call: CallRecord) -> Sequence[CodeFrame]:
        """JAX's frames between a call and the function or the operation that it leads to."""
        frames = self._events[call.start].origin.stack.frames
        first = call.runs[0] if call.runs and call.runs[0].calls[0].start == call.start else None
        return frames[call.depth + 1 : first.depth if first else None]

    def maps_tree(self, call: CallRecord) -> bool:
        return any(frame.role is Role.TREE_MAP for frame in self._beneath(call)[:2])

    def moves(self, call: CallRecord) -> dict[Tensor, Tensor] | None:
        """Where `vmap` put the results of a call's one run. None if JAX did more than that."""
        run, moves = call.runs[0], dict[Tensor, Tensor]()
        stack = self._events[run.calls[0].start].origin.stack
        if any(call.depth < depth < run.depth for depth in stack.differentiations):
            return None
        for _, node, _, _ in self._events[run.calls[-1].end : call.end]:
            if node.op not in _MOVES_BATCH:
                return None
            moves[node.inputs[0]] = node.outputs[0]
        return moves

    def made(self, call: CallRecord) -> list[Tensor]:
        """What a call made and did not itself use up."""
        read, events = self._tree.last_read.get, self._events[call.start : call.end]
        return [t for event in events for t in event.outputs if read(t, call.end) >= call.end]

    def mapped(self, call: CallRecord) -> Leaves | None:
        rows = [self._of_run(run) for run in call.runs] or [{(): t} for t in self.made(call)]
        if len(leaves := [row.get(()) for row in rows if row]) < len(rows) or not all(leaves):
            return None
        tensors = [tensor for tensor in leaves if tensor]
        outer = call  # A library's function, such as `apply_updates`, takes the tree first.
        while outer.frame and outer.run and not outer.frame.is_users:
            outer = outer.run.caller
        found = self._paths.like_sources(tensors, argument_word(outer, int(outer is call)))
        self.presumed.update(tensors[:1])
        return found or only(tensors) or in_order(tensors)

    def of_operation(self, call: CallRecord, outputs: Sequence[Tensor]) -> Leaves | None:
        """The results of a JAX function that ends in an operation with several."""
        node, beneath = outputs[0].node, self._beneath(call)
        is_changed = "jvp" in self._events[call.start].origin.transforms  # It may have residuals.
        if isinstance(loop := node.inner, Loop):
            body = node.params.get("body_jaxpr" if loop.test else "jaxpr")
            paths = jaxprs.result_paths(body) if body and not is_changed else ()
            keyed: Leaves = dict(zip(paths, outputs)) if len(paths) == len(outputs) else {}
            if any(frame.role is Role.FORI_LOOP for frame in beneath):  # After its counter.
                state = under(keyed, "2") if loop.test else under(under(keyed, "0"), "1")
                rest = outputs[1 + (loop.test is not None) :]
                return state if tensors_of(state) == set(rest) else tree_of(rest)
            if loop.test:
                return keyed or tree_of(outputs)
            if not any(frame.role is Role.SCAN for frame in beneath[:2]):
                return None
            halves = enumerate((outputs[: loop.carries], outputs[loop.carries :]))
            found = joined({str(i): tree_of(half) for i, half in halves})
            fits = all(tensors_of(under(keyed, i)) == tensors_of(under(found, i)) for i in "01")
            return keyed if fits and keyed else found
        if len(outputs) < 2 or not (node.inner or node.op in _IN_ORDER):
            return None  # `lax.linalg.svd` gives `u, s, vt`, and its primitive `s, u, vt`.
        if not is_changed and "jaxpr" in node.params:
            paths = jaxprs.result_paths(node.params["jaxpr"])
            if len(paths) == len(outputs) and not any(f.is_operation for f in beneath):
                return dict(zip(paths, outputs))
        if not set(call.results) <= set(outputs):
            return None
        if len(call.results) > 1 or is_unpacked(call) or not (call.results or is_changed):
            return in_order(outputs)
        if node.op in _GIVES_ALL and self._tree.unread(call.start, call.end):
            return in_order(outputs)
        self.presumed.add(tensor := (call.results or outputs)[0])
        return {(): tensor}

    def differentiation(self, call: CallRecord) -> tuple[int, FunctionRun | None] | None:
        """The depth at which a call begins to differentiate, and the user's function under that."""
        stack, inner = self._events[call.start].origin.stack, call
        while inner.runs and not inner.runs[0].frame.is_users and stack.differentiations:
            inner = next((c for c in inner.runs[0].calls if c.runs), inner.runs[0].calls[0])
        run = inner.runs[0] if inner.runs else None
        stack = self._events[inner.start].origin.stack
        end = run.depth if run else len(stack.frames)
        entry = next((depth for depth in stack.differentiations if call.depth < depth < end), None)
        if entry is None:
            return None
        callers = (frame for frame in stack.frames[call.depth + 1 : entry] if frame.is_shown)
        is_known = all(frame.role & (Role.WRAPPER | Role.DERIVATIVE_ONLY) for frame in callers)
        return (
            (entry, run)
            if is_known and (call.frame is None or not call.frame.role & Role.WRAPPER)
            else None
        )

    def of_differentiation(self, call: CallRecord) -> Leaves | None:
        """The results of `grad`, `vjp` or `jvp`. The order of derivatives is not recorded."""
        if not (found := self.differentiation(call)):
            return None
        (entry, run), events = found, self._events[call.start : call.end]
        stack = self._events[run.calls[0].start if run else call.start].origin.stack
        callers, frame = stack.frames[call.depth + 1 : entry], stack.frames[entry]
        if run:
            value = self._of_run(run)
        else:  # `grad` itself goes on to make the first cotangent, from another of its lines.
            inside = (e for e in events if e.origin.stack.frames[entry : entry + 1] == (frame,))
            made = [t for event in inside if not event.backward for t in event.outputs]
            value = {(): made[-1]} if made and not made[-1].shape else None
        derivatives = [tensor for tensor in call.results if tensor.phase == "backward"]
        is_jvp = stack.forward_mode or frame.code.co_name == "jvp"
        gradient = only(derivatives) if frame.role is Role.GRAD or is_jvp else None
        if frame.role is Role.GRAD:
            nodes = {event.node for event in events if event.backward}
            unread = [t for t in self._tree.unread(call.start, call.end) if t.node in nodes]
            by_path = self._paths.gradient(
                lambda t: t.node in nodes, derivatives, unread, argument_word(call, 0)
            )
            gradient = by_path or (None if unread else gradient)
        if any(c.role & (Role.DERIVATIVE_ONLY | Role.GRAD_WITH_AUX) for c in callers):
            has_aux = bool(value) and () not in (value or ())
            if frame.role is not Role.GRAD:
                return None if has_aux else only(derivatives)
            return joined({"0": gradient, "1": under(value, "1")}) if has_aux else gradient
        if frame.role is not Role.GRAD and "has_aux" in getattr(
            expression_of(call), "arguments", ()
        ):
            return joined({"0": under(value, "0"), "1": gradient, "2": under(value, "1")})
        return joined({"0": value, "1": gradient})
