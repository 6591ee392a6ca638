"""Invalidates Numba's disk cache when any package file that a kernel imports changes.

Numba checks only the kernel's own file, and its cache survives an upgrade of the package. A cached
kernel would otherwise keep the old version of a function from another file.
"""

import re
from collections.abc import Callable
from functools import cache, partial
from hashlib import sha256
from pathlib import Path
from typing import Any

from numba.core import caching

_ROOT = Path(__file__).parents[1]
_IMPORT = re.compile(rb"^from pymc_inverse\.([\w.]+) import (\w*)", re.MULTILINE)
_LOCATOR_CLASSES = (
    caching.UserProvidedCacheLocator,
    caching.InTreeCacheLocator,
    caching.UserWideCacheLocator,
)


class _Locator:
    """Uses Numba's cache directory, with a source stamp that covers the imported files."""

    @staticmethod
    def from_function(function: Callable[..., Any], file: str) -> Any:
        for locator_class in _LOCATOR_CLASSES if Path(file).is_relative_to(_ROOT) else ():
            if (locator := locator_class.from_function(function, file)) is not None:
                locator.get_source_stamp = partial(_compute_stamp, Path(file))
                # Numba unpickles an index before it compares stamps, and that fails if a class in
                # a signature has moved. With the stamp in the file name, no stale index is read.
                suffix = f"{locator.get_disambiguator()}-{_compute_stamp(Path(file)).hex()[:8]}"
                locator.get_disambiguator = partial(str, suffix)
                return locator
        return None


@cache
def _compute_stamp(file: Path) -> bytes:
    sources, pending = {}, [file]
    while pending:
        if (path := pending.pop()) not in sources and path.is_file():
            sources[path] = path.read_bytes()
            for module, name in _IMPORT.findall(sources[path]):
                stem = _ROOT.joinpath(*module.decode().split("."))
                pending += [
                    stem.with_suffix(".py"),
                    stem / "__init__.py",
                    stem / f"{name.decode()}.py",
                ]
    return sha256(b"".join(sources[path] for path in sorted(sources))).digest()


caching.CacheImpl._locator_classes.insert(0, _Locator)
