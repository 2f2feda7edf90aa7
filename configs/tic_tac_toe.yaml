env_id: guessgym_examples.tic_tac_toe:TicTacToe
eval_steps: 0
