"""The RLTT example, in waves, against one dense batch over two updates."""

import pytest
import torch
import torch.distributed as dist

from docs.examples.looped import LoopedModel, Rollouts, accumulate, random_rollouts
from fused_head import PolicyLoss

from .cases import DEVICE, relative_error


def dense_backward(model, rollouts):
    ids = torch.cat([rollouts.prompts[rollouts.prompt_ids], rollouts.suffixes], 1)
    logits = model.head(model(ids[:, :-1])[0][:, :, -rollouts.suffixes.shape[1] :])
    logps = logits.to(torch.promote_types(logits.dtype, torch.float32)).log_softmax(-1)
    logps = logps.gather(-1, rollouts.suffixes.expand(3, -1, -1)[..., None])[..., 0]
    advantages = torch.empty_like(rollouts.rewards, dtype=torch.float64)
    for prompt in rollouts.prompt_ids.unique():
        rewards = rollouts.rewards[rollouts.prompt_ids == prompt].double()
        advantages[rollouts.prompt_ids == prompt] = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    mixed = (logps[0] + 2 * logps[1] + 3 * logps[2]) / 6
    (-(advantages[:, None] * mixed)[rollouts.mask].mean()).backward()


def gradients(dtype, backward, device):
    """Each update's gradient. The weights start on the grid of bf16, so that all dtypes begin alike."""
    torch.manual_seed(0)
    model = LoopedModel().bfloat16().to(device, dtype)
    optimizer, found = torch.optim.SGD(model.parameters(), lr=0.1), []
    for update in range(2):
        backward(model, Rollouts(*(each.to(device) for each in vars(random_rollouts(update)).values())))
        found.append(torch.cat([each.grad.flatten() for each in model.parameters()]))
        optimizer.step()
        optimizer.zero_grad()
    return found


def errors(dtype, backend="auto", group=None, device=DEVICE):
    """For each update, our error and its bound."""

    def in_waves(model, rollouts):
        if group is not None:
            mine = slice(dist.get_rank(group), None, dist.get_world_size(group))
            rollouts = Rollouts(rollouts.prompts, *(each[mine] for each in list(vars(rollouts).values())[1:]))
        loss_fn = PolicyLoss("rltt", loop_weight_exponent=1, backend=backend, chunk_size=48)
        accumulate(model, rollouts, loss_fn, wave_tokens=30, group=group, loss_scale=8.0)
        for each in model.parameters():
            each.grad /= 8
            if group is not None:
                dist.all_reduce(each.grad, group=group)

    ours, plain = (gradients(dtype, backward, device) for backward in (in_waves, dense_backward))
    if dtype == torch.float32:
        return [(relative_error(a, b.double()), 1e-6) for a, b in zip(ours, plain, strict=True)]
    exact = gradients(torch.float64, dense_backward, device)
    return [(relative_error(a, c), 1.25 * relative_error(b, c)) for a, b, c in zip(ours, plain, exact, strict=True)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_waves_equal_one_dense_batch(backend, dtype):
    found = errors(dtype, backend)
    print(found)
    assert all(error <= bound for error, bound in found), found
