"""Suppressing the warnings that libraries emit while we import them and build a config's model."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
lazy import logging

# Both settings are global, so overlapping blocks in two threads would restore each other's values.
_LOCK = threading.RLock()


@contextmanager
def suppress_library_warnings() -> Iterator[None]:
    """Discard warnings, and log records up to level WARNING, within the block. Never enclose user code in it.

    They concern optional packages such as torchao and triton, or configs that are only built as an experiment.
    """
    with _LOCK, warnings.catch_warnings(action="ignore"):
        disabled_level = logging.root.manager.disable
        logging.disable(max(disabled_level, logging.WARNING))
        try:
            yield
        finally:
            logging.disable(disabled_level)
