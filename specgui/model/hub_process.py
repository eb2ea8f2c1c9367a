"""Every wait on the Hugging Face hub, in a process of its own.

Nothing else can be cancelled at any moment: the library sleeps between retries, blocks on sockets, and runs Xet
transfers in native threads that ignore what a callback raises. This file has the caller's side and then the
process's, which answers in lines of JSON.
"""

import io
import json
import logging
import os
import queue
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from specgui.errors import SpecguiError
from specgui.system.children import start_child
from specgui.system.progress import Report

REPORT_SECONDS = 0.1
TIDYING_SECONDS = 2  # that a cancelled process gets to delete its partial files, before it is killed
LISTING_SECONDS = 20  # for a search or a list of files, which nobody can cancel

Message = dict[str, Any]


def look_up(repo: str, revision: str | None, patterns: Sequence[str], report: Report) -> tuple[Path, list[str]]:
    """Download the small files that match. Gives the snapshot's folder, and the names of all that the hub has."""
    answer = _ask("look up", {"repo": repo, "revision": revision, "patterns": list(patterns)}, report)
    return Path(answer["folder"]), answer["names"]


def download(repo: str, commit: str, labels: dict[str, str], report: Report) -> None:
    """`labels` has each file's name, and what to call it in reports."""
    _ask("download", {"repo": repo, "revision": commit, "labels": labels}, report)


def search(words: str, most: int) -> list[Message]:
    """Text-generation models, the most downloaded first. The values are the hub's, and may be of any type."""
    return _ask("search", {"words": words, "most": most}, _time_limit())["models"]


def file_sizes(repo: str, revision: str | None) -> Message:
    """By each file's name. Nothing is downloaded."""
    return _ask("list", {"repo": repo, "revision": revision}, _time_limit())


def _time_limit() -> Report:
    deadline = time.monotonic() + LISTING_SECONDS

    def check(activity: str, fraction: float | None) -> None:
        if time.monotonic() > deadline:
            raise SpecguiError(
                f"Hugging Face did not answer in {LISTING_SECONDS} seconds. Check the network, and try again."
            )

    return check


def _ask(job: str, request: Message, report: Report) -> Message:
    from huggingface_hub import constants

    activity, fraction = f"Looking up {request.get('repo', 'models')}", None
    report(activity, fraction)
    environment = {"HF_HUB_DISABLE_TELEMETRY": "1", **os.environ}
    # The library has read these already, and a program that uses it may have changed them since.
    environment["HF_HUB_CACHE"], environment["HF_ENDPOINT"] = str(constants.HF_HUB_CACHE), constants.ENDPOINT
    environment["HF_HUB_OFFLINE"] = str(int(constants.HF_HUB_OFFLINE))
    process = start_child(__name__, job, json.dumps(request), stdout=subprocess.PIPE, env=environment)
    messages: queue.Queue[Message] = queue.Queue()
    threading.Thread(target=_listen, args=(process.stdout, messages), name="specgui-hub", daemon=True).start()
    try:
        while True:
            try:
                message = messages.get(timeout=REPORT_SECONDS)
            except queue.Empty:
                message = {"activity": activity, "fraction": fraction}
            if "error" in message:
                raise SpecguiError(message["error"])
            if "answer" in message:
                return message["answer"]
            activity, fraction = message["activity"], message["fraction"]
            report(activity, fraction)
    finally:
        _end(process)


def _listen(output: IO[bytes], messages: "queue.Queue[Message]") -> None:
    with output:
        for line in output:
            with suppress(ValueError):  # a line that was cut off, or that a start-up hook printed
                if isinstance(message := json.loads(line), dict):
                    messages.put(message)
    messages.put({"error": "The download's process ended early, perhaps for lack of memory. Try again."})


def _end(process: "subprocess.Popen[bytes]") -> None:
    assert process.stdin
    with suppress(OSError), process.stdin:  # it has ended already
        process.stdin.write(b"\n")  # closing would not be seen while a fork of ours holds the pipe too
    try:
        process.wait(TIDYING_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def serve() -> None:
    """The process's whole life: one request."""
    threading.Thread(target=_exit_with_caller, daemon=True).start()
    jobs: dict[str, Callable[..., Message]]
    jobs = {"look up": _look_up, "download": _download, "search": _search, "list": _file_sizes}
    job, request = sys.argv[1], json.loads(sys.argv[2])
    try:
        _send({"answer": jobs[job](**request)})
    except Exception as error:
        _send({"error": _explain_search(error) if job == "search" else _explain(error, request["repo"])})
    os._exit(0)  # without waiting for the library's threads


def _exit_with_caller() -> None:
    """The read returns when the caller cancels, and also when the caller is killed."""
    import psutil

    os.read(sys.stdin.fileno(), 1)
    # The library never resumes a partial file, so it would only fill the disk.
    with suppress(OSError, psutil.Error):
        for path in {file.path for file in psutil.Process().open_files() if file.path.endswith(".incomplete")}:
            os.unlink(path)
    os._exit(0)


def _send(message: Message) -> None:
    with suppress(BrokenPipeError):  # the caller is gone, and `_exit_with_caller` is tidying up
        sys.stdout.buffer.write(json.dumps(message).encode() + b"\n")
        sys.stdout.buffer.flush()


def _look_up(repo: str, revision: str | None, patterns: list[str]) -> Message:
    from huggingface_hub import HfApi, hf_hub_download, snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()
    # A GGUF repository may have none of these files, which is no cause for the library's warning.
    logging.getLogger(snapshot_download.__module__).setLevel(logging.ERROR)
    # A file tells which commit a branch is at. What a caching mirror says of the branch itself can be out of date.
    if files := sorted(set(patterns).intersection(HfApi().list_repo_files(repo, revision=revision))):
        revision = Path(hf_hub_download(repo, files[0], revision=revision)).parent.name
    folder = snapshot_download(repo, revision=revision, allow_patterns=patterns)
    return {"folder": folder, "names": HfApi().list_repo_files(repo, revision=Path(folder).name)}


def _download(repo: str, revision: str, labels: dict[str, str]) -> Message:
    from huggingface_hub import hf_hub_download

    for file, label in labels.items():
        hf_hub_download(repo, file, revision=revision, tqdm_class=_progress_bar(label))
    return {}


def _search(words: str, most: int) -> Message:
    from huggingface_hub import HfApi

    facts: list[Any] = ["downloads", "gated", "tags", "config", "gguf"]
    found = HfApi().list_models(
        search=words, pipeline_tag="text-generation", sort="downloads", limit=most, expand=[*facts, "safetensors"]
    )
    models = [
        {fact: getattr(model, fact, None) for fact in ("id", *facts)}
        | {"weights": model.safetensors and model.safetensors.parameters}
        for model in found
    ]
    return {"models": models}


def _file_sizes(repo: str, revision: str | None) -> Message:
    from huggingface_hub import HfApi
    from huggingface_hub.hf_api import RepoFile

    tree = HfApi().list_repo_tree(repo, revision=revision, recursive=True)
    return {file.path: file.size for file in tree if isinstance(file, RepoFile)}


def _progress_bar(label: str) -> Any:
    """For one file. Xet makes two bars of this class: one for bytes received, and one for bytes written."""
    from tqdm import tqdm

    bars: list[Any] = []

    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            options.update(file=io.StringIO(), disable=False)
            super().__init__(*args, **options)
            bars.append(self)
            self.update(0)

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            if total := bars[0].total:
                fraction = min(1, max(bar.n for bar in bars) / total)
                _send({"activity": f"Downloading {label} ({total / 1e9:.2f} GB)", "fraction": fraction})

    return Bar


def _explain(error: Exception, name: str) -> str:
    from huggingface_hub import errors

    # When the hub refuses and nothing is cached, the refusal is only the cause of what is raised.
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
    status = _status_of(cause)
    if isinstance(cause, errors.GatedRepoError):
        return f"{name} is gated. Accept its terms at huggingface.co/{name}, then set HF_TOKEN."
    if isinstance(cause, errors.RevisionNotFoundError):
        return f"{name} has no such revision. Check what follows the @."
    if isinstance(cause, errors.EntryNotFoundError) and status == 404:
        return f"{name} has no weights that can be read. Choose a repository with safetensors or GGUF files."
    if isinstance(cause, errors.HFValidationError) or status in (401, 403, 404):
        return f"No model named {name} was found. Check the spelling; if it is private, set HF_TOKEN."
    if status == 429:
        return (
            f"Hugging Face has had too many requests from here (429), and will not send {name} yet. "
            "Wait a few minutes. Setting HF_TOKEN raises the limit."
        )
    if status >= 500:
        return f"Hugging Face has a fault of its own ({status}), and did not send {name}. Try again later."
    if status:
        return f"Hugging Face refused to send {name} ({status}). Check HF_TOKEN and HF_ENDPOINT."
    if isinstance(cause, ValueError) and "hf_xet" in str(cause):
        return f"{name} has a file so large that it comes only by Xet. Unset HF_HUB_DISABLE_XET, and install hf_xet."
    # Xet's errors about files have only their text.
    if (isinstance(cause, OSError) and cause.filename) or "No space left" in str(cause):
        return f"Cannot save {name}: {cause}. Free some space, or set HF_HOME to another folder."
    return (
        f"Cannot reach Hugging Face to download {name} ({type(cause).__name__}). "
        "Check the network and HF_HUB_OFFLINE, or name a local folder."
    )


def _explain_search(error: Exception) -> str:
    status, instead = _status_of(error), "or name a model as owner/model"
    if status == 429:
        return "Hugging Face has had too many requests from here (429). Wait a few minutes, or set HF_TOKEN."
    if status >= 500:
        return f"Hugging Face has a fault of its own ({status}), and did not search. Try again later."
    if status:
        return f"Hugging Face refused to search ({status}). Check HF_TOKEN and HF_ENDPOINT, {instead}."
    if isinstance(error, (ValueError, TypeError, KeyError, AttributeError)):
        return f"What came back from the search is no list of models. Check HF_ENDPOINT and any proxy, {instead}."
    return f"Cannot reach Hugging Face to search ({type(error).__name__}). Check the network and HF_HUB_OFFLINE."


def _status_of(error: BaseException) -> int:
    """Of the HTTP response behind it, or 0."""
    if (response := getattr(error, "response", None)) is not None:
        return response.status_code
    match = re.search(r"HTTP status \w+ error \((429|5\d\d)", str(error))  # as Xet words it
    return int(match[1]) if match else 0
