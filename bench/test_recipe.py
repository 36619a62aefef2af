"""The recipe's learning curve, from one run with its defaults."""

from statistics import fmean

from docs.examples import recipe


def test_recipe(record):
    history = recipe.train()
    curves = {f"{name}_curve": [each[name] for each in history] for name in ("reward", "entropy")}
    record.update(table="recipe", name=f"{recipe.MODEL} on {recipe.DEVICE}", **curves)
    record.update(reward=fmean(curves["reward_curve"][-4:]))
    assert record["reward"] > fmean(curves["reward_curve"][:4]) + 0.3
