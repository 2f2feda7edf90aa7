"""A job's rewards: the user's functions, and a file for each ready-made one.

`reward.py` says what all of them offer, and `weighted.py` adds them up.
"""
