"""Differential privacy at the site: the mechanisms, their randomness, and the ledger."""
