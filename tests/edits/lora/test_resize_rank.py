"""`resize config.r`, judged by the exact SVD of the update that peft or diffusers computes."""

import os

import pytest
import torch
from helpers import build_tiny_model, load_pretrained, raises_surgery_error
from safetensors.torch import load_file, save_file
from torch import nn

import ckptsurgeon as cs

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

EXPERTS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj", "gate.weight"]}
ADAPTERS = {
    "alpha": ("llama", {"target_modules": ["q_proj", "embed_tokens"], "lora_alpha": 5, "modules_to_save": ["norm"]}),
    "rslora": ("llama", {"target_modules": ["down_proj"], "use_rslora": True}),
    "patterns": (
        "llama",
        {"target_modules": ["q_proj", "v_proj"], "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"0.*q_proj": 3}},
    ),
    "fan in": ("gpt2", {"target_modules": ["c_proj"], "fan_in_fan_out": True}),
    "experts": ("mixtral", EXPERTS),
    "expert patterns": (
        "mixtral",
        EXPERTS | {"rank_pattern": {"gate.weight": 2, "0.mlp.experts.*": 4}, "alpha_pattern": {"down_proj": 3}},
    ),
    "experts and modules": (
        "mixtral",
        {"target_modules": ["q_proj"], "target_parameters": ["down_proj"], "alpha_pattern": {"q_proj": 3}},
    ),
}


def save_adapter(model_type, options):
    build_tiny_model(model_type).save_pretrained("base")
    model = peft.get_peft_model(load_pretrained("base"), peft.LoraConfig(r=6, init_lora_weights=False, **options))
    model.save_pretrained("adapter")
    return model


def compute_updates(directory):
    weights = load_pretrained("base").state_dict()
    merged = peft.PeftModel.from_pretrained(load_pretrained("base"), directory).merge_and_unload()
    return {name: weight - weights[name] for name, weight in merged.state_dict().items() if weight.ndim > 1}


def truncate_matrix(matrix, rank):
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    return ((left[..., :rank] * values[..., None, :rank]) @ right[..., :rank, :]).float()


@pytest.mark.parametrize("rank", [3, 8])
@pytest.mark.parametrize("case", ADAPTERS)
def test_resized_adapter_has_best_approximation_of_update(run, case, rank):
    save_adapter(*ADAPTERS[case])
    run(f"resize config.r {rank} adapter -o resized/")
    assert peft.LoraConfig.from_pretrained("resized").r == rank
    expected = {name: truncate_matrix(update, rank) for name, update in compute_updates("adapter").items()}
    torch.testing.assert_close(compute_updates("resized"), expected, atol=1e-4, rtol=1e-4)


def test_resize_retains_dora_magnitudes_of_convolution():
    def build_model():
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(4, 8, 3))

    model = peft.get_peft_model(build_model(), peft.LoraConfig(r=6, target_modules=["0"], use_dora=True))
    layer = model.get_base_model()[0]
    layer.lora_B["default"].weight.data = (torch.randn(8, 2) @ torch.randn(2, 6)).view(8, 6, 1, 1) / 10
    layer.lora_magnitude_vector["default"].weight.data.uniform_(1, 2)
    model.save_pretrained("adapter")
    report = cs.open("adapter").resize("config.r", "-4").save("resized/")
    assert report.retained == {"0": pytest.approx(1)}
    images = torch.randn(2, 4, 5, 5)
    torch.testing.assert_close(peft.PeftModel.from_pretrained(build_model(), "resized")(images), model(images))


def test_resize_after_extraction_reports_combined_share():
    for name in ("base", "tuned"):
        build_tiny_model("llama").save_pretrained(name)
    direct = cs.open("tuned").extract_lora(base="base", rank=16).save("direct/")
    chained = cs.open("tuned").extract_lora(base="base", rank=32).resize("config.r", 16).save("chained/")
    assert chained.retained == pytest.approx(direct.retained, abs=1e-4)
    torch.testing.assert_close(compute_updates("chained"), compute_updates("direct"), atol=1e-4, rtol=0)


def test_resize_accepts_extracted_experts_beside_layer_of_lower_rank():
    sizes = {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
    for name in ("base", "tuned"):
        build_tiny_model("qwen2_moe", **sizes).save_pretrained(name)  # its shared_expert_gate has one row
    cs.open("tuned").extract_lora(base="base", rank=8).save("adapter/")
    cs.open("adapter").resize("config.r", "+2").save("resized/")
    torch.testing.assert_close(compute_updates("resized"), compute_updates("adapter"))


def test_optimizer_state_is_padded_for_higher_rank_and_reset_for_lower(run):
    def build_optimizer(model):
        return torch.optim.Adam([parameter for parameter in model.parameters() if parameter.requires_grad])

    def take_step(model, optimizer):
        model(torch.arange(8).view(1, -1)).logits.sum().backward()
        optimizer.step()

    model = save_adapter(*ADAPTERS["rslora"])
    optimizer = build_optimizer(model)
    take_step(model, optimizer)
    torch.save(optimizer.state_dict(), "adapter/optimizer.pt")
    run("resize config.r 8 adapter -o higher/")
    assert "--optimizer reset" in run("resize config.r 2 adapter -o lower/", code=1).stderr
    assert not os.path.exists("lower")
    run("resize config.r 2 adapter -o lower/ --optimizer reset")
    for directory, expected_step in {"higher": 2, "lower": 1}.items():
        model = peft.PeftModel.from_pretrained(load_pretrained("base"), directory, is_trainable=True)
        optimizer = build_optimizer(model)
        optimizer.load_state_dict(torch.load(f"{directory}/optimizer.pt"))
        take_step(model, optimizer)
        assert [state["step"] for state in optimizer.state.values()] == [expected_step] * 4


@pytest.mark.parametrize("style", ["alpha", "metadata", "neither"])
def test_resize_of_averaged_single_files_preserves_scaling(run, style):
    base = cs.open({"fc.weight": torch.zeros(9, 8)})
    for name, rank in {"a": 3, "b": 4}.items():
        tensors = {"unet.fc.lora_A.weight": torch.randn(rank, 8), "unet.fc.lora_B.weight": torch.randn(9, rank)}
        tensors |= {"unet.fc.alpha": torch.tensor(2.0).half()} if style == "alpha" else {}
        metadata = {"lora_adapter_metadata": f'{{"unet.r": {rank}, "unet.lora_alpha": 5}}'}
        save_file(tensors, f"{name}.safetensors", metadata if style == "metadata" else None)
    run("apply -e 'average b.safetensors' -e 'resize config.r 2' a.safetensors -o mean.safetensors")
    a, b, mean = (base.merge_lora(f"{name}.safetensors")["fc.weight"] for name in ("a", "b", "mean"))
    assert load_file("mean.safetensors")["unet.fc.lora_A.weight"].shape == (2, 8)
    torch.testing.assert_close(mean, truncate_matrix((a + b) / 2, 2))


def test_resize_of_factors_after_average_rescales_alpha_again():
    lora = {"q.lora_down.weight": torch.randn(2, 8), "q.lora_up.weight": torch.randn(8, 2), "q.alpha": torch.ones(())}
    wider = cs.open(lora).average(lora).resize("q.lora_down", 7).resize("q.lora_up", 7, dim=1)
    base = cs.open({"q.weight": torch.zeros(8, 8)})
    torch.testing.assert_close(dict(base.merge_lora(wider)), dict(base.merge_lora(lora)))


def test_resize_rejects_invalid_rank_and_ambiguous_experts():
    save_adapter("mixtral", EXPERTS | {"rank_pattern": {"down_proj": 2}})
    with raises_surgery_error("rank_pattern of adapter gives .* different ranks"):
        cs.open("adapter").resize("config.r", 1)
    save_adapter(*ADAPTERS["rslora"])
    with raises_surgery_error("must be at least 1, not -1"):
        cs.open("adapter").resize("config.r", "-7")
