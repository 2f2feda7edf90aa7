env_id: guessgym_examples.guess_number:GuessNumber
eval_steps: 0
max_steps: 180
max_eval_examples: 1000
