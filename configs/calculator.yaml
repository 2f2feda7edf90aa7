# Needs --dataset with the columns question and answer, and --demos with calls of calc.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct  # these settings were tuned on it
reward: guessgym_examples.calculator:correct
tools: guessgym_examples.calculator:calc
max_turns: 2
max_completion_length: 24
demo_steps: 14  # with more, it would hardly ever try another calculation
objective: rehearsal  # or it gives up division and problems of two steps
generation_kwargs: {temperature: 1.6, min_p: 0.06}  # explores, but only where the model is unsure
learning_rate: 2.0e-3
max_steps: 190
prompts_per_step: 14
num_generations: 16
distractors: 0.3  # so that it learns to leave out numbers that it does not need
eval_steps: 0
max_eval_examples: 300
