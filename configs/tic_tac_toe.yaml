env_id: guessgym_examples.tic_tac_toe:TicTacToe
eval_steps: 0
max_steps: 180
max_eval_examples: 1000
