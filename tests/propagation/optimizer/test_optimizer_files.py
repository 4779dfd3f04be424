import os
import pathlib
import shutil

import pytest
import torch
from helpers import (
    assert_identical,
    build_tiny_model,
    load_pretrained,
    raises_surgery_error,
    read_directory_files,
    run_python,
    run_trainer,
    train_model,
)
from torch import nn

import ckptsurgeon as cs

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
CHECKPOINT = "run/checkpoint-3"


def pad_state_rows(state, rows):
    return {k: torch.cat([v, v.new_zeros(rows, v.shape[1])]) if v.ndim else v for k, v in state.items()}


@pytest.mark.parametrize("is_tied", [False, True])
def test_trainer_resumes_after_layer_removal_and_vocabulary_resize(run, is_tied):
    before = run_trainer(build_tiny_model("qwen3", num_hidden_layers=4, tie_word_embeddings=is_tied))
    pathlib.Path("recipe").write_text(
        "drop model.layers.1\nrenumber model.layers\nset config.num_hidden_layers 3\n"
        f"resize {'model.embed_tokens' if is_tied else '{model.embed_tokens,lm_head}'} 100\nset config.vocab_size 100\n"
    )
    assert "in the order of the config" in run(f"apply -f recipe {CHECKPOINT} -o edited/").stdout
    after = run_trainer(load_pretrained("edited"), 5, "edited")
    assert len(after) == len(before) - 11
    for name, state in after.items():
        old = before[name.replace("layers.2", "layers.3").replace("layers.1", "layers.2")]
        assert_identical(state, pad_state_rows(old, 4) if "embed" in name or "head" in name else old)


@pytest.mark.hub
def test_trainer_resumes_edited_published_model(run):
    before = run_trainer(transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"))
    steps = ["drop transformer.h.4", "renumber transformer.h", "set config.n_layer 5"]
    steps += ["resize transformer.wte 50304", "set config.vocab_size 50304"]
    run(f"apply {' '.join(f'-e {step!r}' for step in steps)} {CHECKPOINT} --in-place")
    for name, state in run_trainer(load_pretrained(CHECKPOINT), 4, CHECKPOINT).items():
        assert_identical(
            state, pad_state_rows(before[name], 47) if "wte" in name else before[name.replace("h.4", "h.5")]
        )


def test_fused_layer_state_is_edited_only_as_unit(run):
    before = run_trainer(build_tiny_model("mixtral"))
    steps = "-e 'drop model.layers.0' -e 'renumber model.layers' -e 'set config.num_hidden_layers 1'"
    run(f"apply {steps} {CHECKPOINT} -o edited/")
    for name, state in run_trainer(load_pretrained("edited"), 4, "edited").items():
        assert_identical(state, before[name.replace("layers.0", "layers.1")])
    with raises_surgery_error("fuses or splits.*as a unit"):
        cs.open(CHECKPOINT).reinit("*.experts.0", init=0).save("other/")


def test_lower_layer_count_removes_last_layer_state(run):
    before = run_trainer(build_tiny_model("llama"))
    run(f"set config.num_hidden_layers 1 {CHECKPOINT} -o edited/ --keep-config")
    model = transformers.AutoModelForCausalLM.from_pretrained("edited")
    after = run_trainer(model, 4, "edited")
    assert_identical(after, {name: before[name] for name in after})


def test_reinit_resets_and_restore_recovers_optimizer_state(run):
    before = run_trainer(build_tiny_model("llama"))
    original = torch.load(f"{CHECKPOINT}/optimizer.pt")
    files = read_directory_files(CHECKPOINT)
    run(f"snapshot s {CHECKPOINT}")
    run(f"reinit --init model.layers.1.self_attn.k_proj 0.01 {CHECKPOINT} --in-place")
    assert_identical(
        run_trainer(load_pretrained(CHECKPOINT), 4, CHECKPOINT),
        before | {"model.layers.1.self_attn.k_proj.weight": None},
    )
    run(f"restore s --only model.layers.1 {CHECKPOINT} -o part/")
    assert_identical(torch.load("part/optimizer.pt"), original)
    run(f"apply -e 'drop model.layers.1' -e 'set config.num_hidden_layers 1' {CHECKPOINT} --in-place")
    run(f"convert {CHECKPOINT} --in-place --weights-only")
    run(f"restore s {CHECKPOINT} --in-place")
    assert not cs.diff(CHECKPOINT, "part")
    assert [name for name, content in files.items() if read_directory_files(CHECKPOINT)[name] != content] in (
        [],
        ["model.safetensors"],
    )


def test_value_edits_import_no_library():
    run_trainer(build_tiny_model("llama"))
    edits = f"cast('bf16').merge({CHECKPOINT!r}).copy_from({CHECKPOINT!r}, only='model.layers.{{i}}.mlp.down_proj')"
    code = (
        f"import sys, ckptsurgeon as cs; c = cs.open({CHECKPOINT!r}); c.cast('fp16').save('a/'); c.{edits}.save('b/')"
    )
    assert run_python("-c", f"{code}; print({{'torch', 'transformers'}} & set(sys.modules))") == "set()\n"
    assert read_directory_files("a")["optimizer.pt"] == read_directory_files(CHECKPOINT)["optimizer.pt"]
    assert len(torch.load("b/optimizer.pt")["state"]) == len(torch.load("a/optimizer.pt")["state"]) - 2


def test_weights_only_option_removes_optimizer_file(run):
    run_trainer(build_tiny_model("llama"))
    run(f"convert {CHECKPOINT} -o release/ --weights-only")
    assert "optimizer.pt" in run(f"drop is:optimizer {CHECKPOINT} -o other/", code=1).stderr
    assert (
        "belongs to the weights that would be replaced"
        in run(f"convert release -o {CHECKPOINT} --overwrite", code=1).stderr
    )
    assert "deleted: optimizer.pt" in run(f"convert {CHECKPOINT} --in-place --weights-only").stdout
    assert sorted(os.listdir("release")) == ["config.json", "generation_config.json", "model.safetensors"]
    assert read_directory_files(CHECKPOINT) == read_directory_files("release")


def test_single_file_edit_raises_for_stale_optimizer(run):
    run_trainer(build_tiny_model("llama"))
    assert (
        "Pass the directory" in run(f"reinit --init lm_head 0 {CHECKPOINT}/model.safetensors --in-place", code=1).stderr
    )
    run(f"reinit --init lm_head 0 {CHECKPOINT}/model.safetensors --in-place --optimizer keep")
    build_tiny_model("llama", vocab_size=50).save_pretrained("other")
    for flag, file in (("", "config.json"), ("--keep-config", "optimizer.pt")):
        assert file in run(f"convert other -o {CHECKPOINT}/model.safetensors --overwrite {flag}", code=1).stderr


def test_repeated_save_starts_from_original_optimizer():
    run_trainer(build_tiny_model("llama"))
    before = read_directory_files(CHECKPOINT)["optimizer.pt"]
    opened = cs.open(CHECKPOINT)
    edited = opened.pick("model.norm", "63..0")
    edited.save(CHECKPOINT, overwrite=True)
    edited.save("backup/")
    assert read_directory_files("backup")["optimizer.pt"] == read_directory_files(CHECKPOINT)["optimizer.pt"] != before
    opened.save(CHECKPOINT, overwrite=True)
    assert read_directory_files(CHECKPOINT)["optimizer.pt"] == before


def test_restore_without_optimizer_retains_matching_optimizer(run):
    run_trainer(build_tiny_model("llama"))
    run(f"convert {CHECKPOINT} -o weights/ --weights-only")
    run("snapshot s weights --store store")
    before = read_directory_files(CHECKPOINT)["optimizer.pt"]
    run(f"apply -e 'drop model.layers.1' -e 'set config.num_hidden_layers 1' {CHECKPOINT} --in-place --optimizer keep")
    assert "not in the snapshot" in run(f"restore s --store store {CHECKPOINT} --in-place").stdout
    assert read_directory_files(CHECKPOINT)["optimizer.pt"] == before
    run(f"apply -e 'resize {{lm_head,model.embed_tokens}} 99' -e 'set config.vocab_size 99' {CHECKPOINT} --in-place")
    assert "shapes do not match the weights" in run(f"restore s --store store {CHECKPOINT} --in-place", code=1).stderr


def test_save_raises_if_optimizer_file_was_replaced():
    run_trainer(build_tiny_model("llama"))
    edited = cs.open(CHECKPOINT).reinit("lm_head", init=0)
    os.replace(shutil.copy(f"{CHECKPOINT}/optimizer.pt", "new"), f"{CHECKPOINT}/optimizer.pt")
    with raises_surgery_error("optimizer.pt"):
        edited.save(CHECKPOINT, overwrite=True)


def test_lora_checkpoint_resumes_after_rank_increase(run):
    peft = pytest.importorskip("peft")
    build_tiny_model("llama").save_pretrained("base")
    before = run_trainer(
        peft.get_peft_model(load_pretrained("base"), peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))
    )
    run(
        f"apply -e 'resize *.lora_A 6 --fill kaiming_uniform' "
        f"-e 'resize *.lora_B 6 --dim 1 --fill 0' {CHECKPOINT} -o edited/"
    )
    after = run_trainer(
        peft.PeftModel.from_pretrained(load_pretrained("base"), "edited", is_trainable=True), 4, "edited"
    )
    for name in (name for name in before if "lora_A" in name):
        assert_identical(after[name], pad_state_rows(before[name], 2))


def test_accelerate_loads_edited_state(run):
    def prepare_accelerator(*sizes):
        accelerator = accelerate.Accelerator(cpu=True)
        models = [nn.Sequential(*map(nn.Linear, sizes[:-1], sizes[1:], strict=True)), nn.Linear(4, 7)]
        optimizers = [torch.optim.Adam(model.parameters()) for model in models]
        accelerator.prepare(*models, *optimizers)
        return accelerator, list(map(train_model, models, optimizers, strict=True)), optimizers

    accelerator, _, before = prepare_accelerator(4, 8, 8, 8, 3)
    accelerator.save_state("state")
    run("apply -e 'drop 1' -e \"renumber ''\" -e 'resize 2 5' -e 'reinit --init model_1.bias 0' state -o edited/")
    accelerator, models, after = prepare_accelerator(4, 8, 8, 5)
    accelerator.load_state("edited")
    old, new = (optimizer_list[0].state_dict()["state"] for optimizer_list in (before, after))
    assert_identical([new[index] for index in range(5)], [old[0], old[1], old[4], old[5], pad_state_rows(old[6], 2)])
    assert list(after[1].state_dict()["state"]) == [0] and not models[1].bias.any()
    run("extract model_1 state -o second/")
    assert os.listdir("second") == ["model.safetensors"] and list(cs.open("second")) == ["bias", "weight"]


def test_ambiguous_shapes_without_order_raise():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    optimizer = torch.optim.Adam(model.parameters())
    train_model(model, optimizer)
    cs.open(model).rename("0", "query").rename("1", "key").save("state/")
    torch.save(optimizer.state_dict(), "state/optimizer.bin")
    with raises_surgery_error("neither the file nor a config specifies the order"):
        cs.open("state").reinit("key", init=0).save("edited/")


def test_edit_raises_for_deepspeed_master_copies(corpus, run):
    shutil.copytree(corpus / "zero/z2bf16", "zero")
    file = "zero/global_step1/mp_rank_00_model_states.pt"
    before = read_directory_files("zero")
    assert "would undo the edit" in run(f"reinit --init module 0 --exclude '*frozen*' {file} --in-place", code=1).stderr
    assert read_directory_files("zero") == before
    run(f"reinit --init module 0 --exclude '*frozen*' {file} --in-place --optimizer keep")
    cs.open(file).extract("module").save("zero/model.safetensors")  # as Trainer leaves it
    assert "--weights-only" in run("reinit --init '*' 1 zero -o new/", code=1).stderr
    run("reinit --init '*' 1 zero -o new/ --weights-only")
    assert os.listdir("new") == ["model.safetensors"]
