"""PyTorch modules over shared tables. Importing this registers the "ringtable" backend of torch.distributed."""

from ringtable.torch import backend, rendezvous
from ringtable.torch.autograd import all_reduce

__all__ = ["all_reduce"]

backend.register()
rendezvous.install()
