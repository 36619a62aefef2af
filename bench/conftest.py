import sys
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from . import earlier, results
from .rows import in_table_order

RECORDS = pytest.StashKey[list]()


def pytest_addoption(parser):
    parser.addoption("--results", type=Path, default=Path(".benchmarks/steps.json"), help="where to save the results")
    parser.addoption("--against", type=Path, help="time our rows beside a checkout too, as --against=FOLDER")
    parser.addoption("--compilers", type=int, help="processes that compile the rows first; 0 if they ran before")
    parser.addoption("--model", help="a folder that holds distilgpt2, in place of the download")
    parser.addoption("--resume", action="store_true", help="keep the saved rows, and run only the others")


def pytest_configure(config):
    results.machine()
    config.addinivalue_line("markers", "ours: a row of this package, which `-m ours` selects")
    saved = config.getoption("--results")
    config.stash[RECORDS] = results.load(saved)["rows"] if config.getoption("--resume") and saved.exists() else []
    if checkout := config.getoption("--against"):
        folder = TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        try:
            earlier.install(checkout, Path(folder.name))
        except FileNotFoundError as error:
            raise pytest.UsageError(f"--against: {error}") from None
        sys.path.append(folder.name)


def pytest_collection_modifyitems(config, items):
    done = {f"test_step[{row['table']}: {row['name']}]" for row in config.stash[RECORDS]}
    items[:] = [item for item in items if item.name not in done]


@pytest.fixture
def new_record(request):
    """Makes rows of the results, for a benchmark to fill in. They are saved as it ends, in case a later one crashes."""
    rows = request.config.stash[RECORDS]

    def add():
        rows.append({})
        return rows[-1]

    yield add
    rows[:] = in_table_order({(row["table"], row["name"]): row for row in rows if row}.values())
    results.save(request.config.getoption("--results"), rows)


@pytest.fixture
def record(new_record):
    return new_record()


def pytest_terminal_summary(terminalreporter, config):
    rows = list(filter(None, config.stash[RECORDS]))
    for name, group in groupby(rows, key=lambda row: row["table"]):
        terminalreporter.write_line(f"\n{name}\n{results.table(list(group))}")
    if rows:
        terminalreporter.write_line(f"\nSaved to {config.getoption('--results')}")
