"""The futures of calls. `backend/order.h` says why their callbacks go through the backend."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from outrigger.torch._backend import Promise


class Future(torch.futures.Future[Any]):
    #: The backend sets it.
    _promise: "Promise"

    def then(self, callback: Callable[[Any], Any]) -> "Future":
        result = Future()
        self._promise.attach(lambda: callback(self), result)
        return result

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        self._promise.attach(lambda: callback(self), None)

    def wait(self) -> Any:
        self._promise.wait()
        return super().wait()
