env_id: guessgym_examples.tic_tac_toe:TicTacToe
max_steps: 120
eval_steps: 0
