"""The mask, entry by entry from its definition."""

import numpy as np


def mask_by_rules(anchors, block, lengths, window=None, causal=None):
    causal = window is not None if causal is None else causal
    document = np.repeat(np.arange(len(lengths)), lengths)
    tokens = len(document)
    mask = np.zeros((len(anchors) * block, tokens + len(anchors) * block), bool)
    for n, anchor in enumerate(anchors):
        for slot in range(block):
            row = mask[n * block + slot]
            for j in range(anchor if anchor < tokens else 0):
                near = window is None or anchor + slot - j < window
                row[j] = near and document[j] == document[anchor]
            for other in range(block):
                near = window is None or abs(slot - other) < window
                row[tokens + n * block + other] = near and (other <= slot or not causal)
    return mask
