"""How an objective is declared, found by name, and given its options."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, TypeVar

from ..utils.checks import check_choice, check_flag
from .terms import NORMALIZERS
from .tokens import Tokens

Formula = Callable[[Tokens], Any]
Definition = TypeVar("Definition", bound=Callable[..., Any])


@dataclass(frozen=True)
class Objective:
    """An objective's definition and what the loss must know of it. The fields after `entropy_gradient` are ours."""

    name: str
    definition: Callable[..., Any]
    normalizer: str
    needs: str = "token"
    entropy_gradient: bool = False
    # A built-in objective edits nothing in place. Without `gen_logps`, on policy, its gradient does not depend on the
    # log-probs.
    built_in: bool = False
    # Whether it has no gradient where it has no advantage.
    needs_advantage: bool = True
    # The importance sampling levels that it takes, with its default first.
    levels: tuple[str, ...] = ("token", "sequence")
    # Whether its normaliser counts one micro-batch, even in a step.
    local: bool = False
    takes_advantages: bool = True
    takes_loops: bool = False
    # Whether it finds `gen_logps` and `gen_score_logps` in `extras`, and corrects for the sampler itself.
    takes_sampler: bool = False
    # Whether the factor that a token gets from its sequence depends on the sign of its own advantage.
    factor_by_sign: bool = False
    # The factors that it finds in `extras` and applies itself, in place of a product with its result.
    applies: tuple[str, ...] = ()

    def stored(self) -> str | dict[str, Any]:
        """What a pickle holds of it: a built-in objective's name, or the arguments of `@objective`."""
        if self.built_in:
            return self.name
        return {name: getattr(self, name) for name in ("name", "definition", "normalizer", "needs", "entropy_gradient")}

    @staticmethod
    def from_stored(stored: str | dict[str, Any]) -> "Objective":
        return BUILT_IN[stored] if isinstance(stored, str) else Objective(**stored)

    @cached_property
    def options(self) -> Mapping[str, inspect.Parameter]:
        parameters = list(inspect.signature(self.definition).parameters.items())
        return dict(parameters if inspect.isclass(self.definition) else parameters[1:])

    def configured(self, options: Mapping[str, Any]) -> Formula:
        for name, parameter in self.options.items():
            if parameter.default is parameter.empty and name not in options:
                raise ValueError(f'loss_type="{self.name}" needs the option {name}; pass it to PolicyLoss.')
        make = self.definition if isinstance(self.definition, type) else partial(partial, self.definition)
        return make(**options)


BUILT_IN: dict[str, Objective] = {}
_OBJECTIVES: dict[str, Objective] = {}


def register(name: str, normalizer: str, *, built_in: bool, **traits: Any) -> Callable[[Definition], Definition]:
    def decorate(definition: Definition) -> Definition:
        earlier = _OBJECTIVES.get(name)
        # A user's name wins over ours. A notebook cell may run again, so a module can also redefine its own objective.
        if earlier is not None and not earlier.built_in and earlier.definition.__module__ != definition.__module__:
            raise ValueError(
                f'The name "{name}" is taken by an objective of {earlier.definition.__module__}; pick another.'
            )
        _OBJECTIVES[name] = Objective(name, definition, normalizer, built_in=built_in, **traits)
        if built_in:
            BUILT_IN[name] = _OBJECTIVES[name]
        return definition

    return decorate


def objective(
    name: str, *, normalizer: str = "token_mean", needs: str = "token", entropy_gradient: bool = False
) -> Callable[[Definition], Definition]:
    """Register a function from `Tokens` to each token's loss, or a class whose instances are one, as a `loss_type`.

    It may also return `(losses, {"name": values})`, and each token mean of `values` is then a metric.

    The function's other parameters, or the class's, become options of `PolicyLoss`. If the objective or one of its
    options has the name of a built-in one, the name then means yours.

    `needs` says what must be known to find one token's gradient: that "token", its "sequence" or the whole "batch".
    `entropy_gradient` says that the result is differentiated through `tokens.entropy`. A wrong declaration costs time
    and warns; the gradient is right.
    """
    if not isinstance(name, str):
        raise TypeError('objective takes the name first: write @objective("my_loss").')
    check_choice("normalizer", normalizer, NORMALIZERS)
    check_choice("needs", needs, ("token", "sequence", "batch"))
    check_flag("entropy_gradient", entropy_gradient)
    return register(name, normalizer, needs=needs, entropy_gradient=entropy_gradient, built_in=False)


@cache
def built_in_options() -> set[str]:
    return {name for built_in in BUILT_IN.values() for name in built_in.options}


def find(loss_type: str | Callable[..., Any] | Objective) -> Objective:
    if isinstance(loss_type, Objective):
        return loss_type
    if isinstance(loss_type, str):
        check_choice("loss_type", loss_type, _OBJECTIVES)
        return _OBJECTIVES[loss_type]
    for registered in reversed(_OBJECTIVES.values()):
        if registered.definition is loss_type and not registered.built_in:
            return registered
    raise TypeError(
        f"loss_type={loss_type!r} is neither a name nor a function or class under @objective; pass one of "
        f"{', '.join(_OBJECTIVES)}, and options as keywords."
    )
