import math

import numpy as np
import pytest
import torch
from helpers import save_with_optimizer
from hypothesis import given
from hypothesis import strategies as st

import ckptsurgeon as cs
from ckptsurgeon.views.histogram import combine_histograms, compute_histogram


def test_inspect_statistics_match_torch():
    tensor = torch.cat([torch.randn(600_000) * 3 + 1000, torch.zeros(5)])
    statistics = (
        cs.open({"w": torch.cat([tensor, torch.tensor([math.nan, math.inf])])})
        .inspect(stats=True)
        .to_dict()["tensors"]["w"]
    )
    assert (statistics["mean"], statistics["std"]) == pytest.approx(
        (tensor.double().mean().item(), tensor.double().std().item()), rel=1e-4
    )
    assert (statistics["zeros"], statistics["nan"], statistics["inf"]) == (5, 1, 1)
    assert (statistics["min"], statistics["max"]) == (0, tensor.max())
    histogram = statistics["histogram"]
    assert histogram["counts"] == np.histogram(tensor.double(), histogram["edges"])[0].tolist()


@pytest.mark.parametrize("width", [32, 64])
@given(st.data())
def test_combined_histogram_counts_each_value_in_its_bin(width, data):
    floats = st.floats(allow_nan=False, allow_infinity=False, width=width)
    chunks = data.draw(st.lists(st.lists(floats, min_size=1), min_size=1, max_size=4))
    histogram = combine_histograms(
        compute_histogram(np.array(chunk, f"float{width}"), min(chunk), max(chunk)) for chunk in chunks
    )
    bin_indices = np.searchsorted(histogram.inner_edges, np.concatenate(chunks), side="right")
    assert list(histogram.counts) == np.bincount(bin_indices).tolist()
    assert len(histogram.counts) <= 12


def test_inspect_shows_range_and_outlier_in_histogram():
    weight = torch.cat([torch.linspace(-1, 1, 1000), torch.tensor([9.5])])
    row = cs.open({"w": weight}).inspect(stats=True).text(120).splitlines()[-1]
    assert row.split()[5:7] == ["-1", "9.5"]
    assert row.endswith("  ██▁       ▁")


def test_inspect_separates_weights_from_optimizer_state(run):
    save_with_optimizer()
    summary = cs.open("a.pth").inspect()
    assert summary.to_dict()["parameters"] == 40
    assert "4 tensors, 40 parameters" in str(summary)
    assert [line.split()[:4] for line in str(summary).splitlines() if line.startswith("optimizer")][1:] == [
        ["optimizer", "step", "4", "4"],
        ["optimizer", "exp_avg", "4", "40"],
        ["optimizer", "exp_avg_sq", "4", "40"],
    ]
    run("extract model a.pth -o directory/")
    run("extract optimizer a.pth -o directory/optimizer.pt")
    assert cs.open("directory").inspect().to_dict()["optimizer_state"][1] == {
        "optimizer": "optimizer.pt", "slot": "exp_avg", "tensors": 4, "elements": 40, "nbytes": 160,
    }  # fmt: skip
