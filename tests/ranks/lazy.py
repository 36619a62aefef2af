"""`accelerate_model` on a wrapped or sharded model, against the stock model in the same layout."""

from contextlib import nullcontext
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, loss_parallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from fused_head import accelerate_model

from ..integrations.models import batch, gradient_error, gradients, tiny
from ..lazy_cases import formations


def own_loss(model, inputs):
    return model(**inputs).loss


def outside(model, inputs, read=F.cross_entropy):
    logits = model(inputs["input_ids"], inputs["attention_mask"]).logits
    return read(logits[:, :-1].flatten(0, 1).float(), inputs["labels"][:, 1:].flatten())


def log_probs(logits, labels):
    """Of several chunks, so that the backward pass reads the weight again."""
    return logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[:, None]).exp().mean()


def on_real_logits(logits, labels):
    return F.cross_entropy(logits.clamp(max=4), labels)


LOSSES = [own_loss, outside, partial(outside, read=log_probs), partial(outside, read=on_real_logits)]


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def check(build, wrap, losses=LOSSES, own_batch=True, fused=True, around=nullcontext):
    """An update with each loss, and then an evaluation. Only the last of `LOSSES` may form logits."""
    inputs = batch(seed=dist.get_rank() * own_batch)
    stock, ours = wrap(build()), wrap(accelerate_model(build(), engine_options={"chunk_size": 4}))

    def update(model, loss):
        model.zero_grad()
        with around():
            value = loss(model, inputs)
            found = gradients(model, value)
        torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], lr=0.1).step()
        return whole(value), {name: whole(gradient) for name, gradient in found.items()}

    for loss in losses:
        with formations() as formed:
            found = update(ours, loss)
        expected = update(stock, loss)
        torch.testing.assert_close(found[0], expected[0])
        assert gradient_error(found[1], expected[1]) < 2e-5
        assert bool(formed) == (loss is LOSSES[-1] or not fused), formed
    with torch.no_grad(), around(), formations() as formed:
        torch.testing.assert_close(*(whole(losses[0](model.eval(), inputs)) for model in (ours, stock)))
    assert bool(formed) != fused


def mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def lazy_ddp(**options):
    check(partial(tiny, "gemma2"), partial(DistributedDataParallel, **options))


def lazy_fsdp2(unit, lora=False):
    def build():
        model = tiny("granite", tie_word_embeddings=unit == "tied")
        if lora:
            import peft

            peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False), model)
        return model

    def wrap(model):
        units = {"own": model.lm_head, "with the norm": [model.model.norm, model.lm_head]}
        units["tied"] = [model.model.embed_tokens, model.model.norm, model.lm_head]
        for each in [*model.model.layers, *([units[unit]] if unit in units else []), model]:
            fully_shard(each, mesh=mesh(), reshard_after_forward=True)
        return model

    check(build, wrap)


def lazy_fsdp1():
    def wrap(model):
        units = [*model.model.layers, model.lm_head]
        return FullyShardedDataParallel(
            model,
            auto_wrap_policy=lambda module, recurse, **_: recurse or module in units,
            device_id=torch.device("cpu"),
        )

    check(partial(tiny, "phi"), wrap)


def lazy_tensor_parallel(output):
    """The head's output is "gathered", a "DTensor" under `loss_parallel`, or each rank's own "slice"."""
    options = {"gathered": dict(output_layouts=Replicate()), "DTensor": dict(use_local_output=False), "slice": {}}

    def wrap(model):
        return parallelize_module(model, mesh(), {"lm_head": ColwiseParallel(**options[output])})

    build = partial(tiny, "phi" if output == "gathered" else "granite", vocab_size=101 if output == "gathered" else 104)
    if output == "gathered":
        check(build, wrap, own_batch=False)
    elif output == "DTensor":
        check(build, wrap, [outside, LOSSES[-1]], own_batch=False, around=loss_parallel)
    else:
        check(build, wrap, [partial(outside, read=lambda logits, _: logits.logsumexp(-1).mean())], False, fused=False)


def lazy_tp_plan():
    alone, config = tiny("granite", num_key_value_heads=4), dict(tp_size=dist.get_world_size())

    def build():
        weights = {name: weight.clone() for name, weight in alone.state_dict().items()}
        parallel = transformers.distributed.DistributedConfig(**config)
        return type(alone).from_pretrained(None, config=alone.config, state_dict=weights, distributed_config=parallel)

    check(build, lambda model: model, own_batch=False)
