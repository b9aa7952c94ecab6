"""The entry points that users call: `compile`, `build` and their kin."""
