"""More outputs, `grad_samples`, label smoothing and distillation on one rank's slice of the vocabulary."""

from functools import partial
from itertools import product

import pytest
import torch
import torch.distributed as dist

from fused_head import Head, token_stats

from .. import test_cross_entropy, test_distillation, test_score_ids, test_teacher_in_policy_loss
from ..cases import assert_matches, our_loss
from ..test_ties import tied


def check_slices(start, stop, dtype, backend):
    case, teacher = test_distillation.pair(dtype, bias=True, softcap=9.0)

    def mine(each, rows=slice(start, stop)):
        return each.but(
            weight=each.weight[rows], bias=each.bias[rows], transform=each.transform | dict(group=dist.group.WORLD)
        )

    def check(found, oracle):
        def sliced(dtype):
            exact = oracle(dtype)
            return exact | {name: exact[name][start:stop] for name in ("d_weight", "d_bias")}

        assert_matches(found, sliced, dtype)

    for options in ({}, dict(chunk_size=4), dict(grad_samples=300)):
        options |= dict(
            outputs=test_score_ids.NEW, score_ids=test_score_ids.score_ids_of(case), top=130, backend=backend
        )
        check(test_score_ids.ours(mine(case), **options), partial(test_score_ids.oracle, case, **options))

    whole, top = test_distillation.whole, test_distillation.top(teacher)
    for kind, given, everywhere, options in [
        ("forward_kl", whole(mine(teacher)), whole(teacher), {}),
        ("jsd", whole(mine(teacher)), whole(teacher), dict(temperature=2.0, cross_entropy_coef=0.3)),
        ("reverse_kl", top, top, {}),
        ("lk_alpha", whole(mine(teacher)), whole(teacher), {}),
        ("lk_lambda", *(whole(each) | dict(token_weights=case.noise(7)) for each in (mine(teacher), teacher)), {}),
    ]:
        found = test_distillation.ours(mine(case), given, kind, chunk_size=4, backend=backend, **options)
        check(found, partial(test_distillation.oracle, case, everywhere, kind, **options))
    weighted = dict(kind="reverse_kl", weights=case.noise(5), chunk_size=4, backend=backend)
    with pytest.warns(match="recomputing"):
        found = test_distillation.ours(mine(case), whole(mine(teacher)), **weighted)
    check(found, lambda dtype: test_distillation.oracle(case, whole(teacher), dtype=dtype, **weighted))

    for each, options in product([case, case.but(transform={})], [{}, dict(reduction="none"), dict(grad_samples=300)]):
        options = options | dict(weight=test_cross_entropy.class_weights(case), label_smoothing=0.2, z_loss_coef=0.01)
        found = test_cross_entropy.ours(mine(each), chunk_size=4, backend=backend, **options)
        check(found, partial(test_cross_entropy.oracle, each, **options))

    for given, everywhere in [(whole(mine(teacher)), whole(teacher)), (top, top)]:
        call, options = ("grpo", case.rollout("old")), dict(entropy_coef=0.1, chunk_size=4, backend=backend)
        found = test_teacher_in_policy_loss.ours(mine(case), given, *call, **options)
        check(found, partial(test_teacher_in_policy_loss.oracle, case, everywhere, *call, **options))

    part = mine(case)
    head = Head(part.weight, bias=part.bias, **part.transform)
    found = token_stats(case.hidden, head, case.ids, log_sum_sq_probs=True, backend=backend).log_sum_sq_probs

    def squares(dtype):
        return {"squares": (2 * case.logits(case.leaves(dtype)).log_softmax(-1)).logsumexp(-1).detach()}

    assert_matches({"squares": found}, squares, dtype)

    ties, is_top1 = tied(dtype)
    head = Head(ties.weight[start:stop], group=dist.group.WORLD)
    assert torch.equal(token_stats(ties.hidden, head, ties.ids, is_top1=True, backend=backend).is_top1, is_top1)

    shorter = mine(teacher, slice(start, stop - (start == 0)))
    with pytest.raises(ValueError, match="the same slice"):
        test_distillation.ours(mine(case), whole(shorter), "jsd", backend=backend)

    def on_the_first_rank(change, values):
        return change(values) if start == 0 else values

    def one_bit(hidden):
        nudged = hidden.clone()
        nudged[(*case.mask.nonzero()[0], 0)] *= 1 + torch.finfo(dtype).eps
        return nudged

    inputs = case.rollout("old")
    for change in (one_bit, torch.neg, lambda hidden: hidden.flip(-1), lambda hidden: hidden.roll(1, 1)):
        with pytest.raises(ValueError, match="differ in hidden"):
            our_loss(mine(case).but(hidden=on_the_first_rank(change, case.hidden)), "grpo", inputs, backend=backend)
    other = mine(teacher).but(hidden=on_the_first_rank(torch.neg, teacher.hidden))
    with pytest.raises(ValueError, match="differ in teacher_hidden"):
        test_distillation.ours(mine(case), whole(other), "jsd", backend=backend)
    with pytest.raises(ValueError, match="differ in token_weights"):
        other = top | dict(token_weights=on_the_first_rank(torch.neg, case.noise(7)))
        test_distillation.ours(mine(case), other, "jsd", backend=backend)
    other = top | dict(teacher_logps=on_the_first_rank(lambda logps: logps - 1, top["teacher_logps"]))
    with pytest.raises(ValueError, match="differ in teacher_logps"):
        test_distillation.ours(mine(case), other, "jsd", backend=backend)
    for name, values in inputs.items():
        with pytest.raises(ValueError, match="differ in advantages, rollout_weights or the old"):
            our_loss(mine(case), "grpo", inputs | {name: on_the_first_rank(torch.neg, values)}, backend=backend)
    # What a masked position holds is each rank's own affair.
    hidden = on_the_first_rank(lambda hidden: hidden.masked_fill(~case.mask[..., None], torch.nan), case.hidden)
    assert our_loss(mine(case).but(hidden=hidden), "grpo", inputs, backend=backend)["loss"].isfinite()
