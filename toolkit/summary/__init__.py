"""Summaries for TensorBoard."""

from ._base import flush_all
from ._by_name import Summaries, summaries
from ._notebook import tensorboard
from ._writer import SummaryWriter
