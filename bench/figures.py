"""Makes the tables and plots of docs/benchmarks.md from docs/results/results.json.

Usage: python -m bench.figures [FILE ...]. The rows of each file of new results first replace those of the same name.
"""

import re
import sys
from pathlib import Path

from . import results

DOCS = Path(__file__).parents[1] / "docs"
PAGE = DOCS / "benchmarks.md"
SAVED = DOCS / "results" / "results.json"
OURS, THEIRS = "#c2410c", "#475569"


def saved(table):
    return [row for row in results.load(SAVED)["rows"] if row["table"] == table]


def take_in(path):
    old, new = results.load(SAVED), results.load(path)
    if old["device"] != new["device"]:
        raise SystemExit(f"{path} is from {new['device']}, and the docs from {old['device']}; copy it over {SAVED}.")
    rows = {(row["table"], row["name"]): row for row in old["rows"] + new["rows"]}
    results.write(SAVED, new | {"versions": old["versions"] | new["versions"], "rows": list(rows.values())})


def page():
    """The page, with each marked table made anew."""

    def filled(match):
        return f"<!-- {match[1]} -->\n{results.table(saved(match[1]))}\n<!-- end -->"

    return re.sub(r"<!-- (\w+) -->\n.*?<!-- end -->", filled, PAGE.read_text(), flags=re.DOTALL)


def measured(table):
    return [row for row in saved(table) if "ms" in row]


def log_ticks(axis, ticks):
    axis.set_ticks(ticks, [f"{each:,g}" for each in ticks])
    axis.set_ticks([], minor=True)


def time_against_memory(axes):
    rows = measured("reference")
    ours = sorted([rows[0], *measured("budgets")], key=lambda row: row["peak_gib"])
    axes.loglog([row["peak_gib"] for row in ours], [row["ms"] for row in ours], "o-", color=OURS)
    axes.lines[0].set_label("fused_head, by max_workspace")
    for row in rows:
        color, point = OURS if row["ours"] else THEIRS, (row["peak_gib"], row["ms"])
        axes.plot(*point, "o", color=color)
        axes.annotate(row["name"], point, (7, 0), textcoords="offset points", color=color, fontsize=9)
    axes.axhline(rows[0]["baseline_ms"], color="black", linestyle=":", label="the three bare matmuls")
    axes.set(xlabel="Peak memory, gradients included (GiB)", ylabel="Time (ms)", xlim=(0.5, 70), ylim=(38, 750))
    log_ticks(axes.xaxis, [0.5, 1, 2, 4, 8, 16, 32])
    log_ticks(axes.yaxis, [40, 50, 70, 100, 200, 500])
    axes.set_title("GRPO step: 16,384 tokens, H = 2,048, V = 151,936, bf16")
    axes.legend()


def memory_against_tokens(axes):
    rows = sorted(measured("scaling") + measured("reference"), key=lambda row: row["tokens"])
    for name, color, style in (
        ("fused_head", OURS, "o-"),
        ("TRL", THEIRS, "s-"),
        ("full logits, eager", THEIRS, "^--"),
    ):
        line = [(row["tokens"], row["peak_gib"]) for row in rows if row["name"].endswith(name)]
        axes.loglog(*zip(*line, strict=True), style, color=color, label=name)
    axes.set(xlabel="Tokens in the call", ylabel="Peak memory, gradients included (GiB)")
    log_ticks(axes.xaxis, [4096, 16_384, 65_536, 262_144])
    log_ticks(axes.yaxis, [2, 4, 8, 16, 32, 64, 128])
    axes.legend()


def learning(reward, entropy):
    for row, color, style in zip(saved("learning"), ("black", THEIRS, OURS), (":", "--", "-"), strict=True):
        for axes, name in ((reward, "reward"), (entropy, "entropy")):
            curve = row[f"{name}_curve"]
            axes.plot(range(5, 5 * len(curve) + 1, 5), curve, style, color=color, label=row["name"])
            axes.set(xlabel="Step", ylabel=f"Mean {name} over five seeds")
    reward.legend()


if __name__ == "__main__":
    from matplotlib.figure import Figure

    for name in sys.argv[1:]:
        take_in(Path(name))
    PAGE.write_text(page())
    for draw, panels in ((time_against_memory, 1), (memory_against_tokens, 1), (learning, 2)):
        figure = Figure((7.5, 4.2), layout="constrained")
        draw(*figure.subplots(1, panels, squeeze=False)[0])
        figure.savefig(DOCS / "results" / f"{draw.__name__}.png", dpi=130)
