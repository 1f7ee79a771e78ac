"""Imports run one way, and every public name exists and is documented."""

import ast
from pathlib import Path

import pytest

import thinstream as ts

PACKAGE = Path(ts.__file__).parent
LAYERS = [  # each imports only from later ones
    "__main__",
    "cli",
    "sklearn",
    "report integrations",
    "merging",
    "streams runs",
    "persistence formats",
    "tracking gcp compression",
    "archive algebra",
    "compiling threads mpi",
    "settings",
    "errors",
]
DEPTHS = {name: depth for depth, layer in enumerate(LAYERS) for name in layer.split()}


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                top, *rest = f"{prefix}{alias.name}".split(".")
                if top == "thinstream":  # a public name, or the package, reaches everything
                    yield rest[0] if rest and rest[0] in DEPTHS else "cli"


def test_imports_run_one_way():
    wrong = []
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        home = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        parts = set(imported_parts(path)) - {home}
        wrong += [f"{path} imports {part}" for part in parts if DEPTHS[part] <= DEPTHS[home]]
    assert not wrong


@pytest.mark.parametrize("name", ts.__all__)
def test_a_public_name_has_a_docstring_and_is_in_the_reference(name):
    assert getattr(ts, name).__doc__
    assert f"`{name}" in (Path(__file__).parents[1] / "docs/api.md").read_text(encoding="utf-8")
