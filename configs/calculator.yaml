# Needs --dataset with the columns question and answer, and --demos with calls of calc.
reward: guessgym_examples.calculator:correct
tools: guessgym_examples.calculator:calc
max_turns: 2
max_steps: 220
prompts_per_step: 12
num_generations: 8
eval_steps: 0
max_eval_examples: 300
