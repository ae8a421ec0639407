"""Summaries for TensorBoard."""

from ._by_name import Summaries, summaries
from ._notebook import tensorboard
from ._writer import SummaryWriter
from ._writer_base import flush_all
