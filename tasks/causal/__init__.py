"""What the tasks on a causal language model share."""
