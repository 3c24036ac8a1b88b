"""Analyse an sb3-contrib agent on MiniGrid. Usage: python sb3_policy.py [TRAINING_STEPS]"""

import sys

import gymnasium
from minigrid.wrappers import ImgObsWrapper
from sb3_contrib import RecurrentPPO

import rayexp


def make_env():
    env = ImgObsWrapper(gymnasium.make("MiniGrid-Empty-Random-6x6-v0"))
    return gymnasium.wrappers.FlattenObservation(env)


steps = int(sys.argv[1]) if sys.argv[1:] else 20_000
RecurrentPPO("MlpLstmPolicy", make_env(), seed=0).learn(steps).save("agent.zip")

policy = rayexp.load_policy("agent.zip", format="sb3")
settings = {"env.position": "agent_pos", "env.solved": "rewarded"}
found = rayexp.analyze(policy, make_env, settings)
print(found["cycles"].verdicts[0])
