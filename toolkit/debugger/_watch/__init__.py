"""Watching a step function for NaN and inf.

`_watched_call` makes one call, in a way that lets it be opened in a debugger afterwards. `_pending`
holds the calls that the host has run ahead of. `_watch` tests what each gave, and raises `Alarm`.
"""

from ._watch import Alarm, watch
