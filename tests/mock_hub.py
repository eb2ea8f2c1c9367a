"""A Hugging Face hub on loopback."""

import hashlib
import re
import threading
from contextlib import contextmanager, suppress
from types import SimpleNamespace

from servers import mock_server

TOKEN = "hf_test"


@contextmanager
def mock_hub(repos, home):
    """`repos` has the files of each "owner/model@revision". One named `gated` needs TOKEN.

    While `flowing` is clear, weights trickle out.
    """
    commits = {name: hashlib.sha1(name.encode()).hexdigest() for name in repos}
    hub = SimpleNamespace(flowing=threading.Event(), trickling=threading.Event(), fetched=[])
    hub.flowing.set()

    def respond(request):
        pattern = r"/(?:api/models/)?([^/]+/[^/]+)(?:/(tree|revision|resolve)/([^/]+))?/?(.*)"
        repo, action, revision, file = re.match(pattern, request.path.partition("?")[0]).groups()
        name = next((n for n in repos if n == f"{repo}@{revision or 'main'}" or commits[n] == revision), None)
        if "gated" in repo and request.headers.get("Authorization") != f"Bearer {TOKEN}":
            return request.answer(401, {}, X_Error_Code="GatedRepo")
        if not name:
            is_known = f"{repo}@main" in repos
            return request.answer(404, {}, X_Error_Code="RevisionNotFound" if is_known else "RepoNotFound")
        files, headers = repos[name], {"X_Repo_Commit": commits[name]}
        if action == "tree":
            return request.answer(
                200, [{"type": "file", "path": n, "size": len(d), "oid": n} for n, d in files.items()]
            )
        if action != "resolve":
            return request.answer(
                200, {"id": repo, "sha": commits[name], "siblings": [{"rfilename": n} for n in files]}
            )
        if file not in files:
            return request.answer(404, X_Error_Code="EntryNotFound", **headers)
        data = files[file]
        headers |= {"ETag": f'"{hashlib.sha1(data).hexdigest()}"', "Content_Type": "application/octet-stream"}
        hub.fetched += [file] * (request.command == "GET")
        request.answer(200, Content_Length=len(data), **headers)
        with suppress(ConnectionError):
            for start in range(0, len(data) * (request.command == "GET"), 1 << 18):
                if start and not hub.flowing.wait(0.1):
                    hub.trickling.set()
                request.wfile.write(data[start : start + (1 << 18)])
        return None

    with mock_server(respond) as url:
        hub.env = {"HF_ENDPOINT": url, "HF_HOME": str(home), "HF_HUB_CACHE": str(home), "HF_HUB_OFFLINE": "0"}
        yield hub


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def padded(files, megabytes):
    """With a tensor that nothing reads, so that a download takes a while."""
    import torch
    from safetensors.torch import load, save

    weights = load(files["model.safetensors"]) | {"unused": torch.zeros(megabytes << 18)}
    return files | {"model.safetensors": save(weights)}
