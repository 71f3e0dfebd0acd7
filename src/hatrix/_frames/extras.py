"""The libraries of the `frames` extra, each imported when it is first used."""

from typing import Any

from hatrix._execution import import_extra


class _Deferred:
    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # tools that inspect a module must not set off the import
            raise AttributeError(name)
        return getattr(import_extra(self._module, "frames"), name)


nw = _Deferred("narwhals.stable.v2")
pd = _Deferred("pandas")  # formulaic requires it
formulaic = _Deferred("formulaic")
stateful = _Deferred("formulaic.utils.stateful_transforms")
transforms = _Deferred("formulaic.transforms")
