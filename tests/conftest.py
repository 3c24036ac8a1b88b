import pytest
from hypothesis import settings

from rayexp.cluster import connected

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Keep each test's runs and MLflow store apart from the user's."""
    monkeypatch.chdir(tmp_path)
    for name in "MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME", "RAY_ADDRESS", "RAYEXP_RUNS":
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def ray_cluster():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("RAY_ADDRESS", raising=False)
        with connected(3):
            yield
