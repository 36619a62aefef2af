"""A results file of the benchmarks is data: a bad one changes nothing, and its text stays text."""

import json
import shutil
from itertools import groupby

import pytest
from matplotlib.figure import Figure

from bench import figures, results
from bench.rows import ROWS, in_running_order

WHOLE = figures.SAVED.read_text()


def with_row(**row):
    return json.dumps(json.loads(WHOLE) | {"rows": [{"table": "reference", "name": "new"} | row]})


@pytest.fixture
def docs(tmp_path, monkeypatch):
    """A copy of what `figures` writes to."""
    (folder := tmp_path / "docs").mkdir()
    shutil.copy(figures.DOCS / "benchmarks.md", folder)
    monkeypatch.setattr(figures, "SAVED", folder / shutil.copy(figures.SAVED, folder))
    monkeypatch.setattr(figures, "DOCS", folder)
    return folder


BAD_FILES = {
    "cut short or malformed": WHOLE[:1000],
    "Expecting value": "",
    "the file is no JSON object": "[]",
    "format version is 2": '{"format_version": 2}',
    "the file has no device": '{"format_version": 1}',
    "row 1 is no JSON object": json.dumps(json.loads(WHOLE) | {"rows": [3]}),
    "None as its name": with_row(name=None),
    "'fast' as its ms": with_row(ms="fast"),
    "1.5 as its first_kernels": with_row(first_kernels=1.5),
    "'small' as its logp": with_row(errors={"logp": "small"}),
    "no list of numbers": with_row(reward_curve=["high"]),
    "time_against_memory .KeyError": with_row(ms=1.0),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_is_reported_and_changes_nothing(message, docs, tmp_path):
    (good := tmp_path / "good.json").write_text(with_row(name="good"))
    (bad := tmp_path / "bad.json").write_text(BAD_FILES[message])
    before = {path: path.read_bytes() for path in docs.iterdir()}
    with pytest.raises(SystemExit, match=message):
        figures.main([good, bad])
    assert {path: path.read_bytes() for path in docs.iterdir()} == before


@pytest.mark.parametrize(
    ("text", "markdown"),
    [
        ("a|b <b>", r"a\|b &lt;b&gt;"),
        ("two\nlines &amp;", "two lines &amp;amp;"),
        (r"[a](b) *c* `d` $e$ \|", r"\[a\](b) \*c\* \`d\` \$e\$ \\\|"),
        ("_a_ __b__ top_k", r"\_a\_ \_\_b\_\_ top_k"),
    ],
)
def test_text_stays_text_in_a_table(text, markdown):
    table = results.table([{"name": "timed", "ms": 1.0}, {"name": text, "absent": text}])
    assert table.splitlines()[-1] == f"| {markdown} | {markdown} |"


def test_text_stays_text_in_the_page_and_the_plots(docs):
    name, saved = r"_a|b <!-- end --> $\nosuch$", json.loads(WHOLE)
    for table in ("reference", "learning"):
        figures.rows_of(saved, table)[0]["name"] = name
    results.write(figures.SAVED, saved)
    figures.main([])
    assert figures.pages() == {(page := docs / "benchmarks.md"): page.read_text()}
    assert {"time_against_memory", "memory_against_tokens", "learning"} < {path.stem for path in docs.glob("*.png")}
    reward, entropy = Figure().subplots(1, 2)
    figures.learning(saved, reward, entropy)
    assert reward.get_legend().get_texts()[0].get_text() == name


def test_new_results_outdate_only_what_they_measure_again(docs, tmp_path):
    def saved(*rows):
        return json.loads(WHOLE) | {"rows": [dict(table=table, name=name, ms=ms) for table, name, ms in rows]}

    kept = ("reference", "TRL", 1), ("learning", "a head", 1)
    outdated = ("reference", "fused_head", 1), ("reference", "gone", 1), ("models", "gone", 1), ("on_no_page", "a", 1)
    results.write(figures.SAVED, saved(*kept, *outdated))
    results.write(new := tmp_path / "new.json", saved(("models", "stock", 2), ("reference", "fused_head", 2)))
    assert figures.merged([new]) == saved(("reference", "fused_head", 2), *kept, ("models", "stock", 2))


def test_the_page_marks_a_missed_bound_and_shows_no_earlier_release(docs):
    row = dict(table="reference", name="new", ms=1.0, missed=True, earlier_ratio=0.777)
    (page,) = figures.pages(json.loads(with_row(**row))).values()
    assert "| new (out of bounds) | 1.0 |" in page and "0.777" not in page and "0.777" in results.table([row])


def test_each_workload_and_each_answer_is_built_once():
    assert len({(row.table, row.name) for row in ROWS}) == len(ROWS)
    for key in (lambda row: row.job.workload, lambda row: row.job.question):
        built = [each for each, _ in groupby(in_running_order(ROWS), key)]
        assert len(built) == len(set(built))
