"""Short forward passes that show how a model treats its logits."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .head_module import evaluating
from .interception import HeadCall
from .logits import Transform, Unreproducible


def check_early(model: Any) -> None:
    """Refuse now what the first call would refuse, if the model can run already.

    With several ranks it never runs: the model may be sharded, or loaded on some ranks only.
    """
    if (dist.is_available() and dist.is_initialized()) or any(each.is_meta for each in model.parameters()):
        return
    try:
        find_transform(model, model.forward, 1, model.get_input_embeddings().weight.device)
    except Unreproducible:
        raise
    except Exception:
        # Such as FlashAttention on the CPU or in float32. A real fault shows again in the first call.
        return


def find_transform(model: Any, forward: Callable[..., Any], rows: int, device: torch.device) -> Transform:
    call = trial(model, forward, torch.arange(4, device=device).repeat(rows, 1))
    return Transform.fit(call.given, call.logits)


def trial(model: Any, forward: Callable[..., Any], ids: Tensor, **inputs: Any) -> HeadCall:
    """A forward pass that leaves no trace. Its result is the head's input."""
    try:
        with torch.no_grad(), evaluating(model):
            call = HeadCall(model, lambda hidden, _: hidden).run(forward, input_ids=ids, use_cache=False, **inputs)
    finally:
        # Autocast would reuse the weights that it has cast here, which have no gradient.
        torch.clear_autocast_cache()
    if call.result.shape[:-1] != ids.shape:
        raise Unreproducible(f"its head takes {tuple(call.result.shape)} for input_ids of {tuple(ids.shape)}")
    return call
