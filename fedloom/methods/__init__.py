"""Each method's declaration. Importing one imports neither torch nor the method's two halves."""

# The recipe's [method] table is made from the declarations, and they from the recipe's parts.
import fedloom.recipe  # noqa: F401
