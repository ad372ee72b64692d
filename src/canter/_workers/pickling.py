"""Pickling calls for a worker, which can import only what is on the module search path."""

import functools
import io
import sys
import types

import cloudpickle

from canter._errors import UsageError


class _Pickler(cloudpickle.Pickler):
    """Code from a module that was loaded by its file's path travels whole, as a notebook's does."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.by_value: list[types.ModuleType] = []

    def reducer_override(self, thing: object) -> object:
        if isinstance(thing, type | types.FunctionType) and _is_hidden(name := thing.__module__):
            cloudpickle.register_pickle_by_value(sys.modules[name])
            self.by_value.append(sys.modules[name])
        return super().reducer_override(thing)


def dumps(call: object) -> bytes:
    pickler = _Pickler(file := io.BytesIO())
    try:
        pickler.dump(call)
    except Exception as error:
        raise UsageError(
            f"cannot send this to a worker process: {error}; create such things inside "
            "the function that makes the env or the policy"
        ) from error
    finally:
        for module in pickler.by_value:
            cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue()


def _is_hidden(name: str) -> bool:
    module = sys.modules.get(name)
    return (
        getattr(module, "__file__", None) is not None
        and getattr(module, "__name__", None) == name != "__main__"
        and name not in cloudpickle.list_registry_pickle_by_value()
        and not _importable(name.partition(".")[0], tuple(sys.path))
    )


@functools.lru_cache(maxsize=1024)
def _importable(package: str, search_path: tuple[str, ...]) -> bool:
    return any(finder.find_spec(package, None) for finder in sys.meta_path)
