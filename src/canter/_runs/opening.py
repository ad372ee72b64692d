"""From a run's folder or a config file to its algorithm, its env and its config."""

import shlex
from collections.abc import Collection, Mapping
from pathlib import Path

from canter._config.base import Seeds, merged
from canter._config.text import Settings, read_settings
from canter._config.user_code import UNNAMED
from canter._errors import UsageError, nearest
from canter._runs.run_folder import CUSTOM, RunFolder, read_config, refuse_links, runs_in, upgrade
from canter._runs.trust import refuse_code, single_values
from canter._sources.env_source import Env
from canter._trees import GivenOptions
from canter.algorithms._configs import RunConfig
from canter.algorithms._registry import ALGORITHMS, algorithm_named, is_code, reference_of
from canter.algorithms.base import Algorithm, name_of


def open_config(
    folder: Path,
    *,
    trust_code: bool,
    env: Env | None = None,
    algorithm: str | type[Algorithm] | None = None,
    unused: Collection[str] = (),
    **objects: object,
) -> tuple[type[Algorithm], Env, RunConfig]:
    """A run's algorithm, env and config. Untrusted code is refused before any is imported.

    `env`, `algorithm` and `objects` replace the code that the run names. The keys in `unused`,
    which the caller will not follow, get their defaults.
    """
    saved = read_config(folder := folder.expanduser())
    named = str(saved.values["algorithm"])
    kind = (
        _algorithm(folder, saved, env, trust_code)
        if algorithm is None
        else algorithm_named(algorithm)
    )
    if named in ALGORITHMS and ALGORITHMS[named] is not kind:
        raise UsageError(f"{folder} is a run of {named}, not of {name_of(kind)}")
    objects = {key: value for key, value in objects.items() if value is not None}
    if unknown := objects.keys() - (keys := kind.Config.model_fields):
        raise TypeError(f'unknown keyword "{min(unknown)}"{nearest(min(unknown), keys)}')
    unused = {*unused, "algorithm", *CUSTOM}
    saved.values = {key: value for key, value in saved.values.items() if key not in unused}
    return kind, *_applied(folder, saved, kind, env, objects, trust_code)


def open_file(
    file: Path,
    kind: type[Algorithm] | None,
    env: Env | None,
    settings: GivenOptions,
    trust_code: bool,
) -> tuple[type[Algorithm], Env, RunConfig, tuple[int, ...]]:
    """The algorithm, env, config and seeds from a config file, and from `settings` over it.

    A file of the user's own is trusted, like their command line. One that a run saved is not.
    """
    saved = read_settings(file := file.expanduser())
    is_saved = "version" in saved.values or file.with_name("metrics.csv").exists()
    upgrade(saved)
    if is_saved:
        saved.values = {key: value for key, value in saved.values.items() if key not in CUSTOM}
    named, trusted = saved.values.get("algorithm"), trust_code or not is_saved
    if kind is None and named is None:
        raise UsageError(f"{file} names no algorithm, so give one, as in `canter train ppo`")
    kind = kind or _algorithm(file, saved, env, trusted)
    is_own = name_of(kind) != reference_of(kind)  # a subclass may take a built-in one's file
    if named not in (None, name_of(kind)) and not is_own:
        line = saved.lines["algorithm",]
        raise UsageError(f"{file}, line {line}: the algorithm is {named}, not {name_of(kind)}")
    saved.values.pop("algorithm", None)
    was_passed = is_saved and saved.values.get("env", "") is None
    if env is None and not isinstance(saved.values.get("env"), str) and not was_passed:
        raise UsageError(f"{file} names no env, so give one after the algorithm")
    seeds: tuple[int, ...] = ()
    if "seeds" in saved.values:
        seeds = saved.only("seeds").config(Seeds, {}).seeds
        del saved.values["seeds"]
    return kind, *_applied(file, saved, kind, env, settings, trusted), seeds


def refuse_to_repeat(file: Path) -> None:
    """The command line cannot repeat a run whose algorithm Python had changed."""
    saved = read_settings(file := file.expanduser()).values
    if "version" in saved and (keys := [key for key in ("trainer", "hooks") if saved.get(key)]):
        raise UsageError(
            f"{file} names the {keys[0]} that its run had, which only Python can give: pass the "
            f'file to a trainer there, or delete "{keys[0]}" from a copy to train without'
        )


def resume_command(folder: Path) -> str:
    """The command that goes on with a run, a folder of seeds or a study."""
    command = f"canter resume {shlex.quote(str(folder))}"
    try:
        for run in runs_in(folder) or [x.parent for x in folder.glob("*/seed-*/config.yaml")][:100]:
            refuse_links(RunFolder(run).entered())
            open_config(run, trust_code=False)
    except UsageError:
        return f"{command} --trust-code"
    return command


def _algorithm(source: Path, saved: Settings, env: Env | None, trusted: bool) -> type[Algorithm]:
    if (name := str(saved.values["algorithm"])) == UNNAMED:
        raise UsageError(
            f"the algorithm of {source} was passed from Python: pass it again, as algorithm=..."
        )
    if is_code(name) and not trusted:
        refuse_code(source, [name, str(saved.values.get("env")) if env is None else ""], [])
    return algorithm_named(name)


def _applied(
    source: Path,
    saved: Settings,
    kind: type[Algorithm],
    env: Env | None,
    given: Mapping[str, object],
    trusted: bool,
) -> tuple[Env, RunConfig]:
    named = saved.values.pop("env", None)
    lost = ["env"] if env is None and not isinstance(named, str) else []
    lost += [
        path[0]
        for path, x in single_values(merged(saved.values, given))
        if isinstance(x, str) and x == UNNAMED
    ]
    if lost:
        raise UsageError(
            f"the {lost[0]} of {source} was passed from Python: pass it again, as {lost[0]}=..."
        )
    config = saved.config(kind.Config, given)
    if not trusted:
        own = {path for path, _ in single_values(given)}
        theirs = [(path, x) for path, x in single_values(config) if not _within(path, own)]
        refuse_code(source, [named] if env is None else [], theirs)
    return named if env is None else env, config


def _within(path: tuple[str, ...], paths: Collection[tuple[str, ...]]) -> bool:
    return any(path[:length] in paths for length in range(1, len(path) + 1))
