"""The differences between an edit command and its method. Most commands have none, and are not listed here."""

import json
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import click

import ckptsurgeon as cs
from ckptsurgeon.cli.command import convert_to_usage_error
from ckptsurgeon.cli.output_paths import expand_template
from ckptsurgeon.cli.parameter_types import PATH, RULE_SCHEME, SELECTOR
from ckptsurgeon.cli.shared_parameters import STORE_SETTINGS
from ckptsurgeon.cli.user_code import import_factory, is_model_instance
lazy from ckptsurgeon.edits.merging.options import validate_merge_options, validate_run_options
lazy from ckptsurgeon.names.rename_rules import Rename

_JSON_BY_PYTHON_LITERAL = {"True": "true", "False": "false", "None": "null"}


class CommandOverride(NamedTuple):
    """The command settings that cannot be derived from a method's signature and docstring.

    Attributes:
        parameter_settings: Keyword arguments for Click that replace the derived ones, by parameter name.
        python_only_parameters: The method's parameters that the command does not have.
        extra_options: The command's options that the method does not have. `prepare_arguments` must remove them.
        prepare_arguments: Validates or converts the parsed arguments in place, before any file is opened.
        specialize_for_file: Takes the arguments and the path of one input file, and returns the arguments for it.
    """

    parameter_settings: Mapping[str, Mapping[str, Any]] = {}
    python_only_parameters: Collection[str] = ()
    extra_options: Sequence[click.Option] = ()
    prepare_arguments: Callable[[dict[str, Any]], None] = lambda arguments: None
    specialize_for_file: Callable[[dict[str, Any], str], dict[str, Any]] = lambda arguments, path: arguments


def _validate_rename_arguments(arguments: dict[str, Any]) -> None:
    with convert_to_usage_error():
        Rename(arguments["old"], arguments["new"])


def _validate_tokens_are_not_models(arguments: dict[str, Any]) -> None:
    for token in arguments["tokens"]:
        if token.strip("./") and os.path.isfile(os.path.join(token, "config.json")):
            raise click.UsageError(
                f"The TOKEN {token!r} is a model's directory, but add-tokens takes one FILE, as its last argument. "
                "For several, use apply -e 'add-tokens TOKEN...'."
            )


def _parse_set_value(arguments: dict[str, Any]) -> None:
    text = arguments["value"]
    if text in _JSON_BY_PYTHON_LITERAL:  # not valid JSON, so it would be stored as a string, which is truthy
        raise click.UsageError(
            f"VALUE {text} is a Python literal. The JSON literal is {_JSON_BY_PYTHON_LITERAL[text]}. "
            f"""For the string, pass '"{text}"'."""
        )
    try:
        value = json.loads(text)
    except ValueError, RecursionError:
        return
    is_metadata = arguments["name"].startswith("metadata.")  # metadata values are strings, so 1.10 must remain "1.10"
    if isinstance(value, str) or not is_metadata:
        arguments["value"] = value


def _prepare_copy_arguments(arguments: dict[str, Any]) -> None:
    with convert_to_usage_error():
        for old, new in arguments["rename"]:
            Rename(old, new)
    infers_rules = arguments.pop("auto_rename")
    if infers_rules and arguments["rename"]:
        raise click.UsageError("--auto-rename cannot be combined with --rename. Pass only one of them.")
    arguments["rename"] = "auto" if infers_rules else _convert_rules_to_dict(arguments["rename"])


def _prepare_reinit_arguments(arguments: dict[str, Any]) -> None:
    import_path = arguments.pop("model")
    if not arguments["init"] and import_path is None:
        raise click.UsageError(
            "A checkpoint file contains no init code. Pass --init SELECTOR SCHEME, or --model MODULE:FACTORY."
        )
    arguments["init"] = _convert_rules_to_dict(arguments["init"])
    if import_path is not None:
        imported = import_factory(import_path, "--model")
        arguments["model" if is_model_instance(imported) else "factory"] = imported


def _validate_merge_arguments(arguments: dict[str, Any]) -> None:
    with convert_to_usage_error():
        validate_merge_options("merge", arguments["method"], arguments["base"])


def is_run_average(arguments: Mapping[str, Any]) -> bool:
    return arguments.get("last") is not None or arguments.get("ema") is not None


def _prepare_average_arguments(arguments: dict[str, Any]) -> None:
    with convert_to_usage_error():
        validate_merge_options(
            "average", arguments["method"], arguments["base"], arguments["density"], arguments["seed"]
        )
        if is_run_average(arguments):
            validate_run_options(arguments["method"], arguments["weights"], arguments["last"], arguments["ema"])
            return
    if not arguments["others"] and arguments["base"] is None:
        raise click.UsageError(
            "average requires at least two files, or one file with --method and --base. Got one file and no base.\n"
            "To average a store or a run's directory, pass --last N or --ema DECAY."
        )
    arguments["others"] = [cs.open(path) for path in arguments["others"]]  # once for a whole batch


def _expand_store_template(arguments: dict[str, Any], path: str) -> dict[str, Any]:
    template = arguments["store"]
    return {**arguments, "store": template and expand_template(template, path)}


def _convert_rules_to_dict(rules: Sequence[tuple[str, str]]) -> dict[str, str] | None:
    """Return `rules` as a dict in the same order, or None if it is empty. A repeated key retains its first value."""
    rules_by_key: dict[str, str] = {}
    for key, value in rules:
        rules_by_key.setdefault(key, value)
    return rules_by_key or None


# `method` is plain text, because `validate_merge_options` gives better advice than `click.Choice`.
_METHOD_SETTINGS = {"method": {"type": str, "metavar": "METHOD"}}

OVERRIDES = {
    "add-tokens": CommandOverride(
        {"tokens": {"metavar": "TOKEN...", "required": True}}, prepare_arguments=_validate_tokens_are_not_models
    ),
    "average": CommandOverride(
        {**_METHOD_SETTINGS, "others": {"type": PATH}, "last": {"metavar": "N"}, "ema": {"metavar": "DECAY"}},
        prepare_arguments=_prepare_average_arguments,
    ),
    "copy": CommandOverride(
        {
            "rename": {
                "type": (SELECTOR, str),
                "multiple": True,
                "metavar": "OLD NEW",
                "help": "Rename the prefix OLD to NEW in the names of SOURCE, before they are matched.",
            }
        },
        extra_options=[
            click.Option(
                ["--auto-rename"],
                is_flag=True,
                help="Apply the renames that the match command infers. It is an error if a pairing is in doubt.",
            )
        ],
        prepare_arguments=_prepare_copy_arguments,
    ),
    "merge": CommandOverride(_METHOD_SETTINGS, prepare_arguments=_validate_merge_arguments),
    "reinit": CommandOverride(
        {
            "init": {
                "type": (SELECTOR, RULE_SCHEME),
                "multiple": True,
                "metavar": "SELECTOR SCHEME",
                "help": "Fill the selected tensors by SCHEME: a torch.nn.init name, a number, or reset_parameters. "
                "The first rule that matches a tensor applies.",
            },
            "model": {
                "type": str,
                "metavar": "MODULE:FACTORY",
                "help": "Import MODULE, call FACTORY under the seed, and copy the values from the model that it "
                "builds. This is also required for reset_parameters and for type: selectors.",
            },
        },
        python_only_parameters=["factory"],
        prepare_arguments=_prepare_reinit_arguments,
    ),
    "rename": CommandOverride(prepare_arguments=_validate_rename_arguments),
    "restore": CommandOverride(
        {"store": STORE_SETTINGS, "strength": {"type": click.FloatRange(0, 1), "metavar": "FLOAT"}},
        specialize_for_file=_expand_store_template,
    ),
    "set": CommandOverride({"value": {"type": str}}, prepare_arguments=_parse_set_value),
}
