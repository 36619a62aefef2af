"""transformers samples from a real model under top-k and top-p, and we score what it sampled."""

import pytest
import torch
import transformers

from fused_head import PolicyLoss, attach

MODEL, SEEDS, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M", 20, 16
RULES = dict(top_k=50, top_p=0.9, temperature=0.8)


class Gumbel(transformers.LogitsProcessor):
    """Samples each row with its own seed, after the rules, and keeps the log-probs that the sampler would report."""

    def __init__(self):
        self.generators, self.logps = [torch.Generator().manual_seed(seed) for seed in range(SEEDS)], []

    def __call__(self, input_ids, scores):
        ids = torch.cat(
            [torch.multinomial(p, 1, generator=g) for p, g in zip(scores.softmax(-1), self.generators, strict=True)]
        )
        self.logps.append(scores.log_softmax(-1).gather(1, ids[:, None]))
        return torch.full_like(scores, -torch.inf).scatter(1, ids[:, None], 0)


def gen_kl_errors(dtype):
    """With the sampler's truncation, and without: the mean over the seeds, and its standard error."""
    model = attach(transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).eval())
    prompt = transformers.AutoTokenizer.from_pretrained(MODEL)(["The movie was"] * SEEDS, return_tensors="pt")
    sampler = Gumbel()
    rules = [
        transformers.TemperatureLogitsWarper(0.8),
        transformers.TopKLogitsWarper(50),
        transformers.TopPLogitsWarper(0.9),
    ]
    ids = model.generate(**prompt, logits_processor=[*rules, sampler], max_new_tokens=NEW_TOKENS, eos_token_id=None)
    labels, start = ids.clone(), prompt.input_ids.shape[1]
    labels[:, :start] = -100
    inputs = dict(
        advantages=torch.ones(SEEDS), gen_logps=torch.nn.functional.pad(torch.cat(sampler.logps, 1), (start - 1, 0))
    )

    def by_seed(hidden, head, token_ids, mask):
        def error(loss_fn, seed):
            one = {name: each[seed, None] for name, each in (inputs | dict(mask=mask)).items()}
            return loss_fn(hidden[seed, None], head, token_ids[seed, None], **one).metrics["gen_kl_error"]

        losses = PolicyLoss("dapo", **RULES), PolicyLoss("dapo", temperature=0.8)
        return [torch.stack([error(loss_fn, seed) for seed in range(SEEDS)]) for loss_fn in losses]

    with torch.no_grad():
        errors, _ = model(ids, labels=labels, head_fn=by_seed)
    return [(each.mean().item(), each.std().item() / SEEDS**0.5) for each in errors]


# Each bound lies more than ten standard errors above the figure in docs/objectives.md.
@pytest.mark.parametrize(
    ("dtype", "bound"), [(torch.float32, 1e-10), pytest.param(torch.bfloat16, 3e-3, marks=pytest.mark.slow)], ids=str
)
def test_training_log_probs_agree_with_the_sampler_s(dtype, bound):
    truncated, untruncated = gen_kl_errors(dtype)
    print("gen_kl_error: {:.1e} ± {:.1e} with the truncation, {:.1e} ± {:.1e} without".format(*truncated, *untruncated))
    assert truncated[0] < bound and 3 * truncated[0] < untruncated[0]
