"""The share of time in which the first GPU runs no kernel, as its driver samples it."""

import math
import statistics
import subprocess
import threading
import time
from typing import Self

_LONGEST_SAMPLE_S = 1.0  # a reading covers up to this much of the past


class GpuUse:
    def __enter__(self) -> Self:
        query = ["--id=0", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=100"]
        self._process = subprocess.Popen(["nvidia-smi", *query], stdout=subprocess.PIPE, text=True)
        self._readings: list[tuple[float, str]] = []
        self._reader = threading.Thread(target=self._read)
        self._reader.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.kill()
        self._process.wait()
        self._reader.join()

    def idle_between(self, start: float, stop: float) -> float:
        """Given `time.perf_counter` values. NaN if no reading lies wholly between them."""
        inside = [text for when, text in self._readings if start + _LONGEST_SAMPLE_S < when < stop and text.isdigit()]
        return 1 - statistics.mean(map(int, inside)) / 100 if inside else math.nan

    def _read(self) -> None:
        for line in self._process.stdout or ():
            self._readings.append((time.perf_counter(), line.strip()))
