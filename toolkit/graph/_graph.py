"""The one `Graph` that lazy mode and `trace` build, and that everything else reads."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax

from .._compat import PyTree, Value
from ..errors import UsageError
from ._ir import Body, Missing, Node, Tensor, walk
from ._lookup import Directory, Scope, Tree
from ._walk import readers_in


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """An immutable record of a computation, which is also a JAX function."""

    body: Body
    in_tree: jax.tree_util.PyTreeDef  # The structure of `(args, kwargs)`.
    out_tree: jax.tree_util.PyTreeDef
    aliases: Mapping[str, Tensor] = dataclasses.field(default_factory=dict)
    arguments: tuple[Value | Missing, ...] | None = (
        None  # The recorded inputs. One may be `Missing`.
    )
    # Leaves of those two structures that are not tensors, such as strings, by their positions.
    fixed_arguments: Mapping[int, object] = dataclasses.field(default_factory=dict)
    fixed_results: Mapping[int, object] = dataclasses.field(default_factory=dict)
    # Variables that differentiation may have dropped, each with the function that assigns it.
    dropped: Mapping[str, str] = dataclasses.field(default_factory=dict)
    sources: Mapping[str, Any] | None = None  # For a graph from a file: the lines of each source.
    # A file does not hold fixed arguments. For each fixed result that is one, its position there.
    returned_arguments: Mapping[int, int] = dataclasses.field(default_factory=dict)
    scopes: Mapping[str, Scope] = dataclasses.field(default_factory=dict)  # By their paths.
    # What each scope returned, and each variable that holds a pytree.
    trees: Mapping[str, Tree] = dataclasses.field(default_factory=dict)
    # The structure of a recorded call's `(args, kwargs)`, if the graph takes just their leaves.
    call_tree: jax.tree_util.PyTreeDef | None = None

    @functools.cached_property
    def nodes(self) -> tuple[Node, ...]:
        """The nodes in execution order, with those of loops and branches.

        A library's call is one node. `node.bodies` opens it, and `node` finds names inside it.
        """
        return tuple(walk(self.body, libraries=False))

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(node.outputs[0] for node in self.body.parameters)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self.body.results

    @functools.cached_property
    def directory(self) -> Directory:
        return Directory(walk(self.body), self.aliases, self.dropped, self.scopes, self.trees)

    @functools.cached_property
    def readers(self) -> Mapping[Tensor, list[Node]]:
        """The nodes that read each tensor that is read at all."""
        return readers_in(self.body)

    def node(self, name: str) -> Node:
        """The node called `name`, or the one that makes the tensor called `name`."""
        return self.directory.find(name)[0]

    def tensor(self, name: str) -> Tensor:
        """The tensor called `name`. A node's name means its slot 0, and a scope's its result."""
        return self.directory.tensor(name)

    def find(self, name: str) -> Tensor | Tree:
        """The tensor called `name`, or the `Tree` of them, if that is what the name holds."""
        return self.directory.value(name)

    def unflatten(self, tree: Tree, value_of: Callable[[Tensor], Value]) -> PyTree:
        """A tree's values, in the program's own containers where those are known."""
        arguments = self.call_tree or self.in_tree
        each = (part for group in arguments.children() for part in group.children())
        is_tuple = all(str(key).isdigit() for path in tree.leaves for key in path[:1])
        like_arguments = () if is_tuple and tree.name in self.scopes else each
        return tree.unflatten(value_of, (self.out_tree, *like_arguments))

    def inputs_of(self, name: str) -> list[str]:
        """The names of the tensors that feed a node, in operand order."""
        return [tensor.name for tensor in self.node(name).inputs]

    def consumers_of(self, name: str) -> list[str]:
        """The names of the nodes that read a tensor or, given a node, any of its outputs."""
        node, slot = self.directory.find(name)
        tensors = node.outputs if slot is None else (node.outputs[slot],)
        found = (reader.name for tensor in tensors for reader in self.readers.get(tensor, ()))
        return list(dict.fromkeys(found))

    def subgraph(
        self,
        feeds: Iterable[str | Tensor] = (),
        fetches: Iterable[str | Tensor] = (),
        *,
        config: str | os.PathLike[str] | None = None,
    ) -> Graph:
        """The graph that takes `feeds` and returns a tuple of `fetches`, with the rest pruned.

        `config` is a `tf2xla.Config` text file that lists them instead.
        """
        from ._subgraph import cut, named_ends, subgraph_from

        if config is None:
            return cut(self, named_ends(self, feeds, "feed"), named_ends(self, fetches, "fetch"))
        if feeds or fetches:
            raise UsageError("Give either `feeds` and `fetches`, or a `config` that lists them.")
        return subgraph_from(self, config)

    def export(self, platforms: Sequence[str] | None = None) -> jax.export.Exported:
        """The graph lowered by `jax.export`, to run in a process that has only JAX."""
        from ._run import export

        return export(self, platforms)

    @functools.cached_property
    def compiled(self) -> jax.stages.Wrapped:
        """A jitted function from the values of `inputs` to those of `outputs`."""
        from ._run import compile_body

        return compile_body(self.body)

    def __call__(self, *args: PyTree, **kwargs: PyTree) -> PyTree:
        """Run the graph. One from lazy mode runs on its recorded inputs when given none."""
        from ._run import call

        return call(self, args, kwargs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the graph to one file, which `toolkit.load` opens without the model's code."""
        from ..debugger import save_graph

        save_graph(self, path)

    def profile(self, sizes: Mapping[str, int] | None = None, parameters: str | None = None) -> Any:
        """FLOPs, bytes, parameters and peak memory, as a `toolkit.profile.Profile`."""
        from ..profile import Profile

        return Profile(self, sizes, parameters)

    def to_graphviz(self, **options: Any) -> Any:
        """A `graphviz.Digraph`, with scopes collapsed. `toolkit.viz.Picture` lists the options."""
        return self._picture(**options).to_graphviz()

    def draw(self, path: str | os.PathLike[str], *, timeout: float = 20.0, **options: Any) -> None:
        """Save that drawing as .svg, .png, .pdf or .dot."""
        self._picture(**options).save(path, timeout)

    def widget(self, **options: Any) -> Any:
        """The interactive viewer, which is what a notebook shows for a graph."""
        return self._picture(**options).widget()

    def _repr_mimebundle_(self, **_: object) -> Any:
        return self.widget()._repr_mimebundle_()

    def _picture(self, **options: Any) -> Any:
        from ..viz import picture_of

        return picture_of(self, **options)

    def __repr__(self) -> str:
        counts = len(self.nodes), len(self.inputs), len(self.outputs)
        return "<Graph of {} nodes, {} inputs and {} outputs>".format(*counts)
