"""The saved results, and the tables that are made from them."""

import json
import platform
from importlib.metadata import distributions

import torch

from .workloads import DEVICE

FORMAT_VERSION = 1
LIBRARIES = ("torch", "triton", "transformers", "trl", "liger_kernel", "verl", "cut_cross_entropy")
COLUMNS = {
    "ms": ("ms", ",.1f"),
    "baseline_ms": ("baseline ms", ",.1f"),
    "ratio": ("ratio", ".3f"),
    "tokens_per_second": ("tokens a second", ",.0f"),
    "tokens": ("tokens", ","),
    "peak_gib": ("peak GiB", ".2f"),
    "logp": ("log-prob error", ".1e"),
    "d_hidden": ("dX error", ".1e"),
    "d_weight": ("dW error", ".1e"),
    "first_s": ("first call, s", ".1f"),
    "first_kernels": ("kernels compiled", "d"),
    "later_s": ("slowest new length, s", ".2f"),
    "later_kernels": ("kernels compiled then", "d"),
    "reward": ("final reward", ".4f"),
    "reward_error": ("standard error", ".4f"),
    "entropy": ("final entropy", ".3f"),
    "entropy_error": ("standard error", ".3f"),
}


def save(path, rows):
    installed = {each.name.replace("-", "_"): each.version for each in distributions()}
    results = {
        "format_version": FORMAT_VERSION,
        "device": torch.cuda.get_device_name() if DEVICE == "cuda" else f"CPU ({platform.machine()})",
        "versions": {name: installed[name] for name in LIBRARIES if name in installed},
        "rows": rows,
    }
    write(path, results)


def write(path, results):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(results, indent=1) + "\n")


def load(path):
    results = json.loads(path.read_text())
    if results.get("format_version") != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {results.get('format_version')}; this code reads {FORMAT_VERSION}."
        )
    return results


def table(rows):
    """Markdown, with the columns that any of `rows` has."""
    flat = [row | row.get("errors", {}) for row in rows]
    shown = [name for name in COLUMNS if any(name in row for row in flat)]
    if shown != ["tokens"]:
        shown = [name for name in shown if name != "tokens"]
    lines = [["", *(COLUMNS[name][0] for name in shown)], ["---", *["--:"] * len(shown)]]
    for row in flat:
        cells = [format(row[name], COLUMNS[name][1]) if name in row else "" for name in shown]
        lines.append([row["name"], *(cells if any(cells) else [row.get("absent", "not measured"), *cells[1:]])])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
