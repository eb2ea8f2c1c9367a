"""A Hugging Face hub on loopback."""

import hashlib
import re
import threading
from contextlib import contextmanager
from types import SimpleNamespace

from servers import mock_server

TOKEN = "hf_test"
XET_CHUNK = 1 << 16


@contextmanager
def mock_hub(repos, home):
    """`repos` has the files of each "owner/model@revision". One named `gated` needs TOKEN, and one named `xet` keeps
    its weights in Xet's storage.

    While `flowing` is clear, weights trickle out. While `answering` is clear, nothing is answered. `dropped` is set
    when a client hangs up on either. A request whose path holds a key of `failing` gets that key's status. While
    `is_stale`, it says that a branch is at a commit which it no longer has, as a caching mirror may.
    """
    commits = {name: hashlib.sha1(name.encode()).hexdigest() for name in repos}
    events = {name: threading.Event() for name in ("flowing", "trickling", "answering", "asked", "dropped")}
    hub = SimpleNamespace(**events, fetched=[], failing={}, is_stale=False)
    hub.flowing.set()
    hub.answering.set()
    in_xet = {}

    def respond(request):
        hub.asked.set()
        if not hub.answering.is_set():
            request.rfile.read(1)  # until the client hangs up
            return hub.dropped.set()
        path = request.path.partition("?")[0]
        if status := next((status for part, status in hub.failing.items() if part in path), None):
            return request.answer(status, {}, Retry_After=0)
        return respond_as_xet(request, path) if path.startswith("/cas/") else respond_as_hub(request, path)

    def respond_as_hub(request, path):
        pattern = r"/(?:api/models/)?([^/]+/[^/]+)(?:/(tree|revision|resolve)/([^/]+))?/?(.*)"
        repo, action, revision, file = re.match(pattern, path).groups()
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
            commit = "0" * 40 if hub.is_stale and revision != commits[name] else commits[name]
            return request.answer(200, {"id": repo, "sha": commit, "siblings": [{"rfilename": n} for n in files]})
        if file not in files:
            return request.answer(404, X_Error_Code="EntryNotFound", **headers)
        data = files[file]
        headers["ETag"] = f'"{hashlib.sha1(data).hexdigest()}"'
        if "xet" in repo and file.endswith(".safetensors"):
            in_xet[key := hashlib.sha256(data).hexdigest()] = data
            headers |= {"X_Xet_Hash": key, "X_Xet_Refresh_Route": f"{url}/cas/token"}
        return send(request, file, data, **headers)

    def respond_as_xet(request, path):
        """Each file is one block of uncompressed chunks."""
        if path == "/cas/token":
            grant = {"casUrl": f"{url}/cas", "accessToken": "xet_test", "exp": 1 << 32}
            names = ("X_Xet_Cas_Url", "X_Xet_Access_Token", "X_Xet_Token_Expiration")
            return request.answer(200, grant, **dict(zip(names, grant.values(), strict=True)))
        place, _, key = path.rpartition("/")
        if place not in ("/cas/v1/reconstructions", "/cas/blocks"):
            return request.answer(404, {})
        data = in_xet[key]
        chunks = [data[start : start + XET_CHUNK] for start in range(0, len(data), XET_CHUNK)]
        # A chunk's header: a version and its stored size, then a kind of compression and its whole size.
        block = b"".join(2 * (b"\0" + len(chunk).to_bytes(3, "little")) + chunk for chunk in chunks)
        if place == "/cas/blocks":
            return send(request, "by Xet", block)
        if int(re.search(r"\d+", request.headers.get("Range", "0"))[0]) >= len(data):
            return request.answer(416)
        span = {"start": 0, "end": len(chunks)}
        source = {"range": span, "url": f"{url}/cas/blocks/{key}", "url_range": {"start": 0, "end": len(block) - 1}}
        terms = [{"hash": key, "unpacked_length": len(data), "range": span}]
        return request.answer(200, {"offset_into_first_range": 0, "terms": terms, "fetch_info": {key: [source]}})

    def send(request, name, data, **headers):
        request.answer(200, Content_Length=len(data), Content_Type="application/octet-stream", **headers)
        if request.command != "GET":
            return
        hub.fetched.append(name)
        try:
            for start in range(0, len(data), 1 << 18):
                if start and not hub.flowing.wait(0.1):
                    hub.trickling.set()
                request.wfile.write(data[start : start + (1 << 18)])
        except ConnectionError:
            hub.dropped.set()

    with mock_server(respond) as url:
        hub.env = {"HF_ENDPOINT": url, "HF_HOME": str(home), "HF_HUB_CACHE": str(home), "HF_HUB_OFFLINE": "0"}
        yield hub


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def padded(files, megabytes):
    """With a tensor that nothing reads, so that a download takes a while."""
    import torch
    from safetensors.torch import load, save

    weights = load(files["model.safetensors"]) | {"mtp.unused": torch.zeros(megabytes << 18)}
    return files | {"model.safetensors": save(weights)}
