"""The recipes of docs/cookbook-models.md, as they are written there. transformers is the oracle for each result."""

import json
import pathlib
import re
import shutil

import pytest
import torch
from helpers import (
    ROOT,
    assert_identical,
    assert_same_tensors,
    build_tiny_model,
    load_pretrained,
    run_in_shell,
    run_trainer,
)

import ckptsurgeon as cs

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TOKENS = torch.arange(3, 27).view(2, 12)
ORDER = [*range(20), *range(10, 30)]


def run_recipe(title, edit=lambda code: code):
    section = (ROOT / "docs/cookbook-models.md").read_text("utf-8").split(f"## {title}")[1].split("\n## ")[0]
    for language, code in re.findall(r"^```(\w+) llama\n(.*?)^```", section, re.DOTALL | re.MULTILINE):
        if language == "python":
            exec(code, {"cs": cs, "torch": torch})
        else:
            run_in_shell(edit(code))


def build_small_llama():
    sizes = {"hidden_size": 576, "num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 64}
    return build_tiny_model("llama", **sizes, num_hidden_layers=30, tie_word_embeddings=True, initializer_range=0.05)


@pytest.fixture(params=["small", pytest.param("published", marks=pytest.mark.hub)])
def llama(request):
    if request.param == "small":
        build_small_llama().save_pretrained("llama")
    else:
        try:
            cs.open("hf://HuggingFaceTB/SmolLM2-135M-Instruct").cast("fp32").save("llama/")
        except cs.SurgeryError as error:
            pytest.skip(str(error))
    return load_pretrained("llama")


def assert_same_logits(actual_model, expected_model):
    with torch.no_grad():
        torch.testing.assert_close(actual_model(TOKENS).logits, expected_model(TOKENS).logits, atol=2e-3, rtol=1e-3)


def test_deepened_model_runs_layers_in_new_order(llama):
    run_recipe("Deepen")
    assert_same_logits(load_pretrained("same-logits"), llama)
    llama.model.layers = torch.nn.ModuleList(llama.model.layers[number] for number in ORDER)
    llama.config.update({"num_hidden_layers": 40, "use_cache": False})
    assert_same_logits(load_pretrained("deeper"), llama)


def test_deepened_model_resumes_training():
    before = run_trainer(build_tiny_model("llama", num_hidden_layers=30))
    shutil.move("run/checkpoint-3", "llama")
    run_recipe("Deepen")
    model = load_pretrained("deeper")
    after = run_trainer(model, 5, "deeper")
    assert len(after) == len(before) + 10 * 9
    for name, state in after.items():
        assert_identical(state, before[re.sub(r"\d+", lambda number: str(ORDER[int(number[0])]), name)])
    assert not torch.equal(*(model.model.layers[number].mlp.up_proj.weight for number in (10, 20)))


def test_duplicated_experts_reproduce_dense_logits(llama):
    run_recipe("Turn the MLP")
    for directory in ("moe", "stacked"):
        moe = load_pretrained(directory)
        assert type(moe) is transformers.MixtralForCausalLM
        assert len(moe.model.layers[29].mlp.experts.down_proj) == 4
        assert_same_logits(moe, llama)
    assert cs.open("stacked").keys() == moe.state_dict().keys() - {"lm_head.weight"}


def test_reordered_rows_match_interleaved_rotary_layout(llama):
    """ERNIE 4.5 is a Llama that rotates neighbouring rows."""
    run_recipe("Change the rotary")
    config = json.loads(pathlib.Path("llama/config.json").read_text())
    settings = {key: value for key, value in config.items() if key not in ("model_type", "architectures")}
    ernie = transformers.Ernie4_5Config(**{"head_dim": 64, **settings})
    assert_same_logits(transformers.Ernie4_5ForCausalLM.from_pretrained("interleaved", config=ernie), llama)
    with pytest.raises(AssertionError):
        assert_same_logits(load_pretrained("interleaved"), llama)
    run_recipe(
        "Change the rotary",
        lambda code: code.replace("2,32,576", "32,2,576").replace("llama/ -o interleaved/", "interleaved/ -o back/"),
    )
    assert not cs.diff("back", "llama")


def test_untie_and_lightning_recipes_produce_loadable_checkpoints():
    llama = build_small_llama()
    llama.save_pretrained("llama")
    run_recipe("Untie")
    untied = load_pretrained("untied")
    assert untied.lm_head.weight.data_ptr() != untied.model.embed_tokens.weight.data_ptr()
    assert_same_logits(untied, llama)

    class Wrapper(pytest.importorskip("lightning").LightningModule):
        def __init__(self):
            super().__init__()
            self.net = build_small_llama()

    run_recipe("Wrap weights")
    assert_same_tensors(Wrapper.load_from_checkpoint("llama.ckpt").net.state_dict(), llama.state_dict())
