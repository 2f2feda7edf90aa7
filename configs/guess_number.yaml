env_id: guessgym_examples.guess_number:GuessNumber
max_steps: 120
eval_steps: 0
