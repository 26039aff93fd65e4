"""`compile`: traces a function, fuses its steps and plans their memory."""
