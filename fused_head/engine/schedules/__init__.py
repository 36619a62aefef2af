"""The code of each `Schedule`."""

from ..choice import Schedule
from .base import Prepared, refuse_second_derivative
from .early_hidden_grad import EarlyHiddenGrad
from .one_chunk import OneChunk
from .predicted import Predicted
from .recompute import recompute
from .sparse import Sparse

__all__ = ["FORWARD_PASSES", "recompute", "refuse_second_derivative"]

# The schedules that prepare their gradients in the forward pass.
FORWARD_PASSES: dict[Schedule, type[Prepared]] = {
    Schedule.SAMPLED: Sparse,
    Schedule.SPARSE_TOP_K: Sparse,
    Schedule.ONE_CHUNK: OneChunk,
    Schedule.EARLY_HIDDEN_GRAD: EarlyHiddenGrad,
    Schedule.PREDICTED: Predicted,
}
