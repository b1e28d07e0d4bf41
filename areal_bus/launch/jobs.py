"""The two files by which `stop` reaches a SLURM job that is queued, or about to requeue itself."""

from contextlib import suppress

from areal_bus.store.folder import RunFolder

JOB = "job-id"  # in a launch's folder, for as long as its job is queued or running
CALLED_OFF = "called-off"  # the id of a job that must neither start the run nor requeue


def call_off_jobs(folder: RunFolder) -> list[str]:
    jobs = []
    for path in folder.launch.glob(f"*/{JOB}"):
        with suppress(OSError, ValueError):
            job = str(int(path.read_bytes()))
            path.replace(path.with_name(CALLED_OFF))
            jobs.append(job)
    return jobs
