"""The "kvscope-1" digest: 63 bits a slot, arranged so that a mismatch can say what went wrong.

bit 0       some value is NaN
bits 1-30   a hash that depends on which head holds which values
bits 31-62  a hash that does not, so it survives a permutation of heads

A slot whose bytes are all zero, as a new pool's are, has the digest 0.
"""

SCHEME = "kvscope-1"
NAN_BIT = 1
ORDERED_SHIFT = 1
UNORDERED_SHIFT = 31
BLANK = 0
