defaults:
  - note_sweep
  - _self_
  - study: leakage
  - override hydra/job_logging: none

hydra:
  # The microseconds give distinct directories to jobs that start in the same second.
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S_%f}
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S_%f}
  # The job writes its own .hydra/ and log file, so that a failure does not overwrite an earlier job's.
  output_subdir: null
  job:
    name: mapsim
  job_logging:
    formatters:
      bare:
        format: "%(message)s"
    handlers:
      console:
        class: logging.StreamHandler
        formatter: bare
        stream: ext://sys.stderr
    root:
      level: WARNING
      handlers: [console]
