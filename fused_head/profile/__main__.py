"""Time and memory of one training step of the head, forward and backward, on random data of your shape."""

import argparse
import ast
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..engine import Plan
from ..engine.memory import gradient_bytes
from ..integrations.frameworks import find_hook
from ..losses.distillation import DIVERGENCES
from ..utils.checks import check_count, check_number
from .plans import estimated_plan, plan_of
from .steps import HeadShape, RandomBatch, Shape, Step, measure

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
LINE = "{:<13}{:>12}{:>12}{:>15}{:>15}"


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is no whole number above 0")
    return int(text)


def _option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    try:
        return name, float(value) if value == "inf" else ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m fused_head.profile", description=__doc__)
    add = parser.add_argument
    add("model", nargs="?", help="a model's name or folder; only its config is read")
    add("--hidden-size", type=_count, metavar="H", help="with --vocab-size, in place of a model")
    add("--vocab-size", type=_count, metavar="V")
    add("--tokens", type=_count, metavar="N", help="default: 16384 on a GPU, 512 on the CPU")
    add("--sequences", type=_count, default=8, help="how many the tokens make (default: 8)")
    add("--loss-type", help="default: grpo, or forward_kl with a teacher")
    add(
        "--option", type=_option, action="append", default=[], metavar="NAME=VALUE", help="any of the loss's; repeat it"
    )
    add("--off-policy", action="store_true", help="give the call old_logps")
    add("--dtype", choices=DTYPES, help="default: bfloat16 on a GPU, float32 on the CPU")
    add("--max-workspace", type=_count, metavar="MIB", help="a budget in MiB, where max_workspace takes bytes")
    add("--grad-samples", type=_count, metavar="K", help="estimate the gradients from K entries of each row")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--teacher", metavar="MODEL", help="distil from this model; only its config is read")
    add("--teacher-hidden-size", type=_count, metavar="H", help="distil from a head of this width")
    add("--teacher-top-k", type=_count, metavar="K", help="distil from a teacher's cached top K")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--estimate", action="store_true", help="print the schedule and the memory on a GPU, and run nothing")
    add("--timeline", type=Path, metavar="FILE", help="save a snapshot for pytorch.org/memory_viz; needs a GPU")
    return parser


def _read_config(model: str, remedy: str) -> HeadShape:
    auto_config = find_hook("transformers", "AutoConfig")
    try:
        config = auto_config.from_pretrained(model, trust_remote_code=False).get_text_config()
        for name in ("hidden_size", "vocab_size"):
            check_count(name, getattr(config, name, None))
        if (softcap := getattr(config, "final_logit_softcapping", None)) is not None:
            check_number("final_logit_softcapping", softcap, above=0)
    except Exception as error:  # Each model's config class fails in its own way on a bad value.
        cause = str(error).rstrip(".")
        raise ValueError(f"cannot use the config of {model}: {cause}. Pass {remedy}.") from error
    return HeadShape(config.hidden_size, config.vocab_size, softcap)


def _shape(options: argparse.Namespace) -> Shape:
    gpu, sizes = options.estimate or torch.cuda.is_available(), (options.hidden_size, options.vocab_size)
    if any(sizes) if options.model else not all(sizes):
        raise ValueError("pass either a model, or both --hidden-size and --vocab-size")
    if options.timeline and not gpu:
        raise ValueError("--timeline records CUDA's allocator, and there is no GPU; leave it out")
    head = _read_config(options.model, "--hidden-size and --vocab-size") if options.model else HeadShape(*sizes)
    teacher = options.teacher_hidden_size and HeadShape(options.teacher_hidden_size, head.vocabulary)
    teacher = _read_config(options.teacher, "--teacher-hidden-size") if options.teacher else teacher
    if teacher and teacher.vocabulary != head.vocabulary:
        raise ValueError(
            f"the model has a vocabulary of {head.vocabulary:,}, and the teacher of {teacher.vocabulary:,}; if one "
            f"head is only padded further, pass --teacher-hidden-size {teacher.width}"
        )
    if options.off_policy and (teacher or options.teacher_top_k) and options.loss_type in (None, *DIVERGENCES):
        raise ValueError("--off-policy is for a policy loss; leave it out, or pass such a --loss-type")
    tokens = options.tokens or (16_384 if gpu else 512)
    sequences = min(options.sequences, tokens)
    dtype = DTYPES[options.dtype or ("bfloat16" if gpu else "float32")]
    shape = Shape(sequences, -(-tokens // sequences), head, dtype, "cuda" if gpu else "cpu")
    return replace(shape, off_policy=options.off_policy, teacher=teacher, teacher_top_k=options.teacher_top_k)


def _loss_options(options: argparse.Namespace) -> dict[str, Any]:
    flags = dict(
        max_workspace=options.max_workspace and options.max_workspace * 2**20, grad_samples=options.grad_samples
    )
    loss_options = {name: value for name, value in flags.items() if value}
    for name, value in options.option:
        if name in loss_options:
            raise ValueError(f"{name} is given twice; keep one")
        loss_options[name] = value
    return loss_options


def _line(name: str, milliseconds: str, peak: int, gradients: int) -> str:
    return LINE.format(name, milliseconds, *(f"{size / 2**20:,.1f}" for size in (peak, gradients, peak - gradients)))


def _row(name: str, make: Callable[[], Step], device: str) -> str:
    try:
        seconds, peak, gradients = measure(make(), device, lambda stage: print(f"{name}: {stage}", file=sys.stderr))
    except torch.OutOfMemoryError:
        return f"{name:<13}does not fit this device"
    return _line(name, f"{1e3 * seconds:,.1f}", peak, gradients)


def _measured(shape: Shape, loss_type: str, options: dict[str, Any], timeline: Path | None) -> tuple[Plan, list[str]]:
    batch = RandomBatch(shape)
    plan = plan_of(batch, loss_type, options)

    def fused() -> Step:
        shape.require(plan.workspace)
        return batch.fused(loss_type, options)

    if timeline:
        torch.cuda.memory._record_memory_history()
        fused()()
        torch.cuda.memory._dump_snapshot(str(timeline))
        torch.cuda.memory._record_memory_history(None)
    return plan, [_row("fused_head", fused, shape.device), _row("full logits", batch.full_logits, shape.device)]


def _profile(options: argparse.Namespace) -> None:
    shape, loss_options = _shape(options), _loss_options(options)
    loss_type = options.loss_type or ("forward_kl" if shape.teacher or shape.teacher_top_k else "grpo")
    if options.estimate:
        plan = estimated_plan(shape, loss_type, loss_options)
        gradients, where = gradient_bytes(plan.spec), "estimated for a GPU"
        rows = [_line("fused_head", "", plan.workspace + gradients, gradients)]
    else:
        plan, rows = _measured(shape, loss_type, loss_options, options.timeline)
        where = f"on {torch.cuda.get_device_name() if shape.device == 'cuda' else 'the CPU'}"
    print(
        f"{loss_type}, {shape.sequences} x {shape.length:,} tokens, H = {shape.head.width:,}, "
        f"V = {shape.head.vocabulary:,}, {shape.dtype}, {where}"
    )
    print(f"Schedule: {plan.schedule.name} ({plan.schedule.value}), because {plan.reason}.")
    print(f"Chunks of up to {plan.size:,}, in a workspace of at most {plan.workspace / 2**20:,.1f} MiB.")
    print(
        LINE.format("", "" if options.estimate else "ms", "peak MiB", "gradients MiB", "workspace MiB"), *rows, sep="\n"
    )


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    try:
        _profile(parser.parse_args(arguments))
    except torch.OutOfMemoryError as error:
        parser.exit(1, f"This shape does not fit the device ({str(error).split('. ')[0]}); pass fewer --tokens.\n")
    except (ValueError, TypeError, OSError, ImportError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
