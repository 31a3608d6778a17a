"""How a request reaches a site, and its reply comes back."""
