"""Metadata with a snapshot, and deleting all but the best snapshots."""

import json
import math

import numpy as np
import pytest
import torch
from helpers import build_net, corrupt_file, raises_surgery_error
from hypothesis import given
from hypothesis import strategies as st

import ckptsurgeon as cs


def take_scored_snapshots(snapshots, losses):
    for step, loss in enumerate(losses):
        snapshots.take(f"step-{step}", metadata={"step": step} if loss is ... else {"step": step, "loss": loss})
    return snapshots


@pytest.mark.parametrize("wait", [True, False])
def test_metadata_is_copied_as_json_data(manager, wait):
    snapshots = manager(build_net())
    loss = torch.tensor(0.25, requires_grad=True) * 2
    metadata = {"loss": loss, "step": np.int64(3), "ranks": (1, {"ranks": [None, "é"]}), "long": "x" * 5000}
    snapshots.take("a", metadata=metadata, wait=wait)
    metadata["step"] = 4
    snapshots.get_metadata("a")["ranks"].clear()
    expected = {"loss": 0.5, "step": 3, "ranks": [1, {"ranks": [None, "é"]}], "long": "x" * 5000}
    assert snapshots.get_metadata("a") == expected
    assert list(snapshots) == ["init", "a"]
    snapshots.take("a")
    assert snapshots.get_metadata("a") == snapshots.get_metadata("init") == {}
    with raises_surgery_error("no snapshot 'b'"):
        snapshots.get_metadata("b")


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ([1], "must be a dict, got list"),
        ({"a": {1: 2}}, r"metadata\['a'\] has the key 1"),
        ({"a": [{2}]}, r"metadata\['a'\]\[0\] has the type set"),
        ({"a": torch.zeros(1024, 1024)}, r"shape \(1024, 1024\)"),
        ({"a": torch.zeros(1, device="meta")}, "cannot be converted"),
        ({"a": "x" * (1 << 20)}, "bytes as JSON"),
    ],
)
def test_invalid_metadata_is_rejected_before_snapshot_is_replaced(metadata, message):
    snapshots = cs.SnapshotManager(build_net())
    snapshots.take("a", metadata={"step": 1})
    with raises_surgery_error(message):
        snapshots.take("a", metadata=metadata)
    assert snapshots.get_metadata("a") == {"step": 1}


@pytest.mark.parametrize(
    ("by", "keep", "deleted_steps"), [("loss", 1, [0, 1, 4, 5, 7]), ("-loss", 2, [0, 2, 4, 5]), ("loss", 5, [4])]
)
def test_delete_by_key_retains_best_and_unscored_snapshots(manager, by, keep, deleted_steps):
    snapshots = take_scored_snapshots(manager(build_net()), [math.nan, 3, 1.0, ..., math.nan, 1, None, math.inf])
    assert snapshots.delete("*", keep, by=by) == [f"step-{step}" for step in deleted_steps]
    assert len(snapshots) == 9 - len(deleted_steps)


@given(losses=st.lists(st.floats() | st.integers(0, 2), min_size=1, max_size=8), keep=st.integers(1, 3))
def test_delete_after_each_take_retains_lowest_losses(losses, keep):
    snapshots = cs.SnapshotManager(torch.nn.Linear(1, 1))
    for step, loss in enumerate(losses):
        snapshots.take(f"step-{step}", metadata={"loss": loss})
        snapshots.delete("step-*", keep, by="loss")
    retained = [snapshots.get_metadata(name)["loss"] for name in list(snapshots)[1:]]
    assert len(retained) == min(keep, len(losses))
    expected = sorted(loss for loss in losses if not math.isnan(loss))[:keep]
    assert sorted(loss for loss in retained if not math.isnan(loss)) == expected


def test_delete_by_unusable_key_deletes_nothing(manager):
    snapshots = take_scored_snapshots(manager(build_net()), [2, 1, "0.5"])
    with raises_surgery_error("metadata key 'los'.*Did you mean loss"):
        snapshots.delete("step-*", 1, by="los")
    with raises_surgery_error("'step-2' is '0.5', expected a number"):
        snapshots.delete("step-*", 1, by="loss")
    with raises_surgery_error("keep is 0"):
        snapshots.delete("step-*", by="step")
    assert snapshots.delete("other-*", 1, by="loss") == []
    assert len(snapshots) == 4


def test_corrupt_score_does_not_displace_best_snapshot():
    snapshots = take_scored_snapshots(cs.SnapshotManager(build_net(), store="store"), [1.5, 0.75, 2])
    corrupt_file("store/step-0.snapshot.json", b'"loss": 1.5', offset=8)  # now 0.5
    assert snapshots.delete("step-*", 1, by="loss") == ["step-2"]


def test_commands_record_list_and_rank_metadata(run):
    cs.open(build_net()).save("a.safetensors")
    for step, accuracy in enumerate(["nan", ".75", "-1", "5e-1"]):
        run(f"snapshot step-{step} a.safetensors --metadata acc {accuracy} --metadata tag 'run \x1b[2J'")
    text = run("snapshots a.safetensors").stdout
    assert 'acc=0.75 tag="run' in text
    assert "\x1b" not in text
    listing = json.loads(run("snapshots a.safetensors --json").stdout)
    assert [snapshot["metadata"]["acc"] for snapshot in listing["snapshots"]] == ["nan", 0.75, -1, 0.5]
    assert "3 would be deleted" in run("snapshots a.safetensors --delete '*' --keep 1 --by acc --dry-run").stdout
    run("snapshots a.safetensors --delete '*' --by acc", code=2)
    run("snapshot b a.safetensors --metadata acc 1 --metadata acc 2", code=2)
    run("snapshots a.safetensors --delete '*' --keep 2 --by -acc")
    assert cs.open("a.safetensors").snapshots().names == ["step-1", "step-3"]
