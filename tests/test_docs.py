"""The docs' code runs, their links lead somewhere, and their tables are the saved results."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from bench import figures
from fused_head.profile.__main__ import main as profile

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# tests/setups runs the code of the page on Megatron.
RUN_HERE = [page for page in PAGES if page.stem != "megatron"]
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
