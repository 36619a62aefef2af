"""A part of the package imports only from the parts below it."""

import ast
from importlib.util import resolve_name

import pytest

import fused_head

from .test_docs import ROOT

API = {
    "policy_loss",
    "cross_entropy",
    "distillation_loss",
    "stats",
    "step",
    "output",
    "migration",
    "options",
    "loss_module",
}
# What each part may import besides itself. The longest name that matches a module counts.
MAY_IMPORT = {
    "utils": set(),
    "engine.kernels": {"engine.entries", "engine.stats"},
    "engine.backends": {
        "utils",
        *(f"engine.{name}" for name in ["kernels", "entries", "problem", "stats", "devices", "memory"]),
    },
    "engine": {"utils"},
    "inputs": {"utils", *(f"engine.{name}" for name in fused_head.engine.__all__)},
    "losses": {"utils", "inputs", *(f"engine.{name}" for name in fused_head.engine.__all__)},
    **{name: {"utils", "engine", "inputs", "losses", *API} for name in API},
    "lazy": {"utils", "engine", "inputs.modules", *API},
    "integrations": {
        "lazy",
        *fused_head.__all__,
        *(
            "utils",
            "cross_entropy",
            "options.checked_engine_options",
            "inputs.IGNORED_ID",
            "inputs.modules",
            "inputs.model_inputs",
        ),
        *("engine.LowRankHead", "engine.WarnOnce", "engine.autocast_dtype"),
    },
    "integrations.losses": {"utils", "engine", "inputs", "losses", *API},
    "integrations.verl.scoring": {"engine", "inputs", "integrations", "Head"},
    "integrations.verl.losses": {"utils", "losses.objectives", "losses.tokens", "integrations.frameworks"},
    "profile": {"utils", "engine", "inputs", "losses", *API, "integrations.frameworks"},
}


def inside(name, part):
    return f"{name}.".startswith(f"{part}.")


def forbidden_imports(module, source):
    """`module` is named from the package, with `__init__` spelt out."""
    part = max((part for part in MAY_IMPORT if inside(module, part)), key=len)
    package, names = f"fused_head.{module}".rpartition(".")[0], []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{origin}.{alias.name}" for alias in node.names]
    own = [name.removeprefix("fused_head.") for name in names if inside(name, "fused_head")]
    return [name for name in own if not any(inside(name, allowed) for allowed in (part, *MAY_IMPORT[part]))]


def test_the_layers():
    for path in (ROOT / "fused_head").rglob("*.py"):
        module = ".".join(path.relative_to(ROOT / "fused_head").with_suffix("").parts)
        assert module == "__init__" or not forbidden_imports(module, path.read_text()), module


@pytest.mark.parametrize(
    ("module", "source"),
    [
        ("engine.plan", "import fused_head.losses.config"),
        ("engine.plan", "import fused_head"),
        ("engine.plan", "def late():\n    from .. import losses"),
        ("losses.metrics", "from ..engine.plan import plan_call"),
        ("integrations.liger", "from fused_head.losses import config"),
        ("integrations.trl.grpo", "from ...inputs import Batch"),
    ],
)
def test_a_forbidden_import_is_seen(module, source):
    assert forbidden_imports(module, source)
