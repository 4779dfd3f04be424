"""Dicts and random generators in `also`, and one manager over several modules."""

import collections
import copy
import pickle
import random

import numpy as np
import pytest
import torch
from helpers import build_net, copy_state_dict, find_changed_names, raises_surgery_error, train_model
from torch import nn

import ckptsurgeon as cs


@pytest.mark.parametrize("generator_type", [np.random.default_rng, np.random.RandomState, random.Random])
def test_restore_recovers_random_generator_states(manager, generator_type):
    generator = generator_type(1)
    nested_generator = generator_type(2)
    snapshots = manager(build_net(), also=[generator, {"generator": nested_generator}])
    expected = [generator.random(), nested_generator.random()]
    snapshots.restore()
    assert [generator.random(), nested_generator.random()] == expected


def test_restore_updates_tracked_dict_in_place(manager):
    history = [0.5]
    counts = collections.Counter(a=1)
    temperature = torch.ones(2)
    progress = {"step": 0, "history": history, "counts": counts, "temperature": temperature, "removed": None}
    snapshots = manager(build_net(), also=progress)
    for _ in range(2):
        progress.update(step=7, added=True)
        del progress["removed"]
        history.append(0.25)
        counts.update("ab")
        temperature += 1
        snapshots.restore(dry_run=True)
        assert progress["step"] == 7
        snapshots.restore()
        assert progress.keys() == {"step", "history", "counts", "temperature", "removed"}
        assert (progress["step"], history, counts, temperature.tolist()) == (0, [0.5], {"a": 1}, [1, 1])


def test_restore_replaces_reassigned_value_without_in_place_write(manager):
    model = build_net()
    dataset = torch.arange(4.0)
    indices = [1, 2]
    progress = {"batch": dataset[:2], "indices": [0], "loss": model(torch.ones(2, 4)).sum()}
    snapshots = manager(model, also=[progress])
    progress.update(batch=dataset[2:], indices=indices)
    snapshots.restore()
    assert (progress["batch"].tolist(), progress["indices"]) == ([0, 1], [0])
    assert (dataset.tolist(), indices) == ([0, 1, 2, 3], [1, 2])
    assert progress["batch"].device == dataset.device


def test_stateful_objects_in_dict_are_loaded_unless_skipped(manager):
    model = build_net()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    run = {"step": 0, "schedule": {"scheduler": scheduler}}
    snapshots = manager(model, optimizer=optimizer, also=[run])
    optimizer.step()
    scheduler.step()
    run["step"] = 1
    snapshots.restore(skip=scheduler)
    assert (run["step"], scheduler.last_epoch, optimizer.param_groups[0]["lr"]) == (0, 1, 0.5)
    del run["schedule"]["scheduler"]
    with raises_surgery_error(
        "recorded a ExponentialLR under 'scheduler'.*Assign a ExponentialLR to 'scheduler'", model
    ):
        snapshots.restore()
    run["schedule"]["scheduler"] = scheduler
    snapshots.restore()
    assert (scheduler.last_epoch, optimizer.param_groups[0]["lr"]) == (0, 1)


def test_also_option_rejects_unsupported_values():
    with raises_surgery_error("int has no state_dict.*in a dict"):
        cs.SnapshotManager(build_net(), also=[3])
    with raises_surgery_error("list of stateful objects.*its own key"):
        cs.SnapshotManager(build_net(), also=[{"critics": [build_net()]}])


@pytest.mark.parametrize("copy_manager", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copied_manager_restores_copied_dict(copy_manager):
    progress = {"history": [1]}
    snapshots, progress = copy_manager((cs.SnapshotManager({"g": build_net()}, also=[progress]), progress))
    progress["history"].append(2)
    snapshots.restore()
    assert progress == {"history": [1]}


def test_manager_restores_dict_of_modules(manager):
    modules = {"g": build_net(), "d": build_net()}
    optimizers = {key: torch.optim.Adam(module.parameters()) for key, module in modules.items()}

    def train_modules():
        return {key: copy_state_dict(train_model(module, optimizers[key])) for key, module in modules.items()}

    snapshots = manager(modules, optimizer=list(optimizers.values()))
    recorded = train_modules()
    snapshots.take("middle")
    expected = train_modules()
    assert snapshots.restore("middle", only=modules["g"].head).written == ["g.head.weight", "g.head.bias"]
    snapshots.restore("middle", only="g")
    assert find_changed_names(modules["g"], recorded["g"]) == find_changed_names(modules["d"], expected["d"]) == []
    snapshots.restore("middle", rng=True)
    train_modules()
    assert find_changed_names(modules["g"], expected["g"]) == find_changed_names(modules["d"], expected["d"]) == []
    assert list(snapshots["middle"].extract("d")) == list(modules["d"].state_dict())


def test_invalid_dict_of_modules_is_rejected():
    with raises_surgery_error("contains a Tensor under 'weight'.*also="):
        cs.SnapshotManager(nn.Linear(1, 1).state_dict())
    with raises_surgery_error("'a.b' cannot be a name prefix"):
        cs.SnapshotManager({"a.b": build_net()})
