"""Run a study: `python run.py --help`."""

from mapsim.runners.cli import main

if __name__ == "__main__":
    main()
