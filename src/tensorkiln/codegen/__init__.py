"""From Loops and the Program to text and objects."""
