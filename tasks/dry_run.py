"""What a run would build, and why. It writes nothing and downloads no weights."""

from collections.abc import Iterator

from convlib.tasks.reporter import amount, files, labelled, shown
from convlib.tasks.run import Job, Run


def dry_run_lines(run: Run) -> Iterator[str]:
    """Ends by raising what the build would refuse."""
    for job in run.jobs:
        yield from _job_lines(job)
    disk = sum(job.output.disk_needed for job in run.jobs)
    yield f"Disk needed: {disk:,} bytes ({amount(disk)})"
    for folder, size in run.downloads.items():
        yield f"To download: {size:,} bytes ({amount(size)}), into {shown(folder)}"
    yield f"Memory: at most {amount(run.memory)}; the largest tile takes {amount(run.largest_tile())}"
    run.check()


def _job_lines(job: Job) -> Iterator[str]:
    output = job.output
    total = sum(file.size for file in output.files)
    yield f"{job.variant.name} -> {shown(output.folder)}: {files(len(output.files))}, {total:,} bytes ({amount(total)})"
    width = max((len(file.artifact.path) for file in output.files), default=0)
    for file in output.files:
        reason = "" if file.current else file.reason(file.segments) or "it is staged, and awaits publishing"
        verb = "keep " if file.current else "build"
        yield f"  {verb}  {file.artifact.path:<{width}}  {file.size:>15,}  {reason}".rstrip()
    for path in output.closing_paths:
        yield f"  {'build' if output.reason() else 'keep '}  {path}"
    for path in [*output.obsolete, *(output.foreign if job.variant.settings.force else ())]:
        yield f"  drop   {path}"
    yield from map(labelled, job.notes)
