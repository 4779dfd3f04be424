"""`strength=` and `rows=`."""

import copy

import numpy as np
import pytest
import torch
from advice_parsing import capture_error_message, parse_options
from helpers import (
    assert_identical,
    assert_same_tensors,
    build_net,
    build_tied_model,
    copy_state_dict,
    find_changed_names,
    raises_surgery_error,
    skip_on_simulated_device,
    train_model,
)
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, prune

import ckptsurgeon as cs

pytestmark = pytest.mark.usefixtures("device")


@pytest.fixture(params=["load", "reinit", "restore"])
def bind_operation(request):
    """Returns a function that binds the operation to a model, and also returns the values of a full update."""

    def bind_model(model, optimizer=None):
        snapshots = cs.SnapshotManager(model, optimizer=optimizer)
        full_update = copy.deepcopy(model)
        if request.param == "reinit":
            cs.reinit(full_update, seed=1)
            return lambda **keywords: cs.reinit(model, seed=1, optimizer=optimizer, **keywords), copy_state_dict(
                full_update
            )
        torch.save(full_update.state_dict(), "full_update.pth")
        load = lambda **keywords: cs.load(model, "full_update.pth", optimizer=optimizer, **keywords)  # noqa: E731
        return snapshots.restore if request.param == "restore" else load, copy_state_dict(full_update)

    return bind_model


def test_blend_preserves_optimizer_state_and_gradients(bind_operation):
    model = build_net()
    optimizer = torch.optim.Adam(model.parameters())
    run, full_update = bind_operation(model, optimizer)
    before = copy_state_dict(train_model(model, optimizer))
    optimizer.param_groups[0]["lr"] = 0.5
    optimizer_state = copy.deepcopy(optimizer.state_dict())
    gradient = model.head.weight.grad.clone()
    run(strength=0.25)
    for name, tensor in model.state_dict().items():
        expected = before[name].lerp(full_update[name], 0.25) if tensor.is_floating_point() else before[name]
        torch.testing.assert_close(tensor, expected)
    assert_identical(optimizer.state_dict(), optimizer_state)
    assert torch.equal(model.head.weight.grad, gradient)


@pytest.mark.parametrize("dim", [0, 1, -2])
def test_rows_option_changes_only_selected_slices_of_weights_and_optimizer_state(bind_operation, dim):
    model = build_net()
    optimizer = torch.optim.Adam(model.parameters(), amsgrad=True)
    run, full_update = bind_operation(model, optimizer)
    before = copy_state_dict(train_model(model, optimizer))
    layer = model.body[3]
    old = {key: value.clone() for key, value in [*optimizer.state[layer.weight].items(), ("grad", layer.weight.grad)]}
    report = run(only="body.3", rows=[6, 1], dim=dim)
    rows = torch.tensor([1, 6])
    expected = before["body.3.weight"].index_copy(dim, rows, full_update["body.3.weight"].index_select(dim, rows))
    assert torch.equal(layer.weight, expected)
    assert find_changed_names(model, before) == report.written == ["body.3.weight", "body.3.bias"][: 1 + (dim == 0)]
    assert report.skipped == ({} if dim == 0 else {"body.3.bias": f"it has no dimension {dim}"})
    for key, value in [*optimizer.state[layer.weight].items(), ("grad", layer.weight.grad)]:
        assert torch.equal(value, old[key] if key == "step" else old[key].index_fill(dim, rows, 0))


def test_restore_with_rows_option_restores_matching_optimizer_state():
    model = build_net()
    optimizer = torch.optim.Adam(model.parameters())
    snapshots = cs.SnapshotManager(train_model(model, optimizer), optimizer=optimizer, store="store")
    recorded = optimizer.state[model.head.weight]["exp_avg"].clone()
    later = optimizer.state[train_model(model, optimizer).head.weight]["exp_avg"].clone()
    snapshots.restore(only="head", rows=1)
    assert torch.equal(optimizer.state[model.head.weight]["exp_avg"], torch.stack([later[0], recorded[1], later[2]]))


@given(st.data(), st.lists(st.integers(1, 5), min_size=1, max_size=3), st.sampled_from([1, 0.5]), st.booleans())
def test_rows_option_supports_any_mask_shape_and_strides(data, shape, strength, is_strided):
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    mask = torch.tensor(data.draw(st.lists(st.booleans(), min_size=shape[dim], max_size=shape[dim])))
    before = torch.randn(shape)
    new = torch.randn(shape, dtype=torch.float64)
    memory = before.transpose(0, -1).contiguous().transpose(0, -1) if is_strided else before
    model = nn.ParameterDict({"w": memory.clone()})
    cs.load(model, {"w": new}, rows=mask, dim=dim, strength=strength)
    broadcast_mask = mask.view(-1, *[1] * (len(shape) - 1 - dim % len(shape)))
    torch.testing.assert_close(model["w"].data, torch.where(broadcast_mask, before.lerp(new.float(), strength), before))


@pytest.mark.parametrize("dim", [0, 1])
def test_rows_are_replaced_across_chunk_boundaries(dim):
    model = nn.Linear(1001, 1001, bias=False)
    source = nn.Linear(1001, 1001)
    rows = torch.tensor([0, 261, 262, 1000])
    expected = model.weight.index_copy(dim, rows, source.weight.index_select(dim, rows))
    cs.load(model, source, rows=rows, dim=dim)
    assert torch.equal(model.weight, expected)


def test_rows_option_accepts_sequences_sets_arrays_and_masks():
    mask = torch.tensor([True, False, True])
    for rows in [
        [0, 2],
        (2, 0, 0),
        {0, -1},
        range(0, 3, 2),
        np.array([0, 2]),
        mask,
        mask.tolist(),
        mask.nonzero(),
        mask.nonzero(as_tuple=True),
    ]:
        model = nn.Linear(2, 3)
        cs.reinit(model, init=5, rows=rows)
        assert (model.bias == 5).tolist() == mask.tolist()


@pytest.mark.parametrize("rows", [[], [False] * 3])
def test_empty_rows_option_modifies_no_tensor(bind_operation, rows):
    model = build_net()
    run, _ = bind_operation(model)
    before = copy_state_dict(train_model(model))
    assert run(only="head", rows=rows).written == find_changed_names(model, before) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rows": [3]}, "rows contains the index 3, but head.weight has 3 slices"),
        ({"rows": [True, False]}, "mask in rows has 2 elements"),
        ({"rows": [0, 1, 1]}, "looks like a mask"),
        ({"rows": [0.5]}, "must be integers"),
        ({"rows": "head"}, "must be integers"),
        ({"rows": [[0, 1], [1, 2]]}, "rows must be indices"),
        ({"rows": [0], "dim": 2}, "has a dimension 2"),
        ({"dim": 1}, "rows= was not passed"),
        ({"strength": 1.5}, "between 0 and 1"),
        ({"strength": float("nan")}, "between 0 and 1"),
        ({"strength": np.ones(2)}, "between 0 and 1"),
        ({"strength": "0.5"}, "between 0 and 1"),
    ],
)
def test_invalid_strength_rows_or_dim_option_raises(bind_operation, arguments, message):
    model = build_net()
    run, _ = bind_operation(model)
    with raises_surgery_error(message, train_model(model)):
        run(only="head", **arguments)


def test_rows_option_requires_equal_size_in_all_tensors(bind_operation):
    model = build_net()
    run, _ = bind_operation(model)
    before = copy_state_dict(train_model(model))
    run(rows=[0], **parse_options(capture_error_message(run, rows=[0])))
    assert find_changed_names(model, before) == ["body.0.weight"]


def test_rows_option_updates_all_tied_names():
    model = build_tied_model()
    before = model.embed.weight.clone()
    assert cs.reinit(model, exclude="mix", init=0, rows=[5]).written == ["embed.weight", "head.weight"]
    assert torch.equal(model.head.weight[:5], before[:5]) and not model.head.weight[5].any()


def test_blend_uses_output_of_load_hook():
    def negate_weight(module, weights, prefix, *_):
        weights[prefix + "weight"] = -weights[prefix + "weight"]

    model = nn.Linear(3, 3)
    source = nn.Linear(3, 3)
    model.register_load_state_dict_pre_hook(negate_weight)
    before = copy_state_dict(model)
    cs.load(model, source, strength=0.5, dry_run=True)
    assert_same_tensors(model.state_dict(), before)
    cs.load(model, source, strength=0.5)
    torch.testing.assert_close(model.weight.data, (before["weight"] - source.weight.data) / 2)


def test_blend_warns_if_rounding_discards_step(bind_operation):
    model = nn.Linear(64, 64).bfloat16()
    run, _ = bind_operation(model)
    run()
    model.weight.data *= 1.05
    before = copy_state_dict(model)
    with pytest.warns(cs.SurgeryWarning, match="Rounding to bfloat16 discards all of a step of strength 0.01"):
        assert "discards" in str(run(strength=0.01))
    assert find_changed_names(model, before) == []
    run(strength=0.5)
    model.float()
    before = copy_state_dict(model)
    run(strength=0.01)
    assert "weight" in find_changed_names(model, before)


@pytest.mark.parametrize("strength", [0.3, 0.7])
def test_pruning_mask_is_not_blended(strength):
    model, source = (prune.l1_unstructured(nn.Linear(8, 8), "weight", 0.5) for _ in range(2))
    nearer = (source if strength > 0.5 else model).weight_mask.clone()
    cs.load(model, source, strength=strength)
    assert torch.equal(model.weight_mask, nearer)


@pytest.mark.parametrize("norm", [parametrizations.spectral_norm, nn.utils.spectral_norm])
@pytest.mark.parametrize("partial_options", [{"strength": 0.5}, {"rows": range(8)}])
def test_partial_reinit_preserves_unit_spectral_norm(norm, partial_options):
    model = norm(nn.Linear(32, 16)).eval()
    cs.reinit(model, **partial_options)
    assert torch.linalg.matrix_norm(model.weight, 2).item() == pytest.approx(1, abs=0.1)


def test_blend_rejects_orthogonal_parametrization():
    model, source = (parametrizations.orthogonal(nn.Linear(4, 4)) for _ in range(2))
    with raises_surgery_error("cannot be updated with strength or rows", model):
        cs.load(model, source, strength=0.5)


@pytest.mark.parametrize("partial_options", [{"strength": 0.9}, {"rows": []}, {"rows": [0]}])
def test_partial_load_skips_extra_state(partial_options):
    class Counting(nn.Linear):
        def get_extra_state(self):
            return self.count

        def set_extra_state(self, count):
            self.count = count

    model = Counting(2, 2)
    source = Counting(2, 2)
    model.count = 1
    source.count = 2
    assert "_extra_state" in cs.load(model, source, **partial_options).skipped and model.count == 1


def test_reinit_with_rows_option_zeroes_sparse_gradient_rows():
    skip_on_simulated_device("there are no sparse tensors")
    model = nn.Embedding(3, 2, sparse=True)
    optimizer = torch.optim.SparseAdam(model.parameters())
    model(torch.arange(3)).sum().backward()
    optimizer.step()
    cs.reinit(model, init=5, rows=[1], optimizer=optimizer)
    optimizer.step()
    assert model.weight[1].tolist() == [5, 5] and model.weight.grad.to_dense()[:, 0].tolist() == [1, 0, 1]


def test_overlapping_tensors_are_blended_once(device):
    model = nn.Sequential(nn.Linear(2, 3, bias=False), nn.Linear(3, 2, bias=False))
    model[1].weight = nn.Parameter(model[0].weight.detach().zero_().T)
    snapshots = cs.SnapshotManager(model)
    model[0].weight.detach().fill_(8)
    snapshots.restore(strength=0.5)
    assert model[0].weight.unique().tolist() == [4]
