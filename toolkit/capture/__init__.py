"""Graphs of functions, and names for their tensors."""

from ._name import name
from ._trace import trace
