from itertools import groupby
from pathlib import Path

import pytest

from . import results

RECORDS = pytest.StashKey[list]()


def pytest_addoption(parser):
    parser.addoption("--results", type=Path, default=Path(".benchmarks/results.json"), help="where to save the results")


@pytest.fixture
def record(request):
    """One row of the results, for a benchmark to fill in."""
    row = {}
    request.config.stash.setdefault(RECORDS, []).append(row)
    return row


def pytest_terminal_summary(terminalreporter, config):
    rows = config.stash.get(RECORDS, [])
    for name, group in groupby(rows, key=lambda row: row["table"]):
        terminalreporter.write_line(f"\n{name}\n{results.table(group)}")
    if rows:
        results.save(config.getoption("--results"), rows)
        terminalreporter.write_line(f"\nSaved to {config.getoption('--results')}")
