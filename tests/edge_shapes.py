"""Every kernel on shapes that end inside a tile, for compute-sanitizer to watch. CONTRIBUTING.md has the command."""

import warnings

import torch

from . import test_cross_entropy, test_distillation, test_score_ids
from .cases import check_loss, check_stats, make_case, our_stats

SHAPES = [((1, 1), 1, 2), ((1, 3), 7, 129), ((2, 70), 100, 257), ((3, 47), 1030, 1031), ((3, 701), 9, 11)]


def exercise(shape, width, vocabulary):
    case = make_case(torch.bfloat16, shape, width, vocabulary, spread=1.0, bias=True)
    case = case.but(mask=torch.ones_like(case.mask))
    case.bias[-1] += 30 * (vocabulary > 200)
    check_loss(case, "sapo", case.rollout("old"), backend="triton", chunk_size=37)
    support = torch.stack([case.ids, case.ids * 0 + vocabulary - 1, case.ids * 0 - 1], -1)
    for options in ({}, dict(top_k=min(5, vocabulary - 1), top_p=0.99), dict(support_ids=support)):
        check_stats(case, ("logps", "full_logps"), backend="triton", chunk_size=37, **options)
    check_stats(case, ("logps", "entropy"), backend="triton")
    # With a slot for every entry the estimate is exact. With four, only the memory accesses can be checked.
    for options in ({}, dict(top_p=0.99)):
        options |= dict(backend="triton", chunk_size=37)
        if vocabulary <= 1024:
            check_stats(case, ("logps", "entropy", "full_logps"), grad_samples=max(vocabulary, 4), **options)
        assert our_stats(case, ("logps", "full_logps"), grad_samples=4, **options)["d_weight"].isfinite().all()
    for options in (dict(top=min(70, vocabulary)), dict(chunk_size=37)):
        test_score_ids.check(case, ("score_logps", "logsumexp"), score_ids=support, backend="triton", **options)
    teacher = test_distillation.whole(case.but(hidden=case.hidden / 2))
    for kind, weights in (("forward_kl", None), ("jsd", case.noise(5))):
        with warnings.catch_warnings(action="ignore"):
            test_distillation.check(case, teacher, kind, weights=weights, backend="triton", chunk_size=37)
    if vocabulary > 6:
        top = test_distillation.top(case.but(hidden=case.hidden / 2))
        test_distillation.check(case, top, "reverse_kl", backend="triton", chunk_size=37)
    for transform in ({}, dict(softcap=40.0)):
        test_cross_entropy.check(case.but(transform=transform), label_smoothing=0.1, backend="triton", chunk_size=37)
    wide = case.but(weight=case.weight.float() * 1.001)
    check_loss(wide, "gspo", wide.rollout("old"), backend="triton", chunk_size=37, epsilon_low=9, epsilon_high=9)
    print(shape, width, vocabulary, "done", flush=True)


if __name__ == "__main__":
    for sizes in SHAPES:
        exercise(*sizes)
