import copy
from collections import OrderedDict

import pytest
import torch
from helpers import (
    assert_same_tensors,
    build_net,
    build_tied_model,
    copy_state_dict,
    find_changed_names,
    raises_surgery_error,
    skip_on_simulated_device,
    train_model,
)
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations, prune

import ckptsurgeon as cs

pytestmark = pytest.mark.usefixtures("device")


def add_prefix(prefix, weights):
    return {prefix + name: tensor for name, tensor in weights.items()}


@pytest.mark.parametrize("prefix", ["model.", "module._orig_mod.", "state_dict.model.module."])
def test_load_strips_source_prefix(prefix):
    weights = copy_state_dict(train_model(build_net()))
    model = build_net()
    torch.save(add_prefix(prefix, weights), "a.pth")
    report = cs.load(model, "a.pth")
    assert_same_tensors(model.state_dict(), weights)
    assert prefix in str(report)


def test_load_ignores_nested_wrappers_on_both_sides():
    weights = copy_state_dict(train_model(build_net()))
    model = build_net()
    wrapped = nn.DataParallel(
        nn.Sequential(OrderedDict(body=torch.compile(checkpoint_wrapper(model.body)), head=model.head))
    )
    report = cs.load(wrapped, {name.replace("head", "head._orig_mod"): tensor for name, tensor in weights.items()})
    assert report.written == list(weights)
    assert_same_tensors(model.state_dict(), weights)


def test_load_preserves_submodule_named_module():
    model = nn.ModuleDict({"module": nn.Linear(1, 1), "other": nn.Linear(1, 1)})
    assert cs.load(model, copy_state_dict(model), only="module").written == ["module.weight", "module.bias"]


@pytest.mark.parametrize("on_missing", ["error", "skip"])
def test_load_without_matching_keys_suggests_nearest_names(on_missing):
    model = build_net()
    with raises_surgery_error("no value for.*nearest names are.*heads.weigh", model):
        cs.load(model, {"heads.weigh": torch.ones(5)}, on_missing=on_missing)


def test_shape_mismatch_raises_before_any_write():
    model = build_net(3)
    with raises_surgery_error(r'head.weight is \(80, 8\).*\(3, 8\).*exclude="head"', model):
        source = build_net(80)
        cs.load(model, source)
    cs.load(model, cs.open(source).pick("head", [0, 5, 79]))
    assert torch.equal(model.head.weight, source.head.weight[[0, 5, 79]])


def test_load_does_not_match_by_shape_or_order():
    model = nn.ModuleDict({"head": nn.Linear(4, 4)})
    with raises_surgery_error("Try rename=.*'fc': 'head'", model):
        source = nn.ModuleDict({"fc": nn.Linear(4, 4)})
        cs.load(model, source)
    cs.load(model, source, rename={"fc": "head"})
    assert torch.equal(model.head.weight, source.fc.weight)


def test_renamed_entry_overrides_existing_name():
    model, source = (nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(2))
    cs.load(model, source, rename={"1": "0"}, only="0")
    assert torch.equal(model[0].weight, source[1].weight)


def test_exact_name_takes_precedence_over_legacy_alias():
    model = nn.LayerNorm(2)
    model.gamma = nn.Parameter(torch.zeros(2))
    cs.load(model, {"gamma": torch.full((2,), 3.0), "weight": torch.full((2,), 4.0), "beta": torch.full((2,), 5.0)})
    assert (model.gamma[0], model.weight[0], model.bias[0]) == (3, 4, 5)
    with raises_surgery_error("no value for.*weight", model):
        cs.load(model, {"gamma": torch.ones(2), "beta": torch.ones(2)})


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_load_converts_between_weight_norm_implementations():
    old = nn.utils.weight_norm(nn.Linear(3, 2))
    new = parametrizations.weight_norm(nn.Linear(3, 2))
    inputs = torch.randn(3)
    cs.load(new, old)
    assert torch.equal(new(inputs), old(inputs))
    other = nn.utils.weight_norm(nn.Linear(3, 2))
    cs.load(other, new)
    assert torch.equal(other.weight, new.weight)


def test_overlap_policy_preserves_rows_missing_from_source():
    source = build_tied_model(6)
    model = build_tied_model(8)
    added = model.embed.weight[6:].clone()
    cs.load(model, source, on_mismatch="overlap")
    assert torch.equal(model.head.weight, torch.cat([source.embed.weight, added]))
    smaller = build_tied_model(4)
    cs.load(smaller, source, on_mismatch={"embed": "overlap"})
    assert torch.equal(smaller.embed.weight, source.embed.weight[:4])


def test_skip_policies_report_skipped_names():
    model = build_net(3)
    source = copy_state_dict(build_net(5))
    del source["body.3.weight"], source["body.1.num_batches_tracked"]
    report = cs.load(model, source, on_missing={"body.3": "skip"}, on_mismatch="skip")
    assert set(report.skipped) == {"head.weight", "head.bias", "body.3.weight", "body.1.num_batches_tracked"}
    with raises_surgery_error("Nothing would be written", model):
        cs.load(model, source, only="head", on_mismatch="skip")
    with raises_surgery_error("on_missing cannot be 'ignore'", model):
        cs.load(model, source, on_missing="ignore")


def test_skip_policy_warns_about_likely_rename():
    source = {name.replace("head", "fc"): tensor for name, tensor in copy_state_dict(build_net()).items()}
    with pytest.warns(cs.SurgeryWarning, match="'fc': 'head'"):
        cs.load(build_net(), source, on_missing="skip")


@pytest.mark.parametrize("channels", [1, 2, 7])
def test_channels_policy_matches_timm_scaling(channels):
    source = nn.Conv2d(3, 4, 3)
    model = nn.Conv2d(channels, 4, 3)
    cs.load(model, source, on_mismatch="channels")
    repeated = source.weight.repeat(1, 3, 1, 1)[:, :channels] * (3 / channels)
    torch.testing.assert_close(model.weight, source.weight.sum(1, keepdim=True) if channels == 1 else repeated)


def test_load_rejects_inapplicable_mismatch_policy():
    for policy in ("interpolate", "channels"):
        model = build_net(3)
        with raises_surgery_error(f'"{policy}" does not apply', model):
            cs.load(model, build_net(5), on_mismatch=policy)


def test_load_fills_tied_weights_from_one_name_and_rejects_conflicts():
    model = build_tied_model()
    source = copy_state_dict(build_tied_model())
    with raises_surgery_error("tied.*different values", model):
        cs.load(model, {**source, "head.weight": source["head.weight"] + 1})
    del source["embed.weight"]
    assert "embed.weight" in cs.load(model, source).written
    assert model.head.weight is model.embed.weight and torch.equal(model.embed.weight, source["head.weight"])


@pytest.mark.parametrize("raw_prefix", ["model.", ""])
@pytest.mark.parametrize("with_buffers", [True, False])
def test_load_requires_choice_between_raw_and_ema_weights(raw_prefix, with_buffers):
    raw = build_net()
    ema = build_net()
    model = build_net()
    averaged = ema.state_dict() if with_buffers else dict(ema.named_parameters())
    source = cs.open({**add_prefix(raw_prefix, raw.state_dict()), **add_prefix("ema.", averaged)})
    with raises_surgery_error(f"Two parts.*(?=.*ema)(?=.*{raw_prefix or 'without a prefix'})", model):
        cs.load(model, source)
    cs.load(model, source, rename={"ema": raw_prefix.rstrip(".")})
    assert torch.equal(model.head.weight, ema.head.weight)
    model = build_net()
    cs.load(model, source.extract("ema"), only=nn.Linear)
    assert torch.equal(model.head.weight, ema.head.weight)


@pytest.mark.parametrize("wrap", [lambda layer: prune.l1_unstructured(layer, "weight", 0.5), nn.utils.spectral_norm])
def test_load_rejects_weight_orig_as_weight(wrap):
    model = nn.Sequential(nn.Linear(4, 4))
    with raises_surgery_error("weight_orig is not the weight", model):
        cs.load(model, nn.Sequential(wrap(nn.Linear(4, 4))))


def test_load_writes_plain_weight_into_pruned_layer():
    model = prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5)
    source = nn.Linear(4, 4)
    assert list(cs.load(model, source).skipped) == ["weight_mask"]
    assert torch.equal(model.weight, source.weight * model.weight_mask)


@pytest.mark.parametrize("open_source", [dict, cs.open, lambda weights: cs.open(weights).cast("fp16")])
def test_out_of_range_value_raises_before_any_write(open_source):
    source = copy_state_dict(build_net())
    source["head.bias"][1] = 1e5
    model = build_net().half()
    with raises_surgery_error("head.bias contains 100000", model):
        cs.load(model, open_source(source))


def test_load_rejects_zero3_placeholders():
    model = nn.Linear(2, 2)
    with raises_surgery_error("ZeRO-3", model):
        cs.load(model, {"weight": torch.empty(0), "bias": torch.empty(0)}, on_mismatch="skip")


class Versioned(nn.Linear):
    """Version 1 stored `w`, at half the scale."""

    _version = 2

    def _load_from_state_dict(self, weights, prefix, metadata, *args):
        if metadata.get("version", 1) < 2 and prefix + "w" in weights:
            weights[prefix + "weight"] = 2 * weights.pop(prefix + "w")
            weights[prefix + "bias"] = 2 * weights[prefix + "bias"]
        super()._load_from_state_dict(weights, prefix, metadata, *args)


def test_load_runs_version_upgrade_for_selected_names():
    old = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).state_dict()
    old["1.w"] = old.pop("1.weight")
    torch.save({"model": old}, "old.pth")
    model, reference = (nn.Sequential(nn.Linear(2, 2), Versioned(2, 2)) for _ in range(2))
    before = copy_state_dict(model)
    reference.load_state_dict(old)
    assert cs.load(model, "old.pth", dry_run=True).unused == [] and find_changed_names(model, before) == []
    cs.load(model, "old.pth", only="1.weight")
    assert find_changed_names(model, before) == ["1.weight"]
    cs.load(model, "old.pth")
    assert_same_tensors(model.state_dict(), reference.state_dict())
    model = nn.Sequential(nn.Linear(2, 2), Versioned(2, 2))
    with raises_surgery_error("no value for.*0.bias", model):
        cs.load(model, {name: tensor for name, tensor in old.items() if name != "0.bias"})


def test_load_runs_hooks_and_rolls_back_on_failure():
    def negate_weight(module, weights, prefix, *_):
        weights[prefix + "weight"] = -weights[prefix + "weight"]

    model = build_net()
    source = build_net()
    model.body[0].register_load_state_dict_pre_hook(negate_weight)
    cs.load(model, source)
    assert torch.equal(model.body[0].weight, -source.body[0].weight)
    model.head.register_load_state_dict_post_hook(lambda *_: 1 / 0)
    with raises_surgery_error("head has custom loading code.*division by zero", model):
        cs.load(model, build_net())


class Extra(nn.Linear):
    notes = None

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, notes):
        self.notes = notes


@pytest.mark.parametrize("notes", [{"steps": 3, "tags": ["a", {"b": 1}]}, "text", (1, 2)])
def test_load_and_restore_transfer_extra_state(notes):
    source, model = (nn.Sequential(Extra(2, 2)) for _ in range(2))
    source[0].notes = notes
    torch.save({"net": source.state_dict()}, "a.pth")
    cs.load(model, "a.pth", only="0.weight")
    assert model[0].notes is None
    cs.load(model, "a.pth")
    assert model[0].notes == notes and not cs.diff(source, model)
    for store in (None, "store"):
        snapshots = cs.SnapshotManager(model, store=store)
        model[0].notes = "other"
        snapshots.restore()
        assert model[0].notes == notes


def test_load_transfers_sparse_buffers():
    skip_on_simulated_device("there are no sparse tensors")
    source = nn.Linear(2, 2)
    model = nn.Linear(2, 2)
    source.register_buffer("graph", torch.eye(3).to_sparse())
    model.register_buffer("graph", torch.zeros(3, 3).to_sparse())
    torch.save(source.state_dict(), "a.pth")
    cs.load(model, "a.pth")
    assert torch.equal(model.graph.to_dense(), torch.eye(3))


def test_load_allocates_meta_parameters_and_preserves_ties():
    source = build_tied_model()
    with torch.device("meta"):
        model = build_tied_model()
    parameter = model.embed.weight
    report = cs.load(model, source, exclude="mix")
    assert model.head.weight is model.embed.weight is parameter and parameter.requires_grad
    assert torch.equal(parameter, source.embed.weight) and model.mix.weight.is_meta
    assert report.skipped == dict.fromkeys(["mix.weight", "mix.bias"], "not allocated: still on the meta device")


def test_meta_rnn_runs_after_load():
    source = nn.LSTM(3, 4)
    model = nn.LSTM(3, 4, device="meta")
    inputs = torch.randn(2, 3)
    cs.load(model, source)
    torch.testing.assert_close(model(inputs), source(inputs))


def test_load_materializes_lazy_module():
    source = nn.Sequential(nn.Linear(5, 2), nn.BatchNorm1d(2))
    model = nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d())
    inputs = torch.randn(3, 5)
    with raises_surgery_error("Run a forward pass"):
        cs.SnapshotManager(model)
    cs.load(model, source)
    assert torch.equal(model(inputs), source(inputs))


@pytest.mark.parametrize("call", ["load", "restore", "reinit"])
def test_writes_preserve_parameter_identity_and_attributes(call):
    def describe_parameters():
        return [
            (
                id(parameter),
                parameter.data_ptr(),
                parameter.device,
                parameter.dtype,
                parameter.stride(),
                parameter.requires_grad,
            )
            for parameter in model.parameters()
        ]

    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Linear(4, 4).requires_grad_(False)).to(
        torch.float64, memory_format=torch.channels_last
    )
    torch.save(copy.deepcopy(model).float().state_dict(), "a.pth")
    snapshots = cs.SnapshotManager(model)
    before = describe_parameters()
    cs.reinit(model, init=7)
    {"load": lambda: cs.load(model, "a.pth"), "restore": snapshots.restore, "reinit": lambda: cs.reinit(model)}[call]()
    assert describe_parameters() == before and all((parameter != 7).all() for parameter in model.parameters())


def test_load_swaps_layers_within_one_model():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    before = copy_state_dict(model)
    cs.load(model, model, rename={"0": "1", "1": "0"})
    assert torch.equal(model[0].weight, before["1.weight"]) and torch.equal(model[1].weight, before["0.weight"])
    cs.load(model, cs.open(model).permute("*.weight", (1, 0)))
    assert torch.equal(model[0].weight, before["1.weight"].T)


def test_load_into_expanded_buffer_requires_repeated_values():
    model = nn.Module()
    model.register_buffer("ids", torch.zeros(3).expand(2, 3))
    cs.load(model, {"ids": torch.arange(3.0).repeat(2, 1)})
    assert model.ids.tolist() == [[0, 1, 2]] * 2
    with raises_surgery_error("expanded", model):
        cs.load(model, {"ids": torch.rand(2, 3)})


def test_load_clears_optimizer_state_of_written_parameters_only():
    model = build_net()
    optimizer = torch.optim.Adam(model.parameters())
    train_model(model, optimizer)
    cs.load(model, build_net(), only="head", optimizer=optimizer)
    assert model.head.weight not in optimizer.state and model.head.weight.grad is None
    assert optimizer.state[model.body[0].weight]["step"] == 2 and model.body[0].weight.grad is not None


def test_dry_run_report_matches_real_load():
    model = build_net()
    source = build_net()
    before = copy_state_dict(model)
    planned = cs.load(model, source, exclude="head", dry_run=True)
    assert find_changed_names(model, before) == []
    assert cs.load(model, source, exclude="head").to_dict() == {**planned.to_dict(), "dry_run": False}


def test_load_casts_multi_chunk_tensors():
    source = nn.Linear(1500, 1001)
    model = nn.Linear(1500, 1001).bfloat16()
    torch.save(source.state_dict(), "a.pth")
    cs.load(model, "a.pth")
    assert_same_tensors(model.state_dict(), source.bfloat16().state_dict())


def test_read_error_reports_partly_written_model(monkeypatch):
    torch.save(build_net().state_dict(), "a.pth")
    source = cs.open("a.pth")
    cs.load(build_net(), source, dry_run=True)
    monkeypatch.setattr(
        "ckptsurgeon.storage.file_reader.LocalFile._read_chunk",
        lambda *_: (_ for _ in ()).throw(OSError(5, "Input/output error")),
    )
    with raises_surgery_error("Input/output error.*partly written"):
        cs.load(build_net(), source)


def test_load_from_file_increments_version_counter():
    torch.save(build_net().state_dict(), "a.pth")
    model = build_net()
    loss = model(torch.randn(2, 4)).sum()
    cs.load(model, "a.pth", only="head")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_storages_remain_resizable_after_save_and_load():
    model = nn.Linear(300, 300)
    cs.open(model).save("a.pth")
    cs.SnapshotManager(model).take("again")
    cs.load(model, "a.pth")
    assert model.weight.untyped_storage().resizable() and cs.open("a.pth")["weight"].untyped_storage().resizable()


def build_stack(depth):
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(depth)))


@pytest.mark.parametrize("prefix", ["", "model."])
def test_load_rejects_ambiguous_prefix_despite_better_coverage(prefix):
    parts = nn.ModuleDict({"enc": build_stack(2), "dec": build_stack(6)})
    model = nn.ModuleDict({"enc": build_stack(6)})
    source = cs.open(add_prefix(prefix, parts.state_dict()))
    with raises_surgery_error(f"Two parts.*{prefix}enc.0.weight has its name", model):
        cs.load(model, source)
    cs.load(model, source, rename={f"{prefix}dec": "enc"})
    assert_same_tensors(model.enc.state_dict(), parts.dec.state_dict())
    assert len(cs.load(model, source.drop(f"{prefix}dec"), on_missing="skip").written) == 4
    model = build_stack(2)
    with raises_surgery_error("Two parts", model):
        cs.load(model, nn.Sequential(nn.Linear(4, 4), build_stack(2)))


def test_load_error_includes_matched_prefix():
    model = nn.ModuleDict({"a": build_stack(3), "b": build_stack(2)})
    source = build_stack(3)
    with raises_surgery_error('matched to "a.".*rename=', model):
        cs.load(model, source, only="b")
    with raises_surgery_error("rename must be a dict", model):
        cs.load(model, source, rename=[("", "b")])


@pytest.mark.parametrize("view", [lambda weight: weight.T, lambda weight: weight[1:]])
def test_overlapping_views_require_joint_selection_and_equal_values(view):
    def build_model():
        model = build_stack(2)
        model[1].weight = nn.Parameter(view(model[0].weight.detach()))
        return model

    model = build_model()
    source = copy_state_dict(build_model())
    for call in (lambda: cs.load(model, source, exclude="1"), lambda: cs.reinit(model, "1")):
        with raises_surgery_error("share memory.*both or neither", model):
            call()
    with raises_surgery_error("share memory.*different values", model):
        cs.load(model, {**source, "1.weight": source["1.weight"] + 1})
    cs.load(model, source)
    assert_same_tensors(model.state_dict(), source)


def test_interleaved_views_are_written_independently():
    model = build_stack(2)
    memory = torch.zeros(4, 8)
    model[0].weight = nn.Parameter(memory[:, :4])
    model[1].weight = nn.Parameter(memory[:, 4:])
    cs.reinit(model, "0.weight", init=1)
    assert memory.sum(0).tolist() == [4] * 4 + [0] * 4


def remove_body_entries(module, weights, prefix, _):
    for name in [name for name in weights if name.startswith("body.")]:
        del weights[name]


def test_load_fills_tensors_omitted_from_state_dict():
    model = build_net()
    source = build_net()
    before = copy_state_dict(model.body)
    model.register_state_dict_post_hook(remove_body_entries)
    assert (
        cs.load(model, source, only="head").written == ["head.weight", "head.bias"]
        and find_changed_names(model.body, before) == []
    )
    assert "body.0.weight" in cs.load(model, model.state_dict()).skipped
    cs.load(model, source)
    assert_same_tensors(model.body.state_dict(), source.body.state_dict())
