"""The edit commands without their files and output options, derived from the methods that have `@edit_command`.

Invoking a step command returns a `Step`. `recipes` parses each line with one, and `write_commands` adds the files and
the output options to make a top-level command.
"""

import inspect
from annotationlib import Format
from collections.abc import Callable
from functools import cache
from typing import Any

import ckptsurgeon as cs
from ckptsurgeon.api.command_declaration import CommandDeclaration, find_declarations
from ckptsurgeon.api.edit_methods import EditMethods
from ckptsurgeon.cli.command import Command
lazy from ckptsurgeon.cli.steps.help_text import parse_docstring
lazy from ckptsurgeon.cli.steps.overrides import OVERRIDES, CommandOverride
lazy from ckptsurgeon.cli.steps.parameters import build_parameter, is_source_parameter

type Step = Callable[[cs.Checkpoint, str], cs.Checkpoint]
"""Takes a checkpoint and the path that it was opened from, and returns the edited checkpoint."""


def find_edit_declarations() -> dict[str, CommandDeclaration]:
    """Return the declarations of all edit commands by name, without building a command or importing NumPy."""
    return find_declarations(EditMethods)


@cache
def build_step_command(declaration: CommandDeclaration) -> Command:
    """Build the command that parses the arguments of `declaration.method`, and returns a `Step` that calls it."""
    signature = _get_signature_without_self(declaration.method)
    override = OVERRIDES.get(declaration.name, CommandOverride())
    help_text = parse_docstring(declaration.method.__doc__ or "", signature)
    parameters = [
        build_parameter(parameter, help_text.parameters.get(name, ""), override.parameter_settings.get(name, {}))
        for name, parameter in signature.parameters.items()
        if name not in override.python_only_parameters
    ]

    def build_step(**arguments: Any) -> Step:
        override.prepare_arguments(arguments)
        _open_sources(arguments, signature)

        def run_step(checkpoint: cs.Checkpoint, path: str) -> cs.Checkpoint:
            bound = signature.bind_partial()
            bound.arguments.update(override.specialize_for_file(arguments, path))
            edited: cs.Checkpoint = getattr(checkpoint, declaration.method.__name__)(*bound.args, **bound.kwargs)
            return edited

        return run_step

    return Command(
        declaration.name,
        section=declaration.section,
        argument_help=help_text.parameters,
        callback=build_step,
        params=[*parameters, *override.extra_options],
        help=help_text.description,
    )


def _get_signature_without_self(method: Callable[..., Any]) -> inspect.Signature:
    """Return the signature without `self`. Its annotations are source text, which selects each parameter's type."""
    signature = inspect.signature(method, annotation_format=Format.STRING)
    return signature.replace(parameters=list(signature.parameters.values())[1:])


def _open_sources(arguments: dict[str, Any], signature: inspect.Signature) -> None:
    """Replace the path of each `Source` in `arguments` with its checkpoint, so that a batch opens it only once."""
    for name, parameter in signature.parameters.items():
        if not is_source_parameter(parameter) or arguments.get(name) is None:
            continue
        if parameter.kind is parameter.VAR_POSITIONAL:
            arguments[name] = [cs.open(path) for path in arguments[name]]
        else:
            arguments[name] = cs.open(arguments[name])
