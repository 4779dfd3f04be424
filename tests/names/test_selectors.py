import pytest
import torch
from helpers import build_net, raises_surgery_error
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, prune

import ckptsurgeon as cs
from ckptsurgeon.names.folding import fold_names
from ckptsurgeon.names.selectors import Names

LAYERS = [f"layers.{i}.{part}" for i in (0, 1, 2, 10, 11) for part in ("attn.q_proj.weight", "mlp.bias")]
NAMES = ["bias", "fc.weight", "fc2.weight", "head.bias", *LAYERS]


def select_names(only, exclude=None, names=NAMES):
    return list(Names(names, "the file").select_names(only, exclude).selected)


def get_layer_names(*numbers):
    return [name for name in LAYERS if int(name.split(".")[1]) in numbers]


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ("layers.1", get_layer_names(1)),
        ("layers.1.", get_layer_names(1)),
        ("fc", ["fc.weight"]),
        ("*.bias", ["bias", "head.bias", *LAYERS[1::2]]),
        ("*attn*", LAYERS[::2]),
        ("{fc,head}", ["fc.weight", "head.bias"]),
        ("layers.{2..10}", get_layer_names(2, 10)),
        ("layers.{0,10..11}", get_layer_names(0, 10, 11)),
        ("layers.-1", get_layer_names(11)),
        ("layers.{-3..-1}", get_layer_names(2, 10, 11)),
        ("layers.{2..-2}", get_layer_names(2, 10)),
        ("*.-1.mlp", ["layers.11.mlp.bias"]),
        ("layers.{i}.mlp", LAYERS[1::2]),
        (r"re:\.(q|v)_proj\.", LAYERS[::2]),
        (["head", "fc2"], ["fc2.weight", "head.bias"]),
    ],
)
def test_selector_matches_expected_names(selector, expected):
    assert select_names(selector) == expected


def test_exclude_option_removes_names_from_selection():
    assert select_names("layers.{0..1}", "*.bias") == LAYERS[:4:2]


@pytest.mark.parametrize(
    ("selector", "message"),
    [
        ("haed", "matches nothing.*Did you mean head"),
        ("mlp", r"Did you mean layers.\d+.mlp"),
        ("*.bais", r"Did you mean \*.bias"),
        ("layers.-6", "matches nothing"),
        (["fc", "nope"], "'nope' matches nothing"),
        ("layers.{0..2", "braces are unbalanced"),
        ("re:(", "not a valid regular expression"),
        ("", "empty"),
        ([], "empty"),
        ("type:Linear", "no modules"),
    ],
)
def test_select_rejects_invalid_selector(selector, message):
    with raises_surgery_error(message):
        select_names(selector)


def test_unmatched_selector_alternative_emits_warning():
    with pytest.warns(cs.SurgeryWarning, match="haed"):
        assert select_names("{fc,haed}") == ["fc.weight"]


@given(st.integers(0, 1200), st.integers(0, 1200))
def test_range_matches_exactly_its_numbers(low, high):
    names = [f"h.{number}.w" for number in range(1201)]
    assert select_names(f"h.{{{low}..{high}}}", names=names) == names[min(low, high) : max(low, high) + 1]


@given(
    st.sets(st.tuples(st.sampled_from("ab"), st.integers(0, 12), st.integers(0, 2), st.sampled_from("wx")), min_size=1)
)
def test_folded_selectors_match_exactly_original_names(segment_tuples):
    all_names = [f"{a}.{b}.{c}.{d}" for a in "ab" for b in range(13) for c in range(3) for d in "wx"]
    names = {".".join(map(str, parts)) for parts in segment_tuples}
    assert set(select_names(fold_names(names), names=all_names)) == names


def get_loaded_names(model, selector):
    return cs.load(model, model, only=selector, dry_run=True).written


def test_select_accepts_modules_and_classes():
    model = build_net()
    linear = [f"{module}.{leaf}" for module in ("body.0", "body.3", "head") for leaf in ("weight", "bias")]
    assert (
        get_loaded_names(model, nn.Linear)
        == get_loaded_names(model, "type:Linear")
        == get_loaded_names(model, "type:nn.Linear")
        == linear
    )
    assert get_loaded_names(model, "type:{Linear,Conv2d}.bias") == linear[1::2]
    assert get_loaded_names(model, [model.head, "body.0"]) == linear[:2] + linear[4:]
    assert get_loaded_names(model, "type:_BatchNorm.running_mean") == ["body.1.running_mean"]
    for selector, message in [
        ("type:Liner", "Did you mean type:Linear"),
        (nn.Linear(1, 1), "not a part"),
        (3, "not a selector"),
        (nn.ReLU, "no tensor"),
    ]:
        with raises_surgery_error(message):
            get_loaded_names(model, selector)


def test_wildcard_type_matches_only_parameter_owners():
    class ConvNext(nn.Sequential):
        pass

    assert get_loaded_names(ConvNext(nn.Conv1d(1, 1, 1), nn.Linear(1, 1)), "type:Conv*") == ["0.weight", "0.bias"]


def test_weight_selector_matches_stored_tensors():
    model = nn.Sequential(prune.identity(nn.Linear(2, 2), "weight"), parametrizations.weight_norm(nn.Linear(2, 2)))
    stored = [
        "0.weight_orig",
        "0.weight_mask",
        "1.parametrizations.weight.original0",
        "1.parametrizations.weight.original1",
    ]
    assert get_loaded_names(model, "*.weight") == get_loaded_names(model, "type:Linear.weight") == stored


@pytest.mark.parametrize(
    ("name", "old", "new", "expected"),
    [
        ("module.a.module.w", "module", "", "a.module.w"),
        ("a.w", "", "backbone", "backbone.a.w"),
        ("layers.7.mlp.w", "layers.{i}.mlp", "blocks.{i-6}.ffn", "blocks.1.ffn.w"),
        ("a.b.gamma", "*.gamma", "*.weight", "a.b.weight"),
        ("a.q_proj.w", r"re:\.(q|v)_proj", r".\1", "a.q.w"),
    ],
)
def test_rename_produces_expected_name(name, old, new, expected):
    assert list(cs.open({name: torch.ones(1)}).rename(old, new)) == [expected]


def test_rename_rejects_invalid_rules():
    checkpoint = cs.open({"module.w": torch.ones(1), "w": torch.zeros(1), "h.0.w": torch.ones(1)})
    for old, new, message in [
        ("module", "", "both be named w"),
        ("x", "y", "matches nothing"),
        ("h.{i}", "h.{i-1}", "no layer number"),
        ("h.{i}", "h.{j}", "does not have"),
    ]:
        with raises_surgery_error(message):
            checkpoint.rename(old, new)
