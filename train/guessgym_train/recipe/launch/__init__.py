"""A run as a program: several processes, several seeds, and signals."""
