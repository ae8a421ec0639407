"""The row that moves XLA's compiles to another thread, so that waiting for one can be given up."""

from __future__ import annotations

import concurrent.futures
import functools
import threading
from collections.abc import Callable
from typing import Any

from ..._cache import Cache
from ..aliases import Function
from ._patching import Need
from ._table import row

# It returns once its argument, which blocks for at most the seconds that it is given, is true.
Waiter = Callable[[Callable[[float], bool]], None]

# By the id of the module, which an entry keeps alive. JAX caches the lowering, so to ask again is
# to come back with that very module.
_given_up = Cache[int, tuple[object, object, concurrent.futures.Future[Any]]](8)
_lock = threading.Lock()


@row(Need.TEMPORARY, "jax._src.compiler:backend_compile_and_load")
def compiles_aside(waiter: Callable[[], Waiter | None], original: Function) -> Function:
    """A compile that is given up goes on, and serves whoever asks for that program again.

    The original gets all that it needs as arguments, so no thread-local setting has to follow it.
    """

    def backend_compile_and_load(backend: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        job = functools.partial(original, backend, module, *args, **kwargs)
        if (wait := waiter()) is None:
            return job()
        options = _comparable(backend, *args, *kwargs.values())
        with _lock:
            _, earlier, future = _given_up.get(id(module), (None, None, None))
            _given_up.discard(id(module))
        started = future if future and earlier == options else _start(job)
        try:
            wait(functools.partial(has_ended, started))
        except BaseException:
            with _lock:
                _given_up.put(id(module), (module, options, started))
            raise
        return started.result()

    return backend_compile_and_load


def has_ended(job: concurrent.futures.Future[Any], timeout: float) -> bool:
    return bool(concurrent.futures.wait([job], timeout).done)


def _comparable(*args: Any) -> list[object]:
    return [x.SerializeAsString() if hasattr(x, "SerializeAsString") else x for x in args]


def _start(job: Callable[[], Any]) -> concurrent.futures.Future[Any]:
    future = concurrent.futures.Future[Any]()

    def run() -> None:
        try:
            future.set_result(job())
        except Exception as error:
            future.set_exception(error)

    try:
        # No daemon: Python must wait for it at exit, or XLA would be torn down under it.
        threading.Thread(target=run, name="toolkit-compile", daemon=False).start()
    except RuntimeError:  # Python is exiting already.
        run()
    return future
