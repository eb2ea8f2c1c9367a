"""A Hugging Face hub on loopback."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from types import SimpleNamespace
from urllib.parse import parse_qs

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

    A search finds the repositories that have every word in their names. `listed` adds to or replaces what it says of
    each "owner/model", in the hub's own terms, and `searches` has the queries. `sizes` has what a file of that name is
    said to weigh, if not its length.
    """
    events = {name: threading.Event() for name in ("flowing", "trickling", "answering", "asked", "dropped")}
    hub = SimpleNamespace(**events, fetched=[], failing={}, is_stale=False, listed={}, searches=[], sizes={})
    hub.flowing.set()
    hub.answering.set()
    in_xet = {}

    def respond(request):
        hub.asked.set()
        if not hub.answering.is_set():
            request.rfile.read(1)  # until the client hangs up
            return hub.dropped.set()
        path, _, query = request.path.partition("?")
        if status := next((status for part, status in hub.failing.items() if part in path), None):
            return request.answer(status, {}, Retry_After=0)
        if path == "/api/models":
            return respond_to_search(request, parse_qs(query))
        return respond_as_xet(request, path) if path.startswith("/cas/") else respond_as_hub(request, path)

    def respond_to_search(request, query):
        hub.searches.append(query)
        known = {name.removesuffix("@main"): files for name, files in repos.items() if name.endswith("@main")}
        models = [
            listing_of(repo, known.get(repo, {})) | hub.listed.get(repo, {})
            for repo in known | hub.listed
            if all(word in repo.lower() for word in query["search"][0].lower().split())
        ]
        models.sort(key=lambda model: model["downloads"] if isinstance(model["downloads"], int) else 0, reverse=True)
        wanted = ["id", *query["expand"]]
        request.answer(200, [{key: model[key] for key in wanted if key in model} for model in models])

    def respond_as_hub(request, path):
        pattern = r"/(?:api/models/)?([^/]+/[^/]+)(?:/(tree|revision|resolve)/([^/]+))?/?(.*)"
        repo, action, revision, file = re.match(pattern, path).groups()
        commits = {name: hashlib.sha1(name.encode()).hexdigest() for name in repos}  # a test may have added some
        name = next((n for n in repos if n == f"{repo}@{revision or 'main'}" or commits[n] == revision), None)
        if "gated" in repo and request.headers.get("Authorization") != f"Bearer {TOKEN}":
            return request.answer(401, {}, X_Error_Code="GatedRepo")
        if not name:
            is_known = f"{repo}@main" in repos
            return request.answer(404, {}, X_Error_Code="RevisionNotFound" if is_known else "RepoNotFound")
        files, headers = repos[name], {"X_Repo_Commit": commits[name]}
        if action == "tree":
            tree = [{"type": "file", "path": n, "size": hub.sizes.get(n, len(d)), "oid": n} for n, d in files.items()]
            folders = {n.rpartition("/")[0] for n in files} - {""}
            return request.answer(200, tree + [{"type": "directory", "path": n, "oid": n} for n in folders])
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


def listing_of(repo, files):
    model = {"id": repo, "downloads": 0, "gated": "manual" if "gated" in repo else False, "tags": ["text-generation"]}
    if "config.json" in files:
        model["config"] = {"model_type": json.loads(files["config.json"]).get("model_type")}
    if any(name.endswith(".gguf") for name in files):
        model |= {"tags": ["gguf", "text-generation"], "gguf": {"architecture": "llama"}}
    return model


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def padded(files, megabytes):
    """With a tensor that nothing reads, so that a download takes a while."""
    import torch
    from safetensors.torch import load, save

    weights = load(files["model.safetensors"]) | {"mtp.unused": torch.zeros(megabytes << 18)}
    return files | {"model.safetensors": save(weights)}
