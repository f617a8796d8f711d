"""The parameter server and its client."""

from ringtable.tables.service.client import ParameterClient
from ringtable.tables.service.server import ParameterServer

__all__ = ["ParameterClient", "ParameterServer"]
