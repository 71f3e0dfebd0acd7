"""Optional dependencies, imported when they are used."""

import importlib
from types import ModuleType


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module}, which comes with hatrix's '{extra}' extra. "
            f'From a checkout, install it with: pip install ".[{extra}]"'
        ) from error
