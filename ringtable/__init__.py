"""Shared embedding tables and allreduce for training recommenders on one Linux host."""

from ringtable.collectives import *  # noqa: F403
from ringtable.executor import *  # noqa: F403
from ringtable.launcher import *  # noqa: F403
from ringtable.shm import *  # noqa: F403
from ringtable.tables import *  # noqa: F403
