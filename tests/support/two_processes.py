"""Run by torchrun: trains with a constant reward in process 1, and saves each one's weights."""

import json
import os
import sys

import gymnasium
import torch

from guessgym_train.recipe import pipeline
from guessgym_train.settings.flags import parse_flags

rank, policies, make_policy = int(os.environ["RANK"]), [], pipeline.make_policy
pipeline.make_policy = lambda *given: policies.append(make_policy(*given)) or policies[0]
config = parse_flags(sys.argv[1:])
env = gymnasium.make(config.env_id, **json.loads(config.env_args or "{}"))
env = gymnasium.wrappers.TransformReward(env, lambda reward: 0.5 if rank else reward)
summary = pipeline.train(config, env)
weights = {name: p.data for name, p in policies[0].model.named_parameters() if p.requires_grad}
torch.save({"weights": weights, "returned_summary": bool(summary)}, f"rank{rank}.pt")
