# Needs --dataset with the columns question and answer, and --demos with calls of calc.
reward: guessgym_examples.calculator:correct
tools: guessgym_examples.calculator:calc
max_turns: 2
max_completion_length: 24
max_steps: 200
prompts_per_step: 12
distractors: 0.2  # so that it learns to leave out numbers that it does not need
eval_steps: 0
max_eval_examples: 300
