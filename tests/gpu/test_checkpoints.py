import numpy as np
import pytest

import ringtable as rt
from ringtable.shm.current import current_job_name
from tests.gpu.test_tables import assert_alike, twins


def _trained(dtype, dim):
    table, host = twins(300, dim, dtype=dtype, optimizer=rt.optim.Adam(lr=0.1))
    for each in (table, host):
        each.update([1, 299, 1], np.ones((3, dim)))
    return table, host


def _across_devices(folder, dtype, dim):
    table, host = _trained(dtype, dim)
    rt.save(folder / "gpu", [table])
    rt.save(folder / "host", [host])
    with rt.Job(f"{current_job_name()}-a") as one, rt.Job(f"{current_job_name()}-b") as other:
        on_host = rt.load(folder / "gpu", job=one, device="cpu")[0]["t"]
        on_gpu = rt.load(folder / "host", job=other, device="cuda:0")[0]["t"]
        assert_alike(on_gpu, host)
        assert_alike(table, on_host)
    table.update([1, 5], np.ones((2, dim)))
    rt.load(folder / "gpu")
    assert_alike(table, host)


@pytest.mark.parametrize(("dtype", "dim"), [("float32", 8), ("bfloat16", 3)])
def test_a_checkpoint_loads_on_either_device_and_in_place(gpu, tmp_path, dtype, dim):
    gpu.call(_across_devices, tmp_path, dtype, dim)


def _with_deltas(folder):
    def stored():
        return sum(path.stat().st_size for path in folder.rglob("*.safetensors"))

    table, host = _trained("float32", 8)
    rt.save(folder, [table])
    whole = stored()
    for ids in ([7, 1], [250, 7]):
        for each in (table, host):
            each.update(ids, np.ones((2, 8)))
            each.put([ids[0] + 1], np.ones((1, 8)))
        rt.save(folder, [table], delta=True)
    assert stored() < 1.1 * whole
    table.drop()
    assert_alike(rt.load(folder)[0]["t"], host)


def test_a_delta_holds_just_the_changed_rows(gpu, tmp_path):
    gpu.call(_with_deltas, tmp_path)
