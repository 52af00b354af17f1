"""Serves the drop-ins under their peers' import names."""

import sys
from collections.abc import Collection, Iterator
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from importlib.metadata import Distribution, DistributionFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from ._peers import PEERS
from ._switch import Switch, route_sdpa

NAMES = ("torch", *PEERS)
_FOLDER = Path(__file__).parent


def install(*names: str) -> Switch:
    """Makes imports of the peers give the drop-ins, and routes torch's attention, until the result is restored.

    Args:
        names: The import names to do that for; by default, all of them.

    Raises:
        ValueError: A name has no drop-in.
        RuntimeError: The peer itself has been imported already.
    """
    for name in names:
        if name not in NAMES:
            raise ValueError(f"there is no drop-in for {name!r}; the names are {', '.join(NAMES)}")
    peers = [name for name in names or NAMES if name in PEERS]
    for name in peers:
        if sys.modules.get(name) is not None and sys.modules[name].__name__ == name:
            raise RuntimeError(f"{name} has been imported already; call install() first, or name only the others")

    switch, finder = route_sdpa() if not names or "torch" in names else Switch(), _Finder(peers)
    sys.meta_path.insert(0, finder)
    switch.callback(finder.remove)
    return switch


class _Finder(DistributionFinder, Loader):
    def __init__(self, peers: Collection[str]) -> None:
        self._peers, self._served = peers, list[str]()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        parts = name.split(".")
        if parts[0] not in self._peers:
            return None
        place = _FOLDER.joinpath(*parts)
        exists = place.is_dir() or place.with_suffix(".py").is_file()
        return ModuleSpec(name, self, origin=str(place), is_package=place.is_dir()) if exists else None

    def exec_module(self, module: ModuleType) -> None:
        # An import gives what it then finds here, so both names have one module, and one copy of each class.
        sys.modules[module.__name__] = import_module(f"{__package__}.{module.__name__}")
        self._served.append(module.__name__)

    def find_distributions(self, context: Any = None) -> Iterator[Distribution]:
        """Libraries such as diffusers and transformers look up a peer's version before they import it."""
        wanted = getattr(context, "name", None)
        for name in self._peers:
            if wanted is None or wanted.lower().replace("_", "-") == PEERS[name].distribution:
                yield _Metadata(name)

    def remove(self) -> None:
        sys.meta_path.remove(self)
        for name in self._served:
            sys.modules.pop(name, None)


class _Metadata(Distribution):
    def __init__(self, module: str) -> None:
        distribution, version = PEERS[module]
        summary = f"Metadata-Version: 2.1\nName: {distribution}\nVersion: {version}\nSummary: Served by rapt-attn\n"
        self._files = {"METADATA": summary, "top_level.txt": module}

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: Any) -> Any:
        return _FOLDER / path
