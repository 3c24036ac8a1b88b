"""Analyse a stock RLlib agent on POPGym. Usage: python rllib_policy.py [TRAINING_STEPS]"""

import sys
from pathlib import Path

import ray
from popgym.envs import RepeatPreviousEasy
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.env_to_module import FlattenObservations
from ray.tune import register_env

import rayexp

steps = int(sys.argv[1]) if sys.argv[1:] else 60_000
ray.init(include_dashboard=False)
register_env("repeat", lambda _: RepeatPreviousEasy())
algorithm = (
    PPOConfig()
    .environment("repeat")
    .env_runners(num_env_runners=0, env_to_module_connector=lambda *_: FlattenObservations())
    .rl_module(model_config={"use_lstm": True, "max_seq_len": 20})
    .training(lr=1e-3, gamma=0.5, num_epochs=6, minibatch_size=256, train_batch_size=2000)
    .build_algo()
)
for _ in range(0, steps, 2000):
    algorithm.train()
algorithm.save_to_path(Path("checkpoint").resolve())
ray.shutdown()

policy = rayexp.load_policy("checkpoint", format="rllib")
found = rayexp.analyze(policy, RepeatPreviousEasy)
print(found["stability"].verdicts[0])
