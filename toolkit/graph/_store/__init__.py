"""Graphs and runs as files. docs/saved-runs.md describes the format."""

from ._read import read
from ._saved import Run, Saved
from ._statements import statements
from ._trees import decode, encode
from ._write import unstorable, write
