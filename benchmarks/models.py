"""The models that live calls are timed on. Their weights are random, so nothing is downloaded."""

import torch
import transformers
from torch import nn


def build_rl_network():
    return nn.Sequential(nn.Linear(17, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 6))


def build_small_linears():
    return nn.Sequential(*(nn.Linear(16, 16) for _ in range(2500)))


def build_resnet():
    return transformers.ResNetModel(transformers.ResNetConfig())


def build_bert():
    return transformers.BertModel(transformers.BertConfig())


def build_llama(layer_count=16, width=2048, vocabulary_size=32000):
    """A bf16 Llama. The defaults give 0.9B parameters."""
    sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "num_hidden_layers": layer_count}
    config = transformers.LlamaConfig(vocab_size=vocabulary_size, num_key_value_heads=8, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def build_stepped_adam(model):
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.step()
    return optimizer
