"""Standing in for a full disk."""

import contextlib
import resource


@contextlib.contextmanager
def full_disk(most_bytes):
    """No file can grow past this size. Python ignores the signal, so the write fails."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
