"""Running our work in place of a head's forward, and so inside the hooks that gather and shard its weight."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from ... import Head
from ...engine import LowRankHead
from ...inputs.modules import has_backward_hooks, inside_peft_wrapper, is_zero3, read_module
from ...utils.ranks import is_distributed
from .logits import Transform, Unreproducible, known_logits

# The modules whose heads `read_module` knows by their source.
KNOWN_FORWARDS = {"torch.nn.modules.linear", "peft.tuners.lora.layer", "peft.tuners.trainable_tokens.layer"}


class HeadCall:
    """One forward pass in which the head runs `work`, and hands the rest of the model a few known logits.

    Afterwards `result` is that of `work`, `output` is the model's, and the model has turned `given` into `logits`.
    `thorough` checks the head's forward even if nothing has patched it.
    """

    def __init__(self, model: Any, work: Callable[[Tensor, Head], Any], thorough: bool = False) -> None:
        self.work, self.thorough = work, thorough
        self.outer = model.get_output_embeddings()
        self.module: Any = unwrapped(self.outer)[-1]
        self.count = 0

    def run(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "HeadCall":
        with self._intercepting():
            self.output = forward(*args, **kwargs | {"return_dict": True})
        self._finish()
        return self

    @contextmanager
    def _intercepting(self) -> Iterator[None]:
        module, outer = self.module, self.outer
        if any(map(has_backward_hooks, unwrapped(outer))):
            raise Unreproducible(
                "its head has a backward hook, and no gradient of the logits is formed; remove it, or register it on "
                "the head's weight"
            )
        # accelerate loads an offloaded weight in a forward of its own, which calls this one.
        slot = "_old_forward" if hasattr(module, "_hf_hook") else "forward"
        own, self.forward = vars(module).get(slot), getattr(module, slot)
        setattr(module, slot, self._inside)
        try:
            with (
                outer.register_forward_pre_hook(_check_arguments, with_kwargs=True),
                outer.register_forward_hook(self._after_hooks),
            ):
                yield
        finally:
            if own is None:
                delattr(module, slot)
            else:
                setattr(module, slot, own)

    @torch.compiler.disable
    def _inside(self, hidden: Any) -> Tensor:
        local, head = _local_inputs(self.module, hidden)
        if is_patched(self.forward) or (self.thorough and head.group is None):
            local = local.to(_checked_input_dtype(self.module, self.forward, hidden, head))
        result = self.work(local, head)
        if _is_freed_after_forward(self.module) and not _is_trained(self.module):
            result = tree_map_only(Head, partial(_copied, self.module), result)
        vocabulary = len(head.weight if head.group is None else self.module.weight)
        self.whole = self.part = logits = known_logits(vocabulary, local)
        if is_distributed(hidden):
            from torch.distributed.tensor import Shard, distribute_tensor

            logits = distribute_tensor(logits, hidden.device_mesh, [Shard(2)], src_data_rank=None)
            self.part = logits.to_local()
        logits, self.result = tied(logits.clone(), result)
        self.node, self.count = logits.grad_fn, self.count + 1
        return logits

    @torch.compiler.disable
    def _after_hooks(self, _module: nn.Module, _inputs: Any, logits: Tensor) -> Tensor:
        if not self.count:
            return logits
        self.given = self.part if logits.shape == self.part.shape else self.whole
        logits, self.result = tied(logits, self.result)
        if logits.dtype != self.given.dtype and logits.shape == self.given.shape and not is_distributed(logits):
            # FSDP2's output_dtype has rounded the known logits, which would blur the scale that is read from them.
            given = self.given.to(logits.device)
            return torch.where(logits == given.to(logits.dtype), given, logits)
        return logits

    @torch.compiler.disable
    def _finish(self) -> None:
        if self.count != 1 or not hasattr(self, "given"):
            raise Unreproducible(
                f"its forward calls get_output_embeddings() {self.count} times, and not once; undo any patch that "
                "goes round the head"
            )
        logits = self.output["logits"]
        if trained_inputs(logits, stop=self.node):
            raise Unreproducible(
                "it applies a trained parameter after its head, which would get no gradient; freeze it"
            )
        self.logits = (logits.full_tensor() if is_distributed(logits) else logits).detach()


def _is_freed_after_forward(module: nn.Module) -> bool:
    """Whether FSDP, of either version, or ZeRO-3 holds its parameters."""
    return hasattr(module, "_is_fsdp_managed_module") or any(map(is_zero3, module.parameters()))


def _is_trained(module: nn.Module) -> bool:
    return torch.is_grad_enabled() and any(weight.requires_grad for weight in module.parameters())


def _copied(module: nn.Module, head: Head) -> Head:
    """A head that outlives the forward of `module`, as a teacher's must."""
    head = replace(head, weight=head.weight.clone(), bias=None if head.bias is None else head.bias.clone())
    if not isinstance(head, LowRankHead):
        return head
    # Without dropout `down` is linear, so the identity gives its matrix. `up` is a copy already.
    with evaluating(module):
        matrix = head.down(torch.eye(head.weight.shape[1], dtype=head.weight.dtype, device=head.weight.device))
    return replace(head, down=lambda hidden: hidden.to(matrix.dtype) @ matrix)


def _check_arguments(_module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if "adapter_names" in kwargs:
        raise ValueError(
            "adapter_names gives each row a head of its own, and head_fn takes one head for the batch; call "
            "set_adapter and score each adapter's rows apart, or keep adapters off the head."
        )
    if len(args) != 1 or kwargs:
        raise Unreproducible("its head takes more than the hidden states; use the model's own logits")


@contextmanager
def probing(model: nn.Module) -> Iterator[None]:
    """A forward pass in here leaves no trace."""
    try:
        with torch.no_grad(), evaluating(model):
            yield
    finally:
        # Autocast would reuse the weights that it has cast here, which have no gradient.
        torch.clear_autocast_cache()


def probe(model: Any, forward: Callable[..., Any], ids: Tensor, **inputs: Any) -> HeadCall:
    """Its result is the head's input."""
    call = HeadCall(model, lambda hidden, _: hidden, thorough=True)
    with probing(model):
        call.run(forward, input_ids=ids, **inputs | {"use_cache": False})
    if call.result.shape[:-1] != ids.shape:
        raise Unreproducible(f"its head takes {tuple(call.result.shape)} for input_ids of {tuple(ids.shape)}")
    return call


@torch.compiler.disable
def find_transform(
    model: Any, forward: Callable[..., Any], rows: int, device: torch.device, length: int = 4
) -> Transform:
    call = probe(model, forward, torch.arange(length, device=device).repeat(rows, 1) % 4)
    return Transform.fit(call.given, call.logits)


def unwrapped(module: nn.Module) -> list[nn.Module]:
    """The module, and then what is inside each of FSDP1's and peft's wrappers. The last is the head itself."""
    inner = module._modules.get("_fsdp_wrapped_module") or inside_peft_wrapper(module)
    return [module] if inner is None else [module, *unwrapped(inner)]


def is_bare_linear(module: Any) -> bool:
    """Whether it is an `nn.Linear`, perhaps with a forward of its own, that holds only a weight and a bias."""
    if not isinstance(module, nn.Linear):
        return False
    return {*module._parameters, *module._buffers, *module._modules} <= {"weight", "bias", "_flat_param"}


def _local_inputs(module: Any, hidden: Any) -> tuple[Tensor, Head]:
    """Plain tensors from a head's input and parameters. Inside its forward, only tensor parallelism leaves DTensors."""
    weight: Any = module.weight if isinstance(module, nn.Linear) else None
    own_forward = type(module).forward is not nn.Linear.forward
    if not is_distributed(weight) or (own_forward and not is_bare_linear(module)):
        try:
            # A subclass's forward counts as a patch, and so is compared with the head in each call.
            head = read_module(module, trust_forward=is_bare_linear(module))
        except (TypeError, ValueError) as error:
            raise Unreproducible(str(error).rstrip(".")) from error
        # Under device_map, the base layer of an adapted head would move its input itself.
        return hidden.to(head.weight.device), head
    mesh = weight.device_mesh
    if mesh.ndim != 1 or not weight.placements[0].is_shard(0):
        raise ValueError(
            f"The head's weight is placed as {weight.placements}; shard it over the vocabulary alone, as "
            "ColwiseParallel does."
        )
    if is_distributed(hidden):
        # The engine adds the ranks' parts of dX, so its gradient is replicated too.
        hidden = hidden.full_tensor()
    bias = None if module.bias is None else module.bias.to_local()
    return hidden, Head(weight.to_local(), bias=bias, group=mesh.get_group())


def is_patched(forward: Any) -> bool:
    """Whether a head's forward was replaced, on the module or on its class."""
    homes = {getattr(function, "__globals__", {}).get("__name__") for function in (forward, nn.Linear.forward)}
    return not homes <= KNOWN_FORWARDS


def _checked_input_dtype(module: nn.Module, forward: Any, hidden: Tensor, head: Head) -> torch.dtype:
    """The dtype in which `forward` reads its input. It is refused unless it computes `head` and trains the same."""
    if is_distributed(hidden):
        raise Unreproducible(
            "its tensor-parallel head has a forward of its own; restore nn.Linear's, or do not shard it"
        )
    noise = torch.randn(1, 4, hidden.shape[-1], generator=torch.Generator().manual_seed(0), device="cpu")
    # The large rows show a cap or a clamp.
    noise = noise * torch.tensor([1, 1, 16, 256], device="cpu")[:, None]
    noise = noise.to(head.weight.device, hidden.dtype).requires_grad_()
    # LoRA's dropout is part of the head, and would draw anew for each side.
    with evaluating(module) if isinstance(head, LowRankHead) else nullcontext():
        theirs = forward(noise)
        ours = nn.functional.linear(noise.to(head.weight.dtype), head.weight, head.bias)
        if isinstance(head, LowRankHead):
            ours = ours + head.down(noise[0]) @ head.up.T
        # A head with a float32 output may take float32 hidden states, and round them to its weight's dtype.
        narrower = head.weight.element_size() < hidden.element_size() and head.group is None
        rounds_input = narrower and torch.equal(theirs, forward(noise.to(head.weight.dtype).to(hidden.dtype)))
    theirs = theirs.full_tensor() if is_distributed(theirs) else theirs
    if head.group is not None and theirs.shape != ours.shape:
        # transformers' tp_plan gathers the ranks' logits.
        theirs = theirs.chunk(head.group.size(), -1)[head.group.rank()]
    rounding = 2 * max(torch.finfo(theirs.dtype).eps, torch.finfo(ours.dtype).eps) + 1e-5
    if (
        theirs.shape != ours.shape
        or ((theirs - ours).abs().amax(-1) > rounding * ours.abs().amax(-1)).any()
        or trained_inputs(theirs) != trained_inputs(ours)
    ):
        raise Unreproducible(
            "the forward of its head is not the linear map of that head's weight; undo what has patched it, or use "
            "the model's own logits"
        )
    return head.weight.dtype if rounds_input else hidden.dtype


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


def trained_inputs(output: Tensor, stop: Any = None) -> set[Any]:
    """The graph's nodes for the parameters that `output` depends on, other than through the node `stop`."""
    seen, waiting = {None, stop}, [output.grad_fn]
    while waiting:
        node: Any = waiting.pop()
        # A compiled region is one node, which does not say which of its inputs an output depends on.
        if node not in seen and "CompiledFunction" not in node.name():
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return {node for node in seen if hasattr(node, "variable")}


def tied(anchor: Tensor, result: Any) -> tuple[Tensor, Any]:
    """Pass `anchor` and the result through one node of the graph.

    FSDP gathers a weight for the backward pass when the gradient of the module's output arrives. With one such node on
    each side of its hooks, that happens before the result's gradient goes on, and the hooks only ever see the anchor.
    """
    leaves, structure = tree_flatten(result)
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.requires_grad]
    if places:
        anchor, *copies = _Tie.apply(anchor, *(leaves[place] for place in places))
        for place, leaf in zip(places, copies, strict=True):
            leaves[place] = leaf
    return anchor, tree_unflatten(leaves, structure)


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(torch.zeros_like(anchor))
        ctx.set_materialize_grads(False)
        return tuple(tensor.clone() for tensor in (anchor, *tensors))

    @staticmethod
    def backward(ctx: Any, _: Tensor | None, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return *ctx.saved_tensors, *gradients
