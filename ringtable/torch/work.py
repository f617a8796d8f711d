"""What a collective of the backend returns."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ringtable.shm.requests import Request

Tensors = list[torch.Tensor]


class Work(dist.Work):
    """One call, which `run` carries out. `request` tracks it when that happens on another thread."""

    def __init__(self, action: Callable[[], Tensors]) -> None:
        super().__init__()
        self.request: Request[Any] | None = None
        self._action: Callable[[], Tensors] | None = action
        self._error: Exception | None = None
        self._tensors: Tensors = []
        self._outcome: torch.futures.Future[Any] = torch.futures.Future()

    def run(self) -> None:
        assert self._action is not None
        try:
            self._tensors = self._action()
        except Exception as error:
            self._error = error
        self._action = None
        self._outcome.set_result(self._error or self._tensors)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self.request is not None and not self.is_completed():
            self.request.wait(timeout.total_seconds() if timeout else None)  # torch's zero means no limit
        if self._error is not None:
            raise self._error
        return True

    def get_future(self) -> torch.futures.Future[Any]:
        # C++ takes the error of Future.set_exception for a value, and crashes. It does see that a callback has raised.
        return self._outcome.then(_tensors_or_raise)

    def result(self) -> Tensors:
        self.wait()
        return self._tensors

    def is_completed(self) -> bool:
        return self._action is None

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> Exception | None:
        return self._error


def _tensors_or_raise(outcome: torch.futures.Future[Any]) -> Any:
    if isinstance(value := outcome.value(), Exception):
        raise value
    return value
