"""The harvest: many validated cycles, each beside an untrained network under the same drive."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rayexp.analysis.fields import Field, potential_fields
from rayexp.analysis.settling import settle
from rayexp.custom_models.agent import Agent
from rayexp.custom_models.drives import Driver
from rayexp.custom_models.loop import Floats, Integers
from rayexp.envs.levels import pick_levels
from rayexp.studies.results import settings_of
from rayexp.studies.shard_files import ShardFiles, matrix, read_tiles, tiles_of, vectors
from rayexp.studies.subject import Subject

GRID = 21  # a field's side, with the start at its centre
_SKIP = 2**20  # past every level that another analysis can use
_TRIES = 2  # levels for each cycle asked for, at most
_TILE_VALUES, _TILE_GAMES = 2**22, 200


@dataclass(frozen=True)
class Harvest:
    """The cycles of `tried` levels. Cycles that visit the same cells share a `group`.

    `paths` has one for each group, in the grid's cells. `vectors` has the columns asked for.
    """

    tried: int
    closure_error: NDArray[np.float64]
    action_counts: NDArray[Any]
    periods: Integers
    displacement: Integers
    group: Integers
    paths: list[NDArray[Any]]
    vectors: dict[str, Floats]

    @classmethod
    def of(
        cls, subject: Subject, tiles: Iterable[pa.Table], tried: int, limit: int, *names: str
    ) -> "Harvest":
        """From the first `limit` rows of `tiles`."""
        core, choices = subject.policy.core, subject.policy.action_count
        columns = {name: np.empty((limit, core.memory_size), np.float32) for name in names}
        errors, counts, paths = list[float](), [], []
        for tile in tiles:
            if len(errors) == limit:
                break
            tile = tile.slice(0, limit - len(errors))
            for name, values in columns.items():
                values[len(errors) : len(errors) + len(tile)] = matrix(tile[name])
            errors += tile["closure_error"].to_pylist()
            for actions in tile["actions"].to_numpy():
                if subject.policy.continuous:
                    counts.append(actions.reshape(-1, choices).sum(0))
                else:
                    counts.append(np.bincount(actions, minlength=choices))
            paths += [flat.reshape(-1, 2) - flat[:2] for flat in tile["path"].to_numpy()]
            if len(errors) == limit:
                tried = tile["place"][-1].as_py() + 1
        side = getattr(subject.policy.make_env(subject.config.env), "size", None)
        vectors = {name: values[: len(errors)] for name, values in columns.items()}
        return cls.grouped(tried, errors, np.reshape(counts, (-1, choices)), paths, vectors, side)

    @classmethod
    def grouped(
        cls,
        tried: int,
        errors: list[float],
        action_counts: NDArray[Any],
        paths: list[NDArray[Any]],
        vectors: dict[str, Floats],
        side: int | None = None,
    ) -> "Harvest":
        """`paths` are from their starts, in the cells of a world with this `side`.

        Without one they are in any unit, and the one that goes furthest fills the field's grid.
        """
        reach = side or max((np.abs(path).max() for path in paths), default=0) or 1
        scale, groups = (GRID // 2) / reach, dict[bytes, int]()
        group, distinct = [], list[NDArray[Any]]()
        for path in paths:
            cells = path if side else np.rint(path * scale).astype(np.int64)
            group.append(groups.setdefault(np.unique(cells @ (2**16, 1)).tobytes(), len(groups)))
            if len(groups) > len(distinct):
                distinct.append(path * scale + GRID // 2)
        periods = np.array([len(path) - 1 for path in paths], np.int64)
        moves = np.reshape([path[-1] for path in paths], (-1, 2))
        numbers = np.array(group, np.int64)
        return cls(
            tried, np.array(errors), action_counts, periods, moves, numbers, distinct, vectors
        )

    def fields(self, radius: float, norm: float) -> Field:
        """Each cycle's potential field, flattened."""
        distinct = potential_fields(self.paths, (GRID, GRID), radius, norm)
        return distinct.reshape(len(distinct), -1)[self.group]


def harvest(subject: Subject, files: ShardFiles, *names: str) -> Harvest:
    """The first `alignment.cycles` validated cycles, with the vector columns in `names`."""
    wanted = subject.config.alignment.cycles
    size = max(min(_TILE_VALUES // subject.policy.core.state_size, 1000, wanted // 4), 128)
    size = min(max(wanted // 4, 32), _TILE_GAMES) if subject.config.game else size
    count, limit = math.ceil(wanted / size), math.ceil(_TRIES * wanted / size)
    work, settings = partial(_numbered_tile, subject, size), settings_of("harvest", subject)
    while True:
        paths = [p for p in files.fill("harvest", settings, count, work) if tiles_of(p)[0] < count]
        count = tiles_of(paths[-1]).stop
        found = sum(len(tile) for path in paths for tile in read_tiles(path, ["level"]))
        if found >= wanted or count >= limit:
            break
        count = min(math.ceil(count * wanted / max(found, 1)), limit)
    needed = ["place", "closure_error", "actions", "path", *names]
    tiles = (tile for path in paths for tile in read_tiles(path, needed))
    return Harvest.of(subject, tiles, count * size, wanted, *names)


def harvest_tile(subject: Subject, agent: Agent, levels: Integers, first: int = 0) -> pa.Table:
    """A row for each validated cycle. `place` counts the levels tried before it, from `first`."""
    found = subject.orbits(agent, levels)
    orbits, untrained = [orbit for orbit in found if orbit], subject.untrained()
    driven = untrained.initial_state(len(orbits))
    if orbits:
        driver = Driver(untrained, [orbit.drive for orbit in orbits])
        driven = settle(driver, driven, np.arange(len(orbits)), **subject.closing).centroid
    states: dict[str, Any] = {
        "state": [orbit.state for orbit in orbits],
        "centroid": [orbit.centroid for orbit in orbits],
        "untrained_centroid": driven.numpy(force=True),
    }
    core, whole, lists, reals = (
        agent.policy.core,
        pa.int64(),
        *map(pa.list_, (pa.int32(), pa.float64())),
    )
    columns = {
        "level": pa.array([orbit.level for orbit in orbits], whole),
        "place": pa.array([first + k for k, orbit in enumerate(found) if orbit], whole),
        "period": pa.array([len(orbit.drive) for orbit in orbits], whole),
        "episodes": pa.array([len(orbit.episode_lengths) for orbit in orbits], whole),
        "closure_error": pa.array([orbit.closure_error for orbit in orbits], pa.float64()),
        "margin": pa.array([orbit.margin for orbit in orbits], pa.float64()),
        "actions": pa.array(
            [orbit.drive.actions.ravel().tolist() for orbit in orbits],
            reals if agent.policy.continuous else lists,
        ),
        "path": pa.array(
            [orbit.path.ravel().tolist() for orbit in orbits],
            reals if subject.config.gym else lists,
        ),
    }
    for name, rows in states.items():
        columns[name] = vectors(np.reshape(rows, (-1, core.state_size))[:, core.memory])
    return pa.table(columns)


def _numbered_tile(subject: Subject, size: int, number: int) -> pa.Table:
    config, first = subject.config, number * size
    levels = pick_levels(config.split, size, config.seed, skip=_SKIP + first)
    return harvest_tile(subject, Agent(subject.trained()), levels, first)
