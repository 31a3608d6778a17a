"""The sites' halves of the methods that add up sums over columns."""
