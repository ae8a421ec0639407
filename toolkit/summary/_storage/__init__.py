"""Getting summaries onto a disk or into a bucket, and losing none.

`_outbox` queues what was logged, and its thread writes each entry once its values are ready.
`_event_files` has the log directory, and the event files in it. `_purge` makes the events that hide
an earlier run's later steps.
"""

from ._event_files import EventFile, Folder, without_file_scheme
from ._outbox import Outbox, Queued, at_exit, flush_outboxes
from ._purge import has_values
