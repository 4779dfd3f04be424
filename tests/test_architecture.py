"""The rules of docs/architecture.md, checked on the source."""

import ast
import graphlib
import importlib.util
import re
from collections import Counter, defaultdict

import pytest
from helpers import ROOT
from torch import nn

PACKAGE = ROOT / "ckptsurgeon"
LAYERS = [  # from the top down
    "cli", "api", "views", "snapshots", "activations", "init", "model", "validation", "propagation", "edits", "formats",
    "storage", "contents", "names", "devices", "numerics", "tensors", "libraries", "gc_pause", "text", "limits",
    "errors",
]  # fmt: skip
FORBIDDEN_IMPORTS = {
    ("cli", "model"),
    ("edits", "formats"),
    ("edits", "storage"),
    ("propagation", "formats"),
    ("propagation", "storage"),
}
# `Index` is a recursive type. These modules define its fields, and import it under TYPE_CHECKING for annotations only.
RECURSIVE_TYPE_MODULES = {"ckptsurgeon.contents.changes", "ckptsurgeon.contents.directory"}


def get_module_name(path, package):
    return ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__")


def iter_imported_names(path, package):
    """Yield the absolute name of everything that `path` imports: eagerly, with `lazy`, or inside a function."""
    parent = ".".join(path.parent.relative_to(package.parent).parts)
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), parent)
            yield from (f"{base}.{alias.name}" for alias in node.names)


def build_import_graph(package):
    """Return, for each module of `package`, the modules of `package` that it imports."""
    paths_by_module = {get_module_name(path, package): path for path in package.rglob("*.py")}
    graph = {}
    for module, path in paths_by_module.items():
        names = iter_imported_names(path, package)
        imported_modules = {name if name in paths_by_module else name.rpartition(".")[0] for name in names}
        graph[module] = imported_modules & paths_by_module.keys()
    return graph


def get_layer(module):
    """The top-level package re-exports the API."""
    return module.split(".")[1] if "." in module else "api"


def find_layer_violations(package):
    violations = []
    for module, imported_modules in build_import_graph(package).items():
        layer = get_layer(module)
        if layer == "__main__":
            continue
        for imported_module in imported_modules:
            imported_layer = get_layer(imported_module)
            is_upward = LAYERS.index(imported_layer) < LAYERS.index(layer)
            if is_upward or (layer, imported_layer) in FORBIDDEN_IMPORTS:
                violations.append((module, imported_layer))
    return violations


def find_import_cycle(package):
    graph = build_import_graph(package)
    for module in graph.keys() & RECURSIVE_TYPE_MODULES:
        graph[module].discard("ckptsurgeon.contents.index")
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return sorted(set(error.args[1]))
    return None


def write_package(directory, sources_by_path):
    for relative_path, source in sources_by_path.items():
        path = directory / "ckptsurgeon" / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
    return directory / "ckptsurgeon"


def test_layers_import_only_downward():
    assert find_layer_violations(PACKAGE) == []
    assert {path.stem for path in PACKAGE.iterdir() if path.stem[0] != "_" and path.stem != "py"} == set(LAYERS)


def test_modules_have_no_import_cycle():
    assert find_import_cycle(PACKAGE) is None


def get_formats_member(module):
    """Return the subpackage or top-level module of `formats` that contains `module`, or None."""
    return module.split(".")[2] if module.startswith("ckptsurgeon.formats.") else None


def test_format_subpackages_have_no_import_cycle():
    dependencies = defaultdict(set)
    for module, imported_modules in build_import_graph(PACKAGE).items():
        member = get_formats_member(module)
        if member is not None:
            dependencies[member] |= set(map(get_formats_member, imported_modules)) - {member, None}
    assert "huggingface" in dependencies["distributed"]
    graphlib.TopologicalSorter(dependencies).prepare()  # raises CycleError, which lists the cycle


@pytest.mark.parametrize(
    "statement",
    [
        "from ckptsurgeon.cli.steps import STEPS",
        "from ckptsurgeon import cli",
        "import ckptsurgeon.cli",
        "from ...cli import steps",
        "from ... import cli",
        "def import_steps(): import ckptsurgeon.cli.steps as steps",
        "lazy import ckptsurgeon.cli",
        "lazy from ckptsurgeon.cli.steps import STEPS",
    ],
)
def test_layer_check_detects_upward_import(statement, tmp_path):
    package = write_package(tmp_path, {"cli/__init__.py": "", "cli/steps.py": "", "formats/inner/module.py": statement})
    assert find_layer_violations(package) == [("ckptsurgeon.formats.inner.module", "cli")]


def test_cycle_check_detects_lazy_import(tmp_path):
    sources = {"storage/a.py": "from ckptsurgeon.storage import b", "storage/b.py": "lazy from .a import read"}
    assert find_import_cycle(write_package(tmp_path, sources)) == ["ckptsurgeon.storage.a", "ckptsurgeon.storage.b"]


def iter_module_trees(*, excluded_layer=None):
    for path in PACKAGE.rglob("*.py"):
        if path.relative_to(PACKAGE).parts[0] != excluded_layer:
            yield path, ast.parse(path.read_text("utf-8"))


def iter_top_level_names(tree):
    for node in tree.body:
        match node:
            case ast.ClassDef(name=name) | ast.FunctionDef(name=name):
                yield name
            case ast.Assign(targets=[target]) | ast.AnnAssign(target=target) | ast.TypeAlias(name=target):
                yield ast.unparse(target)


def test_class_names_are_unique():
    counts = Counter(name for _, tree in iter_module_trees() for name in iter_top_level_names(tree))
    assert [name for name, count in counts.items() if count > 1 and name[0].isupper() and not name.isupper()] == []


def test_private_and_optional_apis_are_used_only_in_libraries():
    """ruff finds private attributes. This finds private imports, and private names in strings."""
    private_names = {name for name in dir(nn.Linear(1, 1)) if name[0] == "_" and name[-1] != "_"}
    forbidden_import = r"^(lazy )?\w+ (transformers|diffusers|peft|accelerate|bitsandbytes|torch\b.*[. ]_)"
    for path, tree in iter_module_trees(excluded_layer="libraries"):
        for node in ast.walk(tree):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                assert not re.search(forbidden_import, ast.unparse(node)), path
            elif isinstance(node, ast.Constant) and path.name != "containers.py":  # it reads them in pickles
                assert node.value not in private_names, path


@pytest.mark.parametrize(
    "module_name",
    [
        "torch_private",
        "transformers_api",
        "transformers_float32",
        "peft_api",
        "diffusers_api",
        "accelerate_api",
        "bitsandbytes_api",
    ],
)
def test_each_library_wrapper_has_test(module_name):
    tree = ast.parse((PACKAGE / f"libraries/{module_name}.py").read_text("utf-8"))
    test_source = (ROOT / f"tests/libraries/test_{module_name}.py").read_text("utf-8")
    public_names = [name for name in iter_top_level_names(tree) if not name.startswith("_")]
    assert public_names
    assert [name for name in public_names if f"{module_name}.{name}" not in test_source] == []


def test_architecture_page_matches_source():
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    layer_section = page.partition("## Packages")[2].partition("\n## ")[0]
    first_cells = re.findall(r"^\| (`.*?) \|", layer_section, re.MULTILINE)
    assert re.findall(r"\w+", " ".join(first_cells)) == LAYERS
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", page)
    assert paths
    assert [path for path in paths if not (PACKAGE / path).exists() and not (ROOT / path).exists()] == []
