"""One small language model, in every layout of its weights."""

import torch
from torch import nn
from torch.nn import functional

WIDTH = 32
HEAD_SIZE = 8
VOCABULARY_SIZE = 50
EXPERT_COUNT = 4
FUSIONS = ("separate", "blocks", "heads")
ROTARY_LAYOUTS = ("halves", "pairs", "complex")


class TransposedLinear(nn.Module):
    def __init__(self, input_size, output_size):
        super().__init__()
        self.kernel = nn.Parameter(torch.randn(input_size, output_size) / input_size**0.5)
        self.offset = nn.Parameter(torch.randn(output_size) / 4)

    def forward(self, inputs):
        return inputs @ self.kernel + self.offset


def rotate_heads(heads, layout):
    angles = torch.arange(heads.shape[1])[:, None, None] * 0.5 ** torch.arange(HEAD_SIZE // 2)
    if layout == "complex":
        pairs = torch.view_as_complex(heads.unflatten(-1, (-1, 2)).contiguous())
        return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2)
    first, second = heads.chunk(2, -1) if layout == "halves" else heads.unflatten(-1, (-1, 2)).unbind(-1)
    rotated = [first * angles.cos() - second * angles.sin(), first * angles.sin() + second * angles.cos()]
    return torch.cat(rotated, -1) if layout == "halves" else torch.stack(rotated, -1).flatten(-2)


class Layer(nn.Module):
    def __init__(self, fusion, order, rotary, linear_class, key_head_count, has_head_norm):
        super().__init__()
        self.fusion = fusion
        self.rotary = rotary
        self.key_head_count = key_head_count
        self.sizes = {part: WIDTH if part == "q" else key_head_count * HEAD_SIZE for part in order}
        self.norm = nn.LayerNorm(WIDTH)
        if fusion == "separate":
            self.parts = nn.ModuleDict({part: linear_class(WIDTH, size) for part, size in self.sizes.items()})
        else:
            self.fused = linear_class(WIDTH, sum(self.sizes.values()))
        self.head_norms = nn.ModuleDict({part: nn.RMSNorm(HEAD_SIZE) for part in "qk" if has_head_norm})
        self.output = linear_class(WIDTH, WIDTH)
        self.up = linear_class(WIDTH, 40)
        self.activation = nn.GELU()
        self.down = linear_class(40, WIDTH)

    def project_heads(self, hidden):
        if self.fusion == "separate":
            parts = [layer(hidden) for layer in self.parts.values()]
        else:
            group_count = self.key_head_count if self.fusion == "heads" else 1
            groups = self.fused(hidden).unflatten(-1, (group_count, -1))
            sizes = [size // group_count for size in self.sizes.values()]
            parts = [part.flatten(2) for part in groups.split(sizes, -1)]
        return {name: part.unflatten(-1, (-1, HEAD_SIZE)) for name, part in zip(self.sizes, parts, strict=True)}

    def forward(self, hidden):
        heads = self.project_heads(self.norm(hidden))
        for part in "qk":
            normalized = self.head_norms[part](heads[part]) if self.head_norms else heads[part]
            heads[part] = rotate_heads(normalized, self.rotary)
        arguments = [heads[part].transpose(1, 2) for part in "qkv"]
        attended = functional.scaled_dot_product_attention(*arguments, is_causal=True, enable_gqa=True)
        hidden = hidden + self.output(attended.transpose(1, 2).flatten(2))
        return hidden + self.down(self.activation(self.up(hidden)))


class Transformer(nn.Module):
    def __init__(
        self,
        fusion="separate",
        order="qkv",
        rotary="halves",
        linear_class=nn.Linear,
        *,
        key_head_count=4,
        has_head_norm=False,
        depth=2,
        class_count=VOCABULARY_SIZE,
        is_tied=False,
    ):
        super().__init__()
        settings = (fusion, order, rotary, linear_class, key_head_count, has_head_norm)
        self.tokens = nn.Embedding(VOCABULARY_SIZE, WIDTH)
        self.layers = nn.Sequential(*(Layer(*settings) for _ in range(depth)))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, class_count, bias=False) if class_count else nn.Identity()
        if is_tied:
            self.head.weight = self.tokens.weight
        for parameter in self.parameters():
            if parameter.ndim == 1:
                parameter.data += torch.randn_like(parameter) / 4

    def compute_features(self, ids):
        return self.norm(self.layers(self.tokens(ids)))

    def forward(self, ids):
        return self.head(self.compute_features(ids))


class LoopedExperts(nn.Module):
    """A mixture of experts, each with its own layers. It runs the experts that receive no token too."""

    def __init__(self, order=("gate", "up")):
        super().__init__()
        self.order = order
        self.router = nn.Linear(WIDTH, EXPERT_COUNT, bias=False)
        sizes = {"gate": (WIDTH, 24), "up": (WIDTH, 24), "down": (24, WIDTH)}
        self.experts = nn.ModuleList(
            nn.ModuleDict({name: nn.Linear(*size, bias=False) for name, size in sizes.items()})
            for _ in range(EXPERT_COUNT)
        )

    def forward(self, inputs):
        tokens = inputs.flatten(0, -2)
        scores, expert_ids = self.router(tokens).topk(2)
        outputs = torch.zeros_like(tokens)
        for expert_id, expert in enumerate(self.experts):
            rows, ranks = torch.where(expert_ids == expert_id)
            parts = {name: expert[name](tokens[rows]) for name in self.order}
            hidden = functional.silu(parts["gate"]) * parts["up"]
            outputs[rows] += scores.softmax(-1)[rows, ranks, None] * expert["down"](hidden)
        return outputs.view_as(inputs)


def sample_ids():
    return torch.randint(VOCABULARY_SIZE, (2, 6))
