from itertools import groupby
from pathlib import Path

import pytest

from . import results

RECORDS = pytest.StashKey[list]()


def pytest_addoption(parser):
    parser.addoption("--results", type=Path, default=Path(".benchmarks/steps.json"), help="where to save the results")


@pytest.fixture
def new_record(request):
    """Makes rows of the results, for a benchmark to fill in. They are saved as it ends, in case a later one crashes."""
    rows = request.config.stash.setdefault(RECORDS, [])

    def add():
        rows.append({})
        return rows[-1]

    yield add
    rows[:] = filter(None, rows)
    results.save(request.config.getoption("--results"), rows)


@pytest.fixture
def record(new_record):
    return new_record()


def pytest_terminal_summary(terminalreporter, config):
    rows = config.stash.get(RECORDS, [])
    for name, group in groupby(rows, key=lambda row: row["table"]):
        terminalreporter.write_line(f"\n{name}\n{results.table(list(group))}")
    if rows:
        terminalreporter.write_line(f"\nSaved to {config.getoption('--results')}")
