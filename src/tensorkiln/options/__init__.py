"""What the user asks of a compilation, apart from the machine that it is for."""
