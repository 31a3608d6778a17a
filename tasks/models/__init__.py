"""Loading models, adapters, devices and fast paths."""
