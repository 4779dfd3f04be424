import json
import math
import os
import pathlib
import runpy
import sys
from collections import Counter
from itertools import pairwise

import pytest
import torch
from helpers import ROOT, build_net, copy_state_dict, corrupt_file, measure_peak_memory, raises_surgery_error
from safetensors.torch import save_file
from torch import nn
from torch.optim import lr_scheduler

import ckptsurgeon as cs
from ckptsurgeon.storage.file_reader import LocalFile

SCHEDULES = {
    "constant": lambda step: 1,
    "warm-up and cosine decay": lambda step: min(step / 30, 0.5 + 0.5 * math.cos(math.pi * step / 120)),
    "warm-up by epoch": lambda step: min(1, 0.001 + step // 20 / 3),
    "step decay": lambda step: 0.1 ** (step // 50),
    "restarts": lambda step: 0.5 + 0.5 * math.cos(math.pi * (step % 50) / 50),
}
STEP_LISTS = [
    range(0, 121, 4),
    range(10, 121, 10),
    [0, 1, 2, 4, 8, 16, 32, 64, 120],
    [5, 50, 52, 60, 61, 100, 103, 120],
]


def train_run(optimizer_class, schedule="constant", before_step=None):
    """Train a classifier with zero-initialised biases for 120 steps, and return its state after each."""
    model = build_net()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            nn.init.zeros_(parameter)
    optimizer = optimizer_class(model.parameters(), lr=0.02 if optimizer_class is torch.optim.SGD else 0.002)
    scheduler = lr_scheduler.LambdaLR(optimizer, SCHEDULES[schedule])
    states = [copy_state_dict(model)]
    for step in range(1, 121):
        if before_step is not None:
            before_step(model, step)
        inputs = torch.randn(16, 4)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), inputs[:, :3].argmax(1)).backward()
        optimizer.step()
        scheduler.step()
        states.append(copy_state_dict(model))
    return states


def measure_states(states, steps=STEP_LISTS[1], **options):
    return cs.history([{**states[step], "step": step} for step in steps], **options)


def summarize_anomalies(history):
    return [(anomaly.kind, anomaly.layer, anomaly.step) for anomaly in history.anomalies]


def build_random_walk(layer_names, checkpoint_count, size=16):
    weights = {f"{name}.weight": torch.randn(size) for name in layer_names}
    states = []
    for _ in range(checkpoint_count):
        weights = {name: tensor + torch.randn(size) / 100 for name, tensor in weights.items()}
        states.append(weights)
    return states


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.complex64])
def test_norms_and_step_sizes_match_torch(dtype):
    states = [{"a.weight": torch.randn(300_000).to(dtype), "a.bias": torch.randn(1).to(dtype) * 99} for _ in range(14)]
    vectors = [torch.cat(list(state.values())).to(torch.complex128) for state in states]
    history = cs.history(states)
    assert history.norms == {"a": pytest.approx([vector.norm().item() for vector in vectors], rel=1e-5)}
    expected_steps = [(after - before).norm().item() for before, after in pairwise(vectors)]
    assert history.step_sizes["a"][0] is None
    assert history.step_sizes["a"][1:] == pytest.approx(expected_steps, rel=1e-5)


@pytest.mark.parametrize("optimizer_class", [torch.optim.SGD, torch.optim.AdamW])
@pytest.mark.parametrize("schedule", [*SCHEDULES, "unfreezing"])
def test_ordinary_run_has_no_anomaly(optimizer_class, schedule):
    def unfreeze_layers(model, step):
        model.body.requires_grad_(step >= 95)
        model.body[3].requires_grad_(step >= 45)

    arguments = ("constant", unfreeze_layers) if schedule == "unfreezing" else (schedule,)
    states = train_run(optimizer_class, *arguments)
    for steps in STEP_LISTS:
        assert measure_states(states, steps).anomalies == []


@pytest.mark.parametrize("corrupted_step", [15, 63, 115])
@pytest.mark.parametrize("corrupt", [nn.init.zeros_, nn.init.normal_, lambda weight: weight.data.mul_(3)])
def test_corrupted_layer_is_first_jump(corrupt, corrupted_step):
    def corrupt_layer(model, step):
        if step == corrupted_step:
            corrupt(model.body[3].weight)

    history = measure_states(train_run(torch.optim.AdamW, "warm-up and cosine decay", corrupt_layer))
    assert summarize_anomalies(history)[0] == ("jump", "body.3", math.ceil(corrupted_step / 10) * 10)


@pytest.mark.parametrize("index", [1, 5, 8, 9])
def test_single_corrupt_checkpoint_is_jump(index):
    states = build_random_walk("abc", 10)
    states[index] = {**states[index], "b.weight": -states[index]["b.weight"]}
    anomaly = cs.history(states).anomalies[0]
    assert (anomaly.layer, anomaly.checkpoint, anomaly.previous) == ("b", f"#{index}", f"#{index - 1}")


def test_change_of_frozen_layer_is_jump():
    states = [{"frozen.weight": torch.ones(4), **state} for state in build_random_walk("a", 8)]
    for state in states[4:]:
        state["frozen.weight"] = torch.zeros(4)
    assert [(anomaly.layer, anomaly.index) for anomaly in cs.history(states).anomalies] == [("frozen", 4)]


def test_spike_and_divergence_of_all_layers_are_jumps():
    states = build_random_walk("abc", 12)
    for factors in ([1] * 6 + [1.5] * 6, [1] * 6 + [10, 1e2, 1e4, 1e8, 1e16, 1e32]):
        scaled = [
            {name: tensor * factor for name, tensor in state.items()}
            for state, factor in zip(states, factors, strict=True)
        ]
        anomaly = measure_states(scaled, range(12)).anomalies[0]
        assert (anomaly.kind, anomaly.step, sorted(anomaly.layers)) == ("jump", 6, ["a", "b", "c"])


def test_first_non_finite_value_is_named_but_mask_is_not():
    mask = torch.tensor([0, -math.inf])
    states = [{"mask": mask, "a.running_var": torch.ones(2), **state} for state in build_random_walk("ab", 6)]
    states[2]["b.weight"][3] = math.inf
    for state in states[4:]:
        state["a.running_var"] = torch.tensor([math.nan, math.nan])
    history = measure_states(states, range(6))
    assert summarize_anomalies(history) == [("nan", "b", 2), ("nan", "a", 4)]
    assert [anomaly.description for anomaly in history.anomalies] == ["b has 1 inf value", "a has 2 NaN values"]


def test_training_state_is_skipped_unless_selected():
    model = build_net()
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(3):
        model(torch.randn(8, 4)).sum().backward()
        optimizer.step()
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, f"{step}.pt")
    assert list(cs.history(".").norms) == ["model.body.0", "model.body.1", "model.body.3", "model.head"]
    assert list(cs.history(".", exclude="*.body").norms) == ["model.head"]
    assert list(cs.history(".", only="optimizer.state.0.exp_avg").norms) == ["optimizer.state.0.exp_avg"]


def test_partial_and_resized_checkpoints_leave_gaps():
    sizes = [{"a": 4, "b": 4}, {"a": 4}, {"a": 9, "b": 4, "c": 4}]
    states = [{name: torch.full((size,), index + 1.0) for name, size in row.items()} for index, row in enumerate(sizes)]
    assert cs.history(states).step_sizes == {"a": [None, 2, None], "b": [None, None, 4], "c": [None, None, None]}
    assert cs.history(states, only="b").norms == {"b": [2, None, 6]}
    with raises_surgery_error("no tensor name in common"):
        cs.history([{"a": torch.ones(2)}, {"b": torch.ones(2)}])


def test_corrupt_snapshot_raises():
    model = nn.Linear(64, 64)
    snapshots = cs.SnapshotManager(model, store="store")
    cs.reinit(model, init=1.5)
    snapshots.take("next")
    corrupt_file(next(pathlib.Path("store/data").glob("next.*.safetensors")), model.bias.detach().numpy().tobytes())
    with raises_surgery_error("corrupt"):
        cs.history("store")


def count_read_passes(monkeypatch, source):
    """Return the history of `source`, and how many times it reads each large file."""
    byte_counts = []
    read_into = LocalFile.read_into

    def count_read(file, out, offset):
        byte_counts.append((file.path, out.size))
        read_into(file, out, offset)

    monkeypatch.setattr(LocalFile, "read_into", count_read)
    history = cs.history(source)
    totals = Counter()
    for path, byte_count in byte_counts:
        totals[path] += byte_count
    sizes = {path: os.path.getsize(path) for path in totals}
    return history, [round(totals[path] / size, 1) for path, size in sizes.items() if size > 100_000]


@pytest.mark.parametrize("suffix", ["pt", "safetensors"])
def test_each_checkpoint_is_read_at_most_twice(monkeypatch, suffix):
    for step, state in enumerate(build_random_walk("ab", 26, size=300_000)):
        (torch.save if suffix == "pt" else save_file)(state, f"{step}.{suffix}")
    _, passes = count_read_passes(monkeypatch, ".")
    assert Counter(passes) == {1: 24, 2: 2}


def test_base_of_compressed_snapshots_is_read_once_per_batch(monkeypatch):
    states = build_random_walk("ab", 20, size=200_000)
    for step, state in enumerate(states):
        cs.open(state).snapshot(f"step-{step}", store="store", compress=True)
    history, passes = count_read_passes(monkeypatch, "store")
    assert (len(passes), max(passes)) == (20, 2)
    assert history.step_sizes == {layer: pytest.approx(row) for layer, row in cs.history(states).step_sizes.items()}


def test_command_has_flat_memory_and_does_not_import_torch():
    script = "import sys; from ckptsurgeon.cli import main; main(['history', sys.argv[1]], standalone_mode=False)"
    peaks = []
    for directory, checkpoint_count, size in (("small", 3, 1 << 20), ("large", 26, 1 << 22)):
        os.mkdir(directory)
        torch.save({"w": torch.ones(size)}, f"{directory}/0.pt")
        for step in range(1, checkpoint_count):
            os.link(f"{directory}/0.pt", f"{directory}/{step}.pt")
        lines, kilobytes = measure_peak_memory(f"{script}; print('torch' in sys.modules)", directory)
        assert f"{checkpoint_count} checkpoints" in lines[0]
        assert lines[-1] == "False"
        peaks.append(kilobytes)
    assert peaks[1] - peaks[0] < 16_000  # less than one checkpoint


@pytest.mark.parametrize("template", ["{}", "model.layers.{}.mlp", "stage{0}.block{0}"])
def test_table_of_large_run_fits_screen(template):
    states = build_random_walk(map(template.format, range(200)), 30, size=8)
    layer = template.format(123)
    states[20][f"{layer}.weight"] *= 5
    history = cs.history(states)
    for width in (80, 120):
        lines = history.text(width).splitlines()
        table = lines[lines.index("") + 1 :]
        assert len(lines) < 45
        assert max(map(len, table)) <= width
        assert any(line.startswith(f"{layer} ") and "!" in line for line in table)


def test_command_prints_json_and_plots(run):
    pytest.importorskip("matplotlib")
    states = build_random_walk(["a", "$b\x1b"], 6)
    states[3]["$b\x1b.weight"] *= 9
    states[5]["a.weight"][0] = math.nan
    for step, state in enumerate(states):
        torch.save(state, f"step-{step}.pt")
    record = json.loads(run("history . --json").stdout, parse_constant=pytest.fail)
    assert record == cs.history(".").to_dict()
    assert record["norms"]["a"][5] is None

    output = run("history . --plot history.svg").stdout
    assert "first at step 3 (./step-3.pt)" in output
    assert "\x1b" not in output
    image = pathlib.Path("history.svg").read_text("utf-8")
    assert "first jump: step 3" in image
    assert "first NaN: step 5" in image


@pytest.mark.parametrize("value", [0.0, 1.0, math.nan])
def test_constant_run_prints_and_plots(value):
    pytest.importorskip("matplotlib")
    history = cs.history([{"w": torch.full((2,), value)}] * 2)
    assert ("no NaN or jump" in str(history)) != math.isnan(value)
    history.plot("history.png")
    assert pathlib.Path("history.png").read_bytes().startswith(b"\x89PNG")


def run_example(name, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, "store"])
    return runpy.run_path(str(ROOT / "examples" / name))


def test_corrupted_layer_example_finds_layer_and_recovers_loss(monkeypatch):
    result = run_example("corrupted_layer.py", monkeypatch)
    expected_step = math.ceil(result["corrupted_step"] / 10) * 10
    assert summarize_anomalies(result["history"]) == [("jump", result["corrupted_layer"], expected_step)]
    assert cs.diff(result["snapshots"]["step-300"], result["model"]).changed == [
        f"{result['corrupted_layer']}.{leaf}" for leaf in ("weight", "bias")
    ]
    assert result["corrupted_loss"] > 1.3 * result["healthy_loss"]
    assert result["repaired_loss"] < 1.1 * result["healthy_loss"]


def test_early_stopping_example_keeps_best_three(monkeypatch, run):
    result = run_example("early_stopping.py", monkeypatch)
    losses = result["validation_losses"]
    best_epochs = sorted(range(len(losses)), key=losses.__getitem__)[:3]
    assert set(result["snapshots"]) == {"init", *(f"epoch-{epoch}" for epoch in best_epochs)}
    assert len(losses) == best_epochs[0] + 6
    assert result["compute_validation_loss"]() == min(losses)
    run("average store --last 3 -o mean.pt")
    cs.load(result["model"], "mean.pt")
    assert result["compute_validation_loss"]() < losses[-1]
