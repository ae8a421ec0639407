"""Watching a step function."""
