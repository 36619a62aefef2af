"""An earlier release of the package, in the same process as this one."""

from importlib import import_module
from importlib.util import find_spec

NAME = "fused_head_earlier"


def install(checkout, folder):
    """Copy its source into `folder` under another name, which also renames its operators in `torch.library`."""
    source = checkout / "fused_head"
    if not (source / "__init__.py").exists():
        raise FileNotFoundError(f"{checkout} has no fused_head/; pass the root of a checkout.")
    for path in source.rglob("*.py"):
        copy = folder / NAME / path.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(path.read_text().replace("fused_head", NAME))


def package():
    """None without `--against`."""
    return find_spec(NAME) and import_module(NAME)
