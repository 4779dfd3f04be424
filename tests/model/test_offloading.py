"""Models whose weights accelerate offloads between forward passes."""

import copy
import os

import pytest
import torch
from helpers import (
    build_tiny_model,
    measure_peak_memory,
    raises_surgery_error,
    read_directory_files,
    skip_on_simulated_device,
)

import ckptsurgeon as cs

accelerate = pytest.importorskip("accelerate")
transformers = pytest.importorskip("transformers")


def from_pretrained(device, on_disk, **settings):
    skip_on_simulated_device("from_pretrained fails, since the kernels library knows only real devices")
    parts = ["model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm", "model.rotary_emb", "lm_head"]
    resident_device = 0 if device == "cuda" else "cpu"
    device_map = {part: "disk" if part in on_disk else resident_device for part in parts}
    device_map |= {"model.layers.0": "cpu"}
    return transformers.AutoModelForCausalLM.from_pretrained(
        "own", device_map=device_map, offload_folder="off", **settings
    )


SETUPS = {
    "a layer": lambda model, device: from_pretrained(device, ["model.layers.1"]),
    "a tie": lambda model, device: from_pretrained(device, ["model.embed_tokens", "lm_head"]),
    "another dtype": lambda model, device: from_pretrained(device, ["model.layers.1"], dtype=torch.float64),
    "disk_offload": lambda model, device: accelerate.disk_offload(model, "off", torch.device(device)),
    "cpu_offload": lambda model, device: accelerate.cpu_offload(model, torch.device(device)),
}


def build_model(model_type="llama"):
    with torch.device("cpu"):
        return build_tiny_model(model_type, tie_word_embeddings=True).eval()


def assert_same_logits(model, plain):
    with torch.no_grad():
        input_ids = torch.arange(6, device="cpu")[None]
        actual = model(input_ids).logits
        expected = plain(input_ids).logits
    torch.testing.assert_close(actual.cpu().float(), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("setup", SETUPS)
def test_writes_to_offloaded_model_apply_without_changing_files(setup, device):
    plain = build_model()
    plain.save_pretrained("own")
    other = build_model()
    other.save_pretrained("other")
    model = SETUPS[setup](copy.deepcopy(plain), device)
    original = copy.deepcopy(plain)
    files = read_directory_files()
    snapshots = cs.SnapshotManager(model)
    for change in [
        lambda target: cs.load(target, other, only="model.layers.1", strength=0.5),
        lambda target: cs.load(target, "other"),
        lambda target: cs.reinit(target, "*.o_proj", init=0.1, rows=[1]),
    ]:
        assert change(model).to_dict() == change(plain).to_dict()
        assert_same_logits(model, plain)
    cs.reinit(model, seed=1)
    cs.load(plain, model)
    assert_same_logits(model, plain)
    assert cs.diff(plain, other).unchanged == [name for name in plain.state_dict() if "norm" in name]
    snapshots.restore()
    assert_same_logits(model, original)
    assert read_directory_files() == files and any(parameter.is_meta for parameter in model.parameters())


def test_load_into_offloaded_fused_experts_can_be_saved():
    build_model("mixtral").save_pretrained("own")
    other = build_model("mixtral")
    other.save_pretrained("other")
    model = from_pretrained("cpu", ["model.layers.1"])
    cs.load(model, "other")
    assert_same_logits(model, other)
    model.save_pretrained("again")
    assert not cs.diff("again", other, match=True)


def test_offloaded_tie_is_preserved_by_load_and_save():
    build_model().save_pretrained("own")
    model = from_pretrained("cpu", ["model.embed_tokens", "lm_head"])
    for _ in range(2):
        model(torch.arange(3)[None])
        other = build_model()
        cs.load(model, other)
        assert_same_logits(model, other)
    model.save_pretrained("again")
    assert not cs.diff("again", other, match=True)


@pytest.mark.parametrize("setup", ["disk_offload", "cpu_offload"])
def test_restore_and_dry_run_preserve_untied_offloaded_head(setup):
    plain = build_model()
    plain.lm_head = torch.nn.Linear(64, 96, bias=False)
    model = SETUPS[setup](copy.deepcopy(plain), "cpu")
    cs.SnapshotManager(model).restore()
    cs.reinit(model.bfloat16(), "lm_head", dry_run=True)
    assert not cs.diff(model.float(), plain, only="lm_head")


def test_failed_load_does_not_modify_offloaded_model(monkeypatch):
    plain = build_model()
    plain.save_pretrained("own")
    model = from_pretrained("cpu", ["model.layers.1"])
    with monkeypatch.context() as patch:
        patch.setattr(os, "posix_fallocate", lambda *_: os.write(-1, b""), raising=False)
        with raises_surgery_error("Cannot allocate a file for offloaded weights"):
            cs.load(model, build_model())
    model.model.layers[1].register_load_state_dict_pre_hook(lambda *_: None)
    with raises_surgery_error("model.layers.1 has custom loading code"):
        cs.load(model, build_model())
    assert_same_logits(model, plain)
    assert os.listdir("off") == []


MEMORY_SCRIPT = """
import torch, accelerate, ckptsurgeon as cs
with torch.device("meta"):
    model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(4)))
cs.open({name: torch.ones(1).expand(tensor.shape) for name, tensor in model.state_dict().items()}).save("a.safetensors")
model = accelerate.load_checkpoint_and_dispatch(model, "a.safetensors", {"0": "cpu", **dict.fromkeys("123", "disk")}, offload_folder="off")
private = lambda: int(next(line for line in open("/proc/self/status") if line.startswith("RssAnon")).split()[1])
before = private()
cs.load(model, "a.safetensors")
print(private() - before)
"""  # noqa: E501


def test_load_into_disk_offloaded_model_has_bounded_memory_growth():
    (memory_growth,), _ = measure_peak_memory(MEMORY_SCRIPT)
    assert int(memory_growth) < 50_000
