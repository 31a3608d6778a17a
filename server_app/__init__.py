"""Everything that runs at the coordinator: the round loop, its checkpoints and the outputs."""
