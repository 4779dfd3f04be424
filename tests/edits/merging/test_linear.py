import numpy as np
import torch
from helpers import build_net, copy_state_dict, train_model

import ckptsurgeon as cs


def test_linear_merge_interpolates_and_adds_difference():
    file, other, base = (copy_state_dict(train_model(build_net())) for _ in range(3))
    merged = cs.open(file).merge({"model": other}, weight=0.3)
    shifted = cs.open(file).merge(other, weight=2, base=base, only="head")
    torch.testing.assert_close(
        merged["body.1.running_var"], file["body.1.running_var"].lerp(other["body.1.running_var"], 0.3)
    )
    torch.testing.assert_close(
        shifted["head.weight"], file["head.weight"] + 2 * (other["head.weight"] - base["head.weight"])
    )
    assert cs.diff(file, shifted).changed == ["head.weight", "head.bias"]


def test_average_accumulates_in_float32():
    tensors = [torch.randn(1000).bfloat16() + 100 for _ in range(40)]
    first, *other_states = ({"w": tensor} for tensor in tensors)
    exact = torch.stack(tensors).double().mean(0)
    assert (cs.open(first).average(*other_states)["w"] - exact).abs().max() <= 0.2501  # half a step of bfloat16 at 100
    torch.testing.assert_close(
        cs.open(first).cast("fp32").average(other_states[0], weights=[3, 1])["w"],
        0.75 * tensors[0].float() + 0.25 * tensors[1].float(),
    )


def test_average_reports_skipped_entries():
    def build_checkpoint(value):
        non_tensors = {"array": np.full(2, value), "sparse": torch.eye(2).to_sparse()}
        return {"w": torch.tensor([value]), "callbacks": {f"epoch={value}": torch.tensor(value)}, **non_tensors}

    report = cs.open(build_checkpoint(1.0)).average(build_checkpoint(3.0)).save("a.pth")
    assert sorted(report.skipped) == ["array", "callbacks.epoch=1.0", "sparse"] and cs.open("a.pth")["w"] == 2


def test_infinity_does_not_affect_rounding_of_other_elements():
    a, b = torch.randn(2, 1000)
    masked = [{"w": torch.cat([values, torch.tensor([-torch.inf])])} for values in (a, b)]
    assert torch.equal(
        cs.open(masked[0]).merge(masked[1], weight=0.3)["w"][:-1], cs.open({"w": a}).merge({"w": b}, weight=0.3)["w"]
    )


def test_linear_merge_bounds_running_variance_by_inputs():
    file, other, base = ({"norm.running_var": torch.tensor([value])} for value in (0.25, 0.125, 1.0))
    assert cs.open(file).merge(other, weight=1, base=base)["norm.running_var"].item() == 0.125  # the sum is -0.625
    assert cs.open(file).merge(other, weight=3)["norm.running_var"].item() == 0.125
