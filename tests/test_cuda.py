"""The GPU paths against the CPU's. These are skipped where torch finds no GPU."""

from copy import deepcopy

import numpy as np
import pytest
import ray
import torch
from ray import tune
from torch.testing import assert_close

import rayexp
from rayexp.custom_models.mamba import fused_scan
from rayexp.custom_models.policy import Policy
from rayexp.loading import train_config
from rayexp.policies import RunPolicy
from rayexp.training.fitness import Scorer
from tests.support import SMALL, SMALL_ANALYSES, SMALL_GAMES

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CORES, CUDA = ("rnn", "gru", "lstm", "mamba"), {"device": "cuda"}


def weights(run):
    return torch.nn.utils.parameters_to_vector(rayexp.load_policy(run).parameters())


def assert_same_update(first, second, cosine):
    start = torch.nn.utils.parameters_to_vector(RunPolicy(first.config).parameters())
    assert torch.cosine_similarity(weights(first) - start, weights(second) - start, 0) > cosine


@pytest.mark.parametrize(("core", "start"), [*((core, 1) for core in CORES), ("mamba", 0)])
def test_a_training_scan_and_its_gradients_equal_the_cpus(core, start):
    if not start and not fused_scan("cuda"):
        pytest.skip("needs mamba-ssm's CUDA build")
    policy, found = Policy(14, 4, core=core, hidden_size=48, critic=True), []
    torch.manual_seed(0)
    state, seen = start * torch.rand(5, policy.core.state_size), torch.randn(5, 70, 14)
    for device in "cpu", "cuda":
        placed = deepcopy(policy).to(device)
        readings, last = placed.scan(state.to(device), seen.to(device))
        gradients = torch.autograd.grad(readings.square().sum(), list(placed.parameters()))
        found.append([tensor.cpu() for tensor in (readings, last, *gradients)])
    for expected, actual in zip(*found, strict=True):
        assert (actual - expected).norm() < 2e-3 * expected.norm()  # cuDNN multiplies in TF32


@pytest.mark.parametrize("name", ["maze-ppo-gru", "maze-es-rnn", "maze-ppo-mamba"])
def test_a_maze_agent_scores_as_on_the_cpu(name):
    here, there = (rayexp.evaluate(name, None, {"levels": 256} | more) for more in ({}, CUDA))
    assert there.final_spl == pytest.approx(here.final_spl, abs=0.01)
    assert there.first_spl == pytest.approx(here.first_spl, abs=0.01)


def test_a_procgen_agent_scores_as_on_the_cpu():
    sizes = {"levels": 64, "episodes": 1}
    here, there = (rayexp.evaluate("coinrun-ppo-gru", None, sizes | more) for more in ({}, CUDA))
    assert there.mean_return == pytest.approx(here.mean_return, abs=0.4)


@pytest.mark.parametrize(
    ("preset", "settings"),
    [
        *(("maze-es-gru", SMALL["es"] | {"model.core": core}) for core in CORES),
        ("coinrun-es-gru", SMALL_GAMES["es"] | {"model.vision": "impala"}),
        ("coinrun-es-gru", SMALL_GAMES["es"]),
    ],
)
def test_an_es_population_scores_as_on_the_cpu(preset, settings):
    config, found = train_config(preset, settings | {"es.fixed_point": False}), []
    for device in "cpu", "cuda":
        scorer = Scorer(config, device)
        mean, seeds = scorer.tying.read(RunPolicy(config)).numpy(), scorer.noise.seeds(0, 16)
        found.append(scorer.score(mean, 0.1, 0, 0, seeds)[0])
    assert np.ptp(found[0]) > 0
    assert np.isclose(*found).mean() > 0.9


@pytest.mark.parametrize(
    ("preset", "settings"),
    [
        *((f"maze-ppo-{core}", SMALL["ppo"]) for core in ("rnn", "gru", "mamba")),
        ("coinrun-ppo-gru", SMALL_GAMES["ppo"] | {"model.vision": "impala"}),
        ("coinrun-ppo-gru", SMALL_GAMES["ppo"] | {"model.core": "lstm"}),
    ],
)
def test_ppo_updates_and_resumes_as_on_the_cpu(preset, settings):
    settings = settings | {"workers": 0, "stop.iterations": 2}
    rayexp.train(preset, settings | CUDA | {"stop.iterations": 1}, out="gpu")
    there = rayexp.train(preset, settings | CUDA, out="gpu", resume=True)
    assert_same_update(there, rayexp.train(preset, settings), 0.9)


@pytest.mark.parametrize(
    "name", ["maze-ppo-gru", "maze-es-rnn", "maze-es-mamba", "coinrun-ppo-gru"]
)
def test_the_analyses_agree_with_the_cpus(name):
    sizes = SMALL_ANALYSES | {"levels": 16, "probe.levels": 1, "workers": None}
    sizes |= {"stability.levels": 4, "perturbation.levels": 4, "injection.levels": 8}
    policy = rayexp.load_policy(name)
    here, there = (rayexp.analyze(policy, None, sizes | more) for more in ({}, CUDA))
    assert there["cycles"].cycle == pytest.approx(here["cycles"].cycle, abs=0.07)
    assert there["stability"].median_ftli == pytest.approx(here["stability"].median_ftli, abs=2e-3)
    assert there["probe"].trained.valid == pytest.approx(here["probe"].trained.valid, abs=0.06)
    assert there["alignment"].validated == pytest.approx(here["alignment"].validated, abs=0.06)


@pytest.mark.usefixtures("ray_cluster")
class TestOnRay:
    @pytest.mark.parametrize(("method", "more"), [("es", {}), ("ppo", {"ppo.learners": 2})])
    def test_two_actors_on_half_a_gpu_train_as_one_process_does(self, method, more):
        settings = SMALL[method] | CUDA | {"stop.iterations": 2}
        settings |= {"ppo.trials": 8, "ppo.minibatches": 1} if more else {}
        alone = rayexp.train(f"maze-{method}-gru", settings | {"workers": 0})
        shared = rayexp.train(f"maze-{method}-gru", settings | more | {"workers": 2})
        assert_same_update(alone, shared, 0.99)

    def test_shards_equal_those_of_one_process(self):
        assert ray.cluster_resources()["GPU"] >= 1
        sizes = SMALL_ANALYSES | CUDA | {"probe.levels": 2, "alignment.cycles": 64}
        policy, only = rayexp.load_policy("maze-ppo-gru"), "probe,alignment"
        alone, shared = (
            rayexp.analyze(policy, None, sizes | {"workers": count}, only=only) for count in (0, 2)
        )
        assert shared["probe"].trained.valid == alone["probe"].trained.valid
        assert_close(shared["alignment"].held_out, alone["alignment"].held_out)

    def test_a_sweeps_runs_share_the_gpu(self):
        space = SMALL["es"] | CUDA | {"stop.iterations": 2, "es.sigma": tune.uniform(0.01, 0.1)}
        found = rayexp.sweep("maze-es-gru", space, num_samples=2, metric="final_spl", workers=2)
        assert found.best.config.device == "cuda"
        assert found.best.iterations == 2
