"""Dense variables that evolve in time: their description, and the files that hold them."""
