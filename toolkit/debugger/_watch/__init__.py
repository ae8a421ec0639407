"""Watching a step function."""

from ._watch import Alarm, watch
