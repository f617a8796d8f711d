import shutil
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ringtable as rt
from tests import support
from tests.checkpoints.support import IDS, folders, make, manifest, newest, state, states, train

TABLES = [
    {"optimizer": rt.optim.SGD()},
    {"optimizer": rt.optim.Adagrad(lr_decay=0.1, clipvalue=(None, 1)), "dtype": "float16", "dim": 3},
    {"optimizer": rt.optim.RowwiseAdagrad(), "dtype": "bfloat16", "dim": 1},
    {"optimizer": rt.optim.Adam(lazy_adam=False), "initializer": rt.initializers.Uniform(), "seed": 2**64 - 1},
    {"rows": None},
    {"rows": None, "optimizer": rt.optim.FTRL(), "dtype": "bfloat16", "dim": 5, "max_rows": len(IDS)},
    {"rows": None, "optimizer": rt.optim.AdagradMomentum(momentum=0.9), "min_count": 3},
    {"rows": None, "max_rows": 150, "evict": "lru"},
    {"rows": None, "max_rows": 150, "evict": "lfu", "min_count": 2},
]


@pytest.mark.parametrize("delta", [False, True])
@pytest.mark.parametrize("options", TABLES)
def test_a_loaded_table_is_the_same_and_trains_on_the_same(options, delta, new_job, tmp_path):
    table = train(make(**options), 0)
    rt.save(tmp_path, [table])
    rt.save(tmp_path, [train(table, 1)], delta=delta)
    other = train(make(job=new_job(), **options), 2)
    rt.load(tmp_path, job=other.job)
    fresh = rt.load(tmp_path, job=new_job())[0]["items"]
    assert state(fresh) == state(other) == state(table)
    # Only training on shows the counts of waiting keys and the scores for eviction.
    assert state(train(fresh, 3)) == state(train(other, 3)) == state(train(table, 3))


def test_a_load_takes_a_table_back_for_every_handle(job, tmp_path):
    table = make(rows=None, optimizer=None)
    keys = [0, 2**63, 2**64 - 1]
    table.put(keys, np.ones((3, 4)))
    reader, saved = rt.Table.attach("items", readonly=True), state(table)
    rt.save(tmp_path, [table, make("empty", rows=None)])
    table.remove(keys[:1])
    table.put([5, 2**63], np.zeros((2, 4)))
    tables, extra = rt.load(tmp_path)
    assert (list(tables), extra, len(tables["empty"])) == (["items", "empty"], {}, 0)
    assert state(reader) == state(tables["items"]) == saved


def test_extra_arrays_come_back_as_they_were(job, tmp_path):
    extra = {
        "step": 7,
        "rate": 0.1,
        "odd": np.arange(3, dtype=np.int8),
        "strided": np.arange(600_000.0).reshape(2, 3, -1).T[::2],
        "long rows": np.arange(600_000, dtype=np.uint32).reshape(2, -1),
        "flags": np.array([True, False]),
        "bfloat16": np.ones((2, 2), ml_dtypes.bfloat16),
        "empty": np.zeros((0, 3), np.float16),
        "../словарь": np.array([["a", "слово"], ["b", ""]]).T,
        "text": '{"a": 1}',
        "days": np.array(["2024-02-29"], "M8[D]"),
        "complex": np.array([1 + 2j]),
    }
    rt.save(tmp_path, [], extra={**extra, "big-endian": np.arange(3, dtype=">i4")})
    tables, loaded = rt.load(tmp_path)
    assert tables == {} and loaded.pop("big-endian").tolist() == [0, 1, 2] and list(loaded) == list(extra)
    for name, value in extra.items():
        np.testing.assert_array_equal(loaded[name], np.asarray(value), strict=True)
        assert loaded[name].flags.writeable and loaded[name].flags.aligned


def test_any_table_name_stays_inside_the_directory(new_job, tmp_path):
    tables = [train(make(name), 0) for name in ("../up", "/etc/x", ".", "товары\0\n", "\udc80", "x" * 1024)]
    directory = tmp_path / "a b" / "ü\udc80"
    rt.save(str(directory), tables)
    assert {path.parent for path in tmp_path.rglob("*") if path.is_file()} == {newest(directory)}
    assert states(rt.load(directory, job=new_job())[0]) == states(tables)


def test_pending_updates_are_in_the_checkpoint(new_job, tmp_path):
    table = make(dim=256, optimizer=rt.optim.SGD())
    for _ in range(100):
        table.update_async(IDS, np.ones((len(IDS), 256), np.float32))
    rt.save(tmp_path, [table])
    assert rt.load(tmp_path, job=new_job())[0]["items"].version == 100


def test_a_delta_holds_only_what_changed_also_after_a_load(new_job, tmp_path):
    def written():
        sets = [entry["rows"] for entry in manifest(newest(tmp_path))["tables"]]
        return [tuple(sum(part["rows"] for part in rows[field]) for field in ("parts", "removed")) for rows in sets]

    tables = {"fixed": make("fixed"), "hashed": make("hashed", rows=None)}
    tables["hashed"].put(IDS, np.ones((len(IDS), 4)))
    rt.save(tmp_path, tables, delta=True)
    assert written() == [(300, 0), (300, 0)]
    for first in (10, 20):
        tables["fixed"].update([1, 2, 2], np.ones((3, 4)))
        tables["hashed"].put([3, 1000 + first], np.zeros((2, 4)))
        tables["hashed"].remove([first, first + 1, first + 2, 9999])
        rt.save(tmp_path / ".." / f"{tmp_path.name}-other", tables)
        rt.save(tmp_path, tables, delta=True)
        assert written() == [(2, 0), (2, 3)]
        expected, tables = states(tables), rt.load(tmp_path, job=new_job())[0]
        assert states(tables) == expected
    rt.save(tmp_path, tables, delta=True)
    assert written() == [(0, 0), (0, 0)]


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(st.sampled_from(["train", "remove", "remake", "load", "load old", "leave out"]), st.booleans()),
        max_size=8,
    )
)
def test_any_history_of_saves_loads_as_the_tables_were(new_job, actions):
    options = {"rows": None, "max_rows": 200, "evict": "lfu", "min_count": 2}
    job, copy = new_job(), new_job()
    tables = [make("fixed", job=job), make("hashed", job=job, **options)]
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        directory = Path(name)
        rt.save(directory, tables)
        for seed, (action, full) in enumerate(actions):
            if action == "remove":
                tables[1].remove(IDS[seed::3])
            elif action == "remake":
                tables[1].drop()
                tables[1] = make("hashed", job=job, **options)
            elif action == "leave out":
                rt.save(directory, tables[:1], delta=True)
            elif action.startswith("load"):
                rt.load(directory / folders(directory)[0 if action == "load old" else -1], job=job)
            rt.save(directory, [train(table, seed, steps=2) for table in tables], delta=not (full and seed % 2))
            assert states(rt.load(directory, job=copy)[0]) == states(tables)


def test_keep_spares_what_deltas_need_and_what_is_not_ours(job, tmp_path):
    def numbers_after(**options):
        rt.save(tmp_path, [train(table, 0)], **options)
        return [int(name[-6:]) for name in folders(tmp_path) if name.startswith("ringtable-0")]

    table = make()
    (tmp_path / "checkpoint-500").mkdir()
    (tmp_path / "notes.unfinished").mkdir()
    assert [numbers_after() for _ in range(3)] == [[1], [1, 2], [2, 3]]
    assert [numbers_after(delta=True) for _ in range(3)] == [[3, 4], [3, 4, 5], [3, 4, 5, 6]]
    assert [numbers_after() for _ in range(2)] == [[3, 4, 5, 6, 7], [7, 8]]
    assert (numbers_after(keep=None), numbers_after(keep=1)) == ([7, 8, 9], [10])
    assert folders(tmp_path) == ["checkpoint-500", "notes.unfinished", "ringtable-000010"]


def test_one_checkpoint_loads_by_its_path_from_a_copy_and_with_other_line_ends(new_job, tmp_path):
    table = train(make(), 0)
    first = state(table)
    rt.save(tmp_path / "all", [table])
    rt.save(tmp_path / "all", [train(table, 1)])
    copy = shutil.copytree(tmp_path / "all" / "ringtable-000001", tmp_path / "best model")
    text = (copy / "manifest.json").read_bytes()
    (copy / "manifest.json").write_bytes(b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"))
    for path in (copy, tmp_path / "all" / "ringtable-000001"):
        assert state(rt.load(path, job=new_job())[0]["items"]) == first


def test_a_save_works_while_the_interpreter_exits(job, tmp_path):
    code = """
        import atexit, sys, ringtable as rt
        atexit.register(rt.save, sys.argv[1], [rt.Table(rt.TableConfig(5, 2, name="late"))])
    """
    assert support.run_python(code, tmp_path).stderr == ""
    assert len(rt.load(tmp_path)[0]["late"]) == 5
