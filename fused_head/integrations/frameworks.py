"""Finding and patching a framework's hooks, the error for one that is missing, and a weight that it has sharded."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.metadata import PackageNotFoundError, version
from importlib.resources import files
from typing import Any

from torch import Tensor

from ..utils.ranks import is_distributed


def missing_hook(framework: str, hook: str) -> ImportError:
    """The error for a framework that is not installed, or whose release does not have `hook`."""
    try:
        installed = f"{framework} {version(framework)}"
    except PackageNotFoundError:
        return ImportError(f"fused_head needs {hook}, but {framework} is not installed; install it.")
    return ImportError(
        f"fused_head needs {hook}, but the installed {installed} does not provide it. If that release is old, upgrade "
        f"{framework}. If it is new, the hook has changed: upgrade fused_head, or use a release that its "
        "docs/limits.md lists as tested."
    )


def find_hook(module: str, name: str) -> Any:
    """`module.name` of a framework, or the error of `missing_hook`."""
    try:
        return getattr(import_module(module), name)
    except (ImportError, AttributeError) as error:
        framework = "megatron-core" if module.startswith("megatron.core") else module.partition(".")[0]
        raise missing_hook(framework, f"{module}.{name}") from error


def gathered_dtensor(weight: Any) -> Tensor:
    """The whole of a weight that FSDP2 may have sharded."""
    if not is_distributed(weight):
        return weight
    from torch.distributed.tensor import Partial

    # Each rank has a batch of its own, and by default the other ranks' gradients would be dropped.
    return weight.full_tensor(grad_placements=[Partial("avg")] * weight.device_mesh.ndim)


def patch_on_import(patches: Mapping[str, Callable[[Any], None]]) -> None:
    """Give each named module to its function, once: now if it has been imported, and otherwise as soon as it is."""
    for name in patches:
        framework, _, rest = name.partition(".")
        if not files(framework).joinpath(f"{rest.replace('.', '/')}.py").is_file():
            raise missing_hook(framework, name)
    if not any(isinstance(finder, _PatchingFinder) and finder.patches is patches for finder in sys.meta_path):
        for name in patches.keys() & sys.modules.keys():
            patches[name](sys.modules[name])
        sys.meta_path.insert(0, _PatchingFinder(patches))


@dataclass(eq=False)
class _PatchingFinder:
    patches: Mapping[str, Callable[[Any], None]]

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in self.patches:
            return None
        spec: Any = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: execute(module) or self.patches[name](module)
        return spec
