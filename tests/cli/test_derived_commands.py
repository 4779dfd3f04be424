"""A method with `@edit_command` becomes a command, a recipe step and a help entry, without any code in `cli`."""

import inspect
import subprocess
import sys
from collections.abc import Sequence
from typing import Self

import pytest
import torch

import ckptsurgeon as cs
from ckptsurgeon.api.argument_types import MergeMethodName
from ckptsurgeon.api.command_declaration import HelpSection, edit_command, find_declarations
from ckptsurgeon.api.edit_methods.values import ValueEdits
from ckptsurgeon.cli import main
from ckptsurgeon.cli.steps import build_step_command, find_edit_declarations
from ckptsurgeon.cli.steps.overrides import OVERRIDES
from ckptsurgeon.names.selectors import Selector


class ExtendedCheckpoint(cs.Checkpoint):
    @edit_command(HelpSection.VALUES)
    def divide_by(self, divisor: float, *, only: Selector | None = None, repeat_count: int = 1) -> Self:
        """Divide tensors by a number.

        The tensors are divided `repeat_count` times by `divisor`. In Python, this can be chained.

        Args:
            divisor: A non-zero number, such as `"2"`.
            only: A selector for the tensors to divide. In Python, it may
                be a list.
            repeat_count: The number of divisions.

        Example:
            >>> cs.open({"w": torch.ones(1)}).divide_by(2)

        Command line:
            ckptsurgeon divide-by 2 a.pth -o b.pth
        """
        return self.scale(only or "*", divisor**-repeat_count)


@pytest.fixture
def extended_mixin(monkeypatch):
    monkeypatch.setattr(ValueEdits, "divide_by", ExtendedCheckpoint.divide_by, raising=False)
    torch.save({"v": torch.tensor(8.0), "w": torch.tensor(8.0)}, "a.pth")


def build_command(method):
    return build_step_command(edit_command(HelpSection.VALUES)(method).command_declaration)


def test_subclass_declares_inherited_and_new_commands():
    assert set(find_declarations(ExtendedCheckpoint)) == {*find_edit_declarations(), "divide-by"}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("divide-by -2", {"v": -4, "w": -4}),
        ("divide-by 2 --only w --repeat-count 3", {"v": 8, "w": 1}),
        ("apply -e 'divide-by 2 --only v' -e 'divide-by 4'", {"v": 1, "w": 2}),
    ],
)
def test_mixin_method_runs_as_command_and_step(extended_mixin, run, line, expected):
    run(f"{line} a.pth -o b.pth")
    assert torch.load("b.pth") == expected


def test_argument_is_validated_by_annotation(extended_mixin, run):
    assert "not a valid float" in run("divide-by half a.pth -o b.pth", code=2).stderr


def test_help_is_derived_from_docstring(extended_mixin, run):
    section = run("--help").stdout.partition("Edit values:")[2].partition("\n\n")[0]
    assert "divide-by Divide tensors by a number." in " ".join(section.split())

    help_text = " ".join(run("divide-by --help").stdout.split())
    assert "divided --repeat-count times by DIVISOR. ckptsurgeon divide-by 2 a.pth -o b.pth" in help_text
    assert "DIVISOR A non-zero number, such as 2." in help_text
    assert "--only SELECTOR A selector for the tensors to divide. Repeatable." in help_text
    assert "--repeat-count INTEGER The number of divisions. [default: 1]" in help_text


def test_option_kinds_are_derived_without_docstring():
    def set_options(
        self, *, tokens: Sequence[str], method: MergeMethodName = "linear", strict: bool = True, force: bool = False
    ): ...

    context = build_command(set_options).make_context("set-options", ["--tokens", "a", "--tokens", "b", "--no-strict"])
    assert context.params == {"tokens": ["a", "b"], "method": "linear", "strict": False, "force": False}


def test_unsupported_annotation_raises():
    def fill_tensor(self, tensor: torch.Tensor): ...

    with pytest.raises(TypeError, match="tensor: torch.Tensor has no command-line type"):
        build_command(fill_tensor)


def test_building_all_commands_imports_neither_numpy_nor_torch():
    script = "import sys; from ckptsurgeon.cli import main; list(main.commands.values()); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"numpy", "torch"}.isdisjoint(modules)


def test_command_overrides_reference_existing_method_parameters():
    for name, override in OVERRIDES.items():
        parameters = inspect.signature(find_edit_declarations()[name].method).parameters
        assert {*override.parameter_settings, *override.python_only_parameters} <= set(parameters)


@pytest.mark.parametrize("name", find_edit_declarations())
def test_help_has_short_summary_and_no_python_text(run, name):
    summary = inspect.getdoc(find_edit_declarations()[name].method).splitlines()[0]
    assert main.commands[name].get_short_help_str(66) == summary
    help_text = run(f"{name} --help").stdout
    assert [text for text in (">>>", "`", "Python", "Checkpoint") if text in help_text] == []
