"""Finding a run's checkpoints and their order, and averaging them with `last` and `ema`."""

import os
import pathlib

import pytest
import torch
from helpers import build_net, build_tiny_model, copy_state_dict, raises_surgery_error, run_trainer, train_model
from hypothesis import given
from hypothesis import strategies as st
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import ckptsurgeon as cs
from ckptsurgeon.api.runs.names import parse_steps


def save_checkpoint(path, value=1.0, **counters):
    pathlib.Path(path).parent.mkdir(parents=True, exist_ok=True)
    torch.save({"w": torch.full((2,), float(value)), **counters}, path)


def list_file_names(history):
    return [os.path.basename(checkpoint) for checkpoint in history.checkpoints]


@pytest.mark.parametrize(
    ("names", "steps"),
    [
        (["9.pt", "10.pt", "100.pt"], [9, 10, 100]),
        (["model.9.pth.tar", "model.10.pth.tar"], [9, 10]),
        (["resnet50_e9_acc91.pt", "resnet50_e10_acc85.pt"], [9, 10]),
        (["epoch=9-val_loss=0.31.ckpt", "epoch=10-val_loss=0.2.ckpt", "epoch=11-val_loss=nan.ckpt"], [9, 10, 11]),
        (["epoch=0-step=50.ckpt", "epoch=0-step=100.ckpt", "epoch=1-step=150.ckpt"], [50, 100, 150]),
        (["epoch1_step50.pt", "epoch1_step100.pt", "epoch2_step50.pt"], [None, None, None]),
        (["checkpoint_1_2000.pt", "checkpoint_1_4000.pt", "checkpoint_2_10000.pt"], [2000, 4000, 10000]),
        (["weights.02-0.95.pt", "weights.10-0.35.pt"], [2, 10]),
        (["temp0.7-step9.pt", "temp0.7-step10.pt"], [9, 10]),
        (["step-500.pt", "step-900k.pt", "step-1M.pt"], [500, 900_000, 1_000_000]),
        (["best-epoch=2.ckpt", "best-epoch=11.ckpt"], [2, 11]),
    ],
)
def test_directory_and_list_are_sorted_by_step_in_name(names, steps):
    for name in names:
        save_checkpoint(f"run/{name}")
    for sources in ("run", [f"run/{name}" for name in reversed(names)], pathlib.Path("run").iterdir()):
        history = cs.history(sources)
        assert (list_file_names(history), history.steps) == (names, steps)


@given(
    st.lists(st.integers(0, 10**9), min_size=2, max_size=6, unique=True),
    st.sampled_from(["checkpoint-{}", "vit_b16_{:06}.pt", "loss={loss:.3f}-step={}.ckpt", "{}/model_fp16.pt"]),
    st.randoms(),
)
def test_parsed_steps_equal_formatted_steps(steps, template, generator):
    names = [template.format(step, loss=generator.uniform(-2, 20)) for step in steps]
    assert parse_steps(names).sort_keys == [(step,) for step in steps]


def test_directory_ignores_temporary_and_unrelated_files():
    for name in ("model_10.pt", "model_20.pt", "optimizer_10.pt", "optimizer_20.pt", "resnet50.pth", "best.pt"):
        save_checkpoint(f"run/{name}")
    for name in ("model_30.pt.tmp", ".model_30.pt", "tmp-model_30.pt", "log_1.txt", "plots_1/a.png", "plots_2/a.png"):
        pathlib.Path("run", name).parent.mkdir(exist_ok=True)
        pathlib.Path("run", name).write_text("incomplete")
    history = cs.history("run")
    assert list_file_names(history) == ["model_10.pt", "model_20.pt"]
    assert history.skipped == ["best.pt (its step is unknown)", "resnet50.pth (not in the numbered series)"]


def test_alias_is_ordered_by_its_recorded_counter():
    for name, epoch in {"epoch_1": 0, "epoch_5": 4, "best": 2, "last": 6, "latest": 4}.items():
        save_checkpoint(f"run/{name}.pt", epoch=epoch)
    history = cs.history("run")
    assert list_file_names(history) == ["epoch_1.pt", "best.pt", "epoch_5.pt", "last.pt"]
    assert (history.steps, history.unit) == ([1, 3, 5, 7], "epoch")
    assert history.skipped == ["latest.pt (its epoch is already in the run)"]


def test_unnumbered_files_are_sorted_by_recorded_step():
    for name, step in {"a": 30, "b": 10, "c": 20}.items():
        save_checkpoint(f"run/{name}.pt", step=step)
    assert list_file_names(cs.history("run")) == ["b.pt", "c.pt", "a.pt"]


def test_recorded_steps_that_restart_each_epoch_give_no_order():
    save_checkpoint("run/a.pt", epoch=0, step=90)
    save_checkpoint("run/b.pt", epoch=1, step=20)
    with raises_surgery_error("ambiguous"):
        cs.history("run")
    assert list_file_names(cs.history(["run/a.pt", "run/b.pt"])) == ["a.pt", "b.pt"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["epoch=1-step=20.ckpt", "epoch=1-step=20-v1.ckpt", "epoch=2-step=40.ckpt"], "both are at step 20"),
        (["epoch=1-step=90.ckpt", "epoch=5-step=10.ckpt"], "ambiguous"),
        (["G_1.pth", "G_2.pth", "D_1.pth", "D_2.pth"], r"2 series.*run/D_\[0-9\]\*"),
        (["seed1.pt", "seed2.pt"], "ambiguous"),
        (["model_1_9.pt", "model_2_3.pt"], "ambiguous"),
        (["a.pt", "b.pt"], "ambiguous"),
    ],
)
def test_ambiguous_directory_raises(names, message):
    for name in names:
        save_checkpoint(f"run/{name}")
    with raises_surgery_error(message):
        cs.history("run")


def test_list_keeps_base_first_and_final_last():
    names = ["gpt2.pt", "step-100.pt", "step-20.pt", "final.pt"]
    for name in [*names, "best.pt", "b.pt", "a.pt", "10_1.pt", "9_5.pt"]:
        save_checkpoint(name)
    assert cs.history(names).checkpoints == ["gpt2.pt", "step-20.pt", "step-100.pt", "final.pt"]
    weights = {"w": torch.ones(2)}
    assert cs.history([weights, *names[1:3], weights]).checkpoints == ["#0", "step-20.pt", "step-100.pt", "#3"]
    assert cs.history(["b.pt", "a.pt"]).checkpoints == ["b.pt", "a.pt"]
    with raises_surgery_error("best.pt in the run is ambiguous"):
        cs.history(["best.pt", *names[1:3]])
    with raises_surgery_error("ambiguous.*oldest first"):
        cs.history(["10_1.pt", "9_5.pt"])
    assert cs.history(["9_5.pt", "10_1.pt"]).checkpoints == ["9_5.pt", "10_1.pt"]


def test_single_checkpoint_is_no_run():
    save_checkpoint("a.pt")
    for sources in ("a.pt", ".", [], {"w": torch.ones(2)}, build_net()):
        with raises_surgery_error("at least two checkpoints"):
            cs.history(sources)


@pytest.mark.parametrize(
    ("metadata_by_name", "expected"),
    [
        ({"warm": {}, "Cold": {}, "try-1": {}}, {"warm": None, "Cold": None, "try-1": None}),
        ({"step-100": {}, "best": {}, "step-20": {}}, {"step-20": 20, "step-100": 100}),
        ({"b": {"step": 9}, "best": {"step": 9}, "a": {"step": 4}}, {"a": 4, "b": 9}),
        ({"z": {"step": 9}, "pruned": {"step": 9}, "a": {"step": 4}}, {"a": 4, "z": 9, "pruned": 9}),
        ({"z": {"epoch": 0}, "y": {"epoch": 0}, "x": {"epoch": 1}}, {"z": 0, "y": 0, "x": 1}),
        ({"z": {"epoch": 0, "step": 90}, "y": {"epoch": 1, "step": 20}}, {"z": None, "y": None}),
        ({"z": {"epoch": 5, "global_step": 20}, "y": {"epoch": 0, "global_step": 90}}, {"z": 20, "y": 90}),
    ],
)
def test_snapshots_are_sorted_by_step_or_else_by_age(metadata_by_name, expected):
    snapshots = cs.SnapshotManager(build_net(), store="store")
    for name, metadata in metadata_by_name.items():
        snapshots.take(name, metadata=metadata)
    for sources in (snapshots, "store"):
        history = cs.history(sources)
        assert list(zip(history.checkpoints, history.steps, strict=True)) == [("init", None), *expected.items()]


@pytest.mark.parametrize("source", ["store", "run", "run/model-10.pt run/model-11.pt run/model-8.pt run/model-9.pt"])
@pytest.mark.parametrize(("last", "ema"), [(3, None), (None, 0.7), (3, 0.7)])
def test_average_of_run_equals_averaged_model(run, source, last, ema):
    model = build_net()
    snapshots = cs.SnapshotManager(model, store="store")
    averaged = AveragedModel(model, multi_avg_fn=ema and get_ema_multi_avg_fn(ema))
    os.mkdir("run")
    for step in range(8, 12):
        torch.save(train_model(model).state_dict(), f"run/model-{step}.pt")
        snapshots.take(f"step-{step}")
        if step >= 12 - (last or 4):
            averaged.update_parameters(model)
    expected = copy_state_dict(averaged.module)  # its buffers are those of the newest model

    options = " ".join(f"--{name} {value}" for name, value in {"last": last, "ema": ema}.items() if value)
    run(f"average {source} {options} --exclude is:buffer -o mean.pt")
    torch.testing.assert_close(dict(torch.load("mean.pt")), dict(expected))
    others = [snapshots] if source == "store" else source.split()
    mean = cs.open(model).average(*others, last=last, ema=ema, exclude="is:buffer")
    if len(others) == 1:  # with a list, the model would be the newest checkpoint
        torch.testing.assert_close(dict(mean), dict(expected))


def test_edited_checkpoint_joins_list_in_step_order(run):
    for step in (1, 2, 10):
        save_checkpoint(f"step-{step}.pt", step)
    assert cs.open("step-2.pt").average("step-10.pt", "step-1.pt", ema=0.5)["w"].tolist() == [5.75, 5.75]
    run("apply -e 'average . --last 2' -e 'cast fp64' step-1.pt -o mean.pt")
    assert torch.load("mean.pt")["w"].tolist() == [6, 6]


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        ("--last 3", 1, "it has 2 trained checkpoints"),
        ("--last 0", 2, "--last must be an integer of at least 2, not 0"),
        ("--ema 1", 2, "above 0 and below 1, not 1.0"),
        ("--ema 0.5 --weights 1,2", 2, "--ema cannot be combined with --weights"),
        ("", 2, "pass --last N or --ema DECAY"),
    ],
)
def test_invalid_run_average_raises(run, options, code, message):
    for step in (1, 2):
        save_checkpoint(f"run/{step}.pt")
    assert message in run(f"average run {options} -o mean.pt", code=code).output
    assert not os.path.exists("mean.pt")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_trainer_directory_has_history_and_loadable_average(run):
    model = build_tiny_model("gpt2")
    run_trainer(model, steps=20, warmup_steps=8, learning_rate=0.003)
    model.save_pretrained("run")
    history = cs.history("run")
    assert (history.steps, history.anomalies) == ([3, 6, 9, 12, 15, 18, 20], [])

    run("average run --last 2 -o mean/")
    mean, *inputs = (type(model).from_pretrained(path) for path in ("mean", "run/checkpoint-18", "run/checkpoint-20"))
    expected = (inputs[0].lm_head.weight + inputs[1].lm_head.weight) / 2
    torch.testing.assert_close(mean.lm_head.weight, expected)
    torch.testing.assert_close(cs.open("run").average(last=2)["transformer.wte.weight"], expected)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(("epoch_count", "steps"), [(6, [8, 16, 24]), (7, [8, 16, 24, 28])])
def test_lightning_directory_includes_last_checkpoint_once(epoch_count, steps):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = build_net()

        def training_step(self, batch, _):
            return (self.net(batch) - 1).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.01)

    callback = lightning.pytorch.callbacks.ModelCheckpoint("run/checkpoints", every_n_epochs=2, save_top_k=-1)
    trainer = lightning.Trainer(
        max_epochs=epoch_count, logger=False, accelerator="cpu", callbacks=[callback], enable_progress_bar=False
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.randn(32, 4), batch_size=8))
    trainer.save_checkpoint("run/checkpoints/last.ckpt")
    history = cs.history("run")
    assert (history.steps, history.anomalies) == (steps, [])
    assert list(history.norms) == [f"state_dict.net.{name}" for name in ("body.0", "body.1", "body.3", "head")]
