"""From the cells of a study to the folders of its trials."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from canter._config import user_code
from canter._config.base import merged, plain
from canter._config.writing import as_yaml
from canter._errors import UsageError
from canter._runs import outcomes, run_folder, trust
from canter._runs.curves import column_of
from canter._storage.atomic import atomic_write
from canter._trees import Options
from canter.algorithms._registry import algorithm_named
from canter.experiments import _search
from canter.experiments._plan import Cell, Plan, dotted, nested, short
from canter.experiments._running import Needs
from canter.experiments._trial import Trial, record_failure, result_of
from canter.trainers import Trainer

GROUP, SEARCH = "group.json", "search"
_LEAST_ROUND = 4
_SEARCH_SEEDS = 2**31  # and up, apart from those that confirm


@dataclasses.dataclass(frozen=True)
class Group:
    """What a report calls the runs in a folder."""

    label: str
    env: str


@dataclasses.dataclass(frozen=True)
class _Round:
    drawn: list[dict[str, int | float]]


class Maker:
    """Makes the trials of one cell. Making it checks the cell, and writes nothing."""

    def __init__(
        self, cell: Cell, plan: Plan, folder: Path, trust_code: bool, remote: bool
    ) -> None:
        self.cell, self._plan, self._folder = cell, plan, folder
        self._trust_code, self._remote = trust_code, remote
        self._kind = algorithm_named(cell.algorithm)
        self._given = merged(plan.settings, nested(cell.point))
        self._resolved, self.needs = self._resolve({})
        self.space: _search.Space = {}
        if plan.trials:
            self.space = _search.space_of(self._kind.Config, plan.search, dotted(self._given))
            for key, own in self.space.items():
                for value in own.examples():
                    self._kind.Config(**merged(self._given, nested({key: value})))

    def _resolve(self, more: Options) -> tuple[Options, Needs]:
        config = self._kind.Config(**merged(self._given, more))
        with Trainer(self._kind, self.cell.env, config, progress=False) as own:
            run_folder.config_text(own._settings())
            return own._settings(), Needs.of(own)

    def _trial(self, folder: Path, group: str, settings: Options, **options: Any) -> Trial:
        """A run that is there keeps its config, and gets no more trust than the study's own."""
        trusted, code = self._trust_code, self._code(settings)
        if not trusted:
            run_folder.refuse_links(self._inside(folder))
        if (folder / "config.yaml").exists():
            saved = run_folder.read_config(folder).values
            keys = [key for key in saved if key not in run_folder.CHANGEABLE or key == "ray"]
            trusted = trusted or all(saved[key] == settings.get(key) for key in keys)
            if not self._trust_code:
                run_folder.refuse_links(run_folder.RunFolder(folder).entered())
        else:
            run_folder.RunFolder.create(folder, settings)
            trusted = True
        return Trial(folder, group, settings["total_frames"], trusted, code, **options)

    def _inside(self, folder: Path) -> list[Path]:
        return [path for path in (folder, *folder.parents) if self._folder in path.parents]

    def _code(self, settings: Options) -> Options:
        """The objects that a run's config cannot name, and for other machines all that it names."""

        def loaded(value: object) -> object:
            if isinstance(value, list | tuple):
                return [
                    own | {"name": loaded(own["name"])} if isinstance(own, dict) else own
                    for own in value
                ]
            is_file = isinstance(value, str) and ".py:" in value
            return user_code.load(value) if is_file and self._remote else value  # type: ignore[arg-type]

        given = {"algorithm": self._kind, "env": self.cell.env} | self._given
        named = [k for k in given if trust.may_name_code(settings[k]) or settings[k] is None]
        return {key: loaded(given[key]) for key in named if given[key] is not None}

    def _name(self, folder: Path, label: str) -> None:
        if not self._trust_code:
            run_folder.refuse_links([folder])
        folder.mkdir(exist_ok=True)
        if outcomes.read_json(folder / GROUP, Group) != (
            group := Group(label, short(self.cell.env))
        ):
            outcomes.write_json(folder / GROUP, dataclasses.asdict(group))

    def seeds(self, name: str, label: str, more: Options) -> Iterator[Trial]:
        """With `more`, they are those of the tuned setting."""
        folder, name = self._folder / name, self.cell.name + " tuned" * bool(more)
        settings = self._resolve(more)[0] if more else self._resolved
        self._name(folder, label)
        for seed in self._plan.seeds:
            run = folder / f"seed-{seed}"
            if result_of(run).state in ("unfinished", "crashed"):
                yield self._trial(run, name, settings | {"seed": seed})
            else:
                yield Trial(run, name, settings["total_frames"], is_due=False)

    def search(self, at_once: int) -> Iterator[Sequence[Trial]]:
        """Round after round, and then the seeds of the best setting and of the untuned one.

        Ask for the next only when all trials of the last have ended.
        """
        name, history = self.cell.name, list[_search.Tried]()
        folder, group = self._folder / SEARCH / name, f"{name} search"
        if not self._trust_code:
            run_folder.refuse_links(self._inside(folder))
        folder.mkdir(parents=True, exist_ok=True)
        size = max(_LEAST_ROUND, min(at_once, self._plan.trials // 4))
        while (first := len(history)) < self._plan.trials:
            if (saved := outcomes.read_json(file := folder / f"from-{first}.json", _Round)) is None:
                count = min(size, self._plan.trials - first)
                saved = _Round(_search.draw(self.space, history, count))
                outcomes.write_json(file, dataclasses.asdict(saved))
            size = size if first else max(_LEAST_ROUND, len(saved.drawn))  # on any machine
            runs = [folder / f"trial-{first + index}" for index in range(len(saved.drawn))]
            floors, pairs = _search.floors(history), list(zip(runs, saved.drawn, strict=True))
            yield [
                self._candidate(run, group, drawn, number, floors)
                for number, (run, drawn) in enumerate(pairs, first)
            ]
            history += [
                _search.Tried(drawn, result_of(run), column_of(run, "eval_return"))
                for run, drawn in pairs
            ]
        scores = {i: x.result.score for i, x in enumerate(history) if x.result.score is not None}
        trials = list(self.seeds(name, self.cell.label, {}))
        if scores:
            best = max(scores, key=scores.__getitem__)
            chosen = self._chosen(history[best].drawn)
            self._write_best(chosen)
            for number in scores:  # one that more trials have beaten gives up the name
                if (group_file := self._folder / f"{name}-trial-{number}" / GROUP).exists():
                    label = f"{self.cell.label} {'tuned' if number == best else f'trial {number}'}"
                    self._name(group_file.parent, label)
            trials += self.seeds(f"{name}-trial-{best}", f"{self.cell.label} tuned", chosen)
        yield trials

    def _chosen(self, drawn: dict[str, float]) -> Options:
        return nested({key: self.space[key].value(x) for key, x in drawn.items()})

    def _candidate(
        self, run: Path, group: str, drawn: dict[str, float], number: int, floors: tuple[float, ...]
    ) -> Trial:
        total = self._resolved["total_frames"]
        if result_of(run).state == "unfinished":
            every = self._resolved["eval_every"] or -(-total // _search.STAGES)
            more = self._chosen(drawn) | {"seed": _SEARCH_SEEDS + number, "eval_every": every}
            try:
                settings = self._resolve(more)[0]
            except UsageError as error:  # values that do not go together
                run.mkdir(exist_ok=True)
                record_failure(run, error)
            else:
                return self._trial(run, group, settings, floors=floors)
        return Trial(run, group, total, is_due=False)

    def _write_best(self, chosen: Options) -> None:
        names = {key: self._resolved[key] for key in ("algorithm", "env")}
        values = {
            k: plain(x, not k.endswith("kwargs")) for k, x in merged(self._given, chosen).items()
        }
        with atomic_write(self._folder / f"{self.cell.name}-best.yaml") as file:
            file.write(as_yaml({"version": run_folder.CONFIG_VERSION} | names | values).encode())
