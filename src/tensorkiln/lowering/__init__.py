"""From a schedule to Loops, and from kernels to the Program."""
