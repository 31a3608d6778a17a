"""What the round loop stands on: exchanges, checkpoints, and a job's start and end."""
