"""Taking and restoring snapshots with `SnapshotManager`, in memory and in a store."""

import gc
import json
import pathlib
import random
import runpy
import shutil
import tracemalloc

import numpy as np
import pytest
import torch
from helpers import (
    FIXTURES,
    assert_identical,
    assert_same_tensors,
    build_net,
    build_tied_model,
    copy_state_dict,
    find_changed_names,
    raises_surgery_error,
    train_model,
)
from torch import nn
from torch.nn.utils import prune

import ckptsurgeon as cs


def test_snapshot_is_immutable(manager):
    model = build_net()
    model.register_buffer("cache", torch.zeros(2), persistent=False)
    initial = copy_state_dict(model)
    snapshots = manager(model)
    for _ in range(3):
        train_model(model).cache += 1
        snapshots["init"]["head.weight"].zero_()
        assert "body.1.running_mean" in find_changed_names(model, initial)
        snapshots.restore()
        assert find_changed_names(model, initial) == []
        assert not model.cache.any()


def test_manager_implements_mapping_protocol(manager):
    model = build_net()
    snapshots = manager(model)
    snapshots.take("best")
    best = copy_state_dict(train_model(model))
    snapshots.take("best")
    assert list(snapshots) == ["init", "best"]
    assert_same_tensors(snapshots["best"], {name: tensor.cpu() for name, tensor in best.items()})
    snapshots.take("later")
    del snapshots["best"]
    assert "best" not in snapshots
    assert snapshots.get("best") is None
    assert not cs.diff(snapshots["later"], model)
    with raises_surgery_error("never replaced"):
        snapshots.take("init")
    with raises_surgery_error("no snapshot 'latr'.*Did you mean later"):
        snapshots.restore("latr")


@pytest.mark.parametrize("optimizer_name", ["Adam", "SGD", "Adagrad", "RMSprop"])
def test_restored_training_run_replays_exactly(manager, device, optimizer_name):
    model = build_net()
    generator = torch.Generator().manual_seed(1)
    optimizer = getattr(torch.optim, optimizer_name)(
        model.parameters(), lr=0.01, **({"momentum": 0.9} if optimizer_name == "SGD" else {})
    )
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=20, cycle_momentum=False)
    scaler = torch.amp.GradScaler(device, growth_interval=2)

    def run_fold():
        losses = []
        for _ in range(5):
            noise = random.random() + np.random.rand() + torch.rand(1, generator=generator, device="cpu").item()
            optimizer.zero_grad()
            loss = (model(torch.randn(8, 4)) - noise).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            losses.append((loss.item(), scaler.get_scale()))
        return losses

    snapshots = manager(model, optimizer=optimizer, also=[scheduler, scaler, generator])
    first = run_fold()
    snapshots.take("middle")
    second = run_fold()
    for name, expected in [("init", first), ("middle", second), ("middle", second), ("init", first)]:
        snapshots.restore(name, rng=True)
        assert run_fold() == expected
    snapshots.restore()
    assert run_fold() != first


def test_partial_restore_recovers_only_selected_optimizer_state(manager):
    model = build_net()
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    snapshots = manager(model, optimizer=optimizer, also=[scheduler])
    train_model(model, optimizer)
    snapshots.take("two")
    exp_avg = optimizer.state[model.head.weight]["exp_avg"].clone()
    train_model(model, optimizer)
    scheduler.step()
    snapshots.restore("two", only="head")
    snapshots.restore("init", only="body.3")
    assert torch.equal(optimizer.state[model.head.weight]["exp_avg"], exp_avg)
    assert model.head.weight.grad is None
    assert not optimizer.state.get(model.body[3].weight)
    assert optimizer.state[model.body[0].weight]["step"] == 4
    assert model.body[0].weight.grad is not None
    assert (scheduler.last_epoch, optimizer.param_groups[0]["lr"]) == (1, 0.0005)


def test_changed_parameter_groups_are_rejected_before_writing(manager):
    model = build_net()
    optimizer = torch.optim.Adam(model.head.parameters())
    snapshots = manager(model, optimizer=optimizer)
    initial = copy_state_dict(model)
    optimizer.add_param_group({"params": model.body.parameters()})
    with raises_surgery_error("groups now have.*only=", train_model(model, optimizer)):
        snapshots.restore()
    snapshots.restore(only="*")
    assert find_changed_names(model, initial) == []
    assert not optimizer.state


def test_restore_supports_model_pruned_after_snapshot(manager):
    model = build_net()
    initial = copy_state_dict(model)
    snapshots = manager(model)
    prune.l1_unstructured(train_model(model).head, "weight", 0.5)
    mask = model.head.weight_mask.clone()
    snapshots.restore()
    assert torch.equal(model.head.weight_mask, mask)
    assert torch.equal(model.head.weight, initial["head.weight"] * mask)


def test_restore_supports_model_cast_compiled_or_wrapped_after_snapshot(manager):
    model = build_net()
    initial = copy_state_dict(model)
    snapshots = manager(model)
    body = model.body
    train_model(model).double()
    model.body = torch.compile(nn.DataParallel(body))
    snapshots.restore()
    model.body = body
    assert_same_tensors(model.float().state_dict(), initial)


@pytest.mark.parametrize("mode", ["autocast", "inference"])
def test_forward_pass_uses_restored_weights(manager, device, mode):
    model = build_net().eval()
    inputs = torch.randn(2, 4)
    snapshots = manager(model)
    with torch.autocast(device, torch.bfloat16) if mode == "autocast" else torch.inference_mode():
        expected = model(inputs)
        cs.reinit(model, seed=5)
        assert not torch.equal(model(inputs), expected)
        snapshots.restore()
        assert torch.equal(model(inputs), expected)
    train_model(model)


def test_restore_handles_tied_weights_as_group(manager):
    model = build_tied_model()
    snapshots = manager(model)
    with raises_surgery_error("tied", model):
        snapshots.restore(exclude="embed")
    assert snapshots.restore(only="head").written == ["embed.weight", "head.weight"]


def test_strength_option_interpolates_weights_towards_snapshot(manager):
    model = build_net()
    initial = copy_state_dict(model)
    snapshots = manager(model)
    trained = copy_state_dict(train_model(model))
    snapshots.restore(strength=0)
    assert find_changed_names(model, trained) == []
    snapshots.restore(strength=0.25)
    torch.testing.assert_close(model.head.weight, 0.75 * trained["head.weight"] + 0.25 * initial["head.weight"])
    model.head.weight.data.fill_(torch.nan)
    snapshots.restore(strength=1)
    assert find_changed_names(model, initial) == []
    with raises_surgery_error("between 0 and 1", model):
        snapshots.restore(strength=2)


def test_partial_snapshot_restores_only_recorded_tensors(manager):
    model = build_net()
    snapshots = manager(model)
    snapshots.take("head", only="head")
    trained = copy_state_dict(train_model(model))
    assert snapshots.restore("head").written == find_changed_names(model, trained) == ["head.weight", "head.bias"]
    with raises_surgery_error("did not record body", model):
        snapshots.restore("head", only="body")


def test_restore_rejects_tensors_added_after_snapshot(manager):
    model = build_net()
    snapshots = manager(model)
    model.extra = nn.Linear(3, 3)
    with raises_surgery_error('no value for.*exclude="extra"', model):
        snapshots.restore()


def test_load_hook_does_not_modify_restored_values(manager):
    model = build_net()
    model.head.register_load_state_dict_pre_hook(lambda _, weights, prefix, *args: weights[prefix + "bias"].add_(1))
    initial = copy_state_dict(model)
    snapshots = manager(model)
    train_model(model)
    snapshots.restore()
    assert find_changed_names(model, initial) == []


def test_temporary_context_restores_state_after_exception(manager):
    model = build_net()
    optimizer = torch.optim.Adam(model.parameters())
    snapshots = manager(model, optimizer=optimizer)
    before = copy_state_dict(train_model(model, optimizer))
    gradient = model.head.weight.grad.clone()
    with pytest.raises(ZeroDivisionError), snapshots.temporary():
        with snapshots.temporary():
            cs.reinit(model)
        assert find_changed_names(model, before) == []
        train_model(model, optimizer).eval().requires_grad_(False)
        raise ZeroDivisionError
    assert find_changed_names(model, before) == []
    assert list(snapshots) == ["init"]
    assert model.training
    assert model.head.weight.requires_grad
    assert optimizer.state[model.head.weight]["step"] == 2
    assert torch.equal(model.head.weight.grad, gradient)


def test_restore_reads_snapshots_stored_on_device(device):
    model = build_net()
    initial = copy_state_dict(model)
    snapshots = cs.SnapshotManager(model, device=device)
    snapshots.take("again")
    train_model(model)
    snapshots.restore("again")
    assert find_changed_names(model, initial) == []


@pytest.mark.parametrize("store", [None, "store"])
def test_unchanged_tensors_are_stored_once(store):
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(8)), nn.Linear(512, 64))
    model_bytes, head_bytes = (sum(parameter.nbytes for parameter in part.parameters()) for part in (model, model[-1]))
    tracemalloc.start()
    snapshots = cs.SnapshotManager(model, store=store)
    for index in range(9):
        model[-1].weight.data += 1
        snapshots.take(f"s{index}")
    gc.collect()
    in_memory = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    stored_bytes = sum(file.stat().st_size for file in pathlib.Path(store).rglob("*")) if store else in_memory
    assert model_bytes < stored_bytes <= 1.1 * model_bytes + 9 * head_bytes
    model[0].weight.data[-1, -1] += 1  # a change is detected from the bytes, not from version counters
    snapshots.take("last")
    assert cs.diff(snapshots["s8"], snapshots["last"]).changed == ["0.weight"]


def test_existing_store_requires_resume_option_and_retains_init_snapshot():
    first = build_net()
    second = build_net()
    cs.SnapshotManager(first, store="store")
    with raises_surgery_error("already contains snapshots.*resume=True"):
        cs.SnapshotManager(second, store="store")
    cs.SnapshotManager(second, store="store", resume=True).restore()
    assert_same_tensors(second.state_dict(), first.state_dict())


def test_snapshot_name_cannot_escape_store():
    snapshots = cs.SnapshotManager(build_net(), store="deep/store")
    for name in ("../../out", "A", "a", ".hidden"):
        snapshots.take(name)
    assert list(snapshots) == ["init", "../../out", "A", "a", ".hidden"]
    assert [str(path) for path in (*pathlib.Path().iterdir(), *pathlib.Path("deep").iterdir())] == [
        "deep",
        "deep/store",
    ]


@pytest.mark.parametrize("write_first", [False, "uncompressed", "compressed"])
@pytest.mark.parametrize("version", [1, 2, 3])
def test_store_of_each_format_version_is_restored(version, write_first, monkeypatch):
    monkeypatch.setattr("ckptsurgeon.formats.snapshot.writer.MIN_COMPRESSED_BYTES", 1)  # the model is tiny
    fixtures = runpy.run_path(str(FIXTURES / "make.py"))
    shutil.copytree(FIXTURES / f"store-v{version}", "store")
    expected = fixtures["build_counting_model"]()
    model = fixtures["build_counting_model"](start=5000)
    optimizer, scheduler = fixtures["build_optimizer_and_scheduler"](model)
    reference = fixtures["build_optimizer_and_scheduler"](expected)
    snapshots = cs.SnapshotManager(
        model, optimizer=optimizer, also=[scheduler], store="store", resume=True, compress=write_first == "compressed"
    )
    snapshots.delete("compressed-*")  # tests/formats/snapshot reads these
    if write_first:
        for _ in range(2):
            snapshots.take("new")
        assert list(snapshots)[-1] == "new"
        assert not cs.diff(snapshots["new"], model)
        del snapshots["new"]
    assert list(snapshots) == ["init", "Step 1", "head", "file", *["scoped", "trainable"] * (version > 1)]
    assert all(snapshot.check().ok for snapshot in snapshots.values())
    if version > 1:
        assert snapshots["scoped"]["1.bias"].tolist() == snapshots["trainable"]["1.bias"].tolist() == [1199, 1200, 1201]
        assert list(snapshots["trainable"]) == [name for name, _ in model.named_parameters(remove_duplicate=False)]
    snapshots.restore(rng=True)
    assert torch.equal(torch.rand(3), torch.rand(3, generator=torch.Generator().manual_seed(7)))
    assert find_changed_names(model, expected.state_dict()) == []
    assert torch.equal(model.cache, expected.cache)
    snapshots.restore("Step 1")
    for training_objects in ((model, optimizer, scheduler), (expected, *reference), (expected, *reference)):
        fixtures["run_step"](*training_objects)
    assert find_changed_names(model, expected.state_dict()) == []
    assert scheduler.get_last_lr() == [0.125]
    assert list(snapshots["head"]) == ["2.weight", "2.bias"]
    snapshots["file"].save("file.pth")
    actual_checkpoint = torch.load("file.pth", weights_only=False)
    expected_checkpoint = fixtures["build_nested_checkpoint"]()
    assert_identical(actual_checkpoint, expected_checkpoint)


def test_newer_store_format_is_rejected():
    cs.SnapshotManager(build_net(), store="store")
    manifest = pathlib.Path("store/init.snapshot.json")
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "ckptsurgeon_store": 4}))
    with raises_surgery_error("store format 4.*Upgrade"):
        cs.SnapshotManager(build_net(), store="store", resume=True)


@pytest.mark.parametrize("hook_effect", ["left out", "halved"])
def test_snapshot_ignores_state_dict_hooks(manager, hook_effect):
    def modify_state_dict(module, weights, prefix, _):
        for name in [name for name in weights if name.startswith("body.")]:
            if hook_effect == "left out":
                del weights[name]
            else:
                weights[name] = weights[name].half()

    model = build_net()
    model.body.register_buffer("cache", torch.zeros(1), persistent=False)
    initial = copy_state_dict(model.body)
    model.register_state_dict_post_hook(modify_state_dict)
    snapshots = manager(model)
    train_model(model).body.cache += 1
    snapshots.restore()
    assert find_changed_names(model.body, initial) == []
    assert model.body.cache == 0


def test_temporary_context_restores_lightning_optimizer_wrapper(manager):
    wrapper = pytest.importorskip("lightning.pytorch.core.optimizer").LightningOptimizer
    model = build_net()
    optimizer = torch.optim.Adam(model.parameters())
    train_model(model, optimizer)
    with manager(model, optimizer=wrapper(optimizer)).temporary():
        optimizer.param_groups[0]["lr"] = 1
        train_model(model, optimizer)
    assert optimizer.state[model.head.weight]["step"] == 2
    assert optimizer.param_groups[0]["lr"] == 0.001


def test_failed_temporary_restore_retains_snapshot(manager):
    model = build_net()
    snapshots = manager(model)
    before = copy_state_dict(train_model(model))
    with raises_surgery_error('saved as the snapshot "temporary-1".*exclude="extra"'), snapshots.temporary():
        train_model(model).extra = nn.Linear(3, 3)
    snapshots.restore("temporary-1", exclude="extra")
    del model.extra
    assert find_changed_names(model, before) == []


def test_optimizers_and_groups_are_matched_by_parameters():
    def create_optimizer(*layers):
        return torch.optim.Adam([{"params": layer.parameters()} for layer in layers])

    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    first = create_optimizer(model[0], model[1])
    second = create_optimizer(model[2])
    train_model(train_model(model, first), second, steps=3)
    cs.SnapshotManager(model, optimizer=[first, second], store="store")
    single_optimizer = create_optimizer(model[2])
    cs.SnapshotManager(model, optimizer=single_optimizer, store="store", resume=True).restore()
    assert single_optimizer.state[model[2].weight]["step"] == 3
    with raises_surgery_error("is now in a parameter group that did not contain it", model):
        cs.SnapshotManager(model, optimizer=create_optimizer(model[1], model[0]), store="store", resume=True).restore()


def test_external_parameter_warns_unless_listed_in_also_option(manager):
    model = build_net()
    temperature = nn.Parameter(torch.ones(1))
    optimizer = torch.optim.Adam([*model.parameters(), temperature])
    with pytest.warns(cs.SurgeryWarning, match="1 parameter outside the model"):
        cs.SnapshotManager(model, optimizer=optimizer).restore()
    snapshots = manager(model, optimizer=optimizer, also=[temperature])
    temperature.data += 1
    snapshots.restore()
    assert temperature == 1
