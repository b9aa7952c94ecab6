"""From a schedule to a function of the Loops level."""
