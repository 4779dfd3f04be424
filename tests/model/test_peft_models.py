"""Live peft models, also on a quantized base."""

import pytest
import torch
from advice_parsing import capture_error_message, parse_options
from helpers import (
    assert_same_tensors,
    build_tiny_model,
    build_tiny_pipeline,
    copy_state_dict,
    find_changed_names,
    raises_surgery_error,
    skip_on_simulated_device,
)
from torch import nn

import ckptsurgeon as cs

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("device")

TARGETS = {"target_modules": ["q_proj", "down_proj"]}
ADAPTER_CONFIGS = {
    "LoRA": lambda: peft.LoraConfig(**TARGETS, modules_to_save=["norm"]),
    "DoRA": lambda: peft.LoraConfig(**TARGETS, use_dora=True),
    "orthogonal": lambda: peft.LoraConfig(**TARGETS, init_lora_weights="orthogonal"),
    "AdaLoRA": lambda: peft.AdaLoraConfig(**TARGETS, total_step=10),
    "IA3": lambda: peft.IA3Config(**TARGETS, feedforward_modules=["down_proj"]),
    "LoHa": lambda: peft.LoHaConfig(**TARGETS),
    "LoKr": lambda: peft.LoKrConfig(**TARGETS),
    "VeRA": lambda: peft.VeraConfig(**TARGETS),
    "RandLoRA": lambda: peft.RandLoraConfig(**TARGETS),
    "OFT": lambda: peft.OFTConfig(**TARGETS),
    "tokens": lambda: peft.TrainableTokensConfig(target_modules=["embed_tokens"], token_indices=[1, 2]),
}


def build_peft_model(config, base=None, seed=0, **settings):
    torch.manual_seed(0)
    base = base or build_tiny_model("llama")
    torch.manual_seed(seed)
    with torch.device("cpu"):  # VeRA and RandLoRA sample from a CPU generator
        model = peft.get_peft_model(base, config, **settings)
    return model.to(torch.get_default_device()).eval()


def perturb_trainable_parameters(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def compute_logits(model):
    with torch.no_grad():
        return model(input_ids=torch.arange(6)[None]).logits


@pytest.mark.parametrize("adapter_type", [*ADAPTER_CONFIGS, "prompt"])
def test_load_fills_adapter_from_saved_adapter(adapter_type):
    config = ADAPTER_CONFIGS.get(
        adapter_type, lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    )
    trained = perturb_trainable_parameters(build_peft_model(config()))
    trained.save_pretrained("adapter")
    for source in ("adapter", "adapter/adapter_model.safetensors"):
        model = build_peft_model(config(), seed=1, adapter_name="mine")
        report = cs.load(model, source)
        assert torch.equal(compute_logits(model), compute_logits(trained)) and not report.unused and not report.skipped


def test_load_rejects_incompatible_adapter():
    trained = perturb_trainable_parameters(build_peft_model(peft.LoraConfig(**TARGETS, lora_alpha=16)))
    trained.save_pretrained("adapter")
    model = build_peft_model(peft.LoraConfig(**TARGETS))
    with raises_surgery_error("lora_alpha=16, but the model's adapter has 8", model):
        cs.load(model, "adapter")
    loaded = peft.PeftModel.from_pretrained(model.unload(), "adapter", torch_device="cpu")
    assert torch.equal(compute_logits(loaded), compute_logits(trained))
    with raises_surgery_error("no value for.*k_proj.lora_A"):
        cs.load(
            build_peft_model(peft.LoraConfig(target_modules=["q_proj", "k_proj", "down_proj"], lora_alpha=16)),
            "adapter",
        )
    model = build_peft_model(peft.LoraConfig(target_modules=["q_proj"], lora_alpha=16))
    cs.load(model, "adapter", **parse_options(capture_error_message(cs.load, model, "adapter")))
    assert_same_tensors(
        *(peft_model.base_model.model.model.layers[1].self_attn.state_dict() for peft_model in (model, trained))
    )
    encoder = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, encoder_hidden_size=8)
    model = build_peft_model(encoder)
    model.save_pretrained("prompt")
    with raises_surgery_error("requires the encoder's weights", model):
        cs.load(model, "prompt")


def test_load_fills_only_active_copy_of_saved_module():
    trained = perturb_trainable_parameters(build_peft_model(ADAPTER_CONFIGS["LoRA"]()))
    trained.save_pretrained("adapter")
    model = build_peft_model(ADAPTER_CONFIGS["LoRA"]())
    model.add_adapter("b", ADAPTER_CONFIGS["LoRA"]())
    model.set_adapter("b")
    assert all(".b." in name for name in cs.load(model, "adapter").written)
    assert torch.equal(compute_logits(model), compute_logits(trained))
    model = build_peft_model(peft.LoraConfig(**TARGETS))
    with raises_surgery_error("contains a trained copy of.*the base weights would be overwritten", model):
        cs.load(model, "adapter")


def test_incomplete_checkpoint_is_not_treated_as_adapter():
    model = nn.ModuleDict({"encoder": build_peft_model(ADAPTER_CONFIGS["LoRA"]()), "head": nn.Linear(2, 2)})
    trainable = {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}
    assert cs.load(model, trainable).written == list(trainable)
    with raises_surgery_error("no value for 2 tensors of the model: head"):
        cs.load(model, {name: tensor for name, tensor in trainable.items() if name.startswith("encoder")})
    with raises_surgery_error("no value for.*layers.1"):
        cs.load(model, {name: tensor for name, tensor in model.state_dict().items() if "1.mlp.up" not in name})


@pytest.mark.parametrize("setting", [{"r": 4}, {"use_rslora": True}, {"alpha_pattern": {"q_proj": 1}}])
def test_load_validates_config_of_target_adapter(setting):
    trained = perturb_trainable_parameters(build_peft_model(peft.LoraConfig(**TARGETS, **setting)))
    trained.save_pretrained("adapter")
    models = nn.ModuleDict(
        {
            "a": build_peft_model(peft.LoraConfig(**TARGETS)),
            "b": build_peft_model(peft.LoraConfig(**TARGETS, **setting)),
        }
    )
    with raises_surgery_error(f"was trained with {next(iter(setting))}=", models):
        cs.load(models, "adapter", rename={"": "a"})
    cs.load(models, "adapter", rename={"": "b"})
    assert torch.equal(compute_logits(models["b"]), compute_logits(trained))


def test_load_validates_diffusers_metadata_config():
    def build_unet(alpha):
        model = build_tiny_pipeline().unet
        model.add_adapter(peft.LoraConfig(target_modules=["to_q"], lora_alpha=alpha))
        return model

    trained = perturb_trainable_parameters(build_unet(32))
    trained.save_lora_adapter("adapter")
    with raises_surgery_error("lora_alpha=32"):
        cs.load(build_unet(8), "adapter/pytorch_lora_weights.safetensors")
    model = build_unet(32)
    written = cs.load(model, "adapter/pytorch_lora_weights.safetensors").written
    assert written == [name for name in trained.state_dict() if "lora" in name] and not cs.diff(
        model, trained, only=written
    )


def test_load_rejects_source_with_merged_adapter():
    source = perturb_trainable_parameters(build_peft_model(ADAPTER_CONFIGS["LoRA"]()))
    model = build_peft_model(ADAPTER_CONFIGS["LoRA"]())
    source.merge_adapter()
    for merged in (source, cs.SnapshotManager(source, store="store")["init"]):
        with raises_surgery_error("apply it twice.*unmerge_adapter", model):
            cs.load(model, merged)
    source.unmerge_adapter()
    cs.load(model, source)
    assert torch.equal(compute_logits(model), compute_logits(source))


@pytest.mark.parametrize("adapter_type", ADAPTER_CONFIGS)
def test_reinit_matches_newly_built_adapter(adapter_type):
    pytest.importorskip("architectures")
    from architectures import has_same_distribution

    built = build_peft_model(ADAPTER_CONFIGS[adapter_type]())
    model = perturb_trainable_parameters(build_peft_model(ADAPTER_CONFIGS[adapter_type]()))
    report = cs.reinit(model, "is:trainable")
    expected = built.state_dict()
    assert [
        name for name, tensor in model.state_dict().items() if not has_same_distribution(tensor, expected[name])
    ] == []
    assert set(find_changed_names(model, built.state_dict())) <= set(report.written)
    torch.testing.assert_close(compute_logits(model), compute_logits(built), atol=1e-5, rtol=0)


@pytest.mark.parametrize("init_method", ["pissa", "olora", "dora"])
def test_reinit_derives_adapter_from_base_weight(init_method):
    config = (
        ADAPTER_CONFIGS["DoRA"]()
        if init_method == "dora"
        else peft.LoraConfig(**TARGETS, init_lora_weights=init_method)
    )
    model = perturb_trainable_parameters(build_peft_model(config))
    if init_method != "dora":
        with raises_surgery_error("would change.*base_layer.weight", model):
            cs.reinit(model, "is:trainable")
    cs.reinit(model, seed=1)  # includes the base weight, which is resampled and then split as in the constructor
    layer = model.base_model.model.model.layers[0].self_attn.q_proj
    inputs = torch.eye(64)
    plain = build_peft_model(peft.LoraConfig(**TARGETS))
    cs.reinit(plain, seed=1)
    torch.testing.assert_close(layer(inputs), plain.base_model.model.model.layers[0].self_attn.q_proj(inputs))


def test_user_class_named_lora_layer_is_not_treated_as_peft():
    class LoraLayer(nn.Linear):
        pass

    assert cs.reinit(nn.Sequential(LoraLayer(2, 2))).written == ["0.weight", "0.bias"]


@pytest.mark.parametrize("adapter_type", ["LoRA", "DoRA", "IA3"])
@pytest.mark.parametrize("only", [None, "is:trainable"])
@pytest.mark.parametrize("steps", [("merge_adapter", "unmerge_adapter"), ("unmerge_adapter", "merge_adapter")])
def test_temporary_context_reverts_adapter_merge_and_unmerge(adapter_type, only, steps):
    model = perturb_trainable_parameters(build_peft_model(ADAPTER_CONFIGS[adapter_type]()))
    if steps[0] == "unmerge_adapter":
        model.merge_adapter()
    before = copy_state_dict(model)
    outputs = compute_logits(model)
    status = model.get_model_status().merged_adapters
    with cs.SnapshotManager(model, only=only).temporary():
        getattr(model, steps[0])()
    assert model.get_model_status().merged_adapters == status and (only or find_changed_names(model, before) == [])
    torch.testing.assert_close(compute_logits(model), outputs)
    getattr(model, steps[0])()
    torch.testing.assert_close(compute_logits(model), outputs)


def test_restore_resets_merge_state_and_rejects_partial_change():
    model = perturb_trainable_parameters(build_peft_model(ADAPTER_CONFIGS["DoRA"]()))
    snapshots = cs.SnapshotManager(model, store="store")
    outputs = compute_logits(model)
    model.merge_adapter()
    snapshots.take("merged")
    with raises_surgery_error(r"is merged into its weight.*unmerge_adapter\(\) first", model):
        cs.reinit(model, "*.lora_B", init=0)
    snapshots.restore()
    assert torch.equal(compute_logits(model), outputs)
    with raises_surgery_error("merged into its weight in the snapshot", model):
        snapshots.restore("merged", only="*.base_layer")
    snapshots.restore("merged")
    model.unmerge_adapter()
    torch.testing.assert_close(compute_logits(model), outputs)
    assert cs.reinit(model, "*.lora_B", init=0).written


def test_temporary_context_restores_active_adapter():
    model = perturb_trainable_parameters(build_peft_model(ADAPTER_CONFIGS["DoRA"]()))
    model.add_adapter("other", ADAPTER_CONFIGS["DoRA"]())
    outputs = compute_logits(model)
    with cs.SnapshotManager(model).temporary():
        model.set_adapter("other")
    assert model.active_adapter == "default" and torch.equal(compute_logits(model), outputs)


QUANTIZATION_SETTINGS = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4": {"load_in_4bit": True},
    "int8": {"load_in_8bit": True},
}


@pytest.fixture(params=QUANTIZATION_SETTINGS)
def quantized(request, device):
    """A builder of quantized models in train mode. In eval mode, bitsandbytes may repack and round the scales."""
    pytest.importorskip("bitsandbytes")
    skip_on_simulated_device("from_pretrained fails, since the kernels library knows only real devices")

    def build_quantized_model(directory):
        build_tiny_model("llama").save_pretrained(directory)
        config = transformers.BitsAndBytesConfig(**QUANTIZATION_SETTINGS[request.param])
        model_class = transformers.AutoModelForCausalLM
        return model_class.from_pretrained(directory, quantization_config=config, device_map=device).train()

    return build_quantized_model


def test_quantized_model_accepts_only_full_quantized_load(quantized):
    model = quantized("a")
    other = quantized("b")
    other.save_pretrained("packed")
    outputs = compute_logits(model)
    for call in [lambda: cs.load(model, "b"), lambda: cs.load(model, "packed", strength=0.5), lambda: cs.reinit(model)]:
        with raises_surgery_error("quantized", model):
            call()
    cs.load(model, "packed", dry_run=True)
    assert torch.equal(compute_logits(model), outputs)
    cs.load(model, "packed")
    assert torch.equal(compute_logits(model), compute_logits(other))


@pytest.mark.parametrize("store", [None, "store"])
@pytest.mark.filterwarnings("ignore:Merge lora module")
def test_snapshot_manager_restores_qlora_training(quantized, store):
    base = quantized("a")
    is_8_bit = getattr(base, "is_loaded_in_8bit", False)
    model = perturb_trainable_parameters(
        build_peft_model(peft.LoraConfig(**TARGETS, use_dora=not is_8_bit), base)
    ).train()
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=0.01)

    def train_step():
        optimizer.zero_grad()
        ids = torch.arange(6)[None]
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        return compute_logits(model)

    train_step()
    snapshots = cs.SnapshotManager(model, optimizer=optimizer, store=store)
    outputs = compute_logits(model)
    with snapshots.temporary():
        model.merge_adapter()
    assert torch.equal(compute_logits(model), outputs)
    expected = train_step()
    snapshots.restore()
    assert torch.equal(train_step(), expected)
    cs.reinit(model, "is:trainable", optimizer=optimizer)
    outputs = compute_logits(model)
    with model.disable_adapter():
        torch.testing.assert_close(outputs, compute_logits(model), atol=0.02, rtol=0)
    assert not optimizer.state
