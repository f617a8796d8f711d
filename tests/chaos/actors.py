"""The processes that the chaos test kills. Each runs for ever, and takes up where its predecessor ended."""

import functools
import logging
import os
import traceback

import numpy as np

import ringtable as rt
from tests.chaos import model
from tests.chaos.model import BLOCK, CHURN_WINDOW, FIXED, HASHED, HOT, HOT_NUMBERS, LANES

RANKS = 2
GROUP_LANE = LANES - 1
_LEDGER = np.dtype(
    [
        ("steps", "i8", LANES),  # acknowledged calls
        ("blows", "i8", LANES),  # rises before and after each kill of the lane's writer
        ("mended", "i8", LANES),  # `blows` as it was when the writer last made up for a call cut short
        ("churns", "i8"),
        ("reads", "i8"),
        ("saves", "i8"),
        ("whole_cuts", "i8"),
        ("half_calls", "i8"),
        ("rank_pids", "i8", RANKS),
    ]
)


class Stage:
    """One job, and a ledger in a plain file, which owes nothing to the code under test."""

    def __init__(self, job, folder):
        self.job, self.folder = job, folder
        self.copy_job, self.checkpoints = f"{job}-copy", folder / "checkpoints"
        folder.mkdir()
        np.zeros((), _LEDGER).tofile(folder / "ledger")

    @functools.cached_property
    def ledger(self):
        return np.asarray(np.memmap(self.folder / "ledger", _LEDGER, shape=()))

    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "ledger"}

    def attach(self, **options):
        return {name: rt.Table.attach(name, job=self.job, **options) for name in ("fixed", "hashed")}

    def failures(self):
        return [path.read_text() for path in self.folder.glob("failure-*")]


def act(role, stage, *args):
    """A restart would hide a rank's failed check, so failures go to a file."""
    if role in (write, churn, read):
        os.nice(5)  # these never rest, and would slow down every start
    try:
        role(stage, *args)
    except rt.PeerDied:
        raise
    except Exception:
        (stage.folder / f"failure-{os.getpid()}").write_text(traceback.format_exc())
        raise


def keep(stage, ready):
    rt.Table(FIXED, job=stage.job), rt.Table(HASHED, job=stage.job)
    ready.send(None)
    ready.recv()


def write(stage, lane, group=None):
    ledger = stage.ledger
    blows = int(ledger["blows"][lane])
    features = {"fixed": rt.FeatureConfig(FIXED), "hashed": rt.FeatureConfig(HASHED)}
    collection = rt.EmbeddingCollection(features, job=stage.job)
    rank, size = (group.rank, group.size) if group else (0, 1)

    def step(ids, **options):
        grads = {name: model.gradients(lane, len(ids[name]), table.config.dim) for name, table in tables.items()}
        collection.apply_gradients(ids, grads, **options)
        if rank == 0:
            ledger["steps"][lane] += 1

    tables, steps = collection.tables, int(ledger["steps"][lane])
    if group:
        group.barrier()
    if rank == 0:
        step(_left_undone(stage, tables, lane))
        ledger["mended"][lane] = blows
    while True:
        steps += 1
        keys = model.keys_of(model.numbers_of_step(steps))
        step({"fixed": HOT[rank::size], "hashed": keys[rank::size]}, group=group)


def _left_undone(stage, tables, lane):
    """The ids that the call after the last acknowledged one has yet to update."""
    steps = int(stage.ledger["steps"][lane])
    numbers, undone = model.numbers_of_step(steps), {}
    for name, ids, rows in ("fixed", HOT, HOT_NUMBERS), ("hashed", model.keys_of(numbers), numbers):
        ahead = tables[name].lookup(ids)[:, lane] - model.updates_after(steps, rows)
        assert np.isin(ahead, [0, 1]).all(), f"lane {lane} of {name} is off by {ahead} after {steps} steps"
        undone[name] = ids[ahead == 0]
    if 0 < sum(map(len, undone.values())) < len(HOT) + len(numbers):
        stage.ledger["half_calls"] += 1
    return undone


def launch(stage):
    logging.disable()  # each restart is a warning
    rt.launch(_be_rank, RANKS, args=(stage,), job=stage.job, max_restarts=10**6)


def _be_rank(group, stage):
    stage.ledger["rank_pids"][group.rank] = os.getpid()
    act(write, stage, GROUP_LANE, group)


def churn(stage):
    table = stage.attach()["hashed"]
    while True:
        step = int(stage.ledger["churns"])
        keys = model.churn_keys(step, step + 1)
        table.put(keys, model.churn_rows(keys))
        table.remove(model.churn_keys(step - CHURN_WINDOW, step - CHURN_WINDOW + 1))
        stage.ledger["churns"] += 1


def read(stage):
    tables, rng = stage.attach(readonly=True), np.random.default_rng(int(stage.ledger["reads"]))
    while True:
        check_live(stage, tables, rng)
        stage.ledger["reads"] += 1


def check_live(stage, tables, rng):
    before = stage.ledger.copy()
    end = (before["steps"].max() + 2) * BLOCK
    numbers = np.concatenate([*map(model.numbers_of_step, before["steps"]), rng.integers(0, end, 200)])
    churned = model.churn_keys(before["churns"] - 2 * CHURN_WINDOW, before["churns"] + CHURN_WINDOW)
    fixed, hashed, keys = tables["fixed"], tables["hashed"], model.keys_of(numbers)
    seen = [(fixed.lookup(HOT), HOT_NUMBERS), (fixed.slots(HOT)["accumulators"], HOT_NUMBERS)]
    seen += [(hashed.lookup(keys), numbers), (hashed.slots(keys)["accumulators"], numbers)]
    churn_rows = hashed.lookup(churned)
    after = stage.ledger.copy()
    for values, rows in seen:
        model.check_lanes(values, rows, before["steps"], after["steps"] + 1)
    model.check_churn(churned, churn_rows, before["churns"], after["churns"] + 1)


def save(stage):
    ledger, tables = stage.ledger, stage.attach()
    if ledger["saves"]:
        check_checkpoint(stage)
    while True:
        before = ledger.copy()
        extra = {"number": before["saves"] + 1, "steps": before["steps"]}
        rt.save(stage.checkpoints, tables, extra=extra, delta=bool(extra["number"] % 5))
        ledger["saves"] += 1
        # Only a kill leaves part of a call, so the lanes that had none must be cut exactly between two.
        whole = (before["mended"] == ledger["blows"]) & (before["mended"] % 2 == 0) & (before["steps"] > 0)
        ledger["whole_cuts"] += whole.sum()
        check_checkpoint(stage, whole)


def check_checkpoint(stage, whole=False):
    copies, extra = rt.load(stage.checkpoints, job=stage.copy_job)
    assert extra["number"] >= stage.ledger["saves"], "an acknowledged checkpoint is lost"
    steps = copies["fixed"].lookup(HOT)[0, :LANES].astype(int)
    slack = np.where(whole, 0, 1)
    model.check_still(copies, np.maximum(steps - slack, extra["steps"]), steps + slack)
