import pathlib

import ckptsurgeon as cs


def test_package_exports_documented_public_names():
    assert dir(cs) == [
        "Checkpoint",
        "Diff",
        "History",
        "Report",
        "SnapshotManager",
        "SurgeryError",
        "SurgeryWarning",
        "diff",
        "history",
        "load",
        "open",
        "reinit",
        "select",
    ]
    assert all(getattr(cs, name).__doc__ for name in cs.__all__)
    assert (pathlib.Path(cs.__file__).parent / "py.typed").exists()
