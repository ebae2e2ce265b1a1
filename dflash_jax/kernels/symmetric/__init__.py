"""Products whose result is known to be symmetric, so that half of it need not be computed.

A back end is a module with the `symmetric_product` of `reference.py`.
"""
