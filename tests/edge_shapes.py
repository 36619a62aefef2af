"""Every kernel on shapes that end inside a tile, for compute-sanitizer to watch. docs/design.md has the command."""

import torch

from .cases import check_loss, check_stats, make_case

SHAPES = [((1, 1), 1, 2), ((1, 3), 7, 129), ((2, 70), 100, 257), ((3, 47), 1030, 1031)]


def exercise(shape, width, vocabulary):
    case = make_case(torch.bfloat16, shape, width, vocabulary, spread=1.0, bias=True)
    case = case.but(mask=torch.ones_like(case.mask))
    case.bias[-1] += 30 * (vocabulary > 200)
    check_loss(case, "sapo", case.rollout("old"), backend="triton", chunk_size=37)
    support = torch.stack([case.ids, case.ids * 0 + vocabulary - 1, case.ids * 0 - 1], -1)
    for options in ({}, dict(top_k=min(5, vocabulary - 1), top_p=0.99), dict(support_ids=support)):
        check_stats(case, ("logps", "full_logps"), backend="triton", chunk_size=37, **options)
    check_stats(case, ("logps", "entropy"), backend="triton")
    print(shape, width, vocabulary, "done", flush=True)


if __name__ == "__main__":
    for sizes in SHAPES:
        exercise(*sizes)
