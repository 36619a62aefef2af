"""The saved results, and the tables that are made from them."""

import html
import json
import platform
import re
from functools import cache
from importlib.metadata import distributions

import torch

from .workloads import DEVICE

FORMAT_VERSION = 1
LIBRARIES = ("torch", "triton", "transformers", "trl", "liger_kernel", "verl", "cut_cross_entropy")
LIBRARIES += ("quack_kernels", "megatron_core")
COLUMNS = {
    "ms": ("ms", ",.1f"),
    "baseline_ms": ("baseline ms", ",.1f"),
    "ratio": ("ratio", ".3f"),
    "rival_ratio": ("over quack, in turns", ".3f"),
    "earlier_ratio": ("over earlier", ".3f"),
    "tokens_per_second": ("tokens a second", ",.0f"),
    "tokens": ("tokens", ","),
    "peak_gib": ("peak GiB", ".2f"),
    "earlier_peak_gib": ("earlier GiB", ".2f"),
    "logp": ("log-prob error", ".1e"),
    "d_hidden": ("dX error", ".1e"),
    "d_weight": ("dW error", ".1e"),
    "loss": ("loss error", ".1e"),
    "gradient": ("gradient error", ".1e"),
    "first_s": ("first call, s", ".1f"),
    "first_kernels": ("kernels compiled", "d"),
    "later_s": ("slowest new length, s", ".2f"),
    "later_kernels": ("kernels compiled then", "d"),
    "area": ("area under the reward", ".4f"),
    "area_difference": ("difference from exact", "+.4f"),
    "area_low": ("95% interval, from", "+.4f"),
    "area_high": ("to", "+.4f"),
    "reward": ("final reward", ".4f"),
    "reward_error": ("standard error", ".4f"),
    "entropy": ("final entropy", ".3f"),
    "entropy_error": ("standard error", ".3f"),
    "first_loss": ("first loss", ".3f"),
    "last_loss": ("last loss", ".3f"),
    "held_out": ("held-out loss", ".3f"),
    "accuracy": ("held-out accuracy", ".4f"),
    "difference": ("difference from exact", "+.3f"),
    "difference_error": ("standard error", ".3f"),
    "held_out_rare": ("loss on unseen tokens", ".2f"),
    "rare_rows": ("unseen rows moved", ".3g"),
    "other_rows": ("other rows moved", ".3g"),
}
NUMBER = (int, float)
FILE_FIELDS = {"device": str, "versions": dict, "rows": list}
ROW_FIELDS = {"table": str, "name": str, "absent": str, "errors": dict, "reward_curve": list, "entropy_curve": list}
CELL_FIELDS = {name: int if style == "d" else NUMBER for name, (_, style) in COLUMNS.items()}


@cache
def machine():
    # The first on the path is the one that is imported.
    installed = {each.name.replace("-", "_"): each.version for each in reversed(list(distributions()))}
    return {
        "device": torch.cuda.get_device_name() if DEVICE == "cuda" else f"CPU ({platform.machine()})",
        "versions": {name: installed[name] for name in LIBRARIES if name in installed},
    }


def save(path, rows):
    write(path, {"format_version": FORMAT_VERSION, **machine(), "rows": rows})


def write(path, results):
    """Through a second file, so that an interrupted run leaves the old results whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.tmp")
    draft.write_text(json.dumps(results, indent=1) + "\n")
    draft.replace(path)


def load(path):
    try:
        results = json.loads(path.read_bytes())
        check_fields("the file", results, {}, required=["format_version"])
        if results["format_version"] != FORMAT_VERSION:
            raise ValueError(f"its format version is {results['format_version']!r}, not {FORMAT_VERSION}")
        check_fields("the file", results, FILE_FIELDS, required=FILE_FIELDS)
        for number, row in enumerate(results["rows"], 1):
            check_fields(f"row {number}", row, ROW_FIELDS | CELL_FIELDS, required=["table", "name"])
            check_fields(f"row {number}'s errors", row.get("errors", {}), ROW_FIELDS | CELL_FIELDS)
            if not all(isinstance(each, NUMBER) for each in row.get("reward_curve", []) + row.get("entropy_curve", [])):
                raise ValueError(f"row {number} has a curve that is no list of numbers")
    except ValueError as error:
        raise ValueError(f"{path} is cut short or malformed ({error}); run the benchmark again.") from None
    return results


def check_fields(where, record, types, required=()):
    if not isinstance(record, dict):
        raise ValueError(f"{where} is no JSON object")
    for name in required:
        if name not in record:
            raise ValueError(f"{where} has no {name}")
    for name, value in record.items():
        if name in types and (isinstance(value, bool) or not isinstance(value, types[name])):
            raise ValueError(f"{where} has {value!r} as its {name}")


def escaped(text):
    """`text` as one line of Markdown that shows as it is written. An underscore inside a word is no markup."""
    line = html.escape(" ".join(text.split()), quote=False)
    return re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line)


def table(rows):
    """Markdown, with the columns that any of `rows` has."""
    flat = [row | row.get("errors", {}) for row in rows]
    shown = [name for name in COLUMNS if any(name in row for row in flat)]
    if shown != ["tokens"]:
        shown = [name for name in shown if name != "tokens"]
    lines = [["", *(COLUMNS[name][0] for name in shown)], ["---", *["--:"] * len(shown)]]
    for row in flat:
        cells = [format(row[name], COLUMNS[name][1]) if name in row else "" for name in shown]
        label = row["name"] + " (out of bounds)" * bool(row.get("missed"))
        lines.append(
            [label, *(cells if any(cells) and "absent" not in row else [row.get("absent", "not measured"), *cells[1:]])]
        )
    return "\n".join(f"| {' | '.join(map(escaped, line))} |" for line in lines)
