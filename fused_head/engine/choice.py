"""The orders in which a call's matmuls can run, and the choice among them."""

from enum import Enum
from typing import NamedTuple


class Schedule(Enum):
    FORWARD_ONLY = "the logits' matmul alone"
    SUPPORT = "products with only the weight's rows in support_ids"
    SAMPLED = "keep a random few entries of each row, and estimate dX and dW by sparse products"
    SPARSE_TOP_K = "keep each row's top k entries, and form dX and dW by sparse products"
    ONE_CHUNK = "keep the only chunk, and form dX and dW from it in the backward pass"
    EARLY_HIDDEN_GRAD = "form dX in the forward pass, and scale its rows in the backward pass"
    PREDICTED = "form dX and dW chunk by chunk in the forward pass, from a predicted gradient"
    RECOMPUTE_BY_VOCAB = "compute the logits again in the backward pass, in chunks of the vocabulary"
    RECOMPUTE_BY_TOKENS = "compute the logits again in the backward pass, in chunks of tokens"


class Facts(NamedTuple):
    """What the choice depends on."""

    support: bool = False  # the softmax is over `support_ids`
    gradient: bool = True  # an input requires a gradient, and some token is expected to have one
    sampled: bool = False  # `grad_samples` is set
    few_kept: bool = False  # only the few entries that `top_k` keeps are expected to have a gradient
    frozen_head: bool = False
    other_grads: bool = False  # an output besides the log-probs is expected to have a gradient
    predictable: bool = False  # the caller can predict the gradient of the outputs
    one_chunk: bool = False  # the tokens with a gradient fit in one chunk
    room_for_sums: bool = True  # `max_workspace` holds a chunk beside the gradients' float32 sums
    sequences_fit: bool = True  # a chunk can hold each sequence that the prediction needs whole
    vocab_chunks: bool = True  # a recomputation can go by chunks of the vocabulary


def choose_schedule(facts: Facts) -> tuple[Schedule, str]:
    """The schedule with the fewest matmuls that the call allows, and the reason."""
    if facts.support:
        return Schedule.SUPPORT, "support_ids is given"
    if not facts.gradient:
        return Schedule.FORWARD_ONLY, "nothing needs a gradient"
    if facts.sampled:
        return Schedule.SAMPLED, "grad_samples is set"
    if facts.few_kept:
        return Schedule.SPARSE_TOP_K, "only the top k entries have a gradient"
    if facts.one_chunk:
        early = facts.predictable and not facts.other_grads
        return Schedule.EARLY_HIDDEN_GRAD if early else Schedule.ONE_CHUNK, "the tokens fit in one chunk"
    recompute = Schedule.RECOMPUTE_BY_VOCAB if facts.vocab_chunks else Schedule.RECOMPUTE_BY_TOKENS
    if not facts.room_for_sums:
        return recompute, "max_workspace has no room for the gradients' float32 sums"
    if facts.frozen_head and not facts.other_grads:
        return Schedule.EARLY_HIDDEN_GRAD, "the head is frozen"
    if not facts.predictable:
        return recompute, "the loss's gradient is not known until the backward pass"
    if not facts.sequences_fit:
        return recompute, "the loss needs whole sequences, and one is longer than a chunk"
    return Schedule.PREDICTED, "the loss gives each chunk's gradient from that chunk alone"
