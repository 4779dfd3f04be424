import copy
import functools
import gc
import inspect
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import (
    assert_same_tensors,
    build_net,
    build_tied_model,
    build_tiny_model,
    copy_state_dict,
    find_changed_names,
    raises_surgery_error,
    skip_on_simulated_device,
    train_model,
)
from torch import nn
from torch.nn.utils import parametrizations, prune

import ckptsurgeon as cs

pytestmark = pytest.mark.usefixtures("device")


def fill_with_sentinel(model):
    for tensor in model.state_dict().values():
        tensor.fill_(7)
    return model


def assert_same_distribution(model, constructed):
    """Assert that each tensor has the same constant, or is a sample of the same distribution."""
    for name, expected in constructed.state_dict().items():
        actual = model.state_dict()[name].double().flatten()
        expected = expected.double().flatten()
        if expected.min() == expected.max():
            assert torch.equal(actual, expected), name
            continue
        points = torch.cat([actual, expected])
        actual, expected = (
            torch.searchsorted(side.sort().values, points, right=True) / len(side) for side in (actual, expected)
        )
        assert (actual - expected).abs().max() < 2.5 * (4 / len(points)) ** 0.5, (
            name
        )  # Kolmogorov-Smirnov, p about 1e-5


LAYERS = {
    **{f"Conv{kind}{n}d": (32, 48, 2) for n in (1, 2, 3) for kind in ("", "Transpose")},
    **{f"{kind}{n}d": (32, 1e-5, 0.1, True, True) for n in (1, 2, 3) for kind in ("BatchNorm", "InstanceNorm")},
    **dict.fromkeys(["Linear", "RNN", "LSTM", "GRU", "RNNCell", "LSTMCell", "GRUCell", "EmbeddingBag"], (64, 48)),
    **dict.fromkeys(["LayerNorm", "RMSNorm", "SyncBatchNorm", "PReLU"], (32,)),
    **dict.fromkeys(["TransformerEncoderLayer", "TransformerDecoderLayer"], (64, 2, 96)),
    "Embedding": (64, 48, 3),
    "Bilinear": (16, 16, 32),
    "GroupNorm": (2, 32),
    "MultiheadAttention": (64, 2, 0.0, True, True),
    "Transformer": (64, 2, 1, 1, 96),
    "AdaptiveLogSoftmaxWithLoss": (64, 100, [50]),
    "LinearCrossEntropyLoss": (64, 48),
}


@pytest.mark.parametrize("name", [name for name in LAYERS if hasattr(nn, name)])
def test_reinit_matches_torch_layer_constructor(name):
    model = fill_with_sentinel(getattr(nn, name)(*LAYERS[name]))
    cs.reinit(model, seed=0)
    assert_same_distribution(model, getattr(nn, name)(*LAYERS[name]))


def test_layer_table_covers_all_resettable_layers():
    classes = [(name, kind) for name, kind in vars(nn).items() if inspect.isclass(kind) and not name.startswith("Lazy")]
    resetting = {
        name for name, kind in classes if hasattr(kind, "reset_parameters") or hasattr(kind, "_reset_parameters")
    }
    assert resetting - set(LAYERS) <= {"RNNBase", "RNNCellBase"}


@pytest.mark.parametrize("kind", ["bert", "gpt2", "t5", "llama"])
def test_reinit_matches_transformers_constructor_after_from_pretrained(kind):
    skip_on_simulated_device("from_pretrained fails, since the kernels library knows only real devices")
    constructed = build_tiny_model(kind)
    fill_with_sentinel(constructed).save_pretrained("directory")
    model = type(constructed).from_pretrained("directory")
    assert "_init_weights" in str(cs.reinit(model, seed=0))
    assert_same_distribution(model, build_tiny_model(kind))


def test_gpt2_projections_are_scaled_by_depth():
    model = fill_with_sentinel(build_tiny_model("gpt2"))
    before = copy_state_dict(model)
    cs.reinit(model, "transformer.h.-1.mlp.c_proj.weight")
    assert find_changed_names(model, before) == ["transformer.h.3.mlp.c_proj.weight"]
    assert model.transformer.h[3].mlp.c_proj.weight.std().item() == pytest.approx(0.02 / 8**0.5, rel=0.05)


@pytest.mark.parametrize("init_lora_weights", [True, False, "gaussian"])
def test_reinit_matches_lora_constructor(init_lora_weights):
    peft = pytest.importorskip("peft")

    def build():
        return peft.get_peft_model(
            build_tiny_model("llama"),
            peft.LoraConfig(r=16, target_modules=["q_proj", "embed_tokens"], init_lora_weights=init_lora_weights),
        )

    model = fill_with_sentinel(build())
    if init_lora_weights is False:  # peft then samples the embedding's factors in its constructor alone
        with raises_surgery_error("covers.*lora_embedding", model):
            cs.reinit(model)
        model.load_state_dict(
            {name: tensor for name, tensor in build().state_dict().items() if "lora_emb" in name}, strict=False
        )
    cs.reinit(model, exclude="*lora_embedding*" if init_lora_weights is False else None, seed=0)
    assert_same_distribution(model, build())


class Custom(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(64, 128)
        self.token = nn.Parameter(torch.zeros(4))
        self._initialize_weights()

    def _initialize_weights(self):
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.xavier_normal_(module.weight)
                nn.init.zeros_(module.bias)


def test_reinit_runs_init_method_and_rejects_uncovered_parameter():
    model = fill_with_sentinel(Custom())
    with raises_surgery_error('covers token.*exclude="token"', model):
        cs.reinit(model)
    report = cs.reinit(model, init={"token": 0, "*": None})
    assert_same_distribution(model, Custom())
    assert "Linear.reset_parameters, Custom._initialize_weights" in str(report)
    assert cs.reinit(fill_with_sentinel(model), "fc.bias", init=model._initialize_weights).written == ["fc.bias"]
    assert not model.fc.bias.any() and (model.fc.weight == 7).all()


def test_reinit_requires_one_scheme_for_all_tied_names():
    model = fill_with_sentinel(build_tied_model(500))
    with raises_surgery_error("head.weight is tied to embed.weight", model):
        cs.reinit(model, "head")
    with raises_surgery_error("different schemes", model):
        cs.reinit(model, init={"head": 0, "embed": 1})
    cs.reinit(model, ["head", "embed"])
    assert model.head.weight is model.embed.weight and model.embed.weight.std().item() == pytest.approx(1, rel=0.1)


def test_reinit_of_weight_preserves_bias():
    model = fill_with_sentinel(build_net())
    before = copy_state_dict(model)
    assert cs.reinit(model, "head.weight").written == find_changed_names(model, before) == ["head.weight"]


def test_reinit_zeroes_padding_row():
    model = fill_with_sentinel(nn.Embedding(5, 4, padding_idx=2))
    cs.reinit(model)
    assert model.weight.any(1).tolist() == [True, True, False, True, True]


WRAPPERS = {
    "pruned": lambda layer: prune.identity(layer, "weight"),
    "old weight norm": nn.utils.weight_norm,
    "weight norm": parametrizations.weight_norm,
    "old spectral norm": nn.utils.spectral_norm,
    "spectral norm": parametrizations.spectral_norm,
    "orthogonal": parametrizations.orthogonal,
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(
    "init",
    [None, "normal(std=0.3)", lambda module: nn.init.normal_(module.weight, std=0.3)],
    ids=["own", "named", "function"],
)
def test_reinit_writes_stored_tensors_of_computed_weight(wrapper, init):
    model = WRAPPERS[wrapper](nn.Linear(24, 24)).eval()
    plain = nn.Linear(24, 24)
    before = model.weight.clone()
    for layer in (model, plain):
        cs.reinit(layer, "weight", init=init, seed=1)
    assert not torch.equal(model.weight, before)
    if wrapper == "orthogonal":
        torch.testing.assert_close(model.weight @ model.weight.T, torch.eye(24), atol=1e-4, rtol=0)
    else:
        scale = torch.linalg.matrix_norm(plain.weight, 2) if "spectral" in wrapper else 1
        torch.testing.assert_close(
            model.weight, plain.weight / scale, rtol=0.1 if "spectral" in wrapper else 1e-5, atol=1e-6
        )


def test_zeros_scheme_produces_zeros_under_weight_norm():
    model = parametrizations.weight_norm(nn.Linear(3, 3))
    cs.reinit(model, "weight", init="zeros")
    assert (model.weight == 0).all()


def init_with_numpy(module):
    if isinstance(module, nn.Linear):
        module.weight.data = torch.from_numpy(np.random.randn(*module.weight.shape)).float()
        module.bias = nn.Parameter(torch.randn(len(module.bias)))


@pytest.mark.parametrize("init", [None, "normal", "orthogonal", init_with_numpy])
def test_seeded_values_are_per_tensor_and_independent_of_selection(init):
    full_model, partial_model, other = (nn.Sequential(*(nn.Linear(8, 8) for _ in range(3))) for _ in range(3))
    generator = torch.get_rng_state()
    numpy_state = np.random.get_state()[1].copy()
    cs.reinit(full_model, init=init, seed=3)
    cs.reinit(partial_model, "2.weight", init=init, seed=3)
    cs.reinit(other, init=init, seed=4)
    assert torch.equal(torch.get_rng_state(), generator) and (np.random.get_state()[1] == numpy_state).all()
    assert torch.equal(full_model[2].weight, partial_model[2].weight)
    assert not torch.equal(full_model[1].weight, full_model[2].weight) and not torch.equal(
        full_model[2].weight, other[2].weight
    )


@pytest.mark.parametrize("init", ["normal", "trunc_normal", "orthogonal", "sparse(0.5)"])
def test_reinit_values_do_not_depend_on_core_count(init, monkeypatch):
    models = [nn.Sequential(*(nn.Linear(700, 700) for _ in range(5))) for _ in range(2)]
    threads = torch.get_num_threads()
    for cores, model in zip((1, 4), models, strict=True):
        monkeypatch.setattr("ckptsurgeon.tensors.threads.get_core_count", lambda cores=cores: cores)
        torch.set_num_threads(cores)
        cs.reinit(model, "*.weight", init=init, seed=0)
    torch.set_num_threads(threads)
    assert all(torch.equal(a.weight, b.weight) for a, b in zip(*models, strict=True))


def test_unseeded_reinit_uses_global_generator():
    first, second, third = (build_net() for _ in range(3))
    torch.manual_seed(1)
    cs.reinit(first)
    cs.reinit(third)
    torch.manual_seed(1)
    cs.reinit(second, dry_run=True)
    cs.reinit(second)
    assert_same_tensors(first.state_dict(), second.state_dict())
    assert not torch.equal(first.head.weight, third.head.weight)


def test_schemes_skip_unnamed_buffers_and_vectors():
    model = fill_with_sentinel(build_net())
    report = cs.reinit(model, "body.{0,1}", init="xavier_uniform")
    assert report.written == ["body.0.weight"]
    assert "2 dimensions" in report.skipped["body.0.bias"] and "buffer" in report.skipped["body.1.running_var"]
    assert cs.reinit(model, init={"*.running_var": 1}).written == ["body.1.running_var"]
    cs.reinit(model, "body.1")
    assert_same_tensors(model.body[1].state_dict(), nn.BatchNorm1d(8).state_dict())


@pytest.mark.parametrize(
    ("init", "message"),
    [
        ("kaiming_norml", "Did you mean kaiming_normal"),
        ("normal(sd=1)", "accepts mean, std"),
        ("kaiming_normal(mode=up)", "cannot fill"),
        ("__import__('os').getcwd()", "not an init scheme"),
        (1e9, "cannot represent"),
        (torch.ones(2, 2), "init tensor has shape"),
        ({"nope": 0}, "matches nothing"),
        (lambda module: None, "Nothing would be reinitialised"),
        (lambda module: module.weight.data.zero_(), "failed on body.2"),
    ],
)
def test_reinit_rejects_invalid_init_option(init, message):
    model = build_net().half()
    with raises_surgery_error(message, model):
        cs.reinit(model, init=init)


def test_init_function_cannot_modify_unselected_state():
    model = fill_with_sentinel(build_net())
    before = copy_state_dict(model)
    captured = list(model.parameters())
    modules = copy.copy(list(model.modules()))

    def modify_everything(module):
        for parameter in captured:
            parameter.data.zero_()
        module.added = nn.Linear(1, 1)

    cs.reinit(model, "head.bias", init=modify_everything)
    assert find_changed_names(model, before) == ["head.bias"] and list(model.modules()) == modules
    view = model.body[0].weight.data
    with raises_surgery_error("through a view", model):
        cs.reinit(model, "head", init=lambda _: view.zero_())


def test_init_function_reads_current_values():
    model = fill_with_sentinel(build_net())
    cs.reinit(model, "head", init=lambda module: [p.mul_(2) for p in module.parameters(recurse=False)])
    assert (model.head.weight == 14).all() and (model.body[0].weight == 7).all()


def test_reinit_materializes_meta_model():
    with torch.device("meta"):
        model = build_tiny_model("llama")
    assert cs.reinit(model, seed=0).skipped == {}
    real = build_tiny_model("llama")
    cs.reinit(real, seed=0)
    tokens = torch.tensor([[1, 2, 3]])
    assert torch.equal(model(tokens).logits, real(tokens).logits)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adagrad])
def test_reinit_resets_optimizer_state_of_selection(kind):
    model = build_net()
    optimizer = kind(model.parameters())
    train_model(model, optimizer)
    cs.reinit(model, "head", optimizer=optimizer)
    train_model(model, optimizer, steps=1)
    assert [optimizer.state[layer.weight]["step"] for layer in (model.body[0], model.head)] == [3, 1]


def test_init_method_with_optional_module_is_applied():
    class Zeroed(nn.Sequential):
        def _init_weights(self, m=None):
            if isinstance(m, nn.Linear):
                nn.init.zeros_(m.weight)

    model = Zeroed(nn.Linear(2, 2))
    cs.reinit(model, init="reset_parameters")
    assert not model[0].weight.any()


def test_torch_init_functions_are_accepted_as_schemes():
    first = build_net()
    second = build_net()
    cs.reinit(first, init={"*.bias": functools.partial(nn.init.constant_, val=2), "*": nn.init.normal_}, seed=0)
    cs.reinit(second, init=nn.init.normal_, seed=0)
    cs.reinit(second, "*.bias", init=2)
    assert_same_tensors(first.state_dict(), second.state_dict())


class ConcurrentInit(nn.Sequential):
    """Runs `concurrent_task` on another thread during its init code."""

    concurrent_task = None

    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)))

    def reset_parameters(self):
        self[0].weight.normal_()
        self[0].bias = nn.Parameter(torch.randn(4))
        if self.concurrent_task:
            with ThreadPoolExecutor(1) as other:
                other.submit(self.concurrent_task).result()
        self[1].bias.copy_(torch.rand(4))


@pytest.fixture
def background_thread():
    stop_event = threading.Event()
    thread = threading.Thread(target=stop_event.wait)
    thread.start()
    yield
    stop_event.set()
    thread.join()


@pytest.mark.parametrize("dry_run", [True, False])
@pytest.mark.parametrize("use_init_methods", [True, False])
def test_other_threads_access_real_model_and_global_generator(request, monkeypatch, device, use_init_methods, dry_run):
    def concurrent_task():
        observations.append((watched(torch.eye(4, device=device)), torch.rand(3)))
        model.eval()

    def reinit(model):
        cs.reinit(
            model, init="reset_parameters" if use_init_methods else model.reset_parameters, seed=1, dry_run=dry_run
        )

    model = ConcurrentInit()
    single_threaded_model = copy.deepcopy(model)
    watched = model if use_init_methods else model[0]
    observations = []
    expected = watched(torch.eye(4))
    reinit(single_threaded_model)
    request.getfixturevalue("background_thread")
    monkeypatch.setattr(ConcurrentInit, "concurrent_task", staticmethod(concurrent_task))
    torch.manual_seed(5)
    reinit(model)
    expected_samples = torch.rand(6, generator=torch.Generator().manual_seed(5), device="cpu")
    assert torch.equal(observations[0][0], expected)
    assert torch.equal(torch.cat([observations[0][1], torch.rand(3, device="cpu")]), expected_samples)
    assert_same_tensors(model.state_dict(), single_threaded_model.state_dict())
    assert not (use_init_methods and model.training)


@pytest.mark.usefixtures("background_thread")
def test_self_seeding_init_code_is_reproducible_with_other_threads(device):
    class Fixed(nn.Linear):
        def reset_parameters(self):
            torch.manual_seed(42)
            super().reset_parameters()

    with torch.device("cpu"):  # where reinit samples, whatever the model's device
        model = nn.Sequential(Fixed(4, 4), Fixed(4, 4)).to(device)
    expected = copy_state_dict(model)
    generator = torch.manual_seed(0).get_state()
    cs.reinit(fill_with_sentinel(model), seed=1)
    assert_same_tensors(model.state_dict(), expected)
    assert torch.equal(torch.get_rng_state(), generator)


def test_init_function_receives_real_modules():
    model = build_net()
    assert cs.reinit(model, init=lambda module: module is model.head and module.bias.zero_()).written == ["head.bias"]


CONTAINERS = {
    "key": (lambda layer: {layer: 7}, lambda container, layer: container.get(layer, 1)),
    "id": (lambda layer: {id(layer): 7}, lambda container, layer: container.get(id(layer), 1)),
    "nested": (lambda layer: [("a", [layer])], lambda container, layer: 7 if layer in container[0][1] else 1),
    "closure": (lambda layer: lambda other: 7 if other is layer else 1, lambda container, layer: container(layer)),
    "weak": (weakref.ref, lambda container, layer: 7 if container() is layer else 1),
}


@pytest.mark.parametrize("container_kind", CONTAINERS)
def test_init_method_can_identify_layers_by_identity(container_kind):
    build_container, look_up = CONTAINERS[container_kind]

    class Net(nn.Sequential):
        def reset_parameters(self):
            nn.init.constant_(self[0].bias, look_up(self.container, self[0]))

    model = Net(nn.Linear(2, 2))
    model.container = build_container(model[0])
    cs.reinit(model, init="reset_parameters")
    assert model[0].bias.tolist() == [7, 7]


def test_init_method_runs_no_finalizer():
    class Closing(nn.Linear):
        def __del__(self):
            closed.append(True)

    closed = []
    model = Closing(2, 2)
    cs.reinit(model)
    gc.collect()
    assert closed == [] and model.bias.isfinite().all()
