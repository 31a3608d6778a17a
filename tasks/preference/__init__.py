"""Learning from a better and a worse response: the task preference."""
