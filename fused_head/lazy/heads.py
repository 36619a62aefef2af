"""Making a head return lazy logits. Its own forward and its hooks still run: only its last matmul is put off."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..engine import Head, LowRankHead, autocast_dtype, matmul_dtype
from ..inputs.modules import fixed_down, is_freed_after_forward, is_lora, read_module
from ..utils.ranks import is_distributed
from ..utils.tracing import has_fixed_shapes
from .guard import WeightGuard
from .logits import lazy_logits
from .record import HeadCall, LazyOptions, Record, name_of

# Up to this many rows, real logits are quicker, and small.
FEW_ROWS = 256
OPERANDS = {"linear": ("input", "weight", "bias"), "matmul": ("input", "other"), "mm": ("input", "mat2")}


@dataclass
class ModelCall:
    """One call of the model that the head belongs to."""

    is_lazy: bool = True
    # Whether the logits are read before the call returns, and by nothing but `run_on_logits`.
    is_for_head_fn: bool = False
    # Whether FSDP frees the head's weight before the model's forward ends.
    frees_weight: bool = True
    has_returned: bool = False
    head_calls: list[HeadCall] = field(default_factory=list)


@dataclass
class HeadSettings:
    """Without `options`, the head is lazy only in a `model_call` that asks for it."""

    options: LazyOptions | None = None
    model_call: ModelCall | None = None
    has_run: bool = False
    is_running: bool = False
    warned: list[str] = field(default_factory=list)


def make_lazy(head: nn.Module, settings: HeadSettings) -> None:
    """In place. It may be repeated, as it must be once something has wrapped the head or its forward."""
    if isinstance(head, nn.ModuleList):
        for layer in head:
            make_lazy(layer, settings)
        return
    # These wrappers' own forwards shard the weight, or run the head again.
    while inner := head._modules.get("_fsdp_wrapped_module") or head._modules.get("_checkpoint_wrapped_module"):
        head = inner
    if getattr(vars(head).get("forward"), "settings", None) is not settings:
        restore(head)
        vars(head)["forward"] = LazyForward(head, settings)


def restore(head: nn.Module) -> None:
    for module in head.modules():
        if isinstance(forward := vars(module).get("forward"), LazyForward):
            del vars(module)["forward"]
            if forward.replaced is not None:
                vars(module)["forward"] = forward.replaced


class LazyForward:
    """`replaced` is the forward that the module had of its own, if any."""

    def __init__(self, module: nn.Module, settings: HeadSettings) -> None:
        self.module, self.settings, self.replaced = module, settings, vars(module).get("forward")
        self.vocabulary = max(
            (layer.out_features for layer in module.modules() if isinstance(layer, nn.Linear)), default=0
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        settings = self.settings
        settings.has_run = True
        is_lazy = settings.options is not None if settings.model_call is None else settings.model_call.is_lazy
        if not is_lazy or settings.is_running:
            return self._stock(*args, **kwargs)
        return (_run_lazily if has_fixed_shapes(None) else _outside_the_graph)(self, args, kwargs)

    def _stock(self, *args: Any, **kwargs: Any) -> Any:
        if self.replaced is not None:
            return self.replaced(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)


def _run_lazily(forward: LazyForward, args: Any, kwargs: Any) -> Any:
    module, settings = forward.module, forward.settings
    options, is_for_head_fn = _options(module, settings), getattr(settings.model_call, "is_for_head_fn", False)
    hidden = args[0] if args and isinstance(args[0], Tensor) else None
    if not torch.compiler.is_dynamo_compiling():
        if torch._C._are_functorch_transforms_active() or torch.jit.is_tracing() or torch.compiler.is_exporting():
            return forward._stock(*args, **kwargs)
        has_option = is_for_head_fn or options.changes_loss or options.engine_options
        if hidden is not None and not (has_option or hidden.is_nested) and hidden.shape[:-1].numel() <= FEW_ROWS:
            return forward._stock(*args, **kwargs)
    if is_for_head_fn and "adapter_names" in kwargs:
        raise ValueError(
            "adapter_names gives each row a head of its own, and head_fn takes one head for the batch; call "
            "set_adapter and score each adapter's rows apart, or keep adapters off the head."
        )
    matmuls = _Matmuls(forward, options)
    takes_only_hidden = hidden is not None and len(args) == 1 and not kwargs
    if takes_only_hidden and forward.replaced is None and _is_plain(module) and _is_usable(hidden, module.weight):
        return matmuls.logits(hidden, module.weight, module.bias)
    if takes_only_hidden and is_lora(module) and (head := _lora_head(module, is_for_head_fn)) is not None:
        return matmuls.logits_of(args[0].to(head.weight.device), head)
    # Without gradients, transformers' tensor parallelism would hide that the weight is sharded.
    hides_shards = is_distributed(getattr(module, "weight", None)) and not torch.is_grad_enabled()
    settings.is_running = True
    try:
        with matmuls, torch.set_grad_enabled(torch.is_grad_enabled() or hides_shards):
            output = forward._stock(*args, **kwargs)
    finally:
        settings.is_running = False
    if not matmuls.call.is_lazy and not is_for_head_fn and isinstance(output, Tensor) and not has_fixed_shapes(None):
        matmuls.call.operation = f"the forward of the head, a {type(module).__name__}, which has no plain linear layer"
        matmuls.call.warn_of_full_logits(output.shape, output.device)
        if output.requires_grad:
            output.register_hook(lambda _: matmuls.call.check_options())
    return output.detach() if hides_shards else output


_outside_the_graph = torch.compiler.disable(_run_lazily)


def _options(module: nn.Module, settings: HeadSettings) -> LazyOptions:
    if settings.options is None or getattr(settings.model_call, "is_for_head_fn", False):
        return LazyOptions()
    # peft's new layers start in training mode, whatever the model's is.
    is_training = all(layer.training for layer in module.modules() if isinstance(layer, nn.Linear))
    return settings.options if is_training else LazyOptions(engine_options=settings.options.engine_options)


def _is_plain(module: nn.Module) -> bool:
    return type(module).forward is nn.Linear.forward and nn.Linear.forward.__module__ == nn.Linear.__module__


def _lora_head(module: Any, is_for_head_fn: bool) -> Head | None:
    """None for an adapter that the engine cannot take. Its own forward then gives real logits."""
    try:
        return read_module(module)
    except (TypeError, ValueError):
        if is_for_head_fn:
            raise
        return None


def _is_usable(hidden: Any, weight: Any) -> bool:
    if is_distributed(weight):
        is_by_column = weight.device_mesh.ndim == 1 and weight.placements[0].is_shard(0)
        return (
            is_by_column
            and is_distributed(hidden)
            and hidden.placements[0].is_replicate()
            and not has_fixed_shapes(None)
        )
    is_plain = type(weight) in (Tensor, nn.Parameter) and not (
        weight.is_meta or hidden.is_nested or is_distributed(hidden)
    )
    are_floats = all(operand.is_floating_point() and operand.element_size() > 1 for operand in (hidden, weight))
    return is_plain and are_floats and hidden.shape[-1:] == weight.shape[1:] and hidden.device == weight.device


class _Matmuls(TorchFunctionMode):
    """Makes lazy logits of a product with the vocabulary's rows, while one call of a head runs."""

    def __init__(self, forward: LazyForward, options: LazyOptions) -> None:
        self.module, self.vocabulary, self.model_call = forward.module, forward.vocabulary, forward.settings.model_call
        self.call = HeadCall(options, forward.settings.warned)
        if self.model_call is not None:
            self.model_call.head_calls.append(self.call)
        self.widened: list[tuple[Tensor, Tensor]] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if name in OPERANDS and "out" not in kwargs:
            given = dict(zip(OPERANDS[name], args, strict=False)) | kwargs
            hidden, matrix, bias = given["input"], given[OPERANDS[name][1]], given.get("bias")
            weight = matrix if name == "linear" or matrix.dim() != 2 else matrix.T
            if weight.shape[:-1] == (self.vocabulary,) and _is_usable(hidden, weight):
                dtype = kwargs.get("out_dtype") or matmul_dtype(hidden, weight)
                if autocast_dtype(hidden.device) is None:
                    hidden, weight = self._narrow(hidden), self._narrow(weight)
                return self.logits(hidden, weight, bias, dtype)
        result = func(*args, **kwargs)
        if name in ("float", "to") and (args[0].dtype, result.dtype) == (torch.bfloat16, torch.float32):
            self.widened.append((result, args[0]))
        return result

    def _narrow(self, operand: Tensor) -> Tensor:
        """A head may widen its operands to get float32 logits. The engine has those from the quicker bf16 matmul."""
        for wide, narrow in self.widened:
            is_unchanged = wide is operand and (wide.is_inference() or not wide._version)
            if is_unchanged and (wide.device, wide.requires_grad) == (
                narrow.device,
                narrow.requires_grad and torch.is_grad_enabled(),
            ):
                return narrow
        return operand

    def logits(self, hidden: Any, weight: Any, bias: Any, dtype: torch.dtype | None = None) -> Tensor:
        if not is_distributed(weight):
            return self.logits_of(hidden, Head(weight, bias=bias), dtype)
        from .sharded import sharded_logits

        mesh, local_bias = weight.device_mesh, None if bias is None else bias.to_local()
        # The engine adds the ranks' parts of dX, so that gradient is replicated too.
        record = self._record(hidden.to_local(), Head(weight.to_local(), bias=local_bias, group=mesh.get_group()))
        return sharded_logits(replace(record, vocabulary=weight.shape[0]), dtype or matmul_dtype(hidden, weight), mesh)

    def logits_of(self, hidden: Tensor, head: Head, dtype: torch.dtype | None = None) -> Tensor:
        return lazy_logits(self._record(hidden, head), dtype or matmul_dtype(hidden, head.weight))

    def _record(self, hidden: Tensor, head: Head) -> Record:
        """With copies of what may change, or be freed, before the logits are read."""
        self.call.is_lazy, self.call.autocast_dtype = True, autocast_dtype(hidden.device)
        low_rank = head.down(hidden) if isinstance(head, LowRankHead) else None
        is_read_at_once = self.model_call is not None and self.model_call.is_for_head_fn
        head, guard = head if head.bias is None else replace(head, bias=head.bias.clone()), None
        if is_freed_after_forward(self.module):
            is_trained = torch.is_grad_enabled() and any(weight.requires_grad for weight in self.module.parameters())
            # A head that is not trained may be a teacher's, which `head_fn` returns.
            if not (is_read_at_once and is_trained and self.model_call and not self.model_call.frees_weight):
                head = replace(head, weight=head.weight.clone())
                if is_read_at_once and isinstance(head, LowRankHead):
                    head = replace(head, down=fixed_down(self.module))
        elif not (is_read_at_once or torch.compiler.is_dynamo_compiling()):
            guard = WeightGuard(head.weight, self.model_call)
        return Record(self.call, hidden.clone(), head, low_rank, guard)


def vocabulary_slice(call: HeadCall, hidden: Tensor, head: Head, dtype: torch.dtype | None) -> Tensor:
    """Lazy logits for a layer that is no `nn.Linear`. Under `head.group` they are this rank's columns."""
    call.is_lazy, call.autocast_dtype = True, autocast_dtype(hidden.device)
    head = head if head.bias is None else replace(head, bias=head.bias.clone())
    record = Record(
        call, hidden.clone(), head, weight_guard=WeightGuard(head.weight, None), is_slice=head.group is not None
    )
    return lazy_logits(record, dtype or matmul_dtype(hidden, head.weight))
