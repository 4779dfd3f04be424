import pytest
import torch
from helpers import assert_same_tensors, build_net, copy_state_dict, raises_surgery_error, train_model
from merge_formulas import OPTIONS, run_merge
from safetensors.torch import load_file

import ckptsurgeon as cs
from ckptsurgeon.cli import main
from ckptsurgeon.edits.merging.methods import METHODS


@pytest.fixture(autouse=True)
def _input_files(_isolate_test):
    for name in ("base", "a", "b"):
        torch.save(copy_state_dict(train_model(build_net())), f"{name}.pth")


@pytest.mark.parametrize("method", OPTIONS)
@pytest.mark.parametrize("other_paths", [[], ["b.pth"]])
def test_average_command_and_step_match_api(run, method, other_paths):
    step = " ".join(
        [*other_paths, f"--method {method} --base base.pth", *(f"--{k} {v}" for k, v in OPTIONS[method].items())]
    )
    run(f"average a.pth {step} -o command.safetensors")
    run(f"apply -e 'average {step}' a.pth b.pth -o 'out/{{stem}}.safetensors'")
    for first, path in [("a", "command"), ("a", "out/a"), ("b", "out/b")]:
        assert_same_tensors(
            load_file(f"{path}.safetensors"), dict(run_merge(method, "base.pth", f"{first}.pth", *other_paths))
        )


def test_slerp_command_processes_batch(run):
    run("merge base.pth --method slerp --weight 0.3 a.pth b.pth -o 'out/{stem}.safetensors'")
    for name in "ab":
        expected = run_merge("slerp", None, f"{name}.pth", "base.pth", weight=0.3)
        assert_same_tensors(load_file(f"out/{name}.safetensors"), dict(expected))


@pytest.mark.parametrize(
    ("edit", "options", "message"),
    [
        ("merge", {"method": "slerp", "base": "base.pth"}, "slerp does not use .*base"),
        ("merge", {"method": "ties"}, "ties is a method of average.*linear, slerp"),
        ("average", {"method": "dare_ties"}, "Use one of mean, .*dare-ties"),
        ("average", {"base": "base.pth"}, "mean does not use .*base"),
        ("average", {"method": "task-arithmetic"}, "needs .*base"),
        ("average", {"method": "task-arithmetic", "base": "base.pth", "density": 1}, "does not use .*density"),
        ("average", {"method": "ties", "base": "base.pth"}, "needs .*density"),
        ("average", {"method": "ties", "base": "base.pth", "density": 1, "seed": 0}, "does not use .*seed"),
        *[("average", {"method": "dare", "base": "base.pth", "density": d}, "above 0") for d in (0, 1.1, torch.nan)],
        ("average", {"method": "dare", "base": "base.pth", "density": 1, "seed": 0.5}, "seed"),
    ],
)
def test_invalid_merge_options_raise(run, edit, options, message):
    with raises_surgery_error(message):
        getattr(cs.open("a.pth"), edit)("b.pth", **options)
    flags = " ".join(f"--{name} {value}" for name, value in options.items())
    for command in (f"{edit} b.pth {flags}", f"apply -e '{edit} b.pth {flags}'"):
        assert "Usage" in run(f"{command} a.pth -o c.pth", code=2).output


def test_average_rejects_single_checkpoint(run):
    assert "at least two" in run("apply -e average a.pth -o c.pth", code=2).output
    with raises_surgery_error("at least two"):
        cs.open("a.pth").average()


def test_help_lists_every_merge_method():
    for name, method in METHODS.items():
        assert name in next(param.help for param in main.commands[method.edit].params if param.name == "method")
        assert f'"{name}"' in getattr(cs.Checkpoint, method.edit).__doc__
