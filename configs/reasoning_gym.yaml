# Needs the reasoning-gym extra.
env_id: reasoning-gym/chain_sum
env_args:
  min_terms: 2
  max_terms: 2
  min_digits: 1
  max_digits: 2
max_steps: 80
prompts_per_step: 16
num_generations: 16
learning_rate: 1.0e-3
objective: rehearsal  # it imitates only right replies; the scorer also pays "193" in part for 93
