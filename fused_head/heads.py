"""What users pass as `head`, read as a `Head`."""

from torch import Tensor, nn

from .engine import Head

HeadLike = Tensor | nn.Module | Head


def as_head(head: HeadLike) -> Head:
    if isinstance(head, Head):
        return head
    if isinstance(head, Tensor):
        return Head(head)
    if not isinstance(head, nn.Linear) or type(head).forward is not nn.Linear.forward:
        raise TypeError(
            f"head is a {type(head).__name__}, whose forward would be bypassed; pass a weight, an nn.Linear or a Head."
        )
    linear = Head(head.weight, bias=head.bias)
    if head._forward_hooks or head._forward_pre_hooks or "forward" in vars(head):
        raise ValueError(
            "head has forward hooks or a replaced forward, which would be bypassed. If they do not change the "
            "logits, pass Head(head.weight, bias=head.bias)."
        )
    return linear
