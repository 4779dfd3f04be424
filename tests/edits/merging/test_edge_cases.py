"""Each merge method on unusual values, and on buffers, ties and optimizer state."""

import itertools

import merge_formulas as formulas
import pytest
import torch
from helpers import (
    assert_identical,
    assert_same_tensors,
    build_net,
    build_tied_model,
    build_tiny_model,
    copy_state_dict,
    load_pretrained,
    raises_surgery_error,
    train_model,
)
from merge_formulas import METHODS, OPTIONS, run_merge
from safetensors.torch import save_file

import ckptsurgeon as cs

parametrize_methods = pytest.mark.parametrize("method", METHODS)
parametrize_methods_with_base = pytest.mark.parametrize("method", OPTIONS)
INF = torch.inf
NAN = torch.nan


@parametrize_methods
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e5m2, torch.float32, torch.float64])
def test_merge_preserves_bits_of_tensor_equal_in_all_inputs(method, dtype):
    tensor = torch.randint(256, (1 << 16,), dtype=torch.uint8).view(dtype)
    tensor[:5] = torch.tensor([-0.0, 0.0, -INF, NAN, torch.finfo(dtype).min]).to(dtype)
    assert_identical(run_merge(method, tensor, tensor, tensor, tensor)["w"], tensor)


@parametrize_methods
def test_shared_non_finite_values_do_not_affect_other_elements(method):
    inputs = torch.randn(3, 100)
    non_finite = torch.tensor([-INF, NAN, INF])
    plain, masked = (
        run_merge(method, *(torch.cat([w, end]) for w in inputs))["w"] for end in (torch.zeros(3), non_finite)
    )
    torch.testing.assert_close(masked, torch.cat([plain[:100], non_finite]), equal_nan=True)


@parametrize_methods
def test_merge_supports_empty_tensors_and_scalars(method):
    inputs = [{"empty": torch.ones(0, 3), "w": torch.tensor(value)} for value in (1.0, 2.0, 4.0)]
    result = run_merge(method, *inputs, **({"density": 1} if "dare" in method else {}))
    expected = 3.0 if method in ("linear", "slerp", "mean", "ties") else 5.0
    assert_same_tensors(dict(result), {"empty": torch.ones(0, 3), "w": torch.tensor(expected)})


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ([0, 0], [0, 0], [0, 0]),
        ([0, 0], [2, 0], [1, 0]),  # at a right angle, as in mergekit: the sine of 30 degrees
        ([3, 6], [-3, -6], [1, 2]),
        ([2, 0], [0, 2], [3**0.5, 1]),
    ],
)
def test_slerp_handles_zero_opposite_and_orthogonal_vectors(first, second, expected):
    first, second, expected = torch.tensor([first, second, expected], dtype=torch.float32)
    torch.testing.assert_close(run_merge("slerp", None, first, second, weight=1 / 3)["w"], expected)


@pytest.mark.parametrize(
    ("dtype", "scale"), [(torch.float32, 1e30), (torch.float32, 1e-30), (torch.float64, 1e200), (torch.float64, 1e-200)]
)
def test_slerp_handles_norm_overflow_and_underflow(dtype, scale):
    a, b = torch.randn(2, 3000, dtype=dtype)
    b += a
    result = run_merge("slerp", None, a * scale, b * scale)["w"]
    torch.testing.assert_close(result / scale, formulas.compute_slerp(a, b, 0.5).to(dtype))


def test_ties_merge_handles_zero_and_tiny_weights():
    base = torch.zeros(1)
    models = [torch.ones(1), torch.ones(1), -torch.ones(1)]
    assert_identical(run_merge("ties", base, *models, weights=[0, 0, 0])["w"], base)
    torch.testing.assert_close(run_merge("ties", base, *models, weights=[1e-9, 0, 0])["w"], models[0])


@parametrize_methods
def test_merge_preserves_float64_precision_and_first_input_dtype(method):
    inputs = 1 + torch.randn(3, 50, dtype=torch.float64) / 1e10
    assert 1e-11 < (run_merge(method, *inputs)["w"] - 1).abs().max() < 1e-8
    base, first, second = torch.randn(3, 50).bfloat16()
    exact = run_merge(method, base.double(), first.double(), second.double())["w"]
    torch.testing.assert_close(run_merge(method, base.float(), first, second.double())["w"], exact.bfloat16())


@parametrize_methods
def test_merge_treats_complex_values_as_real_pairs(method):
    inputs = torch.randn(3, 5, 7, dtype=torch.complex64)
    torch.testing.assert_close(
        torch.view_as_real(run_merge(method, *inputs)["w"]), run_merge(method, *torch.view_as_real(inputs))["w"]
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_merge_overflow_raises_in_dry_run(dtype):
    large = torch.tensor([[0, 0], [1, 1], [1, 0]], dtype=dtype) * torch.finfo(dtype).max * 0.99
    for method in ("task-arithmetic", "slerp"):
        with raises_surgery_error("cannot represent|too large"):
            run_merge(method, *large).save("a.pth", dry_run=True)


@parametrize_methods_with_base
@pytest.mark.parametrize(("base", "model"), [(0.0, NAN), (0.0, INF), (-INF, 0.0), (INF, -INF)])
def test_non_finite_task_vector_raises(method, base, model):
    with raises_surgery_error(f"w contains {model:g} in a fine-tune where the base contains {base:g}"):
        run_merge(method, torch.tensor([1, base, 1]), torch.tensor([2, model, 2]))["w"]


@parametrize_methods
def test_merge_preserves_tied_weights(method):
    base, first, second = (build_tied_model().state_dict() for _ in range(3))
    run_merge(method, base, first, second, only="head").save("a.pth")
    result = torch.load("a.pth")
    assert result["head.weight"].data_ptr() == result["embed.weight"].data_ptr()
    assert_identical(result["embed.weight"], run_merge(method, base, first, second)["embed.weight"])


@pytest.mark.parametrize("is_tied", [True, False])
def test_dare_preserves_config_tie_stored_as_two_tensors(is_tied):
    for directory in ("base", "a"):
        model = build_tiny_model("llama", tie_word_embeddings=is_tied)
        model.save_pretrained(directory)
        weights = copy_state_dict(model) | {"lm_head.weight": model.model.embed_tokens.weight.detach().clone()}
        save_file(weights, f"{directory}/model.safetensors")
    run_merge("dare", "base", "a").save("out/")
    result = load_pretrained("out")
    assert torch.equal(result.lm_head.weight, result.model.embed_tokens.weight) == is_tied


@parametrize_methods
def test_merge_matches_names_with_different_prefixes(method):
    base, first, second = (copy_state_dict(train_model(build_net())) for _ in range(3))
    wrapped = {f"module.{name}": tensor for name, tensor in second.items()}
    assert_same_tensors(
        dict(run_merge(method, {"model": base}, first, wrapped)), dict(run_merge(method, base, first, second))
    )


@parametrize_methods
def test_merge_dequantizes_scaled_fp8_sources(method):
    codes = torch.randn(2, 8, 8).to(torch.float8_e4m3fn)
    first = {"a.weight": torch.randn(8, 8)}
    base, second = ({"a.weight": matrix, "a.weight_scale": torch.tensor(0.5)} for matrix in codes)
    real_base, real_second = ({"a.weight": matrix.float() / 2} for matrix in codes)
    assert_same_tensors(
        dict(run_merge(method, base, first, second)), dict(run_merge(method, real_base, first, real_second))
    )
    with raises_surgery_error("quantized"):
        run_merge(method, base, second, first)


@parametrize_methods_with_base
def test_task_vector_methods_average_running_variance(method):
    base, first, second = models = [build_net().eval() for _ in range(3)]
    first.body[1].running_var.fill_(0.1)
    second.body[1].running_var.fill_(0.3)  # the base has 1, so the task vectors add up to -0.6
    edited = run_merge(method, *map(copy_state_dict, models))
    assert "mean of the fine-tunes" in edited.save("a.pth").notes[0]
    base.load_state_dict(torch.load("a.pth"))
    torch.testing.assert_close(base.body[1].running_var, torch.full((8,), 0.2))
    assert base(torch.randn(5, 4)).isfinite().all()
    assert_identical(
        run_merge(method, copy_state_dict(base), copy_state_dict(first))["body.1.running_var"],
        first.body[1].running_var,
    )


@pytest.mark.parametrize(("weight", "expected"), [(0.25, [0.75, 0.25]), (1.5, [0.0, 1.0])])
def test_slerp_bounds_running_variance_by_inputs(weight, expected):
    first, second = ({"bn.running_var": row} for row in torch.eye(2))
    assert run_merge("slerp", None, first, second, weight=weight)["bn.running_var"].tolist() == expected


@parametrize_methods
def test_merge_skips_pruning_mask_missing_from_one_input(method):
    base, first, second = ({"a.weight_orig": torch.randn(4), "a.weight_mask": torch.rand(4).round()} for _ in range(3))
    del second["a.weight_mask"]
    edited = run_merge(method, base, first, second)
    assert list(edited.save("a.pth").skipped) == ["a.weight_mask"]
    assert_identical(edited["a.weight_mask"], first["a.weight_mask"])


@parametrize_methods
def test_merge_preserves_optimizer_state(method):
    model = build_net()
    optimizer = torch.optim.Adam(model.parameters())
    train_model(model, optimizer)
    content = {"model": copy_state_dict(model), "optimizer": optimizer.state_dict(), "epoch": 3}
    base = copy_state_dict(build_net())
    second = copy_state_dict(build_net())
    run_merge(method, base, content, second).save("a.pth")
    result = torch.load("a.pth")
    assert_identical([result["optimizer"], result["epoch"]], [content["optimizer"], 3])
    assert not torch.equal(result["model"]["head.weight"], model.head.weight)


@parametrize_methods
def test_load_accepts_merge_that_reads_destination_model(method):
    base, model, other = (torch.nn.Linear(700, 800) for _ in range(3))
    expected = dict(run_merge(method, base, copy_state_dict(model), other))
    cs.load(model, run_merge(method, base, model, other))
    assert_same_tensors(model.state_dict(), expected)


@parametrize_methods_with_base
def test_shape_and_weight_count_errors_report_both_mismatched_values(method):
    for path, size in zip(["a.pth", "b.pth", "wide.pth"], [2, 2, 3], strict=True):
        torch.save({"w": torch.ones(size)}, path)
    for base, other in itertools.permutations(["b.pth", "wide.pth"]):
        with raises_surgery_error(r"\(3,\) in wide.pth but \(2,\) in a.pth"):
            run_merge(method, base, "a.pth", other)
    with raises_surgery_error("3 weights for 2 checkpoints"):
        run_merge(method, "a.pth", "a.pth", "b.pth", weights=[1, 1, 1])
