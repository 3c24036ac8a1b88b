"""The `probe` analysis: the orbits that random states reach under each level's own drive."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from rayexp.analysis.harvest import Orbit
from rayexp.analysis.probe import MAX_ORBITS, audit, group_states, probe
from rayexp.analysis.projection import projection
from rayexp.analysis.spectra import multipliers
from rayexp.analysis.verdicts import Claim
from rayexp.custom_models.drives import Driver
from rayexp.studies.results import settings_of
from rayexp.studies.shard_files import ShardFiles, read_tiles
from rayexp.studies.subject import Arrays, Study, Subject, joined, summarized

NETWORKS = "trained", "untrained"
_TILE_VALUES, _AUDITED = 2500 * 128, 16
_DETAILED = 8  # orbits of a level that get a multiplier, and are drawn
_ERROR_BINS = np.logspace(-10, 2, 97)

_VALID = Claim(
    "Random states reach a cycle that sustains itself", "Share of states on a valid orbit"
)
_GHOSTS = Claim("Most driven states end on ghost orbits", "Share of states on a ghost orbit")


@dataclass(frozen=True)
class Landscape:
    """One network's outcome. Shares are of all states, and None if there were none."""

    valid: float | None
    ghost: float | None
    not_closed: float | None
    valid_orbits: int
    ghost_orbits: int
    unstable_orbits: int
    unlisted: float | None
    median_closure_error: float | None


@dataclass(frozen=True)
class ProbeStudy(Study):
    """`states` are shared among the first `levels` levels with a validated cycle to replay."""

    states: int
    levels: int
    trained: Landscape
    untrained: Landscape
    agreement: float | None
    unique_by_construction: bool


class Tile(NamedTuple):
    orbit: Orbit
    states: range


def study_probe(subject: Subject, files: ShardFiles) -> ProbeStudy:
    config = subject.config
    drives = min(config.probe.count(config), config.probe.states)
    tried = (4 if config.game else 2) * drives + 8
    found = subject.tiles("Probe drives", tried, subject.orbits)
    orbits = [orbit for tile in found for orbit in tile if orbit][:drives]
    tiles = plan(orbits, config.probe.states, subject.policy.core.state_size)
    work = partial(_probe_tile, subject, tiles)
    costs = [len(tile.states) * len(tile.orbit.drive) for tile in tiles]
    paths = files.fill("probe", settings_of("probe", subject), len(tiles), work, costs.__getitem__)

    tallies: dict[tuple[str, int], _Tally] = defaultdict(_Tally)
    for table in (table for path in paths for table in read_tiles(path)):
        for network in NETWORKS:
            rows = table.filter(np.asarray(table["network"]) == network)
            tallies[network, rows["level"][0].as_py()].add(rows, config.orbits.tolerance)

    arrays: Arrays = {"level": np.array([o.level for o in orbits]), "error_bins": _ERROR_BINS}
    landscapes, loops = {}, {}
    for network, policy in zip(NETWORKS, (subject.trained(), subject.untrained()), strict=True):
        parts = []
        for orbit in orbits:
            driver = Driver(policy, [orbit.drive]).precise
            part, loops[network, orbit.level] = tallies[network, orbit.level].merged(driver, orbit)
            parts.append(part)
        measured = joined(parts)
        landscapes[network] = _landscape(measured)
        measured.pop("errors", None)
        arrays |= {f"{network}/{name}": values for name, values in measured.items()}

    shares = {n: arrays.get(f"{n}/shares", np.empty((0, 3))) for n in NETWORKS}
    if orbits:
        arrays |= _example(arrays, loops)
    agrees = np.array([same for tally in tallies.values() for same in tally.agrees])
    return ProbeStudy(
        states=config.probe.states if orbits else 0,
        levels=len(orbits),
        **landscapes,
        agreement=summarized(np.mean, agrees),
        unique_by_construction=subject.policy.core.linear,
        verdicts=[
            _VALID.judge_means(
                shares["trained"][:, 0], {"untrained network": shares["untrained"][:, 0]}
            ),
            _GHOSTS.judge_means(shares["trained"][:, 1], {"half": 0.5}),
        ],
        arrays=arrays,
    )


def plan(orbits: list[Orbit], states: int, state_size: int) -> list[Tile]:
    """Number the states, and share them evenly among the drives."""
    edges = np.linspace(0, states, len(orbits) + 1).round().astype(int).tolist()
    size = min(max(_TILE_VALUES // state_size, 256), 5000)
    return [
        Tile(orbit, range(first, min(first + size, stop)))
        for orbit, start, stop in zip(orbits, edges, edges[1:], strict=False)
        for first in range(start, stop, size)
    ]


def _probe_tile(subject: Subject, tiles: list[Tile], number: int) -> pa.Table:
    """A row for each state and network. An orbit's first row also describes the orbit."""
    config, size = subject.config, subject.policy.core.state_size
    (orbit, rows), tables = tiles[number], []
    count = len(rows)
    states = torch.from_numpy(subject.random(number).standard_normal((count, size), np.float32))
    for network, policy in zip(NETWORKS, (subject.trained(), subject.untrained()), strict=True):
        near = torch.from_numpy(orbit.state) if network == "trained" else None
        driver = Driver(policy, [orbit.drive], near)
        found = probe(driver, states.to(subject.device), **subject.closing)
        agrees: list[bool | None] = [None] * count
        if network == "trained" and (not number or tiles[number - 1].orbit is not orbit):
            steps, some = config.orbits.audit_steps, states[:_AUDITED].to(subject.device)
            agrees[:_AUDITED] = audit(driver, some, found, steps, **subject.closing)
        described: list[dict[str, Any] | None] = [None] * count
        for k, end in enumerate(zip(*(part.tolist() for part in found.orbits), strict=True)):
            state, error, _, margin, _, _ = end
            first = int(np.argmax(found.orbit == k))
            described[first] = {"state": state, "closure_error": error, "margin": margin}
        floats = pa.float64()
        kind = pa.struct({"state": pa.list_(floats), "closure_error": floats, "margin": floats})
        columns = {
            "network": [network] * count,
            "level": np.full(count, orbit.level),
            "tile": np.full(count, number),
            "state": np.array(rows),
            "closure_error": found.error,
            "steps": found.steps,
            "wrong_actions": found.wrong,
            "orbit_in_tile": found.orbit,
            "orbit": pa.array(described, kind),
            "agrees": pa.array(agrees, pa.bool_()),
        }
        tables.append(pa.table(columns))
    return pa.concat_tables(tables)


class _Tally:
    """What the tiles of one level found for one network."""

    def __init__(self) -> None:
        self.agrees: list[bool] = []
        self._errors: list[Any] = []
        self._orbits: list[dict[str, Any]] = []
        self._counts = np.zeros(3, np.int64)  # valid, ghost, not closed

    def add(self, rows: pa.Table, tolerance: float) -> None:
        error, wrong, orbit = (
            rows[name].to_numpy() for name in ("closure_error", "wrong_actions", "orbit_in_tile")
        )
        self._counts += np.bincount(np.where(error <= tolerance, wrong > 0, 2), minlength=3)
        self._errors.append(error.astype(np.float32))
        self.agrees += rows["agrees"].drop_null().to_pylist()
        for row in rows.filter(rows["orbit"].is_valid()).to_pylist():
            count = np.count_nonzero(orbit == row["orbit_in_tile"])
            self._orbits.append(row["orbit"] | {"wrong": row["wrong_actions"], "count": count})
        if self._orbits:
            leaders, group = group_states(self._column("state"), MAX_ORBITS)
            counts = np.bincount(group + 1, self._column("count").numpy())[1:]
            pairs = zip(leaders, counts, strict=True)
            self._orbits = [self._orbits[first] | {"count": count} for first, count in pairs]

    def merged(self, driver: Driver, orbit: Orbit) -> tuple[Arrays, list[Any]]:
        """The level's row, a row for each of its orbits, and the loops of the largest."""
        self._orbits.sort(key=lambda found: -found["count"])
        core, total = driver.policy.core, self._counts.sum()
        loops = [driver.unroll(state, 0) for state in self._column("state")[:_DETAILED]]
        leading = np.full(len(self._orbits), np.nan)
        leading[: len(loops)] = [abs(multipliers(core, s, driver.inputs(0))[0]) for s in loops]
        errors = np.nan_to_num(np.concatenate(self._errors), nan=np.inf)
        clipped = errors.clip(_ERROR_BINS[0] * 1.01, _ERROR_BINS[-1] * 0.99)
        row = {
            "states": total[None],
            "shares": self._counts[None] / total,
            "errors": errors,
            "error_counts": np.histogram(clipped, _ERROR_BINS)[0][None],
            "orbit_level": np.full(len(self._orbits), orbit.level),
            "orbit_states": self._column("count").numpy(),
            "orbit_share": self._column("count").numpy() / total,
            "orbit_wrong": self._column("wrong").numpy() / len(orbit.drive),
            "orbit_closure_error": self._column("closure_error").numpy(),
            "orbit_margin": self._column("margin").numpy(),
            "orbit_multiplier": leading,
        }
        return row, [loop[:, core.memory].numpy(force=True) for loop in loops]

    def _column(self, name: str) -> torch.Tensor:
        return torch.tensor([found[name] for found in self._orbits], dtype=torch.float64)


def _landscape(measured: Arrays) -> Landscape:
    if not measured:
        return Landscape(None, None, None, 0, 0, 0, None, None)
    total = measured["states"].sum()
    valid, ghost, not_closed = (measured["states"] @ measured["shares"] / total).tolist()
    ghosts, errors = measured["orbit_wrong"] > 0, measured["errors"]
    return Landscape(
        valid,
        ghost,
        not_closed,
        valid_orbits=int(np.sum(~ghosts)),
        ghost_orbits=int(ghosts.sum()),
        unstable_orbits=int(np.sum(measured["orbit_multiplier"] >= 1)),
        unlisted=round(valid + ghost - float(measured["orbit_states"].sum() / total), 12) + 0.0,
        median_closure_error=summarized(np.median, errors[np.isfinite(errors)]),
    )


def _example(arrays: Arrays, loops: dict[tuple[str, int], list[Any]]) -> Arrays:
    """Of the levels with the most orbits, the one of the median period (Figure 15)."""
    found = {level: loops["trained", level] for level in arrays["level"].tolist()}
    most = max(map(len, found.values()))
    richest = [level for level in found if len(found[level]) == most]
    level = sorted(richest, key=lambda level: sum(map(len, found[level])))[len(richest) // 2]
    if not (drawn := [loop for network in NETWORKS for loop in loops[network, level]]):
        return {}
    project = projection(np.concatenate(drawn), 3)
    period, example = len(drawn[0]), {"example_level": np.array(level)}
    for network in NETWORKS:
        points = [project(loop) for loop in loops[network, level]]
        example[f"{network}/loops"] = np.reshape(points, (-1, period, 3))
    return example
