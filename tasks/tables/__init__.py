"""The task table, and the sums over its columns that sites and coordinator both know."""
