"""What both losses share: how they hold their options, and the steps of a call."""

from collections.abc import Callable, Collection, Mapping
from difflib import get_close_matches
from numbers import Real
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import torch
from torch import nn

from .engine import Stats, WarnOnce
from .inputs import Arguments, Batch, Layout, enter
from .losses.batch_loss import BatchLoss
from .losses.config import LossConfig
from .losses.terms import Denominators
from .step import LogicalStep, denominators_for, micro_batch_denominator
from .utils.tracing import has_fixed_shapes, untraceable


class LossModule(nn.Module):
    """A loss whose options are attributes. A subclass gives `_configure` and `_output`; its `forward` calls `_run`.

    A compiled graph holds each number as a constant. So once a numeric option has been assigned, a graph gets it as a
    tensor, and later values need no new graph.
    """

    _advice: ClassVar[str]  # for a user whose gradient could not be predicted
    _config: LossConfig
    _warning: WarnOnce
    _assigned: frozenset[str]  # the numeric options that a graph gets as tensors
    _graph_config: Any  # `_config` with those tensors, once a graph has asked for it
    _graph_device: torch.device | None
    _key: str

    def __init__(self, loss_type: Any, options: Mapping[str, Any]) -> None:
        _refuse_in_a_whole_graph("the building of a loss")
        super().__init__()
        self._start(loss_type, options)

    def _configure(self, loss_type: Any, options: Mapping[str, Any]) -> LossConfig:
        raise NotImplementedError

    def _output(self, loss: BatchLoss, stats: Stats) -> Any:
        raise NotImplementedError

    def _options_of_other_types(self) -> Collection[str]:
        """Names that `_configure` refuses better than a guess at a misspelling could."""
        return ()

    def update(self, **options: Any) -> None:
        """Change several options at once, `loss_type` too. None takes an option back, as if it had never been given.

        They are checked together. After an error, nothing has changed.
        """
        _refuse_in_a_whole_graph("the change of an option")
        kept = {name: value for name, value in self._config.options.items() if name not in options}
        known = {*self._config.values(), *self._options_of_other_types()}
        self._change(kept, {name: value for name, value in options.items() if value is not None or name not in known})

    def extra_repr(self) -> str:
        options = {"loss_type": self.loss_type, **self._config.options}
        return ", ".join(f"{name}={value!r}" for name, value in options.items())

    def __getattr__(self, name: str) -> Any:
        values = self._config.values() if "_config" in vars(self) and name[:1] != "_" else {}
        return values[name] if name in values else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_config" in vars(self) and name not in vars(self):
            options = self._config.values()
            if name in options or name in self._options_of_other_types():
                _refuse_in_a_whole_graph("the change of an option")
                return self._change(self._config.options, {name: value})
            self._refuse_misspelt_option(name, value, options)
        super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *self._config.values()})

    def __getstate__(self) -> dict[str, Any]:
        """What `nn.Module` keeps, and the constructor's arguments."""
        state = {name: value for name, value in super().__getstate__().items() if name not in _REBUILT}
        return state | {"_arguments": {"loss_type": self._config.loss_type, **self._config.options}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: value for name, value in state.items() if name != "_arguments"})
        options = dict(state["_arguments"])
        self._start(options.pop("loss_type"), options)

    def _run(self, arguments: Arguments, step: LogicalStep | None) -> Any:
        return enter(self._compute, arguments.hidden, arguments, step)

    def _compute(self, arguments: Arguments, step: LogicalStep | None) -> Any:
        """1. Check the call and flatten it. 2. Run the engine, with a prediction of the gradient. 3. Take the loss."""
        config = self._config
        if torch.compiler.is_dynamo_compiling() and self._assigned:
            _prepare_for_graph(self._key, arguments.hidden.device)
            config = self._graph_config
        loss = self._prepare(config, arguments, step)
        return self._output(loss, loss.run(self._warning))

    def _prepare(self, config: LossConfig, arguments: Arguments, step: LogicalStep | None) -> BatchLoss:
        config.check_arguments(arguments)
        batch = Batch(
            arguments,
            config.engine,
            temperature=config.general.temperature,
            looped=config.objective.takes_loops,
            skip_zero_advantages=config.skips_zero_advantages,
            fractional_mask=config.fractional_mask,
            outputs=config.outputs,
            vocab_size=config.teacher.vocab_size,
        )
        denominators = self._denominators(config, batch.layout, step)
        is_local = config.objective.local and config.normalizer.normalizer == "token_mean"
        token_count = micro_batch_denominator(batch.layout, step) if is_local and step else denominators.tokens
        if batch.fixed:
            self._check_traceable(config, batch)
        return BatchLoss(config, batch, denominators, token_count)

    def _denominators(self, config: LossConfig, layout: Layout, step: LogicalStep | None) -> Denominators:
        needs_sequences = config.sums_sequences or config.normalizer.needs_sequences
        if needs_sequences and not layout.has_sequences:
            raise ValueError(
                f"{config.name}, with these options, depends on where sequences end, but hidden is a packed (N, H); "
                "pass cu_seqlens or segment_ids."
            )
        return denominators_for(layout, step, needs_sequences)

    def _check_traceable(self, config: LossConfig, batch: Batch) -> None:
        """Refuse what cannot run with fixed shapes."""

    @torch.compiler.disable
    def _start(self, loss_type: Any, options: Mapping[str, Any]) -> None:
        config, key = self._configure(loss_type, options).named(), str(id(self))
        vars(self).update(_config=config, _warning=WarnOnce(self._advice), _assigned=frozenset())
        vars(self).update(_graph_config=None, _graph_device=None, _key=key)
        _LOSSES[key] = self

    @torch.compiler.disable
    def _change(self, kept: Mapping[str, Any], changes: Mapping[str, Any]) -> None:
        options = {**kept, **changes}
        config = self._configure(options.pop("loss_type", self._config.loss_type), options).named()
        assigned = frozenset(name for name in (*self._assigned, *changes) if _is_number(options.get(name)))
        graph_config = None if self._graph_device is None else _for_graph(config, assigned, self._graph_device)
        vars(self).update(_config=config, _assigned=assigned, _graph_config=graph_config)

    def _refuse_misspelt_option(self, name: str, value: Any, options: Collection[str]) -> None:
        """Frameworks and subclasses keep things of their own on a module, so not every new name is a mistake."""
        has_own_code = any(_has_user_code(kind) for kind in type(self).__mro__)
        if has_own_code or name.startswith("_") or callable(value) or hasattr(self, name):
            return
        shortened = [option for option in options if len(name) > 2 and f"_{name}" in f"_{option}"]
        nearest = shortened or get_close_matches(name, options)
        if nearest or isinstance(value, float):
            nearest = nearest or get_close_matches(name, options, n=1, cutoff=0)
            raise ValueError(
                f'{type(self).__name__}(loss_type="{self.loss_type}") has no option "{name}"; the nearest is '
                f"{nearest[0]}. To keep a value of your own here, start its name with an underscore."
            )


_REBUILT = ("_config", "_warning", "_assigned", "_graph_config", "_graph_device", "_key")
# Dynamo hands only constants to a function that it runs while it traces, so such a function finds its loss here.
_LOSSES: WeakValueDictionary[str, LossModule] = WeakValueDictionary()
loss_by_key: Callable[[str], Any] = _LOSSES.__getitem__


def _refuse_in_a_whole_graph(what: str) -> None:
    if torch.compiler.is_dynamo_compiling() and has_fixed_shapes(None):
        raise untraceable(what, "Do that outside the compiled function, and only call the loss inside it")


@torch.compiler.assume_constant_result
def _prepare_for_graph(key: str, device: torch.device) -> None:
    """Dynamo runs this once for each graph. Later assignments keep `_graph_config` up to date."""
    loss = loss_by_key(key)
    if loss._graph_device != device:
        vars(loss).update(_graph_config=_for_graph(loss._config, loss._assigned, device), _graph_device=device)


@torch.inference_mode(False)
def _for_graph(config: LossConfig, assigned: Collection[str], device: torch.device) -> LossConfig:
    # A fill does not wait for the device, as a copy would.
    return config.with_tensors(
        {
            name: torch.full((), float(config.options[name]), dtype=torch.float64, device=device)
            for name in sorted(assigned)
        }
    ).named()


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _has_user_code(kind: type) -> bool:
    return issubclass(kind, LossModule) and kind.__module__.partition(".")[0] not in ("fused_head", "torch")
