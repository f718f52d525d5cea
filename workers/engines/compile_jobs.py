"""Bound the compilers that an engine starts by the memory that is free while they run. Pure."""

from collections.abc import Mapping
from dataclasses import dataclass

# Without these variables, ninja and Inductor start a job on every core. One nvcc takes 3 to 8 GiB for a large kernel.
JOB_BYTES = {"MAX_JOBS": 8 << 30, "TORCHINDUCTOR_COMPILE_THREADS": 1 << 30}


@dataclass(frozen=True)
class Resources:
    available_bytes: int  # of the host, once the weights have loaded
    cores: int
    inherited: Mapping[str, str]  # the variables that the engine would have otherwise, as from an image

    def bounds(self, floor_bytes: int) -> dict[str, str]:
        """Return the variables that must be lower than they would be."""
        env = {}
        for name, job_bytes in JOB_BYTES.items():
            usual_jobs = int(self.inherited[name]) if self.inherited.get(name, "").isdecimal() else self.cores + 2
            jobs = max(1, (self.available_bytes - floor_bytes) // job_bytes)
            if jobs < usual_jobs:
                env[name] = str(min(jobs, self.cores))
        return env
