"""`reinit` of timm's and torchvision's architectures against the distribution of their constructors."""

import copy

import pytest
import torch

import ckptsurgeon as cs

vision_architectures = pytest.importorskip("vision_architectures")

pytestmark = pytest.mark.all_architectures

SAMPLE_SIZE = 4096


def sample_values(tensor):
    """Return a sorted copy of up to about `SAMPLE_SIZE` elements, spread over the tensor."""
    generator = torch.Generator().manual_seed(0)
    values = tensor.detach().flatten()
    if len(values) > SAMPLE_SIZE:
        values = values[torch.randint(len(values), (SAMPLE_SIZE,), generator=generator)]
    return values.double().sort().values


def has_same_distribution(actual, expected):
    """Whether `actual` and `expected` are equal constants, or pass a Kolmogorov-Smirnov test at about 1e-9."""
    if torch.allclose(actual, expected, rtol=1e-5, atol=0):
        return True
    if len(actual) > 1 and (actual[0] == actual[-1] or expected[0] == expected[-1]):
        return False
    points = torch.cat([actual, expected])
    distance = torch.searchsorted(actual, points, right=True) - torch.searchsorted(expected, points, right=True)
    return bool(distance.abs().max() / len(actual) < 4 * (2 / len(actual)) ** 0.5)


def overwrite_values(model, names):
    """Write values far from any initial distribution. Like trained values, they vary and have both signs."""
    state = model.state_dict()
    for name in names:
        values = state[name].view(-1)
        values.fill_(7)
        values[: len(values) // 2].fill_(-7)


@pytest.mark.parametrize("architecture", vision_architectures.ARCHITECTURES, ids=vision_architectures.get_test_id)
def test_reinit_matches_constructor(architecture):
    reference = vision_architectures.build_model(architecture)
    model = copy.deepcopy(reference)
    expected = {name: sample_values(tensor) for name, tensor in model.state_dict().items()}
    head_name = vision_architectures.get_head_name(model)
    head_names = [name for name in expected if name.startswith(f"{head_name}.")]
    assert head_names
    for factory in (None, lambda: reference):
        for only, names in ((head_name, head_names), (None, list(expected))):
            overwrite_values(model, names)
            cs.reinit(model, only, factory=factory, seed=1)
            state = model.state_dict()
            different = [
                name for name in names if not has_same_distribution(sample_values(state[name]), expected[name])
            ]
            assert different == [], f"only={only}, with factory: {factory is not None}"
