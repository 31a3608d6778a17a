"""Every call into Flower's private API."""
