"""The format is promised for ever. `v1/` was written once, by `python -m tests.checkpoints.test_format`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import xxhash
from safetensors.numpy import load_file

import ringtable as rt
from tests.checkpoints.support import folders, manifest, newest

FIXTURE = Path(__file__).parent / "v1"
CONFIGS = [
    rt.TableConfig(6, 2, name="fixed", optimizer=rt.optim.Adam(lr=0.1, bias_correction=True), seed=1),
    rt.TableConfig(3, 3, name="half", optimizer=rt.optim.RowwiseAdagrad(), dtype="bfloat16"),
    rt.TableConfig(None, 2, name="hashed/ключи", optimizer=rt.optim.FTRL(lr=0.1, clipvalue=(None, 2))),
    rt.TableConfig(None, 1, name="lfu", optimizer=rt.optim.SGD(), max_rows=3, evict="lfu", min_count=2),
    rt.TableConfig(None, 1, name="lru", optimizer=rt.optim.Adagrad(), max_rows=3, evict="lru", dtype="float16"),
]
BIG = 2**64 - 1
EXTRA = {"step": np.int64(7), "bias": np.float32([0.5, -1]), "words": np.array(["a", "слово"])}


def update(table, *batches):
    for keys in batches:
        table.update(keys, np.linspace(-1, 3, len(keys) * table.config.dim).reshape(len(keys), -1))


def write(directory):
    """Every kind of table and of file, as a checkpoint and a delta on it. Returns the tables."""
    fixed, half, hashed, lfu, lru = tables = [rt.Table(config) for config in CONFIGS]
    server = rt.downpour.Server(name="clicks")
    sparse = server.add_sparse_table(0, lr=0.1, embedx_dim=2)
    dense = server.add_dense_table(1, params={"w": np.eye(2), "b": np.ones(1)})
    tables += [sparse, dense]
    update(fixed, [0, 5], [5])
    update(half, [1])
    update(hashed, [0, 7, BIG])
    update(lfu, [1, 2, 3], [1, 2, 3], [1, 4], [1, 2])
    update(lru, [1], [2], [3], [1])
    sparse.push([5, BIG, 5], [[1, 4, 3, 0.5, 1, 2]] * 3)
    dense.push({"w": np.ones((2, 2)), "b": -np.ones(1)})
    rt.save(directory, tables)
    update(fixed, [2])
    hashed.remove([7])
    update(hashed, [8, BIG])
    update(lfu, [4, 5])
    update(lru, [4])
    sparse.push([6], [[2, 1, 0, 0.25, 0, 0]])
    rt.save(directory, tables, extra=EXTRA, delta=True)
    return {table.name: table for table in tables}


def seen(tables):
    """What users can observe, as a flat list of arrays. It includes the first value of an absent key."""
    arrays = [*tables["clicks/0"].rows().values(), tables["clicks/0"].keys(), *tables["clicks/1"].pull().values()]
    for table in (tables[config.name] for config in CONFIGS):
        ids = table.keys() if table.config.rows else [*table.keys().tolist(), 99]
        arrays += [table.keys(), table.lookup(ids), *table.slots(ids).values()]
    return [*arrays, [table.version for table in tables.values()]]


def read_plainly(folder, name, field="rows"):
    """A reader written from the manual alone: {key: {tensor name: value}}."""
    plain = json.loads((folder / "manifest.json").read_bytes())
    rest = json.dumps({k: v for k, v in plain.items() if k != "checksum"}, sort_keys=True, separators=(",", ":"))
    assert plain["checksum"] == xxhash.xxh3_128_hexdigest(rest.encode())
    rows = next(table for table in plain["tables"] if table["name"] == name)[field]
    found = read_plainly(folder.parent / plain["parent"]["folder"], name, field) if rows["delta"] else {}
    for part in rows["removed"] + rows["parts"]:
        assert xxhash.xxh3_128_hexdigest((folder / part["name"]).read_bytes()) == part["xxh3_128"]
        tensors = load_file(folder / part["name"])
        keys = (
            tensors.pop("keys").tolist() if part["first_key"] is None else part["first_key"] + np.arange(part["rows"])
        )
        for i, key in enumerate(keys):
            found[key] = {tensor: values[i] for tensor, values in tensors.items()}
    return {key: row for key, row in found.items() if row}


def test_version_1_loads_and_trains_on_like_the_tables_that_were_saved(new_job, tmp_path):
    expected, (loaded, extra) = write(tmp_path), rt.load(FIXTURE, job=new_job())
    assert [table.config for table in loaded.values()] == [table.config for table in expected.values()]
    np.testing.assert_equal(extra, EXTRA)
    for _ in range(2):
        for ours, theirs in zip(seen(loaded), seen(expected), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-5)
        for tables in (loaded, expected):
            update(tables["lfu"], [5]), update(tables["lru"], [9]), update(tables["fixed"], [5])
            tables["clicks/1"].push({"w": np.eye(2), "b": np.ones(1)})


@pytest.mark.parametrize("written", ["then", "now"])
def test_the_safetensors_library_and_the_manual_are_enough_to_read_it(written, new_job, tmp_path):
    write(tmp_path)
    folder = newest(FIXTURE if written == "then" else tmp_path)
    tables = rt.load(folder, job=new_job())[0]
    for config in CONFIGS:
        table, rows = tables[config.name], read_plainly(folder, config.name)
        assert sorted(rows) == table.keys().tolist()
        for tensor, values in {"weights": table.lookup(table.keys()), **table.slots(table.keys())}.items():
            assert np.array_equal([rows[key][tensor] for key in sorted(rows)], values)
    assert {key: (row["writes"], row["last_writes"]) for key, row in read_plainly(folder, "lfu").items()} == {
        1: (3, 4),
        2: (2, 4),
        4: (1, 5),
    }
    assert {key: row["last_writes"] for key, row in read_plainly(folder, "lru").items()} == {1: 4, 3: 3, 4: 5}
    assert {key: row["counts"] for key, row in read_plainly(folder, "lfu", "waiting").items()} == {5: 1}
    row = read_plainly(folder, "clicks/0")[5]
    assert (row["show"], row["click"], row["slot"], row["has_x"], row["x"].shape) == (8, 6, 1, 1, (2,))
    assert read_plainly(folder, "clicks/1")[0]["values"].round().tolist() == [1, 1, 0, 0, 1]
    assert load_file(folder / manifest(folder)["extra"]["name"])["bias"].tolist() == [0.5, -1]


def test_training_goes_on_in_a_directory_of_version_1(new_job, tmp_path):
    directory = shutil.copytree(FIXTURE, tmp_path / "run")
    tables = rt.load(directory)[0]
    update(tables["fixed"], [1])
    rt.save(directory, tables, delta=True)
    assert manifest(newest(directory))["parent"]["folder"] == folders(FIXTURE)[-1]
    np.testing.assert_equal(seen(rt.load(directory, job=new_job())[0]), seen(tables))


if __name__ == "__main__":
    FIXTURE.mkdir()  # never twice
    write(FIXTURE)
