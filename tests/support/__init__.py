"""What tests share: helpers, model generators, oracles and stand-ins for drivers."""

from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
