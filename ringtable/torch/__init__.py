"""PyTorch modules over shared tables. Importing this registers the "ringtable" backend of torch.distributed."""

from ringtable.torch import backend, rendezvous
from ringtable.torch.autograd import all_reduce
from ringtable.torch.collection import EmbeddingCollection
from ringtable.torch.modules import Embedding, EmbeddingBag
from ringtable.torch.stepping import attach

__all__ = ["Embedding", "EmbeddingBag", "EmbeddingCollection", "all_reduce", "attach"]

backend.register()
rendezvous.install()
