"""Reading rows, splitting them, and dealing them to simulated sites."""
