"""What a run would build, and why. It writes nothing, and neither reads nor downloads weights."""

from collections.abc import Iterator

from convlib.engine.output import Output
from convlib.tasks.job import Job
from convlib.tasks.reporter import amount, files, labelled, shown
from convlib.tasks.run import Run, disk_for_steps


def dry_run_lines(run: Run) -> Iterator[str]:
    """Ends by raising what the build would refuse."""
    for job in run.jobs:
        yield from _job_lines(job)
    outputs = [job.output or job.guess for job in run.jobs]
    disk = sum(output.disk_needed for output in outputs if output)
    rest = "" if all(outputs) else ", and more for what is not known yet"
    yield f"Disk needed: {disk:,} bytes ({amount(disk)}){rest}"
    for folder, size in disk_for_steps(run.jobs).items():
        yield f"To download or compute first: {size:,} bytes ({amount(size)}), into {shown(folder)}"
    yield f"Memory: at most {amount(run.memory)}; the largest tile or step takes {amount(run.largest_work(run.jobs))}"
    run.check(run.jobs)
    for job in run.jobs:
        if job.guess:
            job.check(job.guess)


def _job_lines(job: Job) -> Iterator[str]:
    output = job.output or job.guess
    title = f"{job.variant.name} -> {shown(job.variant.folder)}"
    size = output and sum(file.size for file in output.files)
    contents = output and f"{files(len(output.files))}, {size:,} bytes ({amount(size or 0)})"
    if job.output:
        yield f"{title}: {contents}"
    else:
        yield f"{title}: {job.why_unknown()}" + (f"; probably {contents}" if output else "")
    for step in job.steps(needed=True):
        yield f"  run    {step.name}  {step.reason()}"
    if output:
        yield from _file_lines(job, output)
    yield from map(labelled, job.notes())


def _file_lines(job: Job, output: Output) -> Iterator[str]:
    width = max((len(file.path) for file in output.files), default=0)
    for file in output.files:
        reason = "" if file.current else file.reason(file.segments) or "it is staged, and awaits publishing"
        verb = "keep " if file.current else "build"
        yield f"  {verb}  {file.path:<{width}}  {file.size:>15,}  {reason}".rstrip()
    for path in output.closing_paths:
        yield f"  {'build' if output.reason() else 'keep '}  {path}"
    for path in sorted(output.siblings):
        yield f"  leave  {path}"
    for path in [*output.obsolete, *(output.foreign if job.variant.settings.force else ())]:
        yield f"  drop   {path}"
