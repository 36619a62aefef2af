"""The oracle: full logits and padded (B, T) tensors, written from the formulas. It shares no code with the package."""

import math

import torch

NORMALIZER = {
    **dict.fromkeys(["grpo", "sapo", "gspo", "gspo_token", "gmpo"], "sequence_mean"),
    "dr_grpo": "constant_length",
    "luspo": "sequence_sum",
}


def logits_of(hidden, weight, bias=None, logit_scale=1.0, softcap=None, temperature=1.0):
    logits = torch.nn.functional.linear(hidden, weight, bias)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32)) * logit_scale
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    return logits / (temperature.to(logits.dtype)[..., None] if torch.is_tensor(temperature) else temperature)


def kept_set(logits, ids, top_k=None, top_p=None, support_ids=None):
    logits, size = logits.detach(), logits.shape[-1]
    kept = torch.ones_like(logits, dtype=torch.bool)
    if support_ids is not None:
        kept = (support_ids[..., None] == torch.arange(size, device=ids.device)).any(-2)
    if top_k:
        kept = logits >= logits.topk(min(top_k, size)).values[..., -1:]
    if top_p:
        ranked, order = logits.masked_fill(~kept, -math.inf).softmax(-1).sort(descending=True)
        kept = kept & torch.zeros_like(kept).scatter(-1, order, ranked.cumsum(-1) - ranked < top_p)
    return kept.scatter(-1, ids[..., None], True)


def stats(logits, ids, mask, **truncation):
    """The log-probs, the entropy and the untruncated log-probs."""
    ids = ids.clamp(min=0)
    truncated = full = logits.log_softmax(-1)
    if any(each is not None for each in truncation.values()):
        truncated = logits.masked_fill(~kept_set(logits, ids, **truncation), -math.inf).log_softmax(-1)
    entropy = -(truncated.exp() * truncated.masked_fill(truncated == -math.inf, 0)).sum(-1)
    logps, full = (each.gather(-1, ids[..., None])[..., 0] for each in (truncated, full))
    return tuple(torch.where(mask, each, 0) for each in (logps, entropy, full))


def more_stats(logits, ids, mask, score_ids, top, **truncation):
    """The log-probs at `score_ids` and at the `top` likeliest ids, and the logsumexp."""
    if any(each is not None for each in truncation.values()):
        logits = logits.masked_fill(~kept_set(logits, ids.clamp(min=0), **truncation), -math.inf)
    logps, live = logits.log_softmax(-1), mask[..., None]
    scored = torch.where(live & (score_ids >= 0), logps.gather(-1, score_ids.clamp(min=0)), 0)
    return scored, torch.where(live, logps.topk(top).values, 0), torch.where(mask, logits.logsumexp(-1), 0)


def kl(first, second):
    """From log-probs. An outcome that `first` never has adds nothing."""
    never = first == -math.inf
    return (first.exp() * (first.masked_fill(never, 0) - second.masked_fill(never, 0))).sum(-1)


def log_acceptance(logq, logp):
    return torch.minimum(logq, logp).logsumexp(-1)


def divergence(kind, logq, logp, jsd_beta=0.5, lk_eta=3.0):
    if kind == "lk_alpha":
        return -log_acceptance(logq, logp)
    if kind in ("total_variation", "lk_lambda"):
        acceptance = torch.minimum(logq.exp(), logp.exp()).sum(-1)
        weight = (-lk_eta * acceptance.detach()).exp()
        return weight * kl(logp, logq) + (1 - weight) * (1 - acceptance) if kind == "lk_lambda" else 1 - acceptance
    if kind != "jsd":
        return kl(logp, logq) if kind == "forward_kl" else kl(logq, logp)
    mixture = (jsd_beta * logp.exp() + (1 - jsd_beta) * logq.exp()).clamp(min=torch.finfo(logq.dtype).tiny).log()
    return jsd_beta * kl(logp, mixture) + (1 - jsd_beta) * kl(logq, mixture)


def top_k_outcomes(logq, ids, teacher_logps, tail):
    """The student's and the teacher's log-probs of the same outcomes, from the student's over its vocabulary."""
    picked = (ids[..., None] == torch.arange(logq.shape[-1], device=ids.device)).any(-2)
    rest = logq.masked_fill(picked, -math.inf).logsumexp(-1, keepdim=True)
    logq, logp = (each.masked_fill(ids < 0, -math.inf) for each in (logq.gather(-1, ids.clamp(min=0)), teacher_logps))
    if tail == "bucket":
        teacher_rest = (-logp.double().logsumexp(-1, keepdim=True).clamp(max=-1e-7).expm1()).log()
        return torch.cat([logq, rest], -1), torch.cat([logp, teacher_rest.to(logp.dtype)], -1)
    return (logq.log_softmax(-1), logp.log_softmax(-1)) if tail == "renormalize" else (logq, logp)


def exp(log_ratio):
    return log_ratio.clamp(-20, 20).exp()


def estimate(name, x):
    bounded = x.clamp(-20, 20)
    return {"k1": -x, "k2": x * x / 2, "k3": bounded.exp() - 1 - bounded}[name]


def rollout_weights(old, gen, mask, o):
    mode = "token_truncate" if o.get("force_on_policy_tis") else o.get("rollout_correction")
    if mode is None:
        return torch.ones_like(old)
    gap = (old - gen).nan_to_num(0) * mask
    raw = exp(gap.sum(1, keepdim=True).expand_as(gap) if "sequence" in mode else gap)
    low = o.get("truncated_importance_sampling_ratio_min", 0)
    high = o.get("truncated_importance_sampling_ratio", math.inf)
    return raw.clamp(low, high) if "truncate" in mode else raw * (raw >= low) * (raw <= high)


def policy_term(kind, o, logps, d, a, m, w, keep):
    """From the options o, the log-ratios d, the advantages a, the mask m and the rollout weights w."""

    def mean(x, over=m):
        return (x * over).sum(1, keepdim=True) / over.sum(1, keepdim=True).clamp(min=1)

    low, high = (3e-4, 4e-4) if "gspo" in kind else (0.4 if kind == "gmpo" else 0.2, None)
    low = o.get("epsilon_low", low)
    high = o.get("epsilon_high", high or low)
    level = o.get("importance_sampling_level", "sequence" if kind in ("gspo", "gspo_token", "luspo") else "token")
    rho = exp(mean(d) if level == "sequence" else d)
    if kind == "gspo_token":
        rho = rho.detach() * (logps - logps.detach()).exp()
    if kind == "vespo":
        v, floor = m * (w > 0), math.log(1e-8)
        u = (v * (d.detach().clamp(-20, 20) + w.log().clamp(floor, 20))).sum(1, keepdim=True).clamp(floor, 20)
        good = (a >= 0).to(a.dtype)
        k = good * o.get("vespo_k_pos", 2) + (1 - good) * o.get("vespo_k_neg", 3)
        rate = good * o.get("vespo_lambda_pos", 3) + (1 - good) * o.get("vespo_lambda_neg", 2)
        return -(rate + k * u - rate * u.exp()).exp() * a * logps * v * keep
    if kind == "gmpo":
        return -a * exp(mean(torch.where(a > 0, d.clamp(max=high), d.clamp(min=-low)), m * keep)) * w
    if kind == "cispo":
        p = -rho.detach().clamp(max=o.get("epsilon_high", 5)) * a * logps
    elif kind == "sapo":
        good = (a > 0).to(a.dtype)
        tau = good * o.get("sapo_temperature_pos", 1) + (1 - good) * o.get("sapo_temperature_neg", 1.05)
        p = -a * 4 / tau * torch.sigmoid(tau * (rho - 1))
    elif kind in ("reinforce", "cross_entropy"):
        p = -logps * (a if kind == "reinforce" else 1)
    elif kind in ("dppo_tv", "dppo_kl"):
        new, old = logps.detach().exp(), (logps - d).detach().exp().clamp(max=1)
        b = old * (old / new).log() + (1 - old) * ((1 - old + 1e-8) / (1 - new + 1e-8)).log()
        up, down = (new - old, old - new) if kind == "dppo_tv" else (b * (new > old), b * (new < old))
        p = -a * rho.detach().clamp(max=o.get("delta", 20)) * logps * ~torch.where(a > 0, up > high, down > low)
    elif kind == "dro":
        p = -a * logps + o["dro_beta"] * d * d / 2
    elif kind == "kl_cov":
        cov = covariance(logps, a, m)
        least = cov[m > 0].topk(max(1, int(o.get("kl_cov_ratio", 2e-4) * m.sum()))).values[-1]
        p = -a * rho + o.get("ppo_kl_coef", 0.1) * d.abs() * (cov >= least)
    else:
        p = -torch.min(rho.clamp(max=o.get("delta", math.inf)) * a, rho.clamp(1 - low, 1 + high) * a)
    if kind == "clip_cov":
        assert o["clip_cov_ratio"] == 1, "the oracle drops every eligible token"
        cov = covariance(logps, a, m)
        active = ((a > 0) & (rho > 1 + high)) | ((a < 0) & (rho < 1 - low))
        p = p * ~(~active & (cov > o.get("clip_cov_lb", 1)) & (cov < o.get("clip_cov_ub", 5)))
    return p * w * keep


def score_centering(o, logps, scored, a, gen_logps, score_ids, gen_score_logps):
    """The policy term, from the log-probs `scored` at `score_ids`."""

    def within(x):
        return ((x >= o.get("score_centering_min", 0.5)) & (x <= o.get("score_centering_max", 5))).to(x.dtype)

    r = exp(logps.detach() - gen_logps)
    pi, mu = (torch.where(score_ids >= 0, each.detach().double().exp(), 0) for each in (scored, gen_score_logps))
    tail = (1 - pi.sum(-1, keepdim=True)) / (1 - mu.sum(-1, keepdim=True))
    weights = (pi * (within(pi / mu) - within(tail))).to(logps.dtype)
    return -a * (r * within(r) * logps - (weights * scored.masked_fill(pi == 0, 0)).sum(-1))


def covariance(logps, a, m):
    return (a - a[m > 0].mean()) * (logps - logps[m > 0].mean()).detach()


def loss(kind, o, logps, entropy, full, mask, advantages=None, old_logps=None, ref_logps=None, gen_logps=None, **more):
    """`o` holds the options by their public names. `more`: rollout_weights, logsumexp, or the `policy` term."""
    m = mask.to(logps.dtype)
    lengths, count = m.sum(1, keepdim=True).clamp(min=1), len(m)

    def by_token(x):
        return None if x is None else x.to(logps.dtype).reshape(count, -1).expand_as(m)

    a, ref, gen = by_token(advantages), by_token(ref_logps), by_token(gen_logps)
    old = logps.detach() if old_logps is None else by_token(old_logps)
    d = (logps - old) * m
    w = rollout_weights(old, gen, m, o)
    if more.get("rollout_weights") is not None:
        w = w * by_token(more["rollout_weights"])
    keep = m
    if o.get("top_entropy_quantile", 1) < 1:
        keep = m * (entropy >= entropy[mask].quantile(1 - o["top_entropy_quantile"]))
    each = more["policy"] if "policy" in more else policy_term(kind, o, logps, d, a, m, w, keep)
    if "off_policy_mask_threshold" in o:
        drift = (((old if gen is None else gen) - logps.detach()).nan_to_num(0) * m).sum(1, keepdim=True) / lengths
        each = each * ~((a < 0) & (drift > o["off_policy_mask_threshold"]))
    if o.get("beta"):
        factor = exp(d) if o.get("use_bias_correction_kl", True) else 1
        each = each + o["beta"] * factor * estimate(o.get("kl_estimator", "k3"), (ref - full) * m)
    normalizer = o.get("normalizer", NORMALIZER.get(kind, "token_mean"))
    sequences = m.amax(1).sum().clamp(min=1)
    denominator = {
        "token_mean": m.sum().clamp(min=1),
        "sequence_mean": sequences * lengths,
        "constant_length": sequences * o.get("max_completion_length", 1),
        "sequence_sum": sequences,
        "sum": 1,
    }[normalizer]
    total = (each * m / denominator).sum()
    times = m.sum() if normalizer == "sum" else 1
    if o.get("z_loss_coef"):
        total = total + times * o["z_loss_coef"] * (more["logsumexp"].square() * m).sum() / m.sum().clamp(min=1)
    return total - times * o.get("entropy_coef", 0) * (entropy * keep).sum() / keep.sum().clamp(min=1)
