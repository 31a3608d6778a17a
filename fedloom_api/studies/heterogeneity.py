"""How unlike each other a partition's sites really are, whatever its settings promised."""

from collections.abc import Mapping

import numpy as np
from scipy.stats import entropy, variation


def heterogeneity(rows: Mapping[str, Mapping[str, int]]) -> dict[str, float] | None:
    """From training rows by site and label. Each site counts once. None if none are known."""
    labels = sorted({label for held in rows.values() for label, count in held.items() if count})
    if not labels:
        return None
    counts = np.array([[held.get(label, 0) for label in labels] for held in rows.values()])
    sizes = counts.sum(axis=1)
    shares = counts[sizes > 0] / sizes[sizes > 0, None]
    pooled = counts.sum(axis=0) / sizes.sum()
    bits = entropy(shares, base=2, axis=1)
    mixed_bits = entropy((shares + pooled) / 2, base=2, axis=1)
    divergence = mixed_bits - (bits + entropy(pooled, base=2)) / 2
    return {
        "classes": len(labels),
        "label_entropy": float(bits.mean() / np.log2(len(labels))) if len(labels) > 1 else 0.0,
        "effective_classes": float(np.exp2(bits).mean()),
        "classes_present": float((shares > 0).mean()),
        "divergence": float(divergence.clip(0).mean()),
        "size_spread": float(variation(sizes)),
    }
