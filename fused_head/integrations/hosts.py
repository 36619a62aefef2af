"""The versions of each host that are tested, and the error for one that lacks a seam."""

from importlib import import_module
from typing import Any

TESTED = {"transformers": "transformers>=5.17,<5.28", "trl": "trl>=1.20,<1.21", "verl": "verl>=0.9.1,<0.10"}


def lacking(host: str, what: str) -> ImportError:
    return ImportError(f'fused_head needs {what}, which is not there; install the tested range, "{TESTED[host]}".')


def seam(module: str, name: str) -> Any:
    try:
        return getattr(import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise lacking(module.partition(".")[0], f"{module}.{name}") from error
