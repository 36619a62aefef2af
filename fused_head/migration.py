"""Opens what release 0.1.0 pickled. Those files name modules that have since moved, whose names are kept here."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

from .losses.config import PART_OF

# What lives on elsewhere, by its module and name in 0.1.0.
MOVED = {("loss", "PolicyLoss"): "policy_loss", ("heads", "_down"): "inputs.modules", ("tokens", "Tokens"): "losses"}
# The parts of a `PolicyLoss`, which is now built again from its options.
PARTS = {
    "corrections": "Correction",
    "engine.forecast": "Notice",
    "engine.settings": "Settings",
    "metrics": "Reporting",
    "normalizers": "Normalizer",
    "objectives": "Ppo Gspo GspoToken Cispo Sapo Vespo Gmpo ClipCov KlCov Rltt reinforce cross_entropy",
    "penalties": "Penalties",
    "recipe": "Recipe",
    "registry": "Objective",
    "selection": "Selection",
}


class _Part:
    """Takes the attributes of any part."""


class _OldModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        module = self.__name__.removeprefix("fused_head.")
        if (module, name) in MOVED:
            return getattr(import_module(f"fused_head.{MOVED[module, name]}"), name)
        if name in PARTS.get(module, "").split():
            return _Part
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")


for _name in (*PARTS, *(module for module, _ in MOVED)):
    sys.modules[f"fused_head.{_name}"] = _OldModule(f"fused_head.{_name}")


def policy_loss_state(state: dict[str, Any]) -> dict[str, Any]:
    """A copy of a pickled `PolicyLoss`'s state, in today's form."""
    if "_recipe" not in state:
        return dict(state)
    objective = vars(state["_recipe"].objective)
    declared = {name: objective[name] for name in ("name", "definition", "normalizer", "needs", "entropy_gradient")}
    # An assigned option was a plain attribute without effect, and would now hide the option itself.
    assigned = {name: value for name, value in state.items() if name in PART_OF or name in objective.get("options", ())}
    loss_type = objective["name"] if objective["definition"] is _Part else declared
    old = ("_options", "_temperature", "_settings", "_reporting", "_recipe", "_notice", *assigned)
    kept = {name: value for name, value in state.items() if name not in old}
    return kept | {"_arguments": {"loss_type": loss_type, **state["_options"], **assigned}}
