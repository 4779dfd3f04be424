import copy
import itertools

import pytest
import torch
from helpers import assert_same_tensors, build_net, build_tied_model, measure_peak_memory, raises_surgery_error
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import ckptsurgeon as cs

DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex64]


@given(st.sampled_from(DTYPES), st.floats(-100, 100))
def test_scale_matches_torch_product(dtype, factor):
    tensor = torch.randn(300, dtype=dtype)
    scaled = cs.open({"w": tensor, "steps": torch.tensor(3)}).scale("*", factor)
    torch.testing.assert_close(dict(scaled), {"w": tensor * factor, "steps": torch.tensor(3)}, rtol=0, atol=0)


@pytest.mark.parametrize(("dtype", "factor"), [(torch.float16, 1e3), (torch.float32, 1e37), (torch.float64, 1e307)])
def test_scale_rejects_overflow_and_preserves_infinity(dtype, factor):
    checkpoint = cs.open({"w": torch.tensor([100], dtype=dtype), "mask": torch.tensor([-torch.inf, 0], dtype=dtype)})
    assert checkpoint.scale("mask", factor)["mask"].tolist() == [-torch.inf, 0]
    with raises_surgery_error(r"w (contains.*cannot represent|times.*exceeds the range of)"):
        checkpoint.scale("w", factor).save("b.pth")


FUNCTIONS = {
    "values": lambda tensor: tensor.clamp(-0.5, 0.5),
    "in place": lambda tensor: tensor.mul_(2),
    "a view": lambda tensor: tensor.T[::2],
    "dtype": lambda tensor: (tensor * 9).to(torch.int8),
    "needs values": lambda tensor: tensor[tensor > 0],
    "nothing left": lambda tensor: tensor[tensor > 99],
    "one number": lambda tensor: torch.tensor(tensor.numpy().max()),
    "another tensor": lambda tensor: tensor + torch.ones(1, requires_grad=True),
}


@pytest.mark.parametrize("rows", [3, 3000])
@pytest.mark.parametrize("case", FUNCTIONS)
def test_map_output_matches_direct_function_call(case, rows):
    tensors = {"a": torch.randn(rows, 200), "b": torch.randn(2, 2)}
    expected = {**tensors, "a": FUNCTIONS[case](tensors["a"].clone()).detach()}
    mapped = cs.open(tensors).map("*", FUNCTIONS[case], exclude="b")
    assert mapped.save("b.safetensors").written == ["a"]
    with torch.inference_mode():
        assert_same_tensors(mapped, expected)
    assert_same_tensors(load_file("b.safetensors"), expected)


def test_map_defers_reads_until_save():
    device_types = []
    mapped = cs.open(build_net()).map("head", lambda tensor: device_types.append(tensor.device.type) or tensor + 1)
    assert device_types == ["meta", "meta"]
    mapped.save("b.pth")
    assert device_types.count("cpu") == 2


def test_random_map_is_seeded_and_stable_across_ties_and_reads():
    model = build_tied_model()
    torch.manual_seed(1)
    noisy = cs.open(model).map("*", lambda tensor: tensor + torch.randn_like(tensor))
    torch.manual_seed(1)
    expected = copy.deepcopy(model)
    for parameter in expected.parameters():
        parameter.data += torch.randn_like(parameter)
    noisy.save("b.safetensors")
    assert_same_tensors(load_file("b.safetensors"), expected.state_dict())
    assert_same_tensors(noisy, expected.state_dict())


def test_map_captures_loop_variable_at_call_time():
    checkpoint = cs.open({f"h.{layer}": torch.ones(1) for layer in range(3)})
    calls = 0

    for layer in range(3):

        def scale_by_layer(tensor):
            nonlocal calls
            calls += 1
            return tensor * layer  # noqa: B023

        checkpoint = checkpoint.map(f"h.{layer}", scale_by_layer)
    assert [tensor.item() for tensor in checkpoint.values()] == [0, 1, 2] and calls > 3
    script = "for layer in range(3): checkpoint = checkpoint.map(f'h.{layer}', lambda tensor: tensor + layer)"
    scope = {"checkpoint": checkpoint}
    exec(script, scope)
    assert [tensor.item() for tensor in scope["checkpoint"].values()] == [0, 2, 4]


@pytest.mark.parametrize("state", [{"factor": 1}, {"factor": torch.tensor(1.0)}, itertools.count()])
def test_save_rejects_changed_map_function(state):
    def get_factor():
        return state["factor"] if isinstance(state, dict) else next(state)

    mapped = cs.open(build_tied_model()).map("embed", lambda tensor: tensor * get_factor())
    if isinstance(state, dict):
        state["factor"] += 1
    with raises_surgery_error("now runs different operations on embed.weight"):
        mapped.save("b.pth")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda checkpoint: checkpoint.map("head", lambda tensor: tensor.T @ tensor[1:]),
            "failed on head.weight: RuntimeError",
        ),
        (lambda checkpoint: checkpoint.map("head", lambda tensor: None), "for head.weight it returned NoneType"),
        (lambda checkpoint: checkpoint.map("head", torch.Tensor.to_sparse), "plain tensor"),
        (lambda checkpoint: checkpoint.map("head", 2), "requires a function"),
        (lambda checkpoint: checkpoint.scale("head", float("nan")), "finite"),
        (lambda checkpoint: checkpoint.scale("*.num_batches_tracked", 2), "no floating-point tensor"),
    ],
)
def test_scale_and_map_reject_invalid_arguments(edit, message):
    with raises_surgery_error(message):
        edit(cs.open(build_net()))


@pytest.mark.parametrize("function", ["lambda tensor: tensor * 2", "lambda tensor: tensor / tensor.max().item()"])
def test_map_peak_memory_is_independent_of_tensor_count(function):
    peaks = []
    for tensors in (4, 20):
        torch.save({f"{number}.weight": torch.ones(9 << 20) for number in range(tensors)}, "a.pth")
        code = f"cs.open('a.pth').map('*', {function}).save('{tensors}.pth')"
        peaks.append(
            1024 * measure_peak_memory(f"import os, ckptsurgeon as cs; os.process_cpu_count = lambda: 2; {code}")[1]
        )
    assert peaks[1] - peaks[0] < 4 * (36 << 20)
