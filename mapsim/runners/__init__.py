"""The command line and the Python API: configuration, job execution, output files and W&B."""
