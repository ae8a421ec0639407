"""The errors that toolkit raises. Each is also the built-in error that fits."""


class ToolkitError(Exception):
    """The base of every error that toolkit raises on purpose."""

    def __str__(self) -> str:  # KeyError would put the message in quotes.
        return Exception.__str__(self)


class UsageError(ToolkitError, ValueError):
    """An argument, option or command is wrong."""


class ArgumentTypeError(ToolkitError, TypeError):
    """An argument is of the wrong kind."""


class UnknownNameError(ToolkitError, KeyError):
    """No node has this name, or several could be meant."""


class SlotError(ToolkitError, IndexError):
    """A node lacks the output that was asked for."""


class NoHistoryError(ToolkitError, ValueError):
    """Nothing is known about how a value was computed."""


class UnavailableError(ToolkitError, LookupError):
    """A tensor exists, but its value cannot be had."""


class ExecutionError(ToolkitError, RuntimeError):
    """A recorded operation failed when it ran."""


class DeviceError(ToolkitError, ValueError):
    """A device is absent, or cannot be set up."""


class UnsupportedJaxError(ToolkitError, RuntimeError):
    """The installed JAX lacks a hook that toolkit needs."""


class LayoutError(ToolkitError, RuntimeError):
    """Graphviz is missing, failed, or took too long."""


class StorageError(ToolkitError, OSError):
    """A file or directory cannot be read or written."""


class FileFormatError(ToolkitError, ValueError):
    """A file is not a saved run, or is damaged, too new or too large."""
