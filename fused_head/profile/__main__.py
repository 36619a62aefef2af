"""Time and memory of one training step of the head, forward and backward, on random data of your shape."""

import argparse
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch

from ..engine import Plan
from ..integrations.frameworks import find_hook
from ..losses.registry import find
from ..utils.checks import check_count, check_number
from .steps import Batch, Shape, Step, measure

logger = logging.getLogger("fused_head")
DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
LINE = "{:<13}{:>12}{:>12}{:>15}{:>15}"


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is no whole number above 0")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m fused_head.profile", description=__doc__)
    add = parser.add_argument
    add("model", nargs="?", help="a model's name or folder; only its config is read")
    add("--hidden-size", type=_count, metavar="H", help="with --vocab-size, in place of a model")
    add("--vocab-size", type=_count, metavar="V")
    add("--tokens", type=_count, metavar="N", help="default: 16384 on a GPU, 512 on the CPU")
    add("--sequences", type=_count, default=8, help="how many the tokens make (default: 8)")
    add("--loss-type", default="grpo", help="default: grpo")
    add("--dtype", choices=DTYPES, help="default: bfloat16 on a GPU, float32 on the CPU")
    add("--max-workspace", type=_count, metavar="MIB", help="a budget in MiB, where max_workspace takes bytes")
    add("--grad-samples", type=_count, metavar="K", help="estimate the gradients from K entries of each row")
    add("--timeline", type=Path, metavar="FILE", help="save a snapshot for pytorch.org/memory_viz; needs a GPU")
    return parser


def _read_config(model: str) -> tuple[tuple[int, int], float | None]:
    """The model's hidden and vocabulary sizes, and its soft cap."""
    auto_config = find_hook("transformers", "AutoConfig")
    try:
        config = auto_config.from_pretrained(model, trust_remote_code=False).get_text_config()
        for name in ("hidden_size", "vocab_size"):
            check_count(name, getattr(config, name, None))
        if (softcap := getattr(config, "final_logit_softcapping", None)) is not None:
            check_number("final_logit_softcapping", softcap, above=0)
    except Exception as error:  # Each model's config class fails in its own way on a bad value.
        cause = str(error).rstrip(".")
        raise ValueError(f"cannot use the config of {model}: {cause}. Pass --hidden-size and --vocab-size.") from error
    return (config.hidden_size, config.vocab_size), softcap


def _shape(options: argparse.Namespace) -> Shape:
    gpu, sizes, softcap = torch.cuda.is_available(), (options.hidden_size, options.vocab_size), None
    if any(sizes) if options.model else not all(sizes):
        raise ValueError("pass either a model, or both --hidden-size and --vocab-size")
    if options.timeline and not gpu:
        raise ValueError("--timeline records CUDA's allocator, and there is no GPU; leave it out")
    if options.model:
        sizes, softcap = _read_config(options.model)
    tokens = options.tokens or (16_384 if gpu else 512)
    sequences = min(options.sequences, tokens)
    dtype = DTYPES[options.dtype or ("bfloat16" if gpu else "float32")]
    return Shape(sequences, -(-tokens // sequences), *sizes, softcap, dtype, "cuda" if gpu else "cpu")


def _row(name: str, make: Callable[[], Step], device: str) -> str:
    try:
        seconds, peak, gradients = measure(make(), device, lambda stage: print(f"{name}: {stage}", file=sys.stderr))
    except torch.OutOfMemoryError:
        return f"{name:<13}does not fit this device"
    return LINE.format(
        name,
        *(f"{each:,.1f}" for each in (1e3 * seconds, *(size / 2**20 for size in (peak, gradients, peak - gradients)))),
    )


@contextmanager
def _plans(shape: Shape) -> Iterator[list[Plan]]:
    """The plans that the engine logs meanwhile. It does so before it allocates, so one that cannot fit is stopped."""
    plans, level = list[Plan](), logger.level

    def keep(record: logging.LogRecord) -> bool:
        plans.append(vars(record)["plan"])
        shape.require(plans[-1].workspace)
        return False

    logger.setLevel(logging.DEBUG)
    logger.addFilter(keep)
    try:
        yield plans
    finally:
        logger.removeFilter(keep)
        logger.setLevel(level)


def _profile(options: argparse.Namespace) -> None:
    find(options.loss_type)
    shape = _shape(options)
    batch = Batch(shape)
    budget = options.max_workspace and options.max_workspace * 2**20
    fused = partial(batch.fused, options.loss_type, max_workspace=budget, grad_samples=options.grad_samples)
    if options.timeline:
        torch.cuda.memory._record_memory_history()
        fused()()
        torch.cuda.memory._dump_snapshot(str(options.timeline))
        torch.cuda.memory._record_memory_history(None)
    with _plans(shape) as plans:
        rows = [_row("fused_head", fused, shape.device), _row("full logits", batch.full_logits, shape.device)]
    card = torch.cuda.get_device_name() if shape.device == "cuda" else "the CPU"
    print(
        f"{options.loss_type}, {shape.sequences} x {shape.length:,} tokens, H = {shape.width:,}, "
        f"V = {shape.vocabulary:,}, {shape.dtype}, on {card}"
    )
    for plan in plans[:1]:
        print(f"Schedule: {plan.schedule.name} ({plan.schedule.value}), because {plan.reason}.")
        print(f"Chunks of up to {plan.size:,}, in a workspace of at most {plan.workspace / 2**20:,.1f} MiB.")
    print(LINE.format("", "ms", "peak MiB", "gradients MiB", "workspace MiB"), *rows, sep="\n")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    try:
        _profile(parser.parse_args(arguments))
    except torch.OutOfMemoryError as error:
        parser.exit(1, f"This shape does not fit the device ({str(error).split('. ')[0]}); pass fewer --tokens.\n")
    except (ValueError, OSError, ImportError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
