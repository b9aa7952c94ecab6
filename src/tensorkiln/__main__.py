"""`python -m tensorkiln`."""

from tensorkiln.tools.cli import main

if __name__ == "__main__":
    main()
