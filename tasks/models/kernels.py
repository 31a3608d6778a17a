"""Where torch's own choice of GPU kernels does not suit us."""

import torch


def choose_kernels() -> None:
    torch.backends.cudnn.allow_tf32 = False  # or convolutions would keep only 10 bits
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape, and ours all differ
