"""The match command, which compares two files by their names, or two models by their activations."""

import sys
from contextlib import redirect_stdout
from typing import Any

import click
lazy import torch

import ckptsurgeon as cs
from ckptsurgeon.api.command_declaration import HelpSection
from ckptsurgeon.cli import shared_parameters
from ckptsurgeon.cli.command import Command
from ckptsurgeon.cli.parameter_types import PATH
from ckptsurgeon.cli.terminal import echo_failure_as_json, echo_json
from ckptsurgeon.cli.user_code import import_factory, is_model_instance
from ckptsurgeon.errors import SurgeryError
lazy from ckptsurgeon.edits.shapes.arguments import parse_shape
lazy from ckptsurgeon.init.constructors.factory import build_model, seed_construction

_SEED = 0


@click.command("match", cls=Command, section=HelpSection.INSPECT)
@click.argument("source", type=PATH)
@click.argument("target", type=PATH)
@click.option(
    "--example-inputs",
    metavar="SHAPE|MODULE:FACTORY",
    help="Match by activations, on random floats of SHAPE or on the arguments that FACTORY returns. "
    "SOURCE and TARGET are then MODULE:FACTORY too, and are imported and called to build the two models.",
)
@shared_parameters.only_option
@shared_parameters.exclude_option
@shared_parameters.json_option
def run_match(source: str, target: str, example_inputs: str | None, as_json: bool, **selection: Any) -> None:
    """Print a recipe that converts SOURCE to TARGET's names and layout.

    In two files, modules are paired by their shapes and names, and ambiguous pairs are listed in comments. With
    --example-inputs, two models are run, which also finds transposed, fused and reordered weights. They may have fewer
    layers than the checkpoint to convert.

    \b
      ckptsurgeon match old.safetensors new.safetensors > renames.txt
      ckptsurgeon match nets:build_old nets:build_new --example-inputs 1,3,224,224 > recipe.txt
      ckptsurgeon apply -f recipe.txt old.safetensors -o converted.safetensors
    """
    with echo_failure_as_json(as_json):
        if example_inputs is None:
            result: Any = cs.open(source).match(target, **selection)
        else:
            with redirect_stdout(sys.stderr):  # what the user's code prints must not enter the recipe
                inputs = _build_inputs(example_inputs)
                models = [_build_model(source, "SOURCE"), _build_model(target, "TARGET")]
                result = cs.open(models[0]).match(models[1], example_inputs=inputs, **selection)
    if as_json:
        echo_json(result.to_dict())
    else:
        click.echo(result)


def _build_model(import_path: str, parameter: str) -> Any:
    imported = import_factory(import_path, parameter)
    return imported if is_model_instance(imported) else build_model(imported, _SEED, set())


def _build_inputs(text: str) -> Any:
    factory = import_factory(text, "--example-inputs") if ":" in text else lambda: torch.randn(parse_shape(text))
    if not callable(factory):
        return factory
    try:
        with seed_construction(_SEED, set()):
            return factory()
    except SurgeryError:
        raise
    except Exception as error:
        raise SurgeryError(
            f"Cannot build the inputs from {text}: {error!r}.",
            "Pass a shape, or a function without arguments that returns a tuple or a dict of the models' arguments.",
        ) from error
