"""Ordinary jobs pass every invariant without an extra option. `test_docs.py` runs those of the cookbook."""

import copy
import random
from collections import OrderedDict

import pytest
import torch
from helpers import assert_same_tensors, download_published_file
from safetensors.torch import save_file
from torch import nn

import ckptsurgeon as cs

CORPUS_FILES = [
    "burn_legacy_views.pt",
    "chemprop_v2_cuda.pt",
    "facenet_pnet.pt",
    "lpips_alex.pth",
    "mlverse_state_dict.pth",
    "more/cgcnn_optimizer.pth.tar",
    "more/sb3_cartpole.zip",
    "more/schnetpack_si16.model",
    "zero/z2bf16",
    "zero/z3fp32",
]
PUBLISHED_MODELS = [
    "distilbert/distilgpt2",
    "google-t5/t5-small",
    "openai/whisper-tiny",
    "sentence-transformers/all-MiniLM-L6-v2",
    "timm/resnet18.a1_in1k",
]


def run_common_edits(path, output):
    """Edit the last matrix of `path` in dry runs, which perform all validation of a save."""
    checkpoint = cs.open(path)
    tensors = checkpoint.inspect().to_dict()["tensors"]
    floats = [name for name, tensor in tensors.items() if "float" in tensor["dtype"] and "optimizer" not in name]
    name = max(reversed(floats), key=lambda name: min(2, len(tensors[name]["shape"])))
    assert name in checkpoint.scale(name, 0.5).save(output, dry_run=True).written
    assert name in checkpoint.cast("bf16").save(output, dry_run=True).written
    assert name in checkpoint.average(path).save(output, dry_run=True).written


@pytest.mark.parametrize("file_name", CORPUS_FILES)
def test_common_edits_pass_on_corpus_file(corpus, file_name):
    run_common_edits(corpus / file_name, "output.pth")


@pytest.mark.hub
@pytest.mark.parametrize("repository", PUBLISHED_MODELS)
def test_common_edits_pass_on_published_model(repository):
    weights_file = download_published_file(repository)
    run_common_edits(weights_file, "output.safetensors")
    run_common_edits(weights_file.parent, "output/")


def train_actor_and_critic(rng):
    """Train two networks of equal shape on the same inputs toward related targets."""
    width = rng.choice([8, 16, 64])
    activation = rng.choice([nn.ReLU, nn.Tanh])
    inputs = torch.randn(64, 6)
    targets = inputs[:, :4].sin()
    models = {}
    for name in ("actor", "critic"):
        body = nn.Sequential(nn.Linear(6, width), activation(), nn.Linear(width, width), activation())
        model = models[name] = nn.Sequential(OrderedDict(body=body, head=nn.Linear(width, 4)))
        optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
        for _ in range(rng.choice([0, 5, 30])):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(inputs), targets).backward()
            optimizer.step()
    return nn.ModuleDict(models)


SAVERS = {
    "state_dicts.pth": lambda agent, path: torch.save({name: agent[name].state_dict() for name in agent}, path),
    "plain_dicts.pth": lambda agent, path: torch.save({name: dict(agent[name].state_dict()) for name in agent}, path),
    "one_state_dict.pth": lambda agent, path: torch.save(agent.state_dict(), path),
    "pickled.pth": lambda agent, path: torch.save(copy.deepcopy(agent), path),
    "flat.safetensors": lambda agent, path: save_file(agent.state_dict(), path),
}


@pytest.mark.parametrize("file_name", SAVERS)
def test_actor_edit_does_not_affect_critic(file_name):
    for seed in range(20):
        torch.manual_seed(seed)
        agent = train_actor_and_critic(random.Random(seed))
        SAVERS[file_name](agent, file_name)
        edited = cs.open(file_name).pick("actor.head", "3..0").scale("actor.body.0", 2).cast("fp64")
        edited.save(file_name, overwrite=True)
        assert_same_tensors(cs.open(file_name).extract("critic"), agent["critic"].double().state_dict())
