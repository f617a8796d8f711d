"""Forming a group through a torch.distributed store, wherever its ranks turn out to be."""

import json
import secrets
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ringtable._native import BreakageCause, Collective
from ringtable.collectives.group import Group
from ringtable.collectives.hosts.group import HostsGroup
from ringtable.collectives.joining import START_UP_SECONDS, join_group
from ringtable.shm import names
from ringtable.shm.current import is_private
from ringtable.shm.errors import explain
from ringtable.shm.waiting import poll

_LONGEST_WAIT = timedelta(days=365).total_seconds()


def launchers_store(rank: int, size: int, timeout: float) -> dist.Store:
    """The store at MASTER_ADDR and MASTER_PORT."""
    patience = timedelta(seconds=min(max(timeout, START_UP_SECONDS), _LONGEST_WAIT))
    store, _, _ = next(dist.rendezvous("env://", rank, size, timeout=patience))
    return dist.PrefixStore("ringtable", store)


def meet(store: dist.Store, rank: int, size: int, job: str, timeout: float) -> Group:
    """Join the ranks that use this store. Those with the same /dev/shm and the same job are one host.

    Processes that each have only a private job get a new one to share.
    """
    patience = max(timeout, START_UP_SECONDS)
    own = {"memory": _shared_memory_identity(), "job": job, "private": is_private(job), "nonce": secrets.token_hex(8)}
    token, everyone = _introduce(store, rank, size, own, patience)
    jobs = {entry["job"] for entry in everyone}
    places = [
        (entry["memory"], f"torch-{token}" if entry["private"] and len(jobs) > 1 else entry["job"])
        for entry in everyone
    ]
    hosts = [[other for other in range(size) if places[other] == place] for place in dict.fromkeys(places)]
    neighbours = next(host for host in hosts if rank in host)
    group = join_group(places[rank][1], f"met-{token}", neighbours.index(rank), len(neighbours), patience)
    if len(hosts) > 1:
        group = HostsGroup(group, dist.PrefixStore(token, store), hosts, rank, patience)
    group._communicator.timeout = timeout
    return group


def _shared_memory_identity() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot} {names.DIRECTORY.stat().st_dev} {names.job_prefix('')}"


def _introduce(store: dist.Store, rank: int, size: int, own: Any, timeout: float) -> tuple[str, list[Any]]:
    """A token for this meeting, and what every rank says of itself.

    A store outlives restarts. So rank 0 calls a new round, and the others believe only a roster that has their nonce.
    """
    token = ""
    if rank == 0:
        store.set("round", own["nonce"])
    for _ in poll(timeout):
        if store.check(["round"]) and (latest := store.get("round").decode()) != token:
            token = latest
            store.set(f"{token}/{rank}", json.dumps(own))
        keys = [f"{token}/{other}" for other in range(size)]
        if rank == 0 and store.check(keys):
            store.set(f"{token}/roster", json.dumps([json.loads(store.get(key)) for key in keys]))
        if store.check([f"{token}/roster"]) and own in (everyone := json.loads(store.get(f"{token}/roster"))):
            return token, everyone
    late = [other for other in range(size) if other != rank and not store.check([f"{token}/{other}"])] or [0]
    facts = {"cause": BreakageCause.late.value, "collective": Collective.init.value, "call": 0}
    raise explain("group_broken", {**facts, "timeout": timeout, "ranks": late})
