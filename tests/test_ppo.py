from contextlib import closing
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from ray.rllib.core.columns import Columns

from rayexp.custom_models.loop import sample
from rayexp.custom_models.rllib_module import Categorical, PolicyModule
from rayexp.loading import train_config
from rayexp.policies import RunPolicy
from rayexp.training.ppo import PPOTrainer
from rayexp.training.ppo_data import RolloutsToBatch
from rayexp.training.rollouts import collect, estimate_advantages
from tests.support import SMALL


def small_policy(**overrides):
    return RunPolicy(train_config("maze-ppo-gru", SMALL["ppo"] | overrides))


def test_advantages_by_hand():
    rewards, values = np.array([[1.0], [0], [2]]), np.array([[1.0], [2], [0], [4]])
    # With gamma 1/2 the errors are 1, -2 and 4, and each is carried back at a quarter.
    going = np.ones((3, 1), bool)
    assert estimate_advantages(rewards, values, going, 0.5, 0.5)[:, 0].tolist() == [0.75, -1, 4]
    going[0] = False
    assert estimate_advantages(rewards, values, going, 0.5, 0.5)[:, 0].tolist() == [0, -1, 4]


def test_actions_are_drawn_from_the_softmax():
    logits = np.tile(np.log([0.1, 0.2, 0.3, 0.4], dtype=np.float32) + 200, (1000, 1))
    actions = sample(logits, (np.arange(1000) + 0.5) / 1000)
    assert np.bincount(actions).tolist() == [100, 200, 300, 400]


def test_our_distribution_equals_torchs():
    logits, actions = 9 * torch.randn(3, 5, 4), torch.randint(4, (3, 5))
    ours, torchs = Categorical(logits), torch.distributions.Categorical(logits=logits)
    torch.testing.assert_close(ours.logp(actions), torchs.log_prob(actions))
    torch.testing.assert_close(ours.entropy(), torchs.entropy())


@pytest.mark.parametrize("core", ["rnn", "gru", "lstm", "mamba"])
def test_the_learner_replays_what_was_sampled(core):
    policy = small_policy(**{"model.core": core, "env.timeout": 5})
    module = PolicyModule(model_config={"policy": policy})
    rollouts = [collect(policy, 0, 0, 3), collect(policy, 0, 3, 7)]
    (batch,) = RolloutsToBatch()(
        rl_module={"default_policy": module}, episodes=rollouts, shared_data={}, metrics=Mock()
    ).values()
    logits = module.forward_train(batch)[Columns.ACTION_DIST_INPUTS]
    replayed = torch.distributions.Categorical(logits=logits).log_prob(batch[Columns.ACTIONS])
    assert replayed.shape == (21, 8)
    torch.testing.assert_close(replayed, batch[Columns.ACTION_LOGP], atol=1e-5, rtol=0)
    # Only a trial's first sequence starts from a cleared memory, though episodes end within it.
    assert batch[Columns.STATE_IN]["flat"].any(1).tolist() == [False, True, True] * 7


def test_the_recurrent_matrix_takes_only_its_share_of_an_update(ray_cluster):
    changes = []
    for share in 1, 0.25:
        once = {"ppo.epochs": 1, "ppo.minibatches": 1, "ppo.recurrent_share": share}
        before, policy = small_policy(**once), small_policy(**once)
        with closing(PPOTrainer(policy, 0, {})) as trainer:
            trainer.iterate()
        changes.append({k: w - before.state_dict()[k] for k, w in policy.state_dict().items()})
    whole, slowed = changes
    whole["core.weight_hh"] /= 4
    torch.testing.assert_close(slowed, whole, atol=1e-7, rtol=0)


def test_a_curriculum_plays_smaller_mazes_first():
    policy = small_policy(**{"curriculum.first_size": 3, "curriculum.iterations": 4})
    assert [policy.config.size_at(iteration) for iteration in range(6)] == [3, 3, 4, 4, 5, 5]
    for iteration, size in (1, 3), (9, 5):
        plain = collect(small_policy(**{"env.size": size}), iteration, 0, 7)
        assert np.array_equal(collect(policy, iteration, 0, 7).observations, plain.observations)


@pytest.mark.parametrize(("trials", "minibatches"), [(7, 3), (49, 49), (5, 1)])
def test_each_epoch_takes_the_stated_number_of_updates(ray_cluster, trials, minibatches):
    policy = small_policy(**{"ppo.trials": trials, "ppo.minibatches": minibatches})
    with closing(PPOTrainer(policy, 0, {})) as trainer:
        assert trainer.iterate()["steps"] == trials * 24
        assert trainer.state()["0.step"] == 2 * minibatches
