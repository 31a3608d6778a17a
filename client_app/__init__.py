"""Everything that runs at a site. All that leaves it is built in `gate`."""
