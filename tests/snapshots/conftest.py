import pytest

import ckptsurgeon as cs


@pytest.fixture(params=["memory", "store"])
def manager(request, device):
    """Creates a `SnapshotManager` with each backend, on each device."""
    store = "store" if request.param == "store" else None
    return lambda model, **kwargs: cs.SnapshotManager(model, store=store, **kwargs)
