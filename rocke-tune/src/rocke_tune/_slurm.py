"""Runs generators as Slurm jobs, through submitit, and gives their items as they are made.

A job appends its items to a file in a folder that the nodes share, and writes nothing else. What
it is to do travels as a pickle, so no user's text reaches its script but the options of `sbatch`.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import click

from rocke import ArgumentError, LaunchError, RockeError

Item = TypeVar("Item")

OPTIONS = (
    click.Option(["--slurm"], is_flag=True, help="Run on a GPU node of this Slurm cluster."),
    click.Option(
        ["--sbatch"],
        multiple=True,
        metavar="NAME=VALUE",
        help="An option of sbatch, such as partition=gpu. It implies --slurm.",
    ),
)

_DEFAULTS = {"job-name": "rocke", "time": "60", "cpus-per-task": "4", "gres": "gpu:1"}
_REPLACED_BY = {"gres": "gpus", "cpus-per-task": "cpus-per-gpu"}
"""A default gives way to any option that starts so."""
_RESERVED = (
    *("array", "chdir", "error", "input", "nodes", "ntasks", "ntasks-per-node", "open-mode"),
    *("output", "parsable", "quiet", "requeue", "signal", "test-only", "wait", "wrap", "clusters"),
)
_LENGTH_BYTES = 8
_POLL, _LONGEST_PAUSE = 0.2, 15.0
_GRACE = 5.0
"""Seconds for a shared file system to show what an ended job wrote."""


def running(
    tasks: Sequence[Callable[[], Iterable[Item]]], slurm: bool, sbatch: Sequence[str]
) -> Generator[Item]:
    """Yields the tasks' items: from the cluster if either option is given, or else from here."""
    if slurm or sbatch:
        yield from on_slurm(tasks, sbatch_options(sbatch), partial(click.echo, err=True))
    else:
        yield from (item for task in tasks for item in task())


def sbatch_options(texts: Sequence[str]) -> dict[str, str | bool]:
    """From `NAME=VALUE`; `NAME` for a flag; and `NAME=` to do without a default."""
    given: dict[str, str | bool] = {}
    for text in texts:
        name, equals, value = text.strip().removeprefix("--").partition("=")
        if not re.fullmatch(r"[a-z][a-z0-9-]+", name := name.replace("_", "-")):
            raise ArgumentError(
                f"{text!r} is not NAME=VALUE, with the long name of an sbatch option"
            )
        if name in _RESERVED:
            raise ArgumentError(f"rocKE cannot follow a job with sbatch's --{name}; leave it out")
        if not value.isprintable() or "\\" in value:
            raise ArgumentError(f"{name} is {value!r}; sbatch takes one line, with no backslash")
        given[name] = value if equals else True
    gone = {old for old, new in _REPLACED_BY.items() if any(n.startswith(new) for n in given)}
    defaults = {name: value for name, value in _DEFAULTS.items() if name not in gone}
    return {name: value for name, value in {**defaults, **given}.items() if value}


def on_slurm(
    tasks: Sequence[Callable[[], Iterable[Item]]],
    options: Mapping[str, str | bool],
    tell: Callable[[str], None],
) -> Iterator[Item]:
    """The items of all the tasks, each a job. If one fails, the others finish first.

    Leaving early cancels the jobs. Their folder stays only if one of them died.
    """
    try:
        submitit = importlib.import_module("submitit")
    except ImportError:
        raise ArgumentError("running on Slurm needs submitit: pip install submitit") from None
    if missing := [name for name in ("sbatch", "srun", "squeue") if not shutil.which(name)]:
        raise LaunchError(f"there is no {missing[0]} here; run this on a cluster's login node")
    folder, jobs = _new_folder(), list[_Job]()
    try:
        with _ending_as_interrupt():
            executor = submitit.SlurmExecutor(folder)
            # Without srun, which is not told of the CPUs, the task has all of its allocation.
            executor.update_parameters(
                use_srun=False,
                stderr_to_stdout=True,
                signal_delay_s=0,
                wckey=None,
                # Spelt as submitit's own are, or those would win.
                additional_parameters={
                    name.replace("-", "_"): value
                    for name, value in {"no-requeue": True, **options}.items()
                },
            )
            for number, task in enumerate(tasks):
                jobs.append(_Job(executor, task, folder / f"{number}.items"))
            tell(f"Waiting for Slurm: job {', '.join(job.id for job in jobs)}")
            yield from _follow(jobs)
    finally:
        if running := [job.id for job in jobs if not job.has_ended]:
            with contextlib.suppress(OSError):
                subprocess.run(["scancel", *running], capture_output=True, check=False)
        if not any(job.has_died for job in jobs):
            shutil.rmtree(folder, ignore_errors=True)
    if errors := [job.error for job in jobs if job.error]:
        raise LaunchError("\n".join(dict.fromkeys(errors)))


def _new_folder() -> Path:
    here = Path.cwd()
    if not str(here).isprintable() or {"%", "\\"} & {*str(here)}:
        raise ArgumentError(
            f"Slurm would misread the path {str(here)!r}; work in a folder with no %, backslash "
            "or line break in its path"
        )
    try:
        return Path(tempfile.mkdtemp(prefix="rocke-slurm-", dir=here))
    except OSError as error:
        raise ArgumentError(f"cannot make the jobs' folder in {here}: {error.strerror}") from None


@contextlib.contextmanager
def _ending_as_interrupt() -> Iterator[None]:
    """So that a closed terminal, or `kill`, does not leave jobs running for nobody."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) == signal.SIG_DFL:
                    signal.signal(number, signal.default_int_handler)
                    stack.callback(signal.signal, number, signal.SIG_DFL)
        yield


def _serve(task: Callable[[], Iterable[object]], path: Path) -> None:
    """On the node. submitit would outlive a cancellation, to save a checkpoint."""

    def send(kind: str, item: object) -> None:
        data = pickle.dumps((kind, item))
        with path.open("ab") as file:  # other machines may see nothing of a file until it is closed
            file.write(len(data).to_bytes(_LENGTH_BYTES, "little") + data)

    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    try:
        for item in task():
            send("item", item)
    except (RockeError, MemoryError) as error:
        send("end", f"on {os.uname().nodename}: {str(error) or repr(error)}")
    else:
        send("end", None)


class _Job:
    def __init__(self, executor: Any, task: Callable[[], Iterable[Any]], path: Path) -> None:
        self._path, self._offset = path, 0
        self.has_ended = self.has_died = False
        self.error: str | None = None
        path.touch()
        try:
            job = executor.submit(_serve, task, path)
        except RuntimeError as error:
            raise LaunchError(f"Slurm refused the job: {str(error).strip()}") from None
        self.id, self._log = str(job.job_id), Path(job.paths.stdout)

    def new_items(self) -> Iterator[Any]:
        with self._path.open("rb") as file:
            file.seek(self._offset)
            while len(head := file.read(_LENGTH_BYTES)) == _LENGTH_BYTES:
                size = int.from_bytes(head, "little")
                if not size or len(data := file.read(size)) < size:
                    return
                self._offset = file.tell()
                kind, item = pickle.loads(data)
                if kind == "item":
                    yield item
                else:
                    self.has_ended, self.error = True, item

    def give_up(self) -> None:
        self.has_ended = self.has_died = True
        if self._log.exists():
            tail = self._log.read_text(errors="replace").strip().splitlines()[-3:]
            why = "\n  ".join([f"{self._log} ends:", *tail])
        else:
            why = (
                "It wrote no log. It was cancelled, or its node does not share "
                f"{self._path.parent} and {sys.executable}"
            )
        self.error = f"Slurm's job {self.id} ended before its work did. {why}"


def _follow(jobs: Sequence[_Job]) -> Iterator[Any]:
    """submitit learns of a killed job from `sacct`, which not every cluster has."""
    gone: dict[_Job, float] = {}
    started = asked = time.monotonic()
    while running := [job for job in jobs if not job.has_ended]:
        time.sleep(_POLL)
        now = time.monotonic()
        for job in running:
            yield from job.new_items()
            if not job.has_ended and now - gone.get(job, now) > _GRACE:
                job.give_up()
        if now - asked > min(_LONGEST_PAUSE, 1 + (now - started) / 10):
            asked, listed = now, _queued([job.id for job in running])
            for job in running:
                if listed is not None and job.id not in listed:
                    gone.setdefault(job, now)


def _queued(ids: Sequence[str]) -> list[str] | None:
    """Those that wait or run. None if the controller does not answer."""
    command = ["squeue", "--noheader", "--all", "--format=%i", f"--jobs={','.join(ids)}"]
    variables = {k: v for k, v in os.environ.items() if not k.startswith("SQUEUE_")}
    result = subprocess.run(command, capture_output=True, text=True, env=variables, check=False)
    is_known = not result.returncode or "Invalid job id" in result.stderr
    return result.stdout.split() if is_known else None
