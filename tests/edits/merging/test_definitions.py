"""Each method matches its formula, peft and mergekit. A patched chunk size exercises all code paths."""

import json
import os
import pathlib
import shutil
import subprocess
from contextlib import contextmanager

import merge_formulas as formulas
import pytest
import torch
from helpers import assert_identical, assert_same_tensors
from hypothesis import given
from hypothesis import strategies as st
from merge_formulas import METHODS, run_merge
from safetensors.torch import load_file, save_file

from ckptsurgeon.edits.merging import global_reduction, methods, radix_select, task_vectors

MERGEKIT = os.environ.get("CKPTSURGEON_MERGEKIT") or shutil.which("mergekit-pytorch")
SHAPES = st.lists(st.integers(1, 9), max_size=3).map(tuple)
DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.float64])
WEIGHTS = st.lists(st.sampled_from([1, 0.5, 2, 0.25, 0, -1]), min_size=1, max_size=5)
CHUNK_SIZES = st.sampled_from([2, 7, 40, 1 << 18])


@contextmanager
def patch_chunk_size(size):
    with pytest.MonkeyPatch.context() as patch:
        for module in (radix_select, global_reduction, task_vectors):
            patch.setattr(module, "CHUNK_ELEMENTS", size)
        yield


@st.composite
def generate_tensors(draw, count, shapes=SHAPES, dtypes=DTYPES):
    """Generate tensors of one shape and dtype, often with many equal magnitudes."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    values = torch.randn(count, *draw(shapes), generator=generator, dtype=torch.float64)
    return list((values.mul(2).round() if draw(st.booleans()) else values).to(draw(dtypes)))


def upcast_tensor(tensor):
    return tensor if tensor.dtype is torch.float64 else tensor.float()


def test_formulas_cover_every_merge_method():
    assert list(methods.METHODS) == METHODS


@given(generate_tensors(2), st.floats(-0.5, 1.5), CHUNK_SIZES)
def test_slerp_matches_formula(pair, fraction, chunk_size):
    with patch_chunk_size(chunk_size):
        result = run_merge("slerp", None, *pair, weight=fraction)["w"]
    torch.testing.assert_close(result, formulas.compute_slerp(*pair, fraction).to(pair[0].dtype))


@given(st.data(), WEIGHTS)
def test_task_arithmetic_matches_formula(data, weights):
    base, *models = data.draw(generate_tensors(1 + len(weights)))
    expected = base.double() + sum(w * (m.double() - base.double()) for w, m in zip(weights, models, strict=True))
    torch.testing.assert_close(
        run_merge("task-arithmetic", base, *models, weights=weights)["w"], expected.to(base.dtype)
    )


@given(st.data(), WEIGHTS.map(lambda weights: list(map(abs, weights))), st.floats(0.001, 1), CHUNK_SIZES)
def test_ties_merge_matches_formula(data, weights, density, chunk_size):
    base, *models = data.draw(generate_tensors(1 + len(weights)))
    with patch_chunk_size(chunk_size):
        result = run_merge("ties", base, *models, weights=weights, density=density)["w"]
    expected = formulas.compute_ties(upcast_tensor(base), list(map(upcast_tensor, models)), weights, density)
    torch.testing.assert_close(result, expected.to(base.dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("kind", ["normal", "signs", "close", "sparse"])
def test_ties_merge_selects_exact_top_k_across_chunks(kind, dtype):
    noise = torch.randn(700_001, dtype=torch.float64)
    delta = {"normal": noise, "signs": noise.sign(), "close": 1 + noise / 1e6, "sparse": noise * (noise > 1)}[kind]
    result = run_merge("ties", torch.zeros(len(noise), dtype=dtype), delta.to(dtype), density=0.3)["w"]
    assert torch.equal(result, formulas.trim_to_top_k(delta.to(dtype), 0.3))
    assert result.count_nonzero() == min(210_000, delta.count_nonzero())


def compute_dare_masks(shape, count, **options):
    """Return DARE's mask for each of `count` models."""
    zeros = torch.zeros(shape)
    ones = torch.ones(shape)
    one_hot_models = (
        [ones if other_index == index else zeros for other_index in range(count)] for index in range(count)
    )
    return [run_merge("dare", zeros, *models, **options)["w"] != 0 for models in one_hot_models]


@given(st.data(), WEIGHTS, st.sampled_from([0.125, 0.5, 1]), st.integers(), CHUNK_SIZES)
def test_dare_and_dare_ties_match_formula(data, weights, density, seed, chunk_size):
    base, *models = data.draw(generate_tensors(1 + len(weights)))
    dare_masks = compute_dare_masks(base.shape, len(models), density=density, seed=seed)
    terms = zip(weights, dare_masks, models, strict=True)
    deltas = torch.stack(
        [w * mask * (upcast_tensor(model) - upcast_tensor(base)) / density for w, mask, model in terms]
    )
    for method, expected in {"dare": deltas, "dare-ties": deltas * formulas.elect_signs(deltas)}.items():
        with patch_chunk_size(chunk_size):
            result = run_merge(method, base, *models, weights=weights, density=density, seed=seed)["w"]
        torch.testing.assert_close(result, (upcast_tensor(base) + expected.sum(0)).to(base.dtype))


def test_dare_masks_match_density_and_are_independent():
    size = 600_000
    density = 0.3
    first, second = compute_dare_masks(size, 2, density=density, seed=1)
    renamed = run_merge("dare", {"v": torch.zeros(size)}, {"v": torch.ones(size)}, density=density, seed=1)["v"] != 0
    shifted = [first.roll(1 << bits) for bits in (0, 1, 16, 17, 18)]
    assert first.float().mean() == pytest.approx(density, abs=0.003)
    for other in (second, renamed, *compute_dare_masks(size, 1, density=density, seed=2), *shifted):
        assert (first & other).float().mean() == pytest.approx(density**2, abs=0.003)


def test_seeded_dare_mask_is_stable_across_releases():
    assert (
        "".join(str(int(bit)) for bit in compute_dare_masks(32, 1, density=0.5, seed=0)[0])
        == "10010001011110000111010001011011"
    )


def test_unseeded_dare_generates_and_reports_one_seed():
    inputs = torch.randn(3, 500)
    edited = run_merge("dare", *inputs, seed=None)
    (note,) = [note for note in edited.save("a.safetensors").notes if "seed" in note]
    assert_same_tensors(load_file("a.safetensors"), dict(edited))
    assert_same_tensors(dict(run_merge("dare", *inputs, seed=int(note.rpartition("seed=")[2]))), dict(edited))
    assert not torch.equal(run_merge("dare", *inputs, seed=None)["w"], edited["w"])


@given(st.data(), st.sampled_from(METHODS), CHUNK_SIZES)
def test_later_edits_read_same_merged_values(data, method, chunk_size):
    shapes = st.tuples(st.integers(1, 9), st.sampled_from([2, 6, 10]))
    inputs = data.draw(generate_tensors(3, shapes, DTYPES | st.just(torch.complex64)))
    rows, columns = (data.draw(st.lists(st.integers(0, size - 1), min_size=1, max_size=4)) for size in inputs[0].shape)
    with patch_chunk_size(chunk_size):
        expected = run_merge(method, *inputs)["w"]
        assert_identical(run_merge(method, *inputs).pick("w", rows)["w"], expected[rows])
        assert_identical(run_merge(method, *inputs).pick("w", columns, dim=1)["w"], expected[:, columns])
        assert_identical(run_merge(method, *inputs).permute("w", [1, 0])["w"], expected.T)
        assert_identical(run_merge(method, *inputs).split("w", "{x,y}", dim=1)["y"], expected.chunk(2, 1)[1])
        twice = run_merge("ties", inputs[0], run_merge(method, *inputs), run_merge(method, *inputs))
        assert_identical(twice["w"], run_merge("ties", inputs[0], expected, expected)["w"])


def test_merge_methods_match_peft():
    merge_utils = pytest.importorskip("peft.utils.merge_utils")
    base, *models = torch.randn(4, 50, 60)
    deltas = [model - base for model in models]
    weights = [0.5, 1.5, -1]
    torch.testing.assert_close(
        run_merge("task-arithmetic", base, *models, weights=weights)["w"],
        base + merge_utils.task_arithmetic(deltas, torch.tensor(weights)),
    )
    # peft votes before it applies the weights, and divides by a count. With weights of 1, that is the same.
    torch.testing.assert_close(
        run_merge("ties", base, *models, density=0.3)["w"], base + merge_utils.ties(deltas, torch.ones(3), 0.3, "total")
    )


@pytest.mark.skipif(not MERGEKIT, reason="mergekit-pytorch is neither on PATH nor named by CKPTSURGEON_MERGEKIT")
@pytest.mark.parametrize(
    ("method", "weights", "density"),
    [
        ("mean", [0.5, 1, 2], None),
        ("slerp", [0.3], None),
        ("task-arithmetic", [0.5, 1, -2], None),
        ("ties", [0.5, 1, 2], 0.25),
        ("ties", [1, 0.1, 0.5], 0.5),
        ("dare", [0.5, 1, 2], 1),  # below that, the random masks differ, and so does the rescaling
        ("dare-ties", [0.5, 1, 2], 1),
    ],
)
def test_merge_methods_match_mergekit(method, weights, density):
    shapes = {"large": (600, 500), "near": (40, 50), "one": (1,), "zero": (9,), "opposite": (9,)}
    base = {name: torch.randn(shape) for name, shape in shapes.items()}
    paths = []
    save_file(base, "base.safetensors")
    for index in range(3):
        model = {name: w + torch.randn_like(w) * (0.01 if name == "near" else 0.5) for name, w in base.items()}
        model |= {"zero": model["zero"] * index, "opposite": torch.arange(9.0) * (-2) ** index}
        paths.append(f"{index}.safetensors")
        save_file(model, paths[-1])
    density_option = {"density": density} if density else {}
    if method == "slerp":
        result = run_merge(method, None, *paths, weight=weights[0])
        recipe = {"base_model": paths[0], "models": [{"model": p} for p in paths[:2]], "parameters": {"t": weights[0]}}
    else:
        result = run_merge(method, "base.safetensors", *paths, weights=weights, **density_option)
        models = [
            {"model": p, "parameters": {"weight": w} | density_option} for p, w in zip(paths, weights, strict=True)
        ]
        recipe = {"models": models} | ({} if method == "mean" else {"base_model": "base.safetensors"})
    recipe["merge_method"] = {"mean": "linear", "dare": "dare_linear"}.get(method, method.replace("-", "_"))
    pathlib.Path("recipe.yml").write_text(json.dumps(recipe))
    subprocess.run([MERGEKIT, "recipe.yml", "theirs", "--quiet"], check=True)
    torch.testing.assert_close(dict(result), load_file("theirs/model.safetensors"))
