"""A job's sites as the coordinator knows them, simulated or real."""
