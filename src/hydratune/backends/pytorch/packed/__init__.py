"""The fast path: a stock model's own weights, run on examples laid end to end.

Tensor names end in their shapes: T tokens, S window slots, R rows that the head reads, N examples, W windows,
L a window's width, H heads, D a head's size, C channels.
"""
