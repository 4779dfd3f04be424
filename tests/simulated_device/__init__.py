"""A simulated accelerator, "sim", which rejects what CUDA rejects and counts copies, synchronizations and memory.

`pytest --simulated-device -m sim` runs the tests on it. Once registered, this module is `torch.sim`.
"""

import contextlib
import pathlib
import sys
from typing import NamedTuple

import torch

_backend = _library = default_generator = None


def register():
    """Build the backend or load it from torch's cache, and make it the accelerator of this process."""
    from torch.utils import cpp_extension

    global _backend, _library, default_generator
    source = pathlib.Path(__file__).with_name("backend.cpp")
    _backend = cpp_extension.load("ckptsurgeon_simulated_device", [str(source)])
    torch.utils.rename_privateuse1_backend("sim")
    torch._register_device_module("sim", sys.modules[__name__])
    torch.utils.generate_methods_for_privateuse1_backend()
    default_generator = _backend.default_generator()

    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    ops = {op for op in torch._C._dispatch_get_all_op_names() if op.startswith("aten::") and has_kernel(op, "CPU")}
    for op in ops - {"aten::native_dropout"} | {"aten::copy_", "aten::_convolution", "aten::convolution_backward"}:
        _backend.run_on_cpu(op)
    _library = torch.library.Library("aten", "IMPL", "PrivateUse1")
    _library.impl("native_dropout", _apply_dropout)
    _library.impl("_thnn_fused_lstm_cell", _compute_lstm_cell)
    _library.impl("record_stream", lambda tensor, stream: None)


def _apply_dropout(values, p, train):
    """The CPU's kernel takes no generator, so it would sample from the CPU generator."""
    p = 0 if train is False else p
    mask = torch.empty_like(values, dtype=torch.bool).bernoulli_(1 - p)
    return values * mask * (1 / (1 - p) if p < 1 else 0), mask


def _compute_lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    """torch expects this of every accelerator, and has none for the CPU. Forward only."""
    gates = input_gates + hidden_gates + (0 if input_bias is None else input_bias + hidden_bias)
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell, gates


class Counts(NamedTuple):
    uploads: int
    uploaded_bytes: int
    downloads: int
    downloaded_bytes: int
    synchronizations: int
    allocated_bytes: int
    peak_bytes: int
    streams: set[int]  # ids of the streams that received work; the default stream's is 0
    pending: set[int]  # ids of the streams that received work since they were last synchronized


class Counters:
    """Exposes the current value of each field of `Counts`, over all threads."""

    def read(self):
        return Counts(*_backend.read())

    def reset(self):
        """Reset all counts except `allocated_bytes`. `peak_bytes` restarts from that value."""
        _backend.reset()

    def __getattr__(self, name):
        return getattr(self.read(), name)


# The rest is what torch and other libraries expect of a module such as torch.cuda.
current_stream = torch.accelerator.current_stream
set_stream = torch.accelerator.set_stream
synchronize = torch.accelerator.synchronize


class Stream(torch.Stream):
    def __new__(cls, device="sim", priority=0):
        return super().__new__(cls, device, priority=priority)


@contextlib.contextmanager
def stream(new_stream):
    previous_stream = current_stream()
    set_stream(previous_stream if new_stream is None else new_stream)
    try:
        yield
    finally:
        set_stream(previous_stream)


def device(device):
    return contextlib.nullcontext()


def is_available():
    return True


def device_count():
    return 1


def current_device():
    return 0


def get_rng_state(device="sim"):
    return default_generator.get_state()


def set_rng_state(state, device="sim"):
    default_generator.set_state(state)


def manual_seed_all(seed):
    default_generator.manual_seed(seed)


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def _is_in_bad_fork():
    return False
