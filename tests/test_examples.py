import copy
import os
import runpy
import signal
import subprocess
import sys
from collections import OrderedDict

import pytest
import torch
from helpers import ROOT, assert_same_tensors, build_tiny_model, requires_posix, run_python
from torch import nn

import ckptsurgeon as cs

EXAMPLES = ROOT / "examples"


def test_quickstart_example_restores_and_loads_weights(capsys):
    runpy.run_path(str(EXAMPLES / "quickstart.py"))
    output = capsys.readouterr().out
    assert 'restore "init": 2 tensors written' in output and "9 tensors written, 2 unused" in output


def test_folds_example_is_bitwise_reproducible(capsys):
    losses = runpy.run_path(str(EXAMPLES / "folds.py"))["losses"]
    assert len(set(losses)) == 5 and "repeat bit for bit: True" in capsys.readouterr().out


def test_lottery_example_restores_weights_across_restarts():
    for remaining_percent in (100, 80, 64):
        assert (
            run_python(EXAMPLES / "lottery.py", "store")
            == f"{remaining_percent}% of the weights are left; at their first values: True\n"
        )


@pytest.fixture
def lightning_run():
    lightning = pytest.importorskip("lightning")

    class ThirdPartyModule(lightning.LightningModule):
        def __init__(self, classes=80):
            super().__init__()
            self.save_hyperparameters()
            self.net = nn.Sequential(
                OrderedDict(body=nn.Sequential(nn.Linear(8, 16), nn.ReLU()), head=nn.Linear(16, classes))
            )
            self.ema = torch.optim.swa_utils.AveragedModel(self.net)

        def training_step(self, batch, _):
            self.ema.update_parameters(self.net)
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.net.parameters(), lr=0.01)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    def fit(epochs, resume=None):
        module = ThirdPartyModule()
        trainer = lightning.Trainer(
            max_epochs=epochs, logger=False, accelerator="cpu", enable_progress_bar=False, enable_model_summary=False
        )
        trainer.fit(module, torch.utils.data.DataLoader(torch.eye(8), batch_size=2), ckpt_path=resume)
        return module, trainer

    return fit


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_finetune_example_loads_ema_weights(lightning_run, monkeypatch):
    module, trainer = lightning_run(2)
    trainer.save_checkpoint("source.ckpt")
    monkeypatch.setattr(sys, "argv", ["finetune.py", "source.ckpt"])
    result = runpy.run_path(str(EXAMPLES / "finetune.py"))
    assert_same_tensors(result["model"].body.state_dict(), module.ema.module.body.state_dict())
    assert result["loss"] < 1 and result["model"].head.out_features == 3


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lightning_resumes_from_edited_checkpoint(lightning_run):
    lightning_run(2)[1].save_checkpoint("a.ckpt")
    edited = cs.open("a.ckpt").reinit("state_dict.ema.module", init=0, exclude="state_dict.net")
    edited.set("global_step", 8).save("b.ckpt")
    expected = copy.deepcopy(lightning_run(3, "a.ckpt")[0])
    module, trainer = lightning_run(3, "b.ckpt")
    assert trainer.global_step == 12 and not torch.equal(module.ema.module.head.bias, expected.ema.module.head.bias)
    assert_same_tensors(module.net.state_dict(), expected.net.state_dict())


def test_plasticity_example_blends_weights_and_target_network():
    result = runpy.run_path(str(EXAMPLES / "plasticity.py"))
    assert 0.7 < result["norm_ratio"] < 0.85 and result["lag"] == pytest.approx(0.995**100, rel=1e-3)


def test_dormant_neuron_reset_preserves_outputs():
    result = runpy.run_path(str(EXAMPLES / "dormant_neurons.py"))
    dormant = result["dormant"]
    model = result["model"]
    optimizer_state = result["optimizer"].state
    assert dormant[:8].all() and not result["find_dormant_units"]()[:8].all()
    torch.testing.assert_close(model(result["inputs"]), result["outputs"])
    for second_moment in (
        optimizer_state[model[0].weight]["exp_avg_sq"],
        optimizer_state[model[2].weight]["exp_avg_sq"].T,
    ):
        assert second_moment.any(1).tolist() == (~dormant).tolist()


def test_critical_layers_restore_increases_loss():
    result = runpy.run_path(str(EXAMPLES / "critical_layers.py"))
    assert min(result["losses"].values()) > result["trained_loss"] == result["compute_loss"]()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("library", ["lightning", "trainer"])
def test_rollback_callback_recovers_from_nan(library, capsys):
    pytest.importorskip("transformers" if library == "trainer" else library)
    model = runpy.run_path(str(EXAMPLES / f"rollback_{library}.py"))["model"]
    assert capsys.readouterr().out.count("rolled back") == 1
    assert (model.layer.weight - 2).abs().max() < 0.1  # training continued after the rollback


def test_one_layer_example_loads_fused_experts(monkeypatch):
    runs = [build_tiny_model("mixtral") for _ in range(2)]
    for run, directory in zip(runs, "ab", strict=True):
        run.save_pretrained(directory)
    monkeypatch.setattr(sys, "argv", ["one_layer.py", "a", "b"])
    model = runpy.run_path(str(EXAMPLES / "one_layer.py"))["model"]
    runs[0].model.layers[1] = runs[1].model.layers[1]
    assert torch.equal(*(module.eval()(torch.arange(5)[None]).logits for module in (model, runs[0])))


@requires_posix
def test_long_run_example_resumes_after_nan_and_process_kill():
    uninterrupted_output = run_python(EXAMPLES / "long_run.py", "whole")
    assert "NaN at step 32: back to step 30" in uninterrupted_output
    command = [sys.executable, "-u", EXAMPLES / "long_run.py", "killed"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if line.startswith("step 100:"))
        process.kill()
    assert process.returncode == -signal.SIGKILL
    resumed_output = run_python(EXAMPLES / "long_run.py", "killed")
    assert (
        95 <= int(resumed_output.split()[3]) < 500
        and resumed_output.splitlines()[-1] == uninterrupted_output.splitlines()[-1]
    )
    assert not cs.diff("whole/step-500.snapshot.json", "killed/step-500.snapshot.json")
    assert cs.open({}).snapshots(store="killed").names == ["init", "step-490", "step-495", "step-500"]
    assert len(os.listdir("killed/data")) == len(os.listdir("whole/data"))
