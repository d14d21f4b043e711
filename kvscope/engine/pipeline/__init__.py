"""Pipeline parallelism: a model's layers shared out among processes, each a whole engine of its own.

`stage.py` is one rank, and `pipeline.py` starts several. This file imports nothing, so that a new process
can watch its parent before it spends seconds on importing torch.
"""
