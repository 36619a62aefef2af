"""What a loss keeps of its inputs for the backward pass, and how it reads another model's top K."""

import gc
import weakref
from functools import partial

import pytest
import torch

from fused_head import DistillationLoss, PolicyLoss, objective, token_stats

from . import test_distillation
from .cases import assert_matches, assert_same_bits, check_loss, dense_loss, make_case, our_loss, results

CASE, TEACHER = test_distillation.pair(torch.float64, shape=(4, 6), vocabulary=40)


@objective("weighted by extras")
def weighted(tokens):
    extras = tokens.extras
    return -tokens.ratio * extras["by_token"] * extras["number"] + (extras["vectors"] * tokens.score_logps).sum(1)


def tensors_of(kind):
    given = CASE.rollout("old", "ref", "gen") | dict(advantages=CASE.noise(1), rollout_weights=CASE.noise(2).abs())
    given = {name: values.double() for name, values in given.items()}
    given |= dict(temperature=1 + CASE.noise(3).abs().double(), token_ids=CASE.ids)
    if kind == "weighted by extras":
        extras = dict(by_token=CASE.noise(4), number=CASE.noise(5)[0, 0], vectors=CASE.noise(6, (4, 6, 6)))
        return given | dict(score_ids=CASE.sampler()["score_ids"], extras=extras)
    if kind == "rltt":
        return given | dict(loop_weights=CASE.noise(7, (2,)).double())
    if kind == "gspo":
        return given | dict(support_ids=torch.stack([CASE.ids, CASE.ids // 2], -1))
    return given | (CASE.sampler() if kind == "score_centering" else {})


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("frozen_hidden", [False, True])
@pytest.mark.parametrize("kind", ["grpo", "gspo", "score_centering", "rltt", "weighted by extras"])
def test_tensors_made_under_inference_mode(kind, frozen_hidden, masked):
    def run(copy):
        hidden = torch.stack([CASE.hidden / 2, CASE.hidden]) if kind == "rltt" else CASE.hidden
        hidden = copy(hidden) if frozen_hidden else hidden.clone().requires_grad_()
        given = torch.utils._pytree.tree_map(copy, tensors_of(kind) | dict(mask=CASE.mask | (not masked)))
        weight = CASE.leaves()[1]
        loss = PolicyLoss(kind, beta=0.1, chunk_size=12)(hidden, weight, **given).loss
        return results(loss, [weight, None if frozen_hidden else hidden], loss=loss)

    assert_same_bits(run(torch.inference_mode()(torch.clone)), run(torch.clone))


def test_the_backward_pass_reads_only_what_autograd_saved():
    """The hooks keep copies, and the originals are then spoilt."""
    (hidden, weight, _), inputs, originals = CASE.leaves(), CASE.rollout("old"), []

    def pack(tensor):
        originals.append(tensor)
        return tensor.detach().clone()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        loss = PolicyLoss("gmpo")(hidden, weight, CASE.ids.clone(), mask=CASE.mask, **inputs).loss
    for tensor in originals:
        if not tensor.is_floating_point():
            tensor.data.zero_()
    found = results(loss, [hidden, weight], loss=loss)
    assert_matches(found, partial(dense_loss, CASE, kind="gmpo", inputs=inputs), torch.float64)
    nodes, own = [loss.grad_fn], []
    while nodes:
        node = nodes.pop()
        nodes += [child for child, _ in node.next_functions if child is not None]
        own += [node] * node.name().startswith("_SequenceSum")
    assert own and all(value is None for node in own for value in vars(node).values())


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("kind", ["gspo", "weighted by extras", "token_stats", "jsd"])
def test_a_result_does_not_keep_the_hidden_states_after_backward(kind, masked):
    leaf, weight, _ = CASE.leaves()
    hidden, mask = leaf * 1, CASE.mask | (not masked)
    if kind == "token_stats":
        out = token_stats(hidden, weight, CASE.ids, mask=mask)
    elif kind == "jsd":
        out = DistillationLoss(kind, chunk_size=12)(
            hidden, weight, CASE.ids, mask=mask, **test_distillation.top(TEACHER)
        )
    else:
        given = tensors_of(kind) | dict(support_ids=None)
        out = PolicyLoss(kind, chunk_size=12)(hidden, weight, mask=mask, **given)
    (out.logps.sum() if kind == "token_stats" else out.loss).backward()
    storage = weakref.ref(hidden.untyped_storage())
    gc.disable()
    try:
        del hidden
        assert storage() is None
    finally:
        gc.enable()


def with_more_entries(ids, logps, how):
    """Two more entries that must change nothing: the first id again, and an id that is not among the others."""
    absent = (ids[..., None] != torch.arange(len(CASE.weight), device=ids.device)).all(-2).int().argmax(-1, True)
    missing = torch.full_like(logps[..., :1], torch.nan if how == "NaN" else -torch.inf)
    repeat = logps[..., :1] if how == "a repeat" else missing
    return torch.cat([ids[..., :1], ids, absent], -1), torch.cat([repeat, logps, missing], -1)


@pytest.mark.parametrize("how", ["a repeat", "-inf", "NaN"])
def test_the_sampler_s_missing_and_repeated_entries(how):
    inputs = CASE.rollout() | CASE.sampler()
    ids, logps = with_more_entries(inputs["score_ids"], inputs["gen_score_logps"], how)
    found = our_loss(CASE, "score_centering", inputs | dict(score_ids=ids, gen_score_logps=logps), chunk_size=12)
    assert_matches(found, partial(dense_loss, CASE, kind="score_centering", inputs=inputs), torch.float64)


@pytest.mark.parametrize("how", ["a repeat", "-inf", "NaN"])
@pytest.mark.parametrize(("kind", "tail"), test_distillation.TAILS)
def test_the_teacher_s_missing_and_repeated_entries(kind, tail, how):
    top = test_distillation.top(TEACHER)
    ids, logps = with_more_entries(top["teacher_ids"], top["teacher_logps"], how)
    found = test_distillation.ours(CASE, dict(teacher_ids=ids, teacher_logps=logps), kind, tail=tail)
    assert_matches(found, partial(test_distillation.oracle, CASE, top, kind, tail=tail), torch.float64)


def test_an_id_with_two_log_probs_is_refused():
    inputs = CASE.rollout() | CASE.sampler()
    inputs["score_ids"][..., 1] = inputs["score_ids"][..., 0]
    with pytest.raises(ValueError, match=r"score_ids repeats an id .* two different values in gen_score_logps"):
        check_loss(CASE, "score_centering", inputs)


def test_is_top1(backend):
    case = make_case(vocabulary=50)
    found = token_stats(case.hidden, case.weight, case.ids, mask=case.mask, is_top1=True, backend=backend).is_top1
    assert torch.equal(found, (case.logits().argmax(-1) == case.ids) & case.mask) and found.any()
