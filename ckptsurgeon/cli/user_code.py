"""Importing the user's own code. Only arguments of the form MODULE:FACTORY cause this."""

import os
import sys
from functools import reduce
from importlib import import_module
from typing import Any

import click

from ckptsurgeon.errors import SurgeryError


def import_factory(import_path: str, parameter: str) -> Any:
    """Import the object that `import_path` names. `parameter` is the argument or the option, for error messages."""
    module_path, colon, attribute_path = import_path.partition(":")
    if not colon or not module_path or not attribute_path:
        raise click.UsageError(
            f"{parameter} expects MODULE:FACTORY, such as nets:build for build() in nets.py, but got {import_path!r}."
        )
    sys.path.insert(0, os.getcwd())  # as `python -m` does
    try:
        module = import_module(module_path.removesuffix(".py").replace("/", "."))
        return reduce(getattr, attribute_path.split("."), module)
    except Exception as error:
        raise SurgeryError(
            f"Cannot import {import_path} for {parameter}: its import raised {error!r}",
            "MODULE must be importable from the current directory, and must define FACTORY.",
        ) from error


def is_model_instance(imported: object) -> bool:
    return hasattr(imported, "named_modules") and not isinstance(imported, type)
