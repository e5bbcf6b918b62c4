"""Import a user's function from its path `module:function`."""

import importlib.util
import pkgutil
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from mapsim.errors import MapsimError
from mapsim.store import compute_digest


def import_function(import_path: str, directory: Path | None = None) -> Any:
    """Return the object at `import_path`.

    Args:
        import_path: A name such as `my_file:f` or `my_package.my_module:f`.
        directory: A directory whose modules take precedence over those on `sys.path`.
    """
    try:
        if directory is None:
            return pkgutil.resolve_name(import_path)
        with _append_to_sys_path(search_path := str(directory.resolve())):
            top_level_name = re.split("[.:]", import_path)[0]
            module_name = _load_local_module(top_level_name, search_path)
            return pkgutil.resolve_name(module_name + import_path.removeprefix(top_level_name))
    except Exception as error:  # Importing runs the user's code, which may raise anything.
        search_location = "the suite's directory" if directory else "the working directory"
        raise MapsimError(
            f"score={import_path} cannot be loaded ({type(error).__name__}: {error}). For a "
            f"function f in my_file.py in {search_location}, write score=my_file:f."
        ) from error


@contextmanager
def _append_to_sys_path(search_path: str) -> Iterator[None]:
    sys.path.append(search_path)
    try:
        yield
    finally:
        sys.path.pop(len(sys.path) - 1 - sys.path[::-1].index(search_path))


def _load_local_module(name: str, search_path: str) -> str:
    """Load the module `name` if `search_path` has it, and return the name to import it by.

    That name is unique to the file. Otherwise `sys.modules` would give two suites in different
    directories the same `scorer.py`.
    """
    local_spec = PathFinder.find_spec(name, [search_path])
    origin = local_spec and local_spec.origin
    if not origin or getattr(sys.modules.get(name), "__file__", None) == origin:
        return name
    unique_name = f"{name}_{compute_digest(origin)}"
    if unique_name not in sys.modules:
        spec = importlib.util.spec_from_file_location(unique_name, origin)
        assert spec is not None
        assert spec.loader is not None
        sys.modules[unique_name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[unique_name]
            raise
    return unique_name
