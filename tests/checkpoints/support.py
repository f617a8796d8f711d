import json

import numpy as np

import ringtable as rt
from ringtable.tables.checkpoints.manifest import checksum_of

ADAM = rt.optim.Adam(lr=0.1, bias_correction=True)  # whose steps depend on both slots and on the version
ROWS = 300
IDS = np.arange(ROWS)


def make(name="items", rows=ROWS, dim=4, job=None, **settings):
    return rt.Table(rt.TableConfig(rows, dim, name=name, **{"optimizer": ADAM, **settings}), job=job)


def train(table, seed, steps=3, size=100):
    rng = np.random.default_rng(seed)
    for _ in range(steps):
        table.update(rng.choice(IDS, size), rng.standard_normal((size, table.config.dim), np.float32))
    return table


def state(table):
    """All that a user can see of a table, in a form that == compares bit for bit."""
    ids = table.keys() if table.config.rows is None else np.arange(len(table))
    slots = {name: values.tobytes() for name, values in table.slots(ids).items()}
    return table.config, table.version, len(table), ids.tolist(), table.lookup(ids).tobytes(), slots


def states(tables):
    return {table.name: state(table) for table in (tables.values() if isinstance(tables, dict) else tables)}


def folders(directory):
    return sorted(path.name for path in directory.iterdir())


def newest(directory):
    return directory / folders(directory)[-1]


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


def rewrite_manifest(folder, change):
    """As another writer of the format might have made it: with a checksum that fits."""
    plain = manifest(folder)
    change(plain)
    (folder / "manifest.json").write_text(json.dumps({**plain, "checksum": checksum_of(plain)}))
