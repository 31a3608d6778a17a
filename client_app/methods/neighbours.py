"""Each record's nearest candidates by cosine distance, among those of its own code.

Vectors are rounded to whole numbers so small that float32 adds their products exactly, in any
order. A record's neighbours then do not depend on which records share its block, however nearly
tied the candidates are that a coordinator has made up.
"""

import torch
from torch.nn.functional import normalize

_SCALE = 2048  # its square, with room for the rounding, stays below 2^24
_BLOCK_CELLS = 2**23


def nearest(
    records: torch.Tensor,
    record_codes: torch.Tensor,
    candidates: torch.Tensor,
    candidate_codes: torch.Tensor,
    count: int,
) -> torch.Tensor:
    """`count` candidates' numbers for each record, filled up with -1. A tie goes to the lower."""
    found = torch.full((len(records), count), -1)
    for code in candidate_codes.unique():
        offered = (candidate_codes == code).nonzero()[:, 0]
        vectors, taken = _whole(candidates[offered]), min(count, len(offered))
        preference = torch.arange(len(offered), dtype=torch.float64) / len(offered)
        voters = (record_codes == code).nonzero()[:, 0]
        for block in voters.split(max(1, _BLOCK_CELLS // max(vectors.shape))):
            likeness = (_whole(records[block]) @ vectors.T).double().sub_(preference)
            found[block, :taken] = offered[likeness.topk(taken).indices]
    return found


def _whole(vectors: torch.Tensor) -> torch.Tensor:
    units = normalize(vectors.double(), dim=1).nan_to_num_(0.0)
    return units.mul_(_SCALE).round_().float()
