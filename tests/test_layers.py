"""Python's imports and C++'s includes run one way."""

import ast
import graphlib
import re

from support import ROOT

# A folder includes only those in later groups.
FOLDERS = [
    "api",
    "runtime",
    "plan",
    "sm80 sm90 fp64",
    "unfused",
    "passes",
    "launch",
    "schedule",
    "attention",
    "tile",
]


def test_includes_run_down_the_list():
    depth = {name: i for i, group in enumerate(FOLDERS) for name in group.split()}
    for path in ROOT.glob("csrc/*/*"):
        own = path.parent.name
        for folder in re.findall(r'#include "(\w+)/', path.read_text()):
            assert folder == own or depth[folder] > depth[own], f"{path} includes {folder}/"


def test_no_import_cycle():
    paths = {
        ".".join(x.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): x
        for x in ROOT.glob("cute_attn/**/*.py")
    }

    def imported_by(path):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                names = [f"{node.module}.{alias.name}" for alias in node.names]
                yield from (name if name in paths else node.module for name in names)

    graph = {name: set(imported_by(path)) & paths.keys() for name, path in paths.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())  # It raises on a cycle.
    assert order.index("cute_attn._ops.attention") < order.index("cute_attn._api.attention")
