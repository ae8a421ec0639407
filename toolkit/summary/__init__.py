"""Summaries for TensorBoard.

`SummaryWriter` is built in three parts: `_writer_base` queues values, `_writer_media` adds images,
sound and the like, and `_writer` the rest. `_held_values` keeps each logged array until it is
ready, and `_storage` then calls back to write it. `_events` makes the events, with the encoders in
`_histogram`, `_media`, `_graphdef` and `_embedding`. `_by_name` follows lazy mode's runs:
`_step_logger` computes the tensors that `_chooser` picks, and `_directories` keeps runs apart.
`_notebook` starts TensorBoard, and keeps its frame up to date.
"""

from ._by_name import Summaries, summaries
from ._notebook import tensorboard
from ._writer import SummaryWriter
from ._writer_base import flush_all
