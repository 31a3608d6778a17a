"""The scripts of the methods that add up sums over columns."""
