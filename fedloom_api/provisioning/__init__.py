"""From a federation file to a CA and kits."""
