from collections.abc import Sequence

from torch.distributed import DistBackendError


class Error(DistBackendError):
    """A process group could not start, or has failed. `ranks` are the global ranks at fault."""

    __module__ = "outrigger.torch"

    def __init__(self, message: str, ranks: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)
