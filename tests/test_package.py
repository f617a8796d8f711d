import ast

import pytest

from tests import support

LAYERS = ["shm", "collectives", "tables"]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_and_includes_go_one_way(layer):
    below = LAYERS[: LAYERS.index(layer) + 1]
    sources = list((support.ROOT / layer).rglob("*.py"))
    assert sources
    for path in sources:
        for name in imports_of(path):
            package, _, rest = name.partition(".")
            assert package not in LAYERS, f"{path} imports {name} by its short name"
            assert package != "ringtable" or rest.partition(".")[0] in [*below, "_native"], f"{path} imports {name}"
    for path in (support.ROOT / layer).rglob("*.[ch]pp"):
        for above in set(LAYERS) - set(below):
            assert f'#include "{above}/' not in path.read_text(), path


def test_importing_loads_nothing_heavy_and_starts_nothing():
    code = """
        import os, sys, numpy
        before = os.listdir("/proc/self/task"), os.listdir("/proc/self/fd")
        import ringtable
        assert (os.listdir("/proc/self/task"), os.listdir("/proc/self/fd")) == before
        print(*{"pyarrow", "torch", "cupy", "click"} & set(sys.modules))
    """
    result = support.run_python(code)
    assert (result.stdout, result.stderr) == ("\n", "")
