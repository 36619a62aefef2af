"""Makes the tables and plots of the docs from docs/results/results.json.

Usage: python -m bench.figures [FILE ...]. The rows of each file of new results first replace those that they outdate.
"""

import re
import sys
from io import BytesIO
from pathlib import Path

from . import results
from .rows import PLACES, ROWS, in_table_order

DOCS = Path(__file__).parents[1] / "docs"
TABLE = re.compile(r"<!-- (\w+) -->\n.*?<!-- end -->", re.DOTALL)
SAVED = DOCS / "results" / "results.json"
UNTIMED = ("sampled_grpo", "recipe")
STEP_TABLES = {row.table for row in ROWS}
# The docs describe one release.
UNSHOWN = ("earlier_ratio", "earlier_peak_gib")
REAL_ROWS = {
    "real rows": "fused_head,\ngrad_samples=256\n(real rows)",
    "real rows, cut-cross-entropy": "cut-cross-entropy\n(real rows)",
}
# Beside their points, these labels would run into TRL's and into the floor's line.
LABEL_OFFSETS = {"Liger scaled cross-entropy": (-4, 7), "fused_head": (5, 5)}
OURS, THEIRS = "#c2410c", "#475569"


def merged(paths):
    """The saved results, with the rows of each of `paths` in place of those that they outdate."""
    old = results.load(SAVED)
    for path in paths:
        new = results.load(path)
        # How a model trains does not depend on the device, as times do.
        timed = any(row["table"] not in UNTIMED for row in new["rows"])
        if timed and old["device"] != new["device"]:
            raise ValueError(f"{path} is from {new['device']}, and the docs from {old['device']}; copy it to {SAVED}.")
        rows = {(row["table"], row["name"]): row for row in current(old["rows"], new["rows"]) + new["rows"]}
        versions = old["versions"] | (new["versions"] if timed else {})
        old = old | {"versions": versions, "rows": in_table_order(rows.values())}
    return old


def current(old, new):
    """A table of steps may be measured in parts, and keeps the rows that it still has. Any other is replaced whole."""
    renewed = {row["table"] for row in new}
    shown = {"recipe", *STEP_TABLES, *(name for path in DOCS.glob("*.md") for name in TABLE.findall(path.read_text()))}
    return [row for row in old if row["table"] in shown - renewed or (row["table"], row["name"]) in PLACES]


def rows_of(saved, table):
    return [row for row in saved["rows"] if row["table"] == table]


def measured(saved, table):
    return [row for row in rows_of(saved, table) if "ms" in row]


def pages(saved=None):
    """Each page that has marked tables, with those made anew."""
    saved = saved or results.load(SAVED)

    def filled(match):
        rows = [{name: each for name, each in row.items() if name not in UNSHOWN} for row in rows_of(saved, match[1])]
        return f"<!-- {match[1]} -->\n{results.table(rows)}\n<!-- end -->"

    return {path: TABLE.sub(filled, text) for path in DOCS.glob("*.md") if TABLE.search(text := path.read_text())}


def log_ticks(axis, ticks):
    axis.set_ticks(ticks, [f"{each:,g}" for each in ticks])
    axis.set_ticks([], minor=True)


def legend(axes, **options):
    # Left to itself, a legend drops a name that starts with an underscore, and reads $...$ as maths.
    for text in axes.legend(axes.lines, [line.get_label() for line in axes.lines], **options).get_texts():
        text.set_parse_math(False)


def time_against_memory(saved, axes):
    rows = measured(saved, "reference")
    ours = sorted([rows[0], *measured(saved, "budgets")[:2]], key=lambda row: row["peak_gib"])
    axes.loglog([row["peak_gib"] for row in ours], [row["ms"] for row in ours], "o-", color=OURS)
    axes.lines[0].set_label("fused_head, exact, by max_workspace")
    for row in rows:
        color, point = OURS if row["ours"] else THEIRS, (row["peak_gib"], row["ms"])
        axes.plot(*point, "o", color=color)
        offset = LABEL_OFFSETS.get(row["name"], (7, -3))
        axes.annotate(row["name"], point, offset, textcoords="offset points", color=color, fontsize=9, parse_math=False)
    # The trained head's rows have the same shape. Only these two depend on what the softmax holds.
    real = {row["name"]: row for row in measured(saved, "sampled")}
    for name, label in REAL_ROWS.items():
        color, point = OURS if real[name]["ours"] else THEIRS, (real[name]["peak_gib"], real[name]["ms"])
        axes.plot(*point, "D", color=color)
        axes.annotate(
            label, point, (-7, 0), textcoords="offset points", color=color, fontsize=9, ha="right", va="center"
        )
    axes.axhline(rows[0]["baseline_ms"], color="black", linestyle=":", label="the three bare matmuls")
    axes.set(xlabel="Peak memory, gradients included (GiB)", ylabel="Time (ms)", xlim=(0.21, 85), ylim=(14, 750))
    log_ticks(axes.xaxis, [0.5, 1, 2, 4, 8, 16, 32])
    log_ticks(axes.yaxis, [20, 30, 50, 100, 200, 500])
    axes.set_title("GRPO step: 16,384 tokens, H = 2,048, V = 151,936, bf16")
    axes.legend()


def cross_entropy(saved, time, memory):
    """The longer call's rows."""
    rows = measured(saved, "cross_entropy")
    rows = [row for row in rows if row["tokens"] == rows[0]["tokens"]]
    colors = [OURS if row["ours"] else THEIRS for row in rows]
    for axes, name, style, label in ((time, "ms", "%.1f", "Time (ms)"), (memory, "peak_gib", "%.2f", "Peak GiB")):
        axes.bar_label(axes.barh(range(len(rows)), [row[name] for row in rows], color=colors), fmt=style, padding=3)
        axes.set(xlabel=label, yticks=[], ylim=(len(rows) - 0.5, -0.5), xmargin=0.25)
    time.set_yticks(range(len(rows)), [row["name"].partition(": ")[2] for row in rows], parse_math=False)
    time.figure.suptitle("Cross-entropy step: 16,384 tokens, H = 2,048, V = 151,936, bf16")


def memory_against_tokens(saved, axes):
    rows = sorted(measured(saved, "scaling") + measured(saved, "reference"), key=lambda row: row["tokens"])
    for name, color, style in (
        ("fused_head", OURS, "o-"),
        ("TRL", THEIRS, "s-"),
        ("full logits, eager", THEIRS, "^--"),
    ):
        line = [(row["tokens"], row["peak_gib"]) for row in rows if row["name"].endswith(name)]
        axes.loglog(*zip(*line, strict=True), style, color=color, label=name)
    axes.set(xlabel="Tokens in the call", ylabel="Peak memory, gradients included (GiB)")
    log_ticks(axes.xaxis, [4096, 16_384, 32_768, 65_536])
    log_ticks(axes.yaxis, [1, 2, 4, 8, 16, 32, 64, 128])
    axes.legend()


def learning(saved, reward, entropy):
    for row, color, style in zip(rows_of(saved, "learning"), ("black", THEIRS, OURS), (":", "--", "-"), strict=True):
        for axes, name in ((reward, "reward"), (entropy, "entropy")):
            curve = row[f"{name}_curve"]
            axes.plot(range(5, 5 * len(curve) + 1, 5), curve, style, color=color, label=row["name"])
            axes.set(xlabel="Step", ylabel=f"Mean {name} over five seeds")
    legend(reward)


def sampled_grpo(saved, reward, entropy):
    styles = zip(("black", OURS, OURS, THEIRS, THEIRS), (":", "-", "--", "-", "--"), strict=True)
    for row, (color, style) in zip(rows_of(saved, "sampled_grpo"), styles, strict=True):
        for axes, name in ((reward, "reward"), (entropy, "entropy")):
            axes.plot(range(1, len(curve := row[f"{name}_curve"]) + 1), curve, style, color=color, label=row["name"])
            axes.set(xlabel="Step", ylabel=f"Mean {name} over the seeds")
    legend(reward, fontsize=8)


def recipe(saved, reward, entropy):
    row = rows_of(saved, "recipe")[-1]
    for axes, name in ((reward, "reward"), (entropy, "entropy")):
        axes.plot(range(1, len(curve := row[f"{name}_curve"]) + 1), curve, "o-", color=OURS)
        axes.set(xlabel="Step", ylabel=f"Mean {name}", ylim=(0, None))


def plot(saved, draw, panels):
    """The bytes of a PNG file."""
    from matplotlib.figure import Figure

    figure, png = Figure((7.5, 4.2), layout="constrained"), BytesIO()
    try:
        draw(saved, *figure.subplots(1, panels, squeeze=False)[0])
    except (LookupError, ValueError) as error:
        raise ValueError(
            f"The results do not fit the plot {draw.__name__} ({error!r}); bench its rows again."
        ) from None
    figure.savefig(png, format="png", dpi=130)
    return png.getvalue()


def main(names):
    # Everything is made before anything is written, so that a bad file changes nothing.
    try:
        saved = merged(map(Path, names))
        texts = pages(saved)
        panels = {time_against_memory: 1, memory_against_tokens: 1, learning: 2, recipe: 2}
        panels |= {cross_entropy: 2} if measured(saved, "cross_entropy") else {}
        panels |= {sampled_grpo: 2} if any("area" in row for row in saved["rows"]) else {}
        plots = {draw.__name__: plot(saved, draw, count) for draw, count in panels.items()}
    except (OSError, ValueError) as error:
        raise SystemExit(str(error)) from None
    results.write(SAVED, saved)
    for path, text in texts.items():
        path.write_text(text)
    for name, png in plots.items():
        SAVED.with_name(f"{name}.png").write_bytes(png)


if __name__ == "__main__":
    main(sys.argv[1:])
