"""The models behind `ringtable train` and `ringtable predict`, written on the public API alone.

Start at training.py, which holds the loop that every worker runs.
"""
