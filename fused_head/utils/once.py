"""A value that is computed when it is first needed."""

from collections.abc import Callable
from typing import TypeVar

Value = TypeVar("Value")


def once(compute: Callable[[], Value]) -> Callable[[], Value]:
    """`functools.cache` takes many times as long to set up, and the device idles meanwhile."""
    found: list[Value] = []

    def value() -> Value:
        if not found:
            found.append(compute())
        return found[0]

    return value
