"""All Python code that touches torch. It is imported only when a Hook is made."""

import torch.distributed

from tensortap._record.flatten import flatten
from tensortap._record.root import is_distributed
from tensortap._record.taps import Taps, check_module, check_optimizer
from tensortap._record.values import as_tensor

__all__ = ["Taps", "as_tensor", "check_module", "check_optimizer", "flatten", "rank_and_world_size"]


def rank_and_world_size() -> tuple[int | None, int | None]:
    """None leaves it to the environment's variables."""
    if is_distributed():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return None, None
