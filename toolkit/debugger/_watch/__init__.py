"""Watching a step function for NaN and inf.

`_watched_call` makes one call, in a way that lets it be opened in a debugger afterwards. `_watch`
tests what that call gave, and raises `Alarm`.
"""

from ._watch import Alarm, watch
