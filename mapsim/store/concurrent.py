"""A thread pool for network-bound work."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed

log = logging.getLogger(__name__)


def run_until_done(step: Callable[[], bool], worker_count: int) -> None:
    """Call `step` repeatedly on `worker_count` threads until it returns False.

    After an exception or an interrupt, running steps finish and no new step starts.
    """
    stop_event = threading.Event()

    def run_worker() -> None:
        try:
            while not stop_event.is_set() and step():
                pass
        except BaseException:
            stop_event.set()
            raise

    if worker_count == 1:
        return run_worker()
    with ThreadPoolExecutor(worker_count) as pool:
        try:
            for future in as_completed([pool.submit(run_worker) for _ in range(worker_count)]):
                future.result()
        except KeyboardInterrupt:
            stop_event.set()
            log.info("Waiting for in-flight requests, so that their responses are cached.")
            raise
