import json
import os

import pytest

import ringtable as rt
from tests.gpu.test_shared_tables import counting_table, rows_of
from tests.gpu.workers import STANDIN
from tests.support import run_python

_ASK = """
    import sys
    if sys.argv[1] == "CuPy":
        sys.modules["cupy"] = None
    import pytest, ringtable as rt

    group = rt.init()
    for ask in (
        lambda: rt.shared_array("a", 1, device="cuda:0"),
        lambda: group.zeros(1, device="cuda:0"),
        lambda: rt.Table(rt.TableConfig(1, 1, name="t", device="cuda:0")),
    ):
        with pytest.raises((ImportError, ValueError), match="use device='cpu'|no cuda:0"):
            ask()
    assert rt.Table(rt.TableConfig(1, 1, name="t")).lookup([0]).shape == (1, 1)
    assert not rt.shared_array("a", 1).any() and not group.zeros(1).any()
"""


@pytest.mark.parametrize("missing", ["CuPy", "GPU"])
def test_asking_for_a_gpu_that_cannot_be_had_names_the_remedy_and_takes_no_name(missing):
    asked = run_python(_ASK, missing, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""})
    assert asked.returncode == 0, asked.stderr


_LIST = """
    import runpy
    from cupy.cuda import runtime

    del runtime.getDeviceCount, runtime.ipcOpenMemHandle
    runpy.run_module("ringtable", run_name="__main__")
"""


def _make_things():
    counting_table(321, 4)
    rows_of()
    rt.shared_array("a", 1000, device="cuda:0")


def test_ls_shows_what_is_on_a_gpu_without_touching_the_gpu(gpu):
    gpu.call(_make_things)
    listed = run_python(_LIST, "ls", "--json", "--job", gpu.job, env={**os.environ, "PYTHONPATH": str(STANDIN)})
    assert listed.returncode == 0, listed.stderr
    (job,) = json.loads(listed.stdout)["jobs"]
    assert [(table["rows"], table["lookups"]) for table in job["tables"]] == [(321, 321)]
    assert [array["bytes"] for array in job["arrays"]] == [4000]
