"""The docstring of each public name is complete, and its examples run."""

import doctest
import inspect
import re

import pytest
import torch
from helpers import get_public_methods
from torch import nn

import ckptsurgeon as cs
from ckptsurgeon.names.suggestions.likely_renames import Renames
from ckptsurgeon.views.check import Findings
from ckptsurgeon.views.inspect import Summary
from ckptsurgeon.views.store_listing import StoreListing

PUBLIC = {name: getattr(cs, name) for name in cs.__all__}
CLASSES = [*filter(inspect.isclass, PUBLIC.values()), Findings, Renames, StoreListing, Summary]
CALLS = {
    **{name: value for name, value in PUBLIC.items() if inspect.isfunction(value) or value is cs.SnapshotManager},
    **{
        f"{public_class.__name__}.{name}": value
        for public_class in CLASSES
        for name, value in get_public_methods(public_class)
    },
}
DOCUMENTED = {"ckptsurgeon": cs, **PUBLIC, **CALLS}


@pytest.mark.parametrize("name", DOCUMENTED)
def test_docstring_starts_with_summary_sentence(name):
    assert re.fullmatch(r"[A-Z].+\.", inspect.getdoc(DOCUMENTED[name]).splitlines()[0])


@pytest.mark.parametrize("name", CALLS)
def test_docstring_documents_parameters_result_and_errors(name):
    sections = dict(re.findall(r"^(\w+):\n((?:    .*\n?)+)", inspect.getdoc(CALLS[name]), re.MULTILINE))
    parameters = [parameter for parameter in inspect.signature(CALLS[name]).parameters if parameter != "self"]
    assert list(sections) == ["Args"] * bool(parameters) + ["Returns", "Raises", "Example"]
    assert re.findall(r"^    \*?(\w+): ", sections.get("Args", ""), re.MULTILINE) == parameters


@pytest.mark.parametrize("name", DOCUMENTED)
def test_docstring_example_runs(name):
    text = inspect.getdoc(DOCUMENTED[name])
    if "import peft" in text:
        pytest.importorskip("peft")
    if ".plot(" in text:
        pytest.importorskip("matplotlib")
    example = doctest.DocTestParser().get_doctest(text, {"cs": cs, "nn": nn, "torch": torch}, name, None, None)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted
    assert not failed
