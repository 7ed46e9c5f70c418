"""Imports run one way: a package imports only from the layers before its own."""

import ast
from pathlib import Path

import nlme_pymc

LAYERS = [
    ["data", "compiler"],
    ["dynamics"],
    ["model"],
    ["engine", "splitting"],
    ["inference"],
    ["results"],
    ["covariates"],
    ["bayes", "simulation", "io"],
    ["reporting"],
    ["cli"],
]
RANK = {package: k for k, layer in enumerate(LAYERS) for package in layer}


def test_packages_import_only_from_earlier_layers():
    root, edges = Path(nlme_pymc.__file__).parent, set()
    for path in root.glob("*/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("nlme_pymc."):
                edges.add((path.relative_to(root).parts[0], node.module.split(".")[1]))
    assert {importer for importer, _ in edges} == set(RANK)
    assert [(a, b) for a, b in sorted(edges) if a != b and RANK[b] >= RANK[a]] == []
