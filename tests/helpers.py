import contextlib
import copy
import faulthandler
import functools
import inspect
import itertools
import multiprocessing
import os
import pathlib
import signal
import subprocess
import sys
import traceback
import warnings
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

import ckptsurgeon as cs

ROOT = pathlib.Path(__file__).parent.parent
FIXTURES = ROOT / "fixtures"


def skip_on_simulated_device(reason):
    if torch.get_default_device().type == "sim":
        pytest.skip(f"on the simulated device, {reason}")


def build_net(classes=3):
    body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 8))
    return nn.Sequential(OrderedDict(body=body, drop=nn.Dropout(0.2), head=nn.Linear(8, classes)))


def build_tied_model(vocabulary=6):
    model = nn.Sequential(
        OrderedDict(embed=nn.Embedding(vocabulary, 4), mix=nn.Linear(4, 4), head=nn.Linear(4, vocabulary, bias=False))
    )
    model.head.weight = model.embed.weight
    return model


def copy_state_dict(model):
    return copy.deepcopy(model.state_dict())


def train_model(model, optimizer=None, steps=2):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        (model(torch.randn(8, 4)) - 1).square().mean().backward()
        optimizer.step()
    return model


def find_changed_names(model, before):
    return [name for name, tensor in model.state_dict().items() if not torch.equal(tensor, before[name])]


def get_tensor_bytes(tensor):
    tensor = tensor.detach().resolve_conj().resolve_neg().cpu()
    contiguous = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
    return contiguous.view(-1).view(torch.uint8).numpy().tobytes()


def _is_compared_by_attributes(value):
    if not hasattr(value, "__dict__"):
        return False
    if isinstance(value, (OrderedDict, nn.Module)):
        return True
    return type(value).__eq__ is object.__eq__ and not callable(value)


def assert_identical(actual, expected, path="", visited=None):
    """Assert that two objects have equal types and bit-identical values, recursively."""
    visited = {} if visited is None else visited
    if (id(actual), id(expected)) in visited:
        return
    visited[id(actual), id(expected)] = actual, expected  # the references keep the ids from being reused
    assert type(actual) is type(expected), path
    if isinstance(actual, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), path
        assert actual.requires_grad == expected.requires_grad, path
        assert get_tensor_bytes(actual) == get_tensor_bytes(expected), path
    elif isinstance(actual, (np.ndarray, np.generic)):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), path
        assert actual.tobytes() == expected.tobytes(), path
    elif isinstance(actual, dict):
        assert list(actual) == list(expected), path
        for key in actual:
            assert_identical(actual[key], expected[key], f"{path}.{key}", visited)
    elif isinstance(actual, (list, tuple)):
        assert len(actual) == len(expected), path
        for index, item in enumerate(actual):
            assert_identical(item, expected[index], f"{path}.{index}", visited)
    elif not _is_compared_by_attributes(actual):
        are_both_nan = actual != actual and expected != expected
        assert actual == expected or are_both_nan, path
    if _is_compared_by_attributes(actual):
        assert_identical(vars(actual), vars(expected), path, visited)


def assert_same_tensors(actual, expected):
    assert sorted(actual) == sorted(expected)
    for name in expected:
        assert_identical(actual[name].detach(), expected[name].detach(), name)


@contextlib.contextmanager
def raises_surgery_error(match, model=None):
    """Assert that the block raises a `SurgeryError` whose message matches `match`, and leaves `model` unchanged."""
    before = None if model is None else copy_state_dict(model)
    with pytest.raises(cs.SurgeryError, match=f"(?s){match}") as caught:
        yield caught
    if model is not None:
        assert_identical(dict(model.state_dict()), dict(before))


def run_python(*arguments, **kwargs):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=600, **kwargs
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def run_ranks(program, ranks, *arguments):
    """Run tests/`program` once for each rank, with the rank, the number of ranks and `arguments`."""
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(ROOT / "tests"),
    }
    pathlib.Path("rendezvous").unlink(missing_ok=True)
    commands = [[sys.executable, ROOT / "tests" / program, str(rank), str(ranks), *arguments] for rank in range(ranks)]
    processes = [
        subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        for command in commands
    ]
    outputs = [rank.communicate(timeout=600)[0] for rank in processes]
    assert [rank.returncode for rank in processes] == [0] * ranks, "\n".join(outputs)


def measure_peak_memory(code, *arguments):
    """Run `code` in a subprocess, and return its output lines and its peak resident kilobytes."""
    if not pathlib.Path("/proc/self/status").exists():
        pytest.skip("reads Linux's record of peak memory")
    probe = 'print(next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1])'
    *lines, kilobytes = run_python("-c", f"{code}\n{probe}", *arguments).splitlines()
    return lines, int(kilobytes)


def download_published_file(repo, file="model.safetensors"):
    from huggingface_hub import hf_hub_download

    hf_hub_download(repo, "config.json")
    return pathlib.Path(hf_hub_download(repo, file))


def build_tiny_model(kind, **overrides):
    transformers = pytest.importorskip("transformers")
    common = {"vocab_size": 96, "bos_token_id": 1, "eos_token_id": 2, **overrides}
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes = {key: size for key, size in sizes.items() if key not in overrides}
    if kind not in ("bert", "llama", "gpt2", "t5"):
        extra = {"mixtral": {"num_local_experts": 2}, "gpt_oss": {"num_local_experts": 4}}.get(kind, {})
        config = transformers.AutoConfig.for_model(kind, **sizes | {"num_key_value_heads": 2} | extra | common)
        return transformers.AutoModelForCausalLM.from_config(config)
    build, config = {
        "bert": ("BertForMaskedLM", lambda: transformers.BertConfig(**sizes, **common)),
        "llama": ("LlamaForCausalLM", lambda: transformers.LlamaConfig(**sizes, **common)),
        "gpt2": (
            "GPT2LMHeadModel",
            lambda: transformers.GPT2Config(n_embd=64, n_layer=4, n_head=2, n_positions=32, **common),
        ),
        "t5": (
            "T5ForConditionalGeneration",
            lambda: transformers.T5Config(d_model=64, d_kv=16, d_ff=96, num_layers=2, num_heads=4, **common),
        ),
    }[kind]
    return getattr(transformers, build)(config())


requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs signals, links and permissions")
COMMAND = [sys.executable, "-m", "ckptsurgeon"]
_FILE_SYSTEM_EVENTS = {"os.rename", "os.remove", "os.link", "os.mkdir", "os.rmdir", "sqlite3.connect", "fcntl.flock"}


def start_in_child_process(function):
    """Fork and call `function`. Return a function that waits for the exit code: 1 for a `SurgeryError`."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about threads, which the child does not use
        pid = os.fork()
    if pid == 0:
        code = 99
        try:
            faulthandler.dump_traceback_later(120, exit=True, file=sys.__stderr__)
            torch.set_num_threads(1)  # OpenMP does not survive a fork
            function()
            code = 0
        except cs.SurgeryError as error:
            print(error, file=sys.stderr, flush=True)
            code = 1
        except KeyboardInterrupt:
            code = 130
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(code)
    return lambda: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def interrupt_at_each_step(prepare, function, signal_number=signal.SIGKILL if os.name == "posix" else None):
    """Run `function` with a signal before its n-th file system change, and yield each n until it completes."""
    import filelock  # noqa: F401  # here, so that no child spends its steps on importing

    for step_index in itertools.count():
        prepare()

        def run_until_signal(step_index=step_index):
            step_counter = itertools.count()

            def count_event(event, arguments):
                writes = event == "open" and arguments[2] & os.O_CREAT
                if (writes or event in _FILE_SYSTEM_EVENTS) and next(step_counter) == step_index:
                    signal.signal(signal.SIGINT, signal.default_int_handler)
                    signal.raise_signal(signal_number)

            sys.addaudithook(count_event)
            function()

        code = start_in_child_process(run_until_signal)()
        if code == 0:
            assert step_index > 2
            return
        assert code in (-signal_number, 128 + signal_number), code
        yield step_index


def run_concurrently(*functions):
    """Call each function in a child process, all at the same time, and return the exit codes."""
    barrier = multiprocessing.get_context("fork").Barrier(len(functions))

    def call_after_barrier(function):
        barrier.wait(60)
        function()

    wait_functions = [start_in_child_process(functools.partial(call_after_barrier, function)) for function in functions]
    return [wait() for wait in wait_functions]


def read_directory_files(directory="."):
    directory = pathlib.Path(directory)
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def get_directory_size(directory):
    return sum(path.stat().st_size for path in pathlib.Path(directory).rglob("*") if path.is_file())


def corrupt_file(path, content, offset=0):
    """Flip one bit of `content` in a file, as a failing disk does: its size and mtime are unchanged."""
    path = pathlib.Path(path)
    status = path.stat()
    data = bytearray(path.read_bytes())
    data[data.index(content) + offset] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def save_torchscript(model, path):
    """As torch did before 2.16, which kept the writer only as a private function."""
    with warnings.catch_warnings(action="ignore"):
        torch.jit._script.script(model).save(path)


def save_with_optimizer():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    optimizer = torch.optim.Adam([{"params": layer.parameters()} for layer in model])
    torch.save({"model": train_model(model, optimizer).state_dict(), "optimizer": optimizer.state_dict()}, "a.pth")
    return optimizer


def load_pretrained(directory, kind=None):
    kind = kind or pytest.importorskip("transformers").AutoModelForCausalLM
    model, loading_info = kind.from_pretrained(directory, output_loading_info=True)
    assert not any(loading_info.values()), loading_info
    return model


def build_tiny_pipeline():
    diffusers = pytest.importorskip("diffusers")
    transformers = pytest.importorskip("transformers")
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8, 16),
        layers_per_block=2,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=16,
        norm_num_groups=4,
    )
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = transformers.CLIPTextModel(
        transformers.CLIPTextConfig(**sizes, vocab_size=9, bos_token_id=0, eos_token_id=1)
    )
    vae = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4)
    scheduler = diffusers.DDIMScheduler()
    return diffusers.StableDiffusionPipeline(
        vae, text, None, unet, scheduler, None, None, requires_safety_checker=False
    )


def get_public_methods(cls):
    """The public methods of one of our classes, without those that it has from the standard library."""
    methods = inspect.getmembers(cls, inspect.isfunction)
    return [
        (name, method) for name, method in methods if name[0] != "_" and method.__module__.startswith("ckptsurgeon")
    ]


def run_trainer(model, steps=3, resume=None, **options):
    """Train, and return the optimizer state by name: at the start if `resume` is given, else at the end."""
    transformers = pytest.importorskip("transformers")
    state_by_name = {}

    class Recorder(transformers.TrainerCallback):
        def record(self, *_, optimizer, **__):
            state_by_name.update({name: copy.deepcopy(optimizer.state.get(p)) for name, p in model.named_parameters()})

    setattr(Recorder, "on_train_begin" if resume else "on_train_end", Recorder.record)
    arguments = transformers.TrainingArguments(
        "run", max_steps=steps, save_steps=3, weight_decay=0.1, use_cpu=True, report_to=[], disable_tqdm=True, **options
    )
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(96, (32, 8))]
    trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[Recorder])
    assert trainer.train(resume).global_step == steps
    return state_by_name


def run_in_shell(code):
    environment = {**os.environ, "PATH": os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]}
    for line in code.replace("\\\n", "").splitlines():
        result = subprocess.run(line, shell=True, env=environment, capture_output=True, text=True)
        expected_exit_code = 1 if line.startswith("ckptsurgeon diff") else 0
        assert result.returncode == expected_exit_code, result.stderr
        assert "Warning" not in result.stderr, result.stderr
