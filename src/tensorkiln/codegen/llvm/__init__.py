"""From Loops and the Program to LLVM IR, and on to object code."""
