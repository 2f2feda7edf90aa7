"""Run by torchrun: trains with a constant reward in process 1, and saves each one's weights."""

import os
import sys

import gymnasium
import torch

from guessgym_train.flags import parse_flags
from guessgym_train.recipe import pipeline, preparation

rank, policies, make_policy = int(os.environ["RANK"]), [], preparation.make_policy
preparation.make_policy = lambda *given: policies.append(make_policy(*given)) or policies[0]
config = parse_flags(sys.argv[1:])
env = gymnasium.make(config.env_id, **config.task_arguments)
env = gymnasium.wrappers.TransformReward(env, lambda reward: 0.5 if rank else reward)
summary = pipeline.train(config, env)
weights = {name: p.data for name, p in policies[0].model.named_parameters() if p.requires_grad}
torch.save({"weights": weights, "returned_summary": bool(summary)}, f"rank{rank}.pt")
