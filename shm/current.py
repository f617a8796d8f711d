"""Which job a call uses when it names none."""

import os
import secrets
from pathlib import Path

from ringtable.shm.names import check_name

_chosen: str | None = None
_private: str | None = None


def set_current_job(name: str | None) -> None:
    global _chosen
    _chosen = None if name is None else check_name(name, "job")


def current_job_name() -> str:
    global _private
    if name := _chosen or os.environ.get("RINGTABLE_JOB") or _job_of_other_launcher():
        return name
    _private = _private or f"private-{secrets.token_hex(8)}"
    return _private


def is_private(name: str) -> bool:
    """Whether this is the job that the process made up for want of another."""
    return name == _private


def _job_of_other_launcher() -> str | None:
    env = os.environ
    if "TORCHELASTIC_RUN_ID" in env:
        # The store's address is unique among running jobs; GROUP_RANK keeps apart two launchers on one host.
        parts = ("TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT", "GROUP_RANK")
        return "torchrun-" + "-".join(env.get(part, "") for part in parts)
    if "PMIX_NAMESPACE" in env:
        return f"mpirun-{env['PMIX_NAMESPACE']}"
    if "PMI_RANK" in env:
        return f"mpirun-{_hydra_proxy()}"
    return None


def _hydra_proxy() -> str:
    """MPICH and Intel MPI export no job id, so name the process that started the ranks: the first that is not one."""
    pid = os.getppid()
    while True:
        process = Path(f"/proc/{pid}")
        fields = (process / "stat").read_bytes().rpartition(b")")[2].split()
        parent, started = int(fields[1]), int(fields[19])
        if parent == 0 or b"\0PMI_RANK=" not in b"\0" + (process / "environ").read_bytes():
            return f"{pid}-{started}"
        pid = parent
