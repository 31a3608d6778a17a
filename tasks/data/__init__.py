"""Reading rows, splitting them, and assigning them to simulated sites."""
