"""The manual names every command and call, and its examples run."""

import dataclasses
import inspect
import pathlib
import re
from collections import OrderedDict

import click
import pytest
import torch
from helpers import ROOT, get_public_methods, run_in_shell, run_python
from torch import nn

import ckptsurgeon as cs
from ckptsurgeon.cli import main

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_every_command_and_option_is_documented():
    page = (ROOT / "docs/cli.md").read_text("utf-8")
    context = click.Context(main)
    for name in main.list_commands(context):
        assert f"| `{name} " in page
        options = [param for param in main.get_command(context, name).params if isinstance(param, click.Option)]
        flags = [flag for option in options for flag in option.opts]
        assert [flag for flag in flags if f"`{flag}" not in page] == []


def get_parameter_names(value):
    if inspect.isfunction(value) or value is cs.SnapshotManager:
        return set(inspect.signature(value).parameters) - {"self"}
    return set()


def test_every_public_name_and_argument_is_documented():
    page = (ROOT / "docs/api.md").read_text("utf-8")
    public_objects = [(name, getattr(cs, name)) for name in cs.__all__]
    classes = [value for _, value in public_objects if inspect.isclass(value)]
    public_objects += [method for cls in classes for method in get_public_methods(cls)]
    for name, value in public_objects:
        signatures = re.findall(rf"`\.?{name}(\(.*?\))?`", page)
        expected_names = get_parameter_names(value)
        assert any(expected_names <= set(re.findall(r"\w+", signature)) for signature in signatures), name
    assert [field.name for field in dataclasses.fields(cs.Report) if f"`{field.name}`" not in page] == []


def create_example_context():
    model = nn.Sequential(
        OrderedDict(layer1=nn.Conv2d(3, 8, 3), norm=nn.BatchNorm2d(8), layer10=nn.Conv2d(8, 8, 3), fc=nn.Linear(8, 10))
    )
    optimizer = torch.optim.Adam(model.parameters())
    torch.save(model.state_dict(), "pretrained.pth")
    for path in (
        "last.ckpt",
        "runs/a/last.ckpt",
        "runs/b/last.ckpt",
        *(f"epoch-{epoch}.ckpt" for epoch in range(5, 10)),
    ):
        pathlib.Path(path).parent.mkdir(parents=True, exist_ok=True)
        torch.save(
            {"model": model.state_dict(), "ema": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 9},
            path,
        )
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    return {"cs": cs, "nn": nn, "torch": torch, "model": model, "optimizer": optimizer, "scheduler": scheduler}


def find_code_blocks(page):
    return re.findall(r"^```(python|sh) ?(\S*)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if find_code_blocks(page)], ids=lambda page: page.name)
def test_documented_examples_run(page):
    namespace = create_example_context()
    for language, tag, code in find_code_blocks(page):
        if tag.endswith(".py"):
            assert code in (ROOT / tag).read_text("utf-8")
        elif tag:  # it needs a published model, and a test that looks for its tag runs it
            continue
        elif language == "python":
            exec(code, namespace)
        else:
            run_in_shell(code)


@pytest.mark.hub
def test_documented_hub_examples_run():
    transformers = pytest.importorskip("transformers")
    for code in (code for page in PAGES for _, tag, code in find_code_blocks(page) if tag == "hub"):
        run_in_shell(code)
    assert len(transformers.AutoModel.from_pretrained("three-layers").h) == 3
    assert len(transformers.AutoModel.from_pretrained("wide").wte.weight) == 50304


def get_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_resolve_and_reach_every_page():
    linked_paths = set()
    for page in [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"]:
        for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            path = (page.parent / target).resolve() if target else page
            assert path.exists(), (page.name, target)
            assert not anchor or anchor in get_anchors(path), (page.name, target, anchor)
            if path != page:
                linked_paths.add(path)
    assert linked_paths >= set(PAGES[1:])


@pytest.mark.parametrize(
    ("package", "line"),
    [
        ("matplotlib", "diff a.pth a.pth --plot a.png"),
        ("huggingface_hub", "inspect hf://a/b"),
        ("fsspec", "inspect s3://a/b"),
        ("s3fs", "inspect s3://a/b"),
        ("gcsfs", "convert a.pth -o gs://a/b.pth"),
        ("aiohttp", "inspect http://127.0.0.1:1/b"),
    ],
)
def test_missing_extra_error_names_package(package, line):
    torch.save({"w": torch.ones(1)}, "a.pth")
    hidden = f"import sys; sys.modules[{package!r}] = None; sys.stderr = sys.stdout"
    output = run_python(
        "-c", f"{hidden}; from ckptsurgeon.cli import main; main({line.split()}, standalone_mode=False)"
    )
    assert f"Install it with: pip install {package}" in output
