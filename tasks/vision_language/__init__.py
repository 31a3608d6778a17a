"""Image classification by soft prompts, on a frozen model of the CLIP or SigLIP family."""
