"""Graphs and runs as files. docs/saved-runs.md describes the format.

A file is a zip (`_archive`) of one JSON document and the bytes of its arrays, and holds the runs of
`_saved`. `_write` lays a graph out as flat tables, and `_read` rebuilds it, checking every entry.
They convert single values with `_encode` and `_decode`, and pytrees with `_trees`. A file holds no
Python code: `_portable` traces what it can into bodies, `_loaded_ops` runs a loaded node on this
machine's JAX, and `_statements` chooses the lines of source that are safe to include.
"""

from ._read import read
from ._saved import Run, Saved
from ._statements import statements
from ._trees import decode, encode
from ._write import unstorable, write
