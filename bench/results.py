"""The saved results, and the tables that are made from them."""

import json
import platform
from importlib.metadata import distributions

import torch

from .workloads import DEVICE

FORMAT_VERSION = 1
LIBRARIES = ("torch", "triton", "transformers", "trl", "liger_kernel", "verl", "cut_cross_entropy")


def save(path, rows):
    installed = {each.name.replace("-", "_"): each.version for each in distributions()}
    results = {
        "format_version": FORMAT_VERSION,
        "device": torch.cuda.get_device_name() if DEVICE == "cuda" else f"CPU ({platform.machine()})",
        "versions": {name: installed[name] for name in LIBRARIES if name in installed},
        "rows": rows,
    }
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
    """Markdown."""

    def cell(value, form):
        return "" if value is None else format(value, form)

    lines = ["| | ms | floor ms | x floor | peak GiB | log-prob error | dX error | dW error |", "|---" * 8 + "|"]
    for row in rows:
        figures = [
            cell(row.get(name), form)
            for name, form in (("ms", ".1f"), ("floor_ms", ".1f"), ("ratio", ".3f"), ("peak_gib", ".2f"))
        ]
        figures[0] = row.get("absent", figures[0])
        errors = [cell(row.get("errors", {}).get(name), ".1e") for name in ("logp", "d_hidden", "d_weight")]
        lines.append(f"| {' | '.join([row['name'], *figures, *errors])} |")
    return "\n".join(lines)
