# For the map alone, add --env_args '{"show_map": true}'.
env_id: guessgym_examples.frozen_lake:FrozenLake
eval_steps: 0
max_steps: 180
