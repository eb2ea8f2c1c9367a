"""What the Hugging Face cache holds, by the names that --model takes, and how to take one out of it."""

import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from specgui.errors import SpecguiError
from specgui.model import hub
from specgui.model.formats import stored

CONFIGS = ("config.json", "params.json")


@dataclass(frozen=True)
class Download:
    """A whole repository, or one of its GGUF models. Either way, at every revision that is here."""

    home: Path
    parts: tuple[str, ...] = ()  # of the GGUF model

    def holds(self, path: Path) -> bool:
        """Whether a file of a snapshot, which may be yet to come, belongs to this."""
        if not path.is_relative_to(snapshots := self.home / "snapshots"):
            return False
        return not self.parts or "/".join(path.relative_to(snapshots).parts[1:]) in self.parts

    def files(self) -> list[Path]:
        """What `delete` unlinks: the snapshots' entries, and the blobs that nothing else in them needs."""
        everything = _files_in(self.home)
        if self._is_all_there_is():
            return everything
        entries = [path for path in everything if self.holds(path)]
        blobs = set(map(_blob_of, entries)) - {_blob_of(path) for path in self._others()}
        return [*entries, *(path for path in everything if path in blobs and path.parent == self.home / "blobs")]

    def delete(self) -> None:
        from huggingface_hub import scan_cache_dir

        # The library's own plans pass over a half-made repository, take a commit for one repository's alone, and follow
        # links out of the cache. So it gets ours to carry out, and tidies the blobs that repositories share.
        plan, files = scan_cache_dir(hub.cache_home()).delete_revisions(), self.files()
        if self._is_all_there_is():
            plan = replace(plan, repos=frozenset([self.home]))
        else:
            for entry in filter(self.holds, files):
                entry.unlink()
            plan = replace(plan, blobs=frozenset(path for path in files if not self.holds(path)))
        plan.execute()
        if left := next(filter(os.path.lexists, files), None):  # the library only logs that
            raise PermissionError(f"{left} is still there")

    def refuse_links(self) -> None:
        for folder in (self.home, self.home / "snapshots", self.home / "blobs"):
            if folder.is_symlink():
                raise SpecguiError(f"{folder} is a link, and specgui deletes nothing through one. Delete it by hand.")

    def _others(self) -> list[Path]:
        return [path for path in _files_in(self.home / "snapshots") if not self.holds(path)]

    def _is_all_there_is(self) -> bool:
        """With the last quant go the files that came with it, or they would pass for an unfinished model."""
        others = {path.name for path in self._others()}
        return not self.parts or others <= {*hub.DESCRIPTION_FILES, *stored.INDEXES, *stored.projectors(others)}


def downloads() -> dict[str, Download]:
    """Those of the main branch, whole or not."""
    found: dict[str, Download] = {}
    for repo, home in _repos():
        if not (folder := hub.HubName(repo, None, None).cached()):
            continue
        names = hub.names_in(folder)
        quants = quants_among(names)
        found |= {f"{repo}:{quant}": Download(home, parts) for quant, parts in quants.items()}
        if not quants and any(config in names for config in CONFIGS):
            found[repo] = Download(home)
    return found


def leftovers() -> dict[str, Download]:
    """Repositories that `downloads` passes over, but that hold another revision of a model, or a file cut short."""
    listed = {download.home for download in downloads().values()}

    def is_telling(path: Path) -> bool:
        return path.suffix in (".incomplete", ".gguf") or (path.name in CONFIGS and ".no_exist" not in path.parts)

    others = ((repo, home) for repo, home in _repos() if home not in listed)
    return {repo: Download(home) for repo, home in others if any(map(is_telling, _files_in(home)))}


def quants_among(names: Collection[str]) -> dict[str, tuple[str, ...]]:
    """For each GGUF model among a repository's files: what names it after a colon, and its parts."""
    quants = {file: stored.quant_of(file) for file in stored.ggufs(names)}
    labels = {file: quant if list(quants.values()).count(quant) == 1 else file for file, quant in quants.items()}
    return {label: stored.among(Path(), [file], file).names for file, label in labels.items()}


def _repos() -> Iterator[tuple[str, Path]]:
    for home in sorted(hub.cache_home().glob("models--*")):
        yield home.name.removeprefix("models--").replace("--", "/"), home


def _files_in(folder: Path) -> list[Path]:
    """No link to a folder within it is followed."""
    return [folder / name for name in hub.names_in(folder)]


def _blob_of(entry: Path) -> Path:
    """Only one step, since a blob may be a link in turn, to a file that several repositories share."""
    return Path(os.path.normpath(entry.parent / entry.readlink())) if entry.is_symlink() else entry
