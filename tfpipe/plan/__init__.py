"""Which example lands in which row of which step.

A plan is a pure function of the data's sizes, the seed, the epoch and the global batch size.
"""
