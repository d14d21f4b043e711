"""A third tier below the host pool, which engines can share: a folder, or a Mooncake Store.

`tier.py` is the place to start. This file imports nothing, so a store's client process needs no torch.
"""
