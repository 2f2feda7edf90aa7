"""Run by torchrun: trains with a constant reward in process 1, and saves each one's weights."""

import os
import sys

import gymnasium
import torch

from guessgym_train import pipeline
from guessgym_train.flags import parse_flags
from guessgym_train.preparation import make_env, make_policy

rank, policies = int(os.environ["RANK"]), []
pipeline.make_policy = lambda *arguments: policies.append(make_policy(*arguments)) or policies[0]
config = parse_flags(sys.argv[1:])
env = gymnasium.wrappers.TransformReward(make_env(config), lambda reward: 0.5 if rank else reward)
summary = pipeline.train(config, env)
weights = {name: p.data for name, p in policies[0].model.named_parameters() if p.requires_grad}
torch.save({"weights": weights, "returned_summary": bool(summary)}, f"rank{rank}.pt")
