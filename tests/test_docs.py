"""The docs' code runs, their links lead somewhere, and their tables are the saved results."""

import os
import re
import shlex
import subprocess
import sys
from copy import deepcopy
from pathlib import Path

import pytest
import torch

from bench import figures
from fused_head.profile.__main__ import main as profile

from . import dense
from .cases import assert_matches

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
# tests/setups runs the code of these pages.
RUN_HERE = [page for page in PAGES if page.stem not in ("megatron", "trainers")]
ENVIRONMENT = os.environ | {"CUDA_VISIBLE_DEVICES": ""}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in RUN_HERE if blocks(page, "python")], ids=lambda page: page.name)
def test_python(page, tmp_path, monkeypatch):
    code, namespace = "\n".join(blocks(page, "python")), {"__name__": page.stem}
    if page.stem == "verl":
        # It patches verl for good.
        subprocess.run([sys.executable, "-c", code], check=True)
    else:
        monkeypatch.chdir(tmp_path)
        exec(compile(code, page, "exec"), namespace)


@pytest.mark.parametrize(
    "line", [line for page in RUN_HERE[1:] for block in blocks(page, "sh") for line in block.splitlines()]
)
def test_commands(line, capfd):
    program, *arguments = shlex.split(line)
    if arguments[:2] == ["-m", "fused_head.profile"]:
        profile(arguments[2:])
    else:
        subprocess.run([Path(sys.executable).with_name(program), *arguments], cwd=ROOT, env=ENVIRONMENT, check=True)
    assert "tokens" in capfd.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], anchor


def test_the_tables_are_the_saved_results():
    assert (pages := figures.pages()) and all(path.read_text() == text for path, text in pages.items())


@pytest.mark.parametrize("name", ["dpo", "ppo"])
def test_dpo_and_ppo_have_the_gradients_of_full_logits(name):
    torch.manual_seed(0)
    exec("\n".join(blocks(ROOT / "docs/dpo-and-ppo.md", "python")), page := {})
    batch, rollout = page["batch"], page["rollout"]
    ids, mask = batch["input_ids"][:, 1:], batch["labels"][:, 1:] != -100

    def dense_stats(model):
        output = model(input_ids=batch["input_ids"], output_hidden_states=True)
        return dense.stats(output.logits[:, :-1], ids, mask), output.hidden_states[-1][:, :-1]

    def dense_loss(policy, other):
        stats, hidden = dense_stats(policy)
        if name == "dpo":
            margins = (stats[0] - dense_stats(other)[0][0].detach()).sum(1)
            return (0.1 * (margins[2:] - margins[:2])).exp().log1p().mean()
        value_loss = (other(hidden)[..., 0] - rollout["returns"])[mask].square().mean()
        return dense.loss("dapo", {}, *stats, mask, rollout["advantages"], rollout["old_logps"]) + value_loss / 2

    def our_loss(policy, other):
        return page[f"{name}_loss"](policy, other, batch, **rollout if name == "ppo" else {})

    def results(loss_of, dtype):
        # The page's two updates have moved the policy from its reference, and from its old log-probs.
        models = torch.nn.ModuleList([page["policy"], page["reference" if name == "dpo" else "value_head"]])
        models = deepcopy(models).to(dtype)
        models.zero_grad()
        (loss := loss_of(*models)).backward()
        gradients = [weight.grad.flatten() for weight in models.parameters() if weight.grad is not None]
        return dict(value=loss.detach(), d_models=torch.cat(gradients))

    assert_matches(results(our_loss, torch.float32), lambda dtype: results(dense_loss, dtype), torch.float32)


def test_the_ppo_examples_returns_are_its_rewards_when_lambda_is_1():
    exec("\n".join(blocks(ROOT / "docs/dpo-and-ppo.md", "python")), page := {})
    batch, rewards = page["batch"], torch.tensor([1.0, 2.0, 3.0, 4.0])
    returns = page["score_rollout"](page["policy"], page["value_head"], batch, rewards, lam=1)["returns"]
    torch.testing.assert_close(returns, rewards[:, None] * (batch["labels"][:, 1:] != -100))


def test_the_demo_takes_a_step(capsys):
    from docs.examples.demo import train

    assert len(train(steps=1)) == 1 and "Mean reward" in capsys.readouterr().out


def test_the_distillation_example_takes_a_step(tmp_path, monkeypatch, capsys):
    from docs.examples import distill

    from .integrations.models import tiny
    from .integrations.trl_runs import word_tokenizer

    for seed, name in enumerate(["STUDENT", "TEACHER"]):
        for each in (tiny("gpt2", seed), word_tokenizer()):
            each.save_pretrained(tmp_path / name)
        monkeypatch.setattr(distill, name, str(tmp_path / name))
    history = distill.train(steps=1)
    assert history[1] < history[0] and "Held-out divergence" in capsys.readouterr().out


def test_the_draft_examples_acceptance_rises(tmp_path, monkeypatch):
    from docs.examples import draft

    from .integrations.models import tiny

    tiny("gpt2").save_pretrained(tmp_path)
    monkeypatch.setattr(draft, "MODEL", str(tmp_path))
    history = draft.train(steps=10)
    assert history[10] > history[0] + 0.02


@pytest.mark.parametrize("ranks", [None, 2], ids=["one process", "FSDP2"])
def test_the_recipe_takes_two_steps(ranks, tmp_path, capfd):
    from docs.examples import recipe

    from .integrations.models import tiny
    from .integrations.trl_runs import word_tokenizer

    tokenizer = word_tokenizer()
    # Prompts of several lengths.
    tokenizer.chat_template = "It is{% for _ in range(messages[-1].content[-2] | int) %} was{% endfor %}"
    for each in (tiny(), tokenizer):
        each.save_pretrained(tmp_path)
    if ranks is None:
        history = recipe.train(str(tmp_path), steps=2)
        assert len(history) == 2 and all(each["entropy"] > 0 for each in history)
    else:
        torchrun = [Path(sys.executable).with_name("torchrun"), "--standalone", "--local-addr", "127.0.0.1"]
        arguments = [f"--nproc-per-node={ranks}", recipe.__file__, "--model", tmp_path, "--steps=2"]
        subprocess.run([*torchrun, *arguments], env=ENVIRONMENT, check=True)
    assert capfd.readouterr().out.count("Mean reward") == 1
