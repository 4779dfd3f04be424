"""The merge methods as plain formulas on whole torch tensors."""

import math

import torch

import ckptsurgeon as cs

OPTIONS = {
    "task-arithmetic": {},
    "ties": {"density": 0.4},
    "dare": {"density": 0.4, "seed": 1},
    "dare-ties": {"density": 0.4, "seed": 1},
}
METHODS = ["linear", "slerp", "mean", *OPTIONS]


def run_merge(method, base, first, *other_models, **options):
    """Run any method on checkpoints or on single tensors. Methods without a base ignore `base`."""
    base, first, *other_models = (
        {"w": source} if torch.is_tensor(source) else source for source in (base, first, *other_models)
    )
    first = first if isinstance(first, cs.Checkpoint) else cs.open(first)
    if method in ("linear", "slerp"):
        return first.merge(other_models[0], method=method, **options)
    return first.average(
        *other_models, method=method, **({"base": base} | OPTIONS[method] if method in OPTIONS else {}) | options
    )


def compute_slerp(a, b, fraction):
    x = a.double().flatten()
    y = b.double().flatten()
    cosine = float(x @ y / (x.norm() * y.norm())) if x.any() and y.any() else 0
    if abs(cosine) > 0.9995:
        return torch.lerp(a.double(), b.double(), fraction)
    angle = math.acos(cosine)
    return (math.sin((1 - fraction) * angle) * a.double() + math.sin(fraction * angle) * b.double()) / math.sin(angle)


def trim_to_top_k(delta, density):
    order = delta.abs().flatten().argsort(descending=True, stable=True)
    mask = torch.zeros(delta.numel(), dtype=torch.bool)
    mask[order[: max(1, int(density * delta.numel()))]] = True
    return delta * mask.view(delta.shape)


def elect_signs(deltas):
    return deltas.sign() == torch.where(sum(deltas) >= 0, 1, -1)


def compute_ties(base, models, weights, density):
    weights = torch.tensor(weights, dtype=base.dtype).view(-1, *[1] * base.ndim)
    deltas = weights * torch.stack([trim_to_top_k(model - base, density) for model in models])
    divisor = (weights * elect_signs(deltas)).sum(0)
    return base + (deltas * elect_signs(deltas)).sum(0) / divisor.masked_fill(divisor == 0, 1)
