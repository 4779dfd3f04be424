"""Tests of each undocumented torch interface that we use, against torch's public interface."""

import inspect
import threading
from collections import OrderedDict

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.utils import parametrizations, prune

from ckptsurgeon.libraries import torch_private


@pytest.fixture
def one_rank():
    store = dist.HashStore()
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield store
    dist.destroy_process_group()


def test_registries_match_public_module_api():
    module = nn.BatchNorm1d(2)
    child = nn.ReLU()
    module.first = module.second = child
    module.register_buffer("cache", torch.ones(1), persistent=False)
    module.register_forward_pre_hook(print)
    parameters, buffers, non_persistent, children, hooks = torch_private.get_registries(vars(module))
    assert parameters is torch_private.get_own_parameters(module) and list(parameters) == ["weight", "bias"]
    assert buffers is torch_private.get_own_buffers(module) and list(buffers) == list(dict(module.named_buffers()))
    assert non_persistent == buffers.keys() - module.state_dict().keys() == {"cache"}
    assert children is torch_private.get_children(module) and children == {"first": child, "second": child}
    assert list(hooks.values()) == list(torch_private.get_forward_pre_hooks(module)) == [print]
    assert [vars(module)[key] for key in torch_private.TENSOR_REGISTRIES] == [parameters, buffers]
    assert vars(module)[torch_private.CHILD_REGISTRY] is children
    assert torch_private.transfer_module(module, torch.zeros_like) is module
    assert not module.weight.any() and not module.cache.any()


def test_state_hook_tables_include_every_hook():
    module = nn.Linear(2, 2)
    registers = [name for name in dir(module) if name.startswith("register_") and "state_dict" in name]
    for name in registers:
        getattr(module, name)(lambda *_: None)
    tables = torch_private.get_state_hook_tables(vars(module))
    assert [len(table) for table in tables] == [1] * len(registers)
    assert not any(torch_private.is_emulated_state_dict_function(hook) for table in tables for hook in table.values())
    dicts = {key for key, value in vars(module).items() if isinstance(value, dict)}
    assert {key for key in dicts if not torch_private.is_hook_dict_attribute(key)} == {
        *torch_private.TENSOR_REGISTRIES,
        torch_private.CHILD_REGISTRY,
    }


@pytest.mark.parametrize("module_class", [nn.Module, nn.BatchNorm1d, nn.InstanceNorm1d, nn.LazyLinear])
def test_torch_state_methods_are_emulated(module_class):
    assert all(
        torch_private.is_emulated_state_dict_function(getattr(module_class, name))
        for name in torch_private.STATE_METHODS
    )


def test_extra_state_key_and_reset_methods_match_torch():
    class Extra(nn.Module):
        def get_extra_state(self):
            return 1

    assert Extra().state_dict() == {torch_private.EXTRA_STATE: 1}
    for module_class, name in zip((nn.Linear, nn.MultiheadAttention), torch_private.RESET_METHODS, strict=True):
        assert f"self.{name}()" in inspect.getsource(module_class.__init__)


@pytest.mark.filterwarnings("ignore")
def test_wrapper_attributes_reference_wrapped_module(one_rank):
    wraps = [
        nn.DataParallel,
        nn.parallel.DistributedDataParallel,
        lambda module: torch.compile(module, backend="eager"),
        lambda module: FullyShardedDataParallel(module, device_id=torch.device("cpu"), use_orig_params=True),
        checkpoint_wrapper,
    ]
    for wrap, (name, attribute) in zip(wraps, torch_private.WRAPPERS.items(), strict=True):
        wrapper = wrap(nn.Linear(2, 2))
        assert name in [base.__name__ for base in type(wrapper).__mro__]
        assert list(dict(getattr(wrapper, attribute).named_parameters())) == ["weight", "bias"]
        assert torch_private.has_flattened_parameters(wrapper) == isinstance(wrapper, FullyShardedDataParallel)
        with FullyShardedDataParallel.summon_full_params(wrapper):
            assert not torch_private.has_flattened_parameters(wrapper)


def test_module_versions_are_passed_to_load_hooks():
    module = nn.BatchNorm1d(2)
    versions = []
    assert torch_private.get_state_versions(module.state_dict()) == {"": torch_private.get_module_version(module)}
    module.register_load_state_dict_pre_hook(
        lambda _, state, prefix, metadata, *_other_arguments: versions.append(metadata["version"])
    )
    state = OrderedDict(module.state_dict())
    torch_private.set_state_versions(state, {"": {"version": 7}})
    module.load_state_dict(state)
    assert versions == [7]


def test_computed_weight_accessors_match_torch():
    pruned = prune.identity(nn.Linear(2, 2), "bias")
    assert [torch_private.get_pruned_attribute(hook) for hook in torch_private.get_forward_pre_hooks(pruned)] == [
        "bias"
    ]
    normed, spectral = (
        wrap(nn.Conv1d(2, 3, 4)).parametrizations.weight
        for wrap in (parametrizations.weight_norm, parametrizations.spectral_norm)
    )
    assert torch_private.is_weight_norm(normed[0]) and not torch_private.is_weight_norm(spectral[0])
    assert torch_private.is_spectral_norm(spectral[0]) and not torch_private.is_spectral_norm(normed[0])
    left, right = (spectral[0].get_buffer(name) for name in torch_private.SPECTRAL_VECTORS)
    assert (
        torch_private.reshape_for_spectral_norm(spectral[0], spectral.original).shape
        == (len(left), len(right))
        == (3, 8)
    )


def test_private_random_functions_accept_generator():
    for name in torch_private.RANDOM_FUNCTIONS:
        first, second = (getattr(torch, name)(torch.ones(3), generator=torch.Generator().manual_seed(0)) for _ in "12")
        assert torch.equal(first, second)


def test_version_counter_counts_inplace_changes():
    tensor = torch.ones(2)
    before = torch_private.get_version_counter(tensor)
    assert torch_private.get_version_counter(tensor.add_(1)) == before + 1
    with torch.inference_mode():
        assert torch_private.get_version_counter(torch.ones(2)) is None


def test_storageless_tensor_dispatches_operations():
    class Symbol(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, *_, **__):
            raise LookupError(func.overloadpacket.__name__)

    symbol = torch_private.create_storageless_tensor(Symbol, (1 << 40, 2), torch.float16)
    assert symbol.shape == (1 << 40, 2) and symbol.contiguous() is symbol
    with pytest.raises(LookupError, match="split"):
        symbol.chunk(2)


def test_tensor_subclass_flatten_round_trip():
    packed = pytest.importorskip("torchao.optim.subclass_8bit").OptimState8bit.zeros((256,), dtype=torch.float32)
    packed.copy_(torch.randn(256))
    assert torch_private.is_flattenable_subclass(packed) and not torch_private.is_flattenable_subclass(torch.ones(1))
    parts, spec = torch_private.flatten_subclass(packed)
    assert torch.equal(torch_private.unflatten_subclass(parts, spec).dequantize(), packed.dequantize())
    for other in ("os.system", "subprocess.Popen", "not_imported.Tensor"):
        assert torch_private.find_flattened_class(spec | {"class": other}) is None


def test_swap_memory_preserves_parameter_object():
    parameter = nn.RNN(2, 2, device="meta").weight_ih_l0
    torch_private.swap_memory(parameter, torch.ones(2, 2))
    assert type(parameter) is nn.Parameter and parameter.requires_grad and parameter.tolist() == [[1, 1], [1, 1]]


@pytest.mark.filterwarnings("ignore:.*quantiz", "ignore:TypedStorage")
def test_storage_accessors_rebuild_quantized_tensor():
    tensor = torch.quantize_per_tensor(torch.tensor([1.0, 2.0]), 0.5, 0, torch.qint8)
    rebuild, arguments = tensor.__reduce_ex__(2)
    assert rebuild is torch_private.rebuild_quantized
    untyped = torch_private.to_untyped_storage(arguments[0])
    assert untyped.tolist() == [2, 4] and torch_private.to_untyped_storage(untyped) is untyped
    assert torch.equal(rebuild(torch_private.to_typed_storage(untyped, torch.qint8), *arguments[1:]), tensor)


def test_shard_and_store_accessors_match_public_api(one_rank):
    sharded = distribute_tensor(torch.ones(4, 2), init_device_mesh("cpu", (1,)), [Shard(0)])
    assert torch_private.get_local_shard(sharded).data_ptr() == sharded.to_local().data_ptr()
    assert torch_private.get_shard_offsets(sharded) == (0, 0) and torch_private.has_single_block_shards(sharded)
    torch_private.get_rendezvous_store().set("key", "value")
    assert one_rank.num_keys() and torch_private.get_rendezvous_store().get("key") == b"value"


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="torch reports only MKL's thread count")
def test_thread_limit_applies_only_to_calling_thread():
    def get_thread_settings():
        other_thread_settings = []
        other = threading.Thread(target=lambda: other_thread_settings.append(torch.__config__.parallel_info()))
        other.start()
        other.join()
        return torch.__config__.parallel_info(), other_thread_settings[0]

    before = get_thread_settings()
    with torch_private.use_single_thread():
        own_settings, other_settings = get_thread_settings()
    assert "mkl_get_max_threads() : 1\n" in own_settings and "omp_get_max_threads() : 1\n" in own_settings
    assert other_settings == before[1] and get_thread_settings() == before


@pytest.mark.parametrize("device_type", ["cpu", "meta"])
def test_recorded_operations_identify_random_calls(device_type):
    for function in (torch.randn_like, nn.init.kaiming_uniform_, nn.functional.dropout, torch.sin):
        with torch_private.record_operations() as operations:
            function(torch.ones(2, 2, device=device_type))
        assert any(torch_private.is_random_operation(operation) for operation, _ in operations) == (
            function is not torch.sin
        )
    assert operations[0][1][:2] == [2, 2] and operations[-1][1][0].shape == (2, 2)


def test_is_layer_code_excludes_user_subclasses():
    class UserLinear(nn.Linear):
        pass

    assert all(map(torch_private.is_defined_in_torch_nn, (nn.Linear, nn.Conv2d, nn.LSTM, UserLinear.reset_parameters)))
    assert not torch_private.is_defined_in_torch_nn(UserLinear)
