"""Pausing the garbage collector while a checkpoint's many small objects are allocated."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def pause_gc() -> Iterator[None]:
    """Disable the garbage collector for the duration of the block.

    Allocations trigger collections even when there is nothing to free, which can double the time to open a file of many
    tensors. The pause affects the whole process, so the block may only contain internal bookkeeping: no user code, no
    transfer of tensors, and no wait for a lock.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
