"""Deriving a Click argument or option from a parameter of an edit method."""

from collections.abc import Mapping
from inspect import Parameter
from typing import Any, Literal, get_args, get_origin

import click

from ckptsurgeon.api import argument_types
from ckptsurgeon.cli import parameter_types
from ckptsurgeon.cli.shared_parameters import convert_repeated_option

# Each key is an annotation as it is written in the signature, without `| None`.
_TYPES_BY_ANNOTATION: dict[str, Any] = {
    "bool": click.BOOL,
    "float": click.FLOAT,
    "int": click.INT,
    "str": click.STRING,
    "str | os.PathLike[str]": parameter_types.PATH,
    "Sequence[float]": parameter_types.NUMBERS,
    "Sequence[int]": parameter_types.INTEGERS,
    "Sequence[str]": click.STRING,
    "FillScheme": parameter_types.SCHEME,
    "FloatDTypeName | torch.dtype": parameter_types.DTYPE,
    "IndexList": parameter_types.INDICES,
    "IndexList | LayerIndexLists": parameter_types.INDICES,
    "NamePrefix": parameter_types.SELECTOR,
    "OnMismatch": click.Choice(["error", "skip", "overlap", "interpolate", "channels", "transpose", "inflate"]),
    "OnMissing": click.Choice(["error", "skip"]),
    "Selector": parameter_types.SELECTOR,
    "ShapeSpec": parameter_types.SHAPE,
    "SizeSpec": parameter_types.DIMENSION_SIZE,
    "Source": parameter_types.PATH,
}
_REPEATABLE_ANNOTATIONS = ("Selector", "Sequence[str]")


def is_positional_parameter(parameter: Parameter) -> bool:
    """Whether `parameter` becomes a positional argument. One with a default, or after `*`, becomes an option."""
    return parameter.default is Parameter.empty and parameter.kind is not Parameter.KEYWORD_ONLY


def is_source_parameter(parameter: Parameter) -> bool:
    return _get_non_optional_annotation(parameter) == "Source"


def format_parameter_name(parameter: Parameter) -> str:
    """Return the name of `parameter` on the command line, such as `SELECTOR` or `--on-missing`."""
    if is_positional_parameter(parameter):
        return parameter.name.upper()
    return "--" + parameter.name.replace("_", "-")


def build_parameter(parameter: Parameter, help_text: str, overridden_settings: Mapping[str, Any]) -> click.Parameter:
    """Build the argument or option for `parameter`.

    Args:
        parameter: A parameter of an edit method, whose annotation is source text.
        help_text: Its description from the method's docstring.
        overridden_settings: Keyword arguments for Click, which take precedence over the derived ones.
    """
    settings = dict(overridden_settings)
    if "type" not in settings:
        settings["type"] = _derive_click_type(parameter)
    if is_positional_parameter(parameter):
        is_variadic = parameter.kind is Parameter.VAR_POSITIONAL
        return click.Argument([parameter.name], nargs=-1 if is_variadic else 1, **settings)
    return _build_option(parameter, {"help": help_text, **settings})


def _build_option(parameter: Parameter, settings: dict[str, Any]) -> click.Option:
    flag = format_parameter_name(parameter)
    if parameter.default is Parameter.empty:
        settings.setdefault("required", True)
    elif parameter.default is not None:
        settings.setdefault("default", parameter.default)
        settings.setdefault("show_default", parameter.default is not False)

    annotation = _get_non_optional_annotation(parameter)
    if annotation == "bool":
        settings.setdefault("is_flag", True)
        if parameter.default is not False:
            flag = f"{flag}/--no-{flag.removeprefix('--')}"
    elif annotation in _REPEATABLE_ANNOTATIONS:
        settings.setdefault("multiple", True)
        settings.setdefault("callback", convert_repeated_option)
        if isinstance(parameter.default, str):
            settings["default"] = [parameter.default]
    if settings.get("multiple"):
        settings["help"] += " Repeatable."
    return click.Option([flag], **settings)


def _derive_click_type(parameter: Parameter) -> Any:
    annotation = _get_non_optional_annotation(parameter)
    if annotation == "Sequence[str]" and is_positional_parameter(parameter):
        raise TypeError(
            f"The parameter {parameter.name}: {annotation} cannot be positional, since the files are variadic. "
            "Make it keyword-only, so that it becomes a repeatable option."
        )
    if annotation in _TYPES_BY_ANNOTATION:
        return _TYPES_BY_ANNOTATION[annotation]
    alias = getattr(argument_types, annotation, None)
    if get_origin(alias) is Literal:
        return click.Choice(get_args(alias))
    raise TypeError(
        f"The parameter {parameter.name}: {annotation} has no command-line type. Expected a key of "
        "_TYPES_BY_ANNOTATION, a Literal from argument_types, or a type in OVERRIDES."
    )


def _get_non_optional_annotation(parameter: Parameter) -> str:
    return str(parameter.annotation).removesuffix(" | None")
