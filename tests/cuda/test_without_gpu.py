import os

import pytest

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


_MONITOR = """
    import sys
    from ringtable.tables.store import RowStore
    from cupy.cuda import runtime

    del runtime.getDeviceCount, runtime.ipcOpenMemHandle
    store = RowStore.attach(sys.argv[1], "table", "t", readonly=True)
    print(len(store), store.nbytes > 321 * 3 * 16, store.counters()["lookups"])
"""


def test_a_monitor_sees_a_table_on_a_gpu_without_touching_the_gpu(gpu):
    gpu.call(counting_table, 321, 4)
    gpu.call(rows_of)
    seen = run_python(_MONITOR, gpu.job, env={**os.environ, "PYTHONPATH": str(STANDIN)})
    assert seen.stdout == "321 True 321\n", seen.stderr
