"""`load(example_inputs=)`, judged by the outputs of the loaded model on a new input."""

from collections import OrderedDict
from unittest.mock import Mock

import pytest
import torch
from advice_parsing import parse_option_alternatives, parse_options
from configurable_transformer import (
    EXPERT_COUNT,
    FUSIONS,
    ROTARY_LAYOUTS,
    WIDTH,
    LoopedExperts,
    Transformer,
    TransposedLinear,
    sample_ids,
)
from helpers import assert_identical, assert_same_tensors, copy_state_dict, find_changed_names, raises_surgery_error
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

import ckptsurgeon as cs
from ckptsurgeon.activations import matching

LINEAR_CLASSES = st.sampled_from([nn.Linear, TransposedLinear])
SOURCE_LAYOUTS = st.tuples(st.sampled_from(FUSIONS), st.just("qkv"), st.sampled_from(ROTARY_LAYOUTS), LINEAR_CLASSES)
TARGET_LAYOUTS = st.tuples(st.sampled_from(FUSIONS), st.sampled_from(["qkv", "qvk"]), st.just("halves"), LINEAR_CLASSES)


@pytest.fixture
def short_search(monkeypatch):
    """Limit the search, for a test in which it must fail."""
    monkeypatch.setattr(matching, "_BASE_WORK", 10**7)


def assert_same_outputs(actual, expected, inputs):
    torch.testing.assert_close(actual(inputs), expected(inputs), atol=1e-4, rtol=1e-4)


def build_convolutional_net(**settings):
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4, **settings), nn.Dropout(), nn.Flatten(), nn.Linear(16, 5))
    net(torch.randn(8, 3, 4, 4))
    return net


@settings(max_examples=12, phases=[Phase.generate])
@given(SOURCE_LAYOUTS, TARGET_LAYOUTS, st.sampled_from([2, 4]), st.booleans())
def test_load_converts_between_attention_layouts(source_layout, target_layout, key_head_count, has_head_norm):
    sizes = {"key_head_count": key_head_count, "has_head_norm": has_head_norm}
    source = Transformer(*source_layout, **sizes)
    target = Transformer(*target_layout, **sizes)
    report = cs.load(target, source, example_inputs=(sample_ids(),))
    assert report.written == list(target.state_dict()) and report.unused == []
    assert_same_outputs(target, source, sample_ids())


def test_load_ignores_misleading_names():
    source = Transformer()
    target = Transformer()
    for layer in target.layers:  # the weight called q is now applied as the key
        layer.sizes = dict.fromkeys("kqv")
    cs.load(target, source, example_inputs={"ids": sample_ids()})
    assert torch.equal(target.layers[1].parts.q.weight, source.layers[1].parts.k.weight)
    assert_same_outputs(target, source, sample_ids())


def test_load_distinguishes_equal_initial_values():
    source = Transformer()
    cs.reinit(source, init=0.5)
    source.layers[1].parts.k.bias.data += 1e-6
    target = Transformer(order="kvq")
    cs.load(target, source, example_inputs=(sample_ids(),))
    assert not cs.diff(target, source)


def test_load_preserves_modes_statistics_generators_and_inputs(device):
    source = build_convolutional_net()
    target = nn.Sequential(OrderedDict(net=build_convolutional_net()))
    target.net[2].eval()
    source_before = copy_state_dict(source)
    images = torch.zeros(1, 3, 4, 4)
    rng_state = torch.get_rng_state()
    parameters = list(target.parameters())

    cs.load(target, source, example_inputs=(images,))

    assert torch.equal(torch.get_rng_state(), rng_state) and not images.any()
    assert [module.training for module in target.net] == [True, True, False, True, True]
    assert all(module.training for module in source.modules())
    assert list(map(id, target.parameters())) == list(map(id, parameters))
    assert_same_tensors(source.state_dict(), source_before)
    assert_same_tensors(target.net.state_dict(), source_before)


def test_dry_run_verifies_and_writes_nothing():
    target = Transformer("blocks")
    before = copy_state_dict(target)
    report = cs.load(target, Transformer(), example_inputs=(sample_ids(),), dry_run=True)
    assert "layers.1.fused.weight" in report.written and "the outputs agree" in report.notes[0]
    assert_identical(copy_state_dict(target), before)


@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.autocast("cpu"), torch.enable_grad])
def test_load_ignores_caller_modes(context):
    source = Transformer("heads")
    target = Transformer()
    with context():
        cs.load(target, source, example_inputs=(sample_ids(),))
    assert_same_outputs(target, source, sample_ids())


@pytest.mark.parametrize("role", ["source", "target"])
def test_load_matches_forward_that_enters_inference_mode(role):
    models = {"source": Transformer("heads", rotary="complex"), "target": Transformer()}
    models[role].forward = torch.inference_mode()(models[role].forward)
    cs.load(models["target"], models["source"], example_inputs=(sample_ids(),))
    assert_same_outputs(models["target"], models["source"], sample_ids())


def test_load_preserves_cache_in_plain_attribute():
    class Cached(nn.Linear):
        def forward(self, inputs):
            return self.cache.copy_(super().forward(inputs))

    source = Cached(4, 2)
    source.cache = torch.zeros(3, 2)
    cs.load(nn.Linear(4, 2), source, example_inputs=(torch.randn(3, 4),))
    assert not source.cache.any()


@pytest.mark.parametrize("mask_value", [-1e4, torch.finfo(torch.float32).min])
def test_load_accepts_additive_mask(mask_value):
    source, target = (nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval() for _ in range(2))
    inputs = {"src_mask": torch.full((5, 5), mask_value).triu(1), "src": torch.randn(1, 5, 8)}
    cs.load(target, source, example_inputs=inputs)
    assert_same_tensors(target.state_dict(), source.state_dict())


@pytest.mark.parametrize("is_reversed", [False, True])
def test_load_converts_between_grouped_and_looped_experts(is_reversed):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": WIDTH, "intermediate_size": 24, "num_local_experts": EXPERT_COUNT, "num_attention_heads": 8}
    config = transformers.MixtralConfig(num_hidden_layers=1, vocab_size=8, initializer_range=0.2, **sizes)
    models = [transformers.MixtralModel(config).layers[0].mlp, LoopedExperts()]
    target, source = reversed(models) if is_reversed else models
    cs.load(target, source, example_inputs=(torch.randn(1, 24, WIDTH),))
    assert_same_outputs(target, source, torch.randn(2, 9, WIDTH))


def test_expert_that_receives_no_token_is_rejected():
    target = LoopedExperts(order=("up", "gate"))
    with raises_surgery_error("does not use experts", target):
        cs.load(target, LoopedExperts(), example_inputs=(torch.randn(1, 1, WIDTH),))


def test_load_fills_base_layers_under_excluded_adapter():
    peft = pytest.importorskip("peft")
    source = Transformer(key_head_count=2)
    target = peft.get_peft_model(Transformer(key_head_count=2), peft.LoraConfig(target_modules=["q", "v"], r=4))
    cs.load(target, source, exclude="*.lora_*", example_inputs=(sample_ids(),))
    assert_same_outputs(target, source, sample_ids())


def test_load_matches_across_dtypes_and_wrappers():
    source = Transformer("heads").bfloat16()
    target = Transformer().double()
    cs.load(nn.DataParallel(target), nn.DataParallel(source), example_inputs=(sample_ids(),))
    assert target.head.weight.dtype is torch.float64
    assert_same_outputs(target.float().cpu(), source.float().cpu(), sample_ids())


def test_load_allocates_meta_target():
    source = Transformer("heads")
    with torch.device("meta"):
        target = Transformer()
    cs.load(target, source, example_inputs=(sample_ids(),))
    assert_same_outputs(target, source, sample_ids())


@pytest.mark.parametrize("is_target_tied", [False, True])
def test_load_fills_head_from_tied_source(is_target_tied):
    source = Transformer("blocks", is_tied=True)
    target = Transformer(is_tied=is_target_tied)
    assert cs.load(target, source, example_inputs=(sample_ids(),)).unused == []
    assert (target.head.weight is target.tokens.weight) == is_target_tied
    assert_same_outputs(target, source, sample_ids())


def test_load_reshapes_patch_convolution_to_channels_last_linear():
    class PatchLinear(nn.Linear):
        def forward(self, images):
            patches = images.unfold(2, 2, 2).unfold(3, 2, 2).permute(0, 2, 3, 4, 5, 1).flatten(3)
            return super().forward(patches).permute(0, 3, 1, 2)

    for source, target in ((nn.Conv2d(3, 5, 2, 2), PatchLinear(12, 5)), (PatchLinear(12, 5), nn.Conv2d(3, 5, 2, 2))):
        cs.load(target, source, example_inputs=(torch.randn(1, 3, 4, 6),))
        assert_same_outputs(target, source, torch.randn(2, 3, 4, 4))


def test_load_matches_frozen_batch_norm():
    operators = pytest.importorskip("torchvision.ops")
    source = build_convolutional_net().eval()
    cs.reinit(source, "1", init={"*.weight": "uniform", "*.bias": "normal"})
    target = build_convolutional_net().eval()
    target[1] = operators.FrozenBatchNorm2d(4)
    assert cs.load(target, source, example_inputs=(torch.randn(1, 3, 4, 4),)).unused == ["1.num_batches_tracked"]
    assert_same_outputs(target, source, torch.randn(2, 3, 4, 4))


def test_load_fills_absent_key_bias_with_zeros():
    source = Transformer()
    for layer in source.layers:
        layer.parts.k.bias = None
    target = Transformer("heads")
    cs.load(target, source, example_inputs=(sample_ids(),))
    assert_same_outputs(target, source, sample_ids())


def test_load_pairs_outputs_of_one_shape_in_order():
    class Encoder(nn.Module):
        def __init__(self, step):
            super().__init__()
            self.step = step
            self.heads = nn.ModuleList([nn.Linear(4, 3), nn.Linear(4, 3)])

        def forward(self, inputs):
            return [head(inputs) for head in self.heads][:: self.step]

    source = Encoder(1)
    target = Encoder(-1)
    cs.load(target, source, example_inputs=(torch.randn(2, 4),))
    assert_same_outputs(target, source, torch.randn(2, 4))


def test_load_keeps_constant_buffer_that_source_computes():
    class Masked(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs) * getattr(self, "mask", torch.ones(4, 4).tril())

    source = Masked(4, 4)
    target = Masked(4, 4)
    target.register_buffer("mask", torch.ones(4, 4).tril())
    report = cs.load(target, source, example_inputs=(torch.randn(4, 4),))
    assert report.skipped == {"mask": "a constant that the source does not store"}
    assert_same_outputs(target, source, torch.randn(4, 4))


@pytest.mark.parametrize("source_class_count", [7, 0])
def test_excluded_head_is_unchanged_and_backbone_matches(source_class_count):
    source = Transformer("heads", rotary="pairs", class_count=source_class_count)
    target = Transformer(class_count=3)
    head = target.head.weight.clone()
    cs.load(target, source, exclude="head", example_inputs=(sample_ids(),))
    assert torch.equal(target.head.weight, head)
    assert_same_outputs(target.compute_features, source.compute_features, sample_ids())


@pytest.mark.parametrize("only", ["layers.1", "layers.0.parts.k", "tokens"])
def test_only_writes_selection_with_values_of_full_load(only):
    source = Transformer("heads", "kvq")
    expected = Transformer()
    cs.load(expected, source, example_inputs=(sample_ids(),))
    target = Transformer()
    before = copy_state_dict(target)
    report = cs.load(target, source, only=only, example_inputs=(sample_ids(),))
    assert list(find_changed_names(target, before)) == report.written == list(cs.select(target, only))
    assert_same_tensors(cs.select(target, only), cs.select(expected, only))


def test_only_accepts_divergence_after_selection():
    source = Transformer("blocks")
    target = Transformer()
    target.layers[1].activation = nn.ReLU()
    report = cs.load(target, source, only=["tokens", "layers.0"], example_inputs=(sample_ids(),))
    assert "up to the input of layers.1.up" in report.notes[0]
    assert_same_outputs(target.layers[0], source.layers[0], torch.randn(2, 6, 32))


def test_headless_target_matches_source_features():
    source = Transformer("blocks")
    target = Transformer(class_count=0)
    assert cs.load(target, source, example_inputs=(sample_ids(),)).unused == ["head.weight"]
    assert_same_outputs(target, source.compute_features, sample_ids())


def test_divergence_error_names_first_operator(short_search):
    target = Transformer()
    target.layers[1].activation = nn.ReLU()
    message = "first operator that diverges is relu in layers.1.activation.* runs gelu in layers.1.activation"
    with raises_surgery_error(message, target):
        cs.load(target, Transformer("blocks"), example_inputs=(sample_ids(),))


def test_different_eps_is_rejected(short_search):
    target = build_convolutional_net(eps=0.1)
    with raises_surgery_error("diverges is native_batch_norm in 1", target):
        cs.load(target, build_convolutional_net(), example_inputs=(torch.randn(1, 3, 4, 4),))


def test_difference_that_needs_real_weights_is_rejected():
    source = build_convolutional_net()
    source[1].running_var.fill_(1e-5)
    target = build_convolutional_net(eps=1e-4)
    with raises_surgery_error("agree on random weights.*diverges is native_batch_norm in 1", target):
        cs.load(target, source, example_inputs=(torch.randn(1, 3, 4, 4),))


@pytest.mark.parametrize("is_reversed", [False, True])
def test_additional_final_operator_is_rejected(short_search, is_reversed):
    models = [nn.Sequential(nn.Linear(4, 4)), nn.Sequential(nn.Linear(4, 4), nn.Tanh())]
    target, source = reversed(models) if is_reversed else models
    with raises_surgery_error("compute different functions", target):
        cs.load(target, source, example_inputs=(torch.randn(2, 4),))


def test_shallower_headless_target_is_rejected(short_search):
    target = Transformer(depth=1, class_count=0)  # its final norm would match the first norm of the next layer
    with raises_surgery_error("compute different functions", target):
        cs.load(target, Transformer(), example_inputs=(sample_ids(),))


def test_final_norm_of_shallower_backbone_is_rejected(short_search):
    source = Transformer()
    target = Transformer(depth=1, class_count=3)
    with raises_surgery_error("more layers than the target, so norm.bias would get the values of layers.1", target):
        cs.load(target, source, exclude="head", example_inputs=(sample_ids(),))
    cs.load(target, source, exclude=["head", "norm"], example_inputs=(sample_ids(),))
    assert_same_tensors(target.layers[0].state_dict(), source.layers[0].state_dict())


def test_inner_layer_of_other_size_is_not_advised_for_exclusion(short_search):
    target = Transformer()
    target.tokens = nn.Embedding(70, WIDTH)
    with raises_surgery_error("no weight for tokens.weight.*same sizes", target):
        cs.load(target, Transformer(), example_inputs=(sample_ids(),))


def test_divergence_error_names_operator_on_complex_values(short_search):
    target = Transformer(rotary="complex")
    source = Transformer(rotary="complex")
    source.layers[0].rotary = "pairs"
    source.layers[0].head_norms.update({"q": nn.Identity(), "k": nn.Tanh()})
    with raises_surgery_error("diverges is mul in layers.0", target):
        cs.load(target, source, example_inputs=(sample_ids(),))


def test_divergence_error_names_operator_before_tied_head(short_search):
    target = Transformer(is_tied=True)
    target.head.register_forward_pre_hook(lambda _, arguments: arguments[0][:, [-1]])
    with raises_surgery_error("diverges is index .* runs mm in head", target):
        cs.load(target, Transformer(is_tied=True), example_inputs=(sample_ids(),))


def test_masked_logits_do_not_hide_divergence(short_search):
    source = nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.ConstantPad1d(1, -1e9))
    target = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.ConstantPad1d(1, -1e9))
    with raises_surgery_error("diverges is tanh in 1", target):
        cs.load(target, source, example_inputs=(torch.randn(3, 4),))


def test_equal_hidden_states_do_not_hide_unequal_logits(short_search):
    source = nn.Linear(4, 5)
    target = nn.Linear(4, 5)
    source.register_forward_hook(lambda _, __, hidden: (hidden.relu(), hidden))
    target.register_forward_hook(lambda _, __, hidden: (hidden.tanh().mean(0), hidden))
    with raises_surgery_error("diverges is tanh", target):
        cs.load(target, source, example_inputs=(torch.randn(3, 4),))


def test_untied_source_is_rejected_for_tied_target(short_search):
    target = Transformer(is_tied=True)
    with raises_surgery_error("diverges is mm in head", target):
        cs.load(target, Transformer(), example_inputs=(sample_ids(),))


def test_query_selection_is_rejected_if_attention_diverges(short_search):
    target = Transformer(order="kqv")
    target.layers[0].head_norms.update({"q": nn.Tanh(), "k": nn.Tanh()})
    with raises_surgery_error("compute different functions", target):
        cs.load(target, Transformer(), only="layers.0.parts.q", example_inputs=(sample_ids(),))


@pytest.mark.parametrize("ids", [torch.tensor([[3]]), torch.full((2, 6), 3)], ids=["single", "constant"])
@pytest.mark.parametrize("fusion", ["separate", "blocks"])
def test_input_that_hides_attention_is_rejected(ids, fusion):
    target = Transformer(fusion, "kqv")
    with raises_surgery_error("do not depend on layers.0.*distinct tokens", target):
        cs.load(target, Transformer(fusion), example_inputs=(ids,))


def test_head_of_other_size_advises_exclusion(short_search):
    source = Transformer(class_count=12)
    target = Transformer(class_count=4)
    with raises_surgery_error(r"no weight for head.weight \(4, 32\).*head.weight \(12, 32\)", target) as caught:
        cs.load(target, source, example_inputs=(sample_ids(),))
    cs.load(target, source, example_inputs=(sample_ids(),), **parse_options(str(caught.value)))
    assert_same_outputs(target.compute_features, source.compute_features, sample_ids())


def test_unused_parameter_requires_exclusion_or_skip():
    source = Transformer()
    target = Transformer()
    for model in (source, target):
        model.mask_token = nn.Parameter(torch.randn(32))
    with raises_surgery_error("does not use mask_token", target) as caught:
        cs.load(target, source, example_inputs=(sample_ids(),))
    advised_options = parse_option_alternatives(str(caught.value))
    assert advised_options == [{"exclude": "mask_token"}, {"on_missing": "skip"}]
    for options in advised_options:
        assert cs.load(target, source, example_inputs=(sample_ids(),), **options).unused == ["mask_token"]


def test_source_with_nan_is_rejected():
    source = Transformer()
    source.norm.bias.data[0] = torch.nan
    target = Transformer()
    with raises_surgery_error("contain NaN", target):
        cs.load(target, source, example_inputs=(sample_ids(),))


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (nn.Linear(4, 2).state_dict(), {}, "requires the source to be a model"),
        (cs.open(nn.Linear(4, 2)).cast("bf16"), {}, "requires the source to be a model"),
        (nn.Linear(4, 2, device="meta"), {}, "meta device"),
        (nn.Linear(3, 2), {}, "forward pass of the source on example_inputs failed"),
        (nn.Linear(4, 2), {"rename": {"a": "b"}}, "cannot be used with example_inputs"),
        (nn.Linear(4, 2), {"on_mismatch": "skip"}, "cannot be used with example_inputs"),
    ],
)
def test_invalid_arguments_are_rejected(source, options, message):
    target = nn.Linear(4, 2)
    with raises_surgery_error(message, target):
        cs.load(target, source, example_inputs=(torch.randn(2, 4),), **options)


def test_failing_search_is_bounded_by_pass_count(monkeypatch):
    monkeypatch.setattr(matching, "_BASE_WORK", 0)
    target = Transformer(depth=4)
    target.head = nn.Sequential(target.head, nn.Tanh())
    hook = Mock(return_value=None)
    target.tokens.register_forward_hook(hook)
    with raises_surgery_error("diverges is tanh in head.1"):
        cs.load(target, Transformer(depth=4), example_inputs=(sample_ids(),))
    assert 10 < hook.call_count < 40
