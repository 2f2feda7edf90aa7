# The model first imitates train texts whose words a rule has numbered, and GRPO follows.
env_id: word_count.aloud:WordCountAloud
env_args:
  num_examples: 2000
demo_steps: 40
max_steps: 30
eval_steps: 0
