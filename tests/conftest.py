import os
import sqlite3
from contextlib import closing

import pytest
from hypothesis import settings
from sqlalchemy import create_engine

from rayexp.cluster import connected

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # the tests import MLflow before rayexp does
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Slow files go early, so that neither process is left with one at the end.

    The first two compile the kernels, which each job would otherwise compile for itself.
    """
    slow = "training laboratory cluster cli sweeps can faults games gymnasium"
    places = {f"test_{name}": k for k, name in enumerate(slow.split())}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Keep each test's runs and MLflow store apart from the user's."""
    monkeypatch.chdir(tmp_path)
    for name in "MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME", "RAY_ADDRESS", "RAYEXP_RUNS":
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session", autouse=True)
def quick_mlflow_tables(tmp_path_factory):
    """MLflow takes a second to migrate each new store, so it does one, and the rest are copies."""
    from mlflow.store.db import utils

    template = tmp_path_factory.mktemp("mlflow") / "empty.db"
    utils._initialize_tables(create_engine(f"sqlite:///{template}"))

    def copy(engine):
        with closing(sqlite3.connect(template)) as empty, closing(engine.raw_connection()) as new:
            empty.backup(new.driver_connection)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(utils, "_initialize_tables", copy)
        yield


@pytest.fixture(scope="session")
def ray_cluster():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("RAY_ADDRESS", raising=False)
        with connected(3):
            yield
