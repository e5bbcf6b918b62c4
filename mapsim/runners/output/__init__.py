"""The output directories of jobs and sweeps: results, logs and manifests."""
