import pickle

import numpy as np
import pytest

import ringtable as rt
from tests.gpu.workers import cupy, kept
from tests.support import DEADLINE, eventually


def _make(name, value):
    array = kept[name] = rt.shared_array(name, (4, 3), "int32", device="cuda:0")
    before = array.get()
    array[...] = value
    cupy.cuda.get_current_stream().synchronize()
    return before


def _read(name):
    array = kept[name] = rt.shared_array(name, (4, 3), "int32", device="cuda:0")
    assert isinstance(array, cupy.ndarray)
    return array.get()


def _let_go():
    kept.clear()


def test_small_arrays_start_at_zero_and_keep_their_own_contents_in_every_process(gpu):
    owner, other, _ = gpu.workers
    assert not owner.call(_make, "a", 1).any()
    assert not owner.call(_make, "b", 2).any()
    assert (other.call(_make, "a", 3) == 1).all()
    owner.call(_let_go)  # the name keeps the memory
    for worker in (owner, other):
        assert [np.unique(worker.call(_read, name)).tolist() for name in "ab"] == [[3], [2]]


def _pickles():
    array = rt.shared_array("a", (4, 3), "int32", device="cuda:0")
    return pickle.dumps(array[1::2, 2]), pickle.dumps(array.copy())


def _fill_pickled(handles):
    for value, handle in enumerate(handles, 7):
        pickle.loads(handle)[...] = value
    cupy.cuda.get_current_stream().synchronize()


def test_a_view_pickles_as_a_handle_and_a_copy_by_value(gpu):
    owner, other, _ = gpu.workers
    other.call(_fill_pickled, owner.call(_pickles))
    assert owner.call(_read, "a").tolist() == [[0, 0, 0], [0, 0, 7], [0, 0, 0], [0, 0, 7]]


def _ask_wrongly():
    rt.shared_array("a", 4, device="cuda:0")
    for shape, device in ((5, "cuda:0"), (4, "cpu")):
        with pytest.raises(ValueError, match=r"exists in job .* as float32\[4\] on the GPU"):
            rt.shared_array("a", shape, device=device)
    with pytest.raises(ValueError, match="no cuda:99"):
        rt.shared_array("b", 4, device="cuda:99")
    with pytest.raises(rt.OutOfSharedMemory, match="4 TiB are needed"):
        rt.shared_array("b", 1 << 40, device="cuda:0")
    assert rt.shared_array("b", 0, device="cuda:0").shape == (0,)


def test_a_wrong_request_for_an_array_names_the_cause(gpu):
    gpu.call(_ask_wrongly)


def _expect_loss():
    with pytest.raises(rt.PeerDied, match="process that made its GPU memory has ended"):
        _read("a")


def test_an_array_whose_owner_was_killed_raises_instead_of_hanging(gpu):
    owner, (attached, newcomer, _) = gpu.start(), gpu.workers
    owner.call(_make, "a", 1)
    attached.call(_read, "a")
    owner.kill()
    attached.call(_expect_loss)
    newcomer.call(_expect_loss)


def test_an_exiting_owner_waits_for_its_importers_to_close(gpu):
    owner, other = gpu.start(), gpu.workers[0]
    owner.call(_make, "a", 1)
    other.call(_read, "a")
    owner.leave()
    owner.process.join(0.3)
    assert (other.call(_read, "a") == 1).all()
    other.call(_let_go)
    owner.process.join(DEADLINE)
    assert owner.process.exitcode == 0


def free_memory():
    return cupy.cuda.runtime.memGetInfo()[0]


def _close_job(keep):
    if not keep:
        kept.clear()
    rt.Job().close()
    return free_memory()


def test_memory_is_freed_only_after_its_last_importer_has_closed_or_died(gpu):
    owner, other = gpu.workers[0], gpu.start()
    owner.call(_make, "a", 1)
    other.call(_read, "a")
    other.call(_close_job, True)
    while_open = owner.call(_close_job, False)
    other.kill()
    eventually(lambda: owner.call(_close_job, False) >= while_open + (2 << 20))
