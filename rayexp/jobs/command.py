"""`rayexp submit`: a short job surveys the cluster, and then the command runs as a second."""

import asyncio
import json
import logging
import os
import shlex
import shutil
import sys
import threading
import time
import uuid
from collections.abc import AsyncGenerator, Coroutine, Iterator, Sequence
from contextlib import ExitStack, aclosing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from rayexp.addresses import check_no_password, check_reachable
from rayexp.errors import InputError, WorkerError, suggest
from rayexp.jobs import survey
from rayexp.jobs.packing import Package, copy_of_rayexp, lacking, requirements
from rayexp.jobs.places import RUNS, TRACKING, Places
from rayexp.quiet import quiet
from rayexp.starting import STARTED

if TYPE_CHECKING:
    from ray.job_submission import JobSubmissionClient

COMMANDS = "train", "evaluate", "analyze", "compare", "sweep", "can", "demo", "gallery", "reproduce"
DEFAULT_ADDRESS = "http://127.0.0.1:8265"
_SURVEY_SECONDS, _QUIET_SECONDS = 300, 0.5
# Ray kills a stopped job after 3 s, and training needs to finish its iteration.
_VARIABLES = {"RAY_JOB_STOP_WAIT_TIME_S": "120"}

log = logging.getLogger(__name__)


def submit(words: Sequence[str] | str, *, address: str | None = None, detach: bool = False) -> int:
    """Run `rayexp WORDS` as a job on a cluster, show its log, and return its exit code.

    With `detach`, print the job's id and return once it has passed its checks.
    """
    words = shlex.split(words) if isinstance(words, str) else [os.fspath(word) for word in words]
    words = words[1:] if words[:1] == ["rayexp"] else words
    if not words or words[0] not in COMMANDS:
        word = words[0] if words else ""
        raise InputError(
            f"Put a command after `submit --`, not {word!r}. {suggest(word, COMMANDS)}"
        )
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        (folder / "job").mkdir()
        package = Package(folder / "job")
        with ExitStack() as marks:
            places = Places(words, marks)
            client = stack.enter_context(_client(address))
            found = _survey(client, folder / "survey", list(places.marks))
        if found["python"] < [3, 14]:
            raise InputError("The cluster's Python is older than 3.14, which rayexp needs.")
        entrypoint = shlex.join(
            ["python", "-P", "-m", "rayexp", *places.words(found["files"], package)]
        )
        environment: dict[str, Any] = {
            "working_dir": str(package.folder),
            "py_modules": [str(copy_of_rayexp(folder))],
            "env_vars": _VARIABLES | places.variables(found["files"], found["variables"]),
        }
        if missing := lacking(found["versions"]):
            log.info("The cluster will install: %s", ", ".join(missing))
            environment["pip"] = missing
        job = client.submit_job(
            entrypoint=entrypoint,
            submission_id=f"rayexp-{words[0]}-{uuid.uuid4().hex[:8]}",
            runtime_env=environment,
        )
        return _attend(client, job, words, detach)


@contextmanager
def _client(address: str | None) -> Iterator["JobSubmissionClient"]:
    named = os.environ.get("RAY_API_SERVER_ADDRESS") or os.environ.get("RAY_ADDRESS")
    if address and "://" not in address:
        address = f"http://{address}"
    address = address or (named if named and named != "local" else DEFAULT_ADDRESS)
    check_no_password("The address", address, "Use Ray's token instead.")
    if address != "auto":
        fix = "Give --address the dashboard's URL; `ray dashboard cluster.yaml` forwards it."
        check_reachable("The address", address, fix)
    from aiohttp import ClientError
    from ray.exceptions import AuthenticationError
    from ray.job_submission import JobSubmissionClient
    from requests import RequestException

    from rayexp.cluster import TOKEN_FIX

    try:
        with ExitStack() as stack:
            for handler in logging.getLogger("ray").handlers:
                stack.enter_context(quiet(handler))
            # Ray would let this variable override the address given.
            stack.enter_context(patch.dict(os.environ, {"RAY_API_SERVER_ADDRESS": address}))
            try:
                client = JobSubmissionClient(address)
            except AuthenticationError:
                raise
            except ConnectionError, RequestException, RuntimeError, KeyError:
                raise InputError(
                    f"{address} is not a Ray dashboard, whose port is often 8265."
                ) from None
            yield client
    except AuthenticationError:
        raise InputError(f"The cluster at {address} wants its token. {TOKEN_FIX}") from None
    except (ClientError, RequestException, RuntimeError) as error:
        raise WorkerError(f"Lost touch with {address}: {error} A job that began goes on.") from None


def _survey(client: "JobSubmissionClient", folder: Path, files: list[str]) -> dict[str, Any]:
    folder.mkdir()
    shutil.copy(survey.__file__, folder)
    packages = [requirement.name for requirement in requirements()]
    question = {"packages": packages, "files": files, "variables": [RUNS, TRACKING]}
    (folder / "question.json").write_text(json.dumps(question))
    job = client.submit_job(entrypoint="python survey.py", runtime_env={"working_dir": str(folder)})
    deadline = time.monotonic() + _SURVEY_SECONDS
    while not (info := client.get_job_info(job)).status.is_terminal():
        if time.monotonic() > deadline:
            client.stop_job(job)
            raise WorkerError(f"The cluster ran no job in {_SURVEY_SECONDS} s: {info.message}")
        time.sleep(0.1)
    _, replied, reply = client.get_job_logs(job).rpartition(survey.REPLY)
    client.delete_job(job)
    if not replied:
        raise InputError(
            "The cluster can't run `python`. Start Ray with its environment active. "
            f"Its reason: {info.message.strip().splitlines()[-1]}"
        )
    return json.loads(reply.splitlines()[0])


def _complete(work: Coroutine[Any, Any, bool]) -> bool:
    """On a loop of its own, since a notebook's thread has one already."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    future = asyncio.run_coroutine_threadsafe(work, loop)
    try:
        return future.result()
    finally:
        future.cancel()
        asyncio.run_coroutine_threadsafe(loop.shutdown_asyncgens(), loop).result()
        loop.call_soon_threadsafe(loop.stop)


async def _log(client: "JobSubmissionClient", job: str) -> AsyncGenerator[str]:
    """Ray's stream stays open for 3 s after a job has ended, so the end is fetched instead."""
    seen = 0
    async with aclosing(client.tail_job_logs(job)) as texts:
        coming = asyncio.ensure_future(anext(texts, None))
        try:
            while not client.get_job_info(job).status.is_terminal():
                while (await asyncio.wait([coming], timeout=_QUIET_SECONDS))[0]:
                    if (text := coming.result()) is None:
                        return
                    seen, coming = seen + len(text), asyncio.ensure_future(anext(texts, None))
                    yield text
        finally:
            coming.cancel()
            await asyncio.wait([coming])
    yield client.get_job_logs(job)[seen:]


def _attend(client: "JobSubmissionClient", job: str, words: Sequence[str], detach: bool) -> int:
    """Ray merges a job's two streams, so with `--json` its object is picked out again."""
    as_json = "--json" in words
    shown = sys.stderr if as_json or detach else sys.stdout
    makes_a_run = words[0] not in ("evaluate", "gallery")

    async def follow() -> bool:
        """Whether it went on to the end of the log."""
        rest = ""
        async with aclosing(_log(client, job)) as texts:
            async for text in texts:
                *lines, rest = (rest + text).split("\n")
                for line in lines:
                    is_result = as_json and line.startswith('{"')
                    print(line, file=sys.stdout if is_result else shown, flush=True)
                    if detach and line.startswith(STARTED):
                        return False
        print(rest, end="", file=shown)
        return True

    where = f"{job} --address {client.get_address()}"
    going = "The job goes on. To watch it: ray job logs -f %s\nTo stop it: ray job stop %s"
    log.info("Job: %s", job)
    try:
        ended = (makes_a_run or not detach) and _complete(follow())
    except KeyboardInterrupt:
        log.warning(going, where, where)
        raise
    if not ended:
        log.info(going, where, where)
        print(json.dumps({"job": job}) if as_json else job)
        return 0
    while not (info := client.get_job_info(job)).status.is_terminal():
        time.sleep(1)
    if info.status == "SUCCEEDED":
        return 0
    if not (code := info.driver_exit_code):
        log.error("The job is %s: %s", info.status, info.message)
        return 130 if info.status == "STOPPED" else 1
    return code if code > 0 else 128 - code
