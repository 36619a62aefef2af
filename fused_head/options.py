"""The options that several entry points take, with their types."""

from collections.abc import Mapping
from typing import Any, Literal, TypedDict

from .engine import EngineOptions

Divergence = Literal["forward_kl", "reverse_kl", "jsd", "total_variation", "lk_alpha", "lk_lambda"]


class EngineKeywords(TypedDict, total=False):
    """`EngineOptions` as keywords."""

    top_k: int | None
    top_p: float | None
    chunk_size: int | None
    max_workspace: int | None
    backend: Literal["auto", "triton", "torch"]
    grad_samples: int | None


class LossKeywords(EngineKeywords, total=False):
    """Those of both losses."""

    temperature: float
    jsd_beta: float
    lk_eta: float
    tail: Literal["bucket", "renormalize", "drop"]
    vocab_size: int | None
    normalizer: Literal["token_mean", "sequence_mean", "constant_length", "sequence_sum", "sum"]
    max_completion_length: int | None


def checked_engine_options(engine_options: Mapping[str, Any] | None) -> dict[str, Any]:
    """An adapter's `engine_options` as a new dict of keywords for the engine, with every name and value checked."""
    if engine_options is None:
        return {}
    if not isinstance(engine_options, Mapping):
        raise TypeError(f'engine_options is {engine_options!r}; pass a dict, such as {{"backend": "torch"}}.')
    if "temperature" in engine_options:
        raise ValueError('engine_options has "temperature", which belongs to the framework; set it there.')
    _check_names("engine_options", engine_options, ValueError)
    try:
        EngineOptions(**engine_options)
    except (TypeError, ValueError) as error:
        raise type(error)(f"engine_options: {error}") from None
    return dict(engine_options)


def engine_options_of(function: str, keywords: Mapping[str, Any]) -> EngineOptions:
    """From the further keywords that `function` was called with."""
    _check_names(function, keywords, TypeError)
    return EngineOptions(**keywords)


def _check_names(owner: str, options: Mapping[str, Any], error: type[Exception]) -> None:
    known = EngineKeywords.__annotations__
    if unknown := [repr(name) for name in options if name not in known]:
        raise error(f"{owner} has no option {' or '.join(unknown)}; the engine's are {', '.join(known)}.")
