import math
import pathlib

import pytest
import torch
from helpers import save_with_optimizer

import ckptsurgeon as cs


def test_diff_reports_names_distances_and_details():
    a = {
        "same": torch.tensor([math.nan]),
        "moved": torch.randn(400_000),
        "shape": torch.ones(2),
        "dtype": torch.ones(2),
        "old": torch.ones(1),
        "epoch": 1,
    }
    b = {
        **a,
        "moved": a["moved"] + 0.1 * torch.randn(400_000),
        "shape": torch.ones(3),
        "dtype": torch.ones(2).half(),
        "epoch": 2,
    }
    b["new"] = b.pop("old")
    difference = cs.diff(a, b)
    old = a["moved"].double()
    new = b["moved"].double()
    assert (difference.changed, difference.added, difference.removed) == (
        ["moved", "shape", "dtype", "epoch"],
        ["new"],
        ["old"],
    )
    distance = difference.distances["moved"]
    expected = [(new - old).abs().max(), (new - old).norm() / old.norm(), torch.cosine_similarity(old, new, 0)]
    assert [distance.max_abs, distance.relative_l2, distance.cosine] == pytest.approx(
        [float(value) for value in expected], rel=1e-4
    )
    assert difference.details == {"shape": "(2,) -> (3,)", "dtype": "float32 -> float16", "epoch": "1 -> 2"}
    assert not cs.diff(a, b, only="same")
    assert "<pre>" in difference._repr_html_()


def test_plot_shows_only_weights():
    pytest.importorskip("matplotlib")
    save_with_optimizer()
    edited = cs.open("a.pth").reinit(["model.0", "is:optimizer"], init=0)
    cs.open("a.pth").extract("model").save("directory/", config={"use_cache": True})
    cs.diff("a.pth", edited).plot("a.svg")
    cs.diff("directory", cs.open("directory").cast("bf16")).plot("b.svg")
    svg_text = pathlib.Path("a.svg").read_text() + pathlib.Path("b.svg").read_text()
    assert "model.#" in svg_text
    assert "optimizer" not in svg_text
    assert "use_cache" not in svg_text
