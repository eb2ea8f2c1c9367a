"""Work that belongs to the server, and the keys that outlast it."""

import contextvars
import os
import queue
import time

import pytest
from support import eventually

from specgui.errors import InputError, NotReadyError, SpecguiError
from specgui.serving import jobs as jobs_module
from specgui.serving.access import Caller
from specgui.serving.changes import Changes
from specgui.serving.jobs import OWN_FAULT, Jobs
from specgui.serving.keyring import LOGIN_SECONDS, Logins, kept_token

OWNER, VISITOR = Caller(is_owner=True, visitor=""), Caller(visitor="someone")


def until_stopped(cancel):
    yield "begun"
    cancel.wait(30)


@pytest.fixture
def jobs():
    yield (running := Jobs(Changes()))
    running.close()


def test_only_a_visitors_job_that_no_tab_watches_is_ended(jobs, monkeypatch):
    monkeypatch.setattr(jobs_module, "PATIENCE_SECONDS", 600)
    ended = queue.Queue()
    for caller, place in ((VISITOR, "watched"), (OWNER, "the owner's"), (VISITOR, "left")):
        jobs.start(caller, place, until_stopped, ended.put)
        jobs.at(place).watched -= 0 if place == "watched" else 601
    assert (job := ended.get(timeout=30)).place == "left" and job.was_stopped
    assert not any(jobs.at(place).cancel.is_set() for place in ("watched", "the owner's"))


def test_a_place_has_one_job_and_a_refusal_leaves_it_free(jobs):
    def refused(cancel):
        yield int("not a number")

    with pytest.raises(ValueError):
        jobs.start(OWNER, "chat", refused, print)
    jobs.start(OWNER, "chat", until_stopped, print)
    with pytest.raises(InputError, match="still being written"):
        jobs.start(OWNER, "chat", until_stopped, print)
    jobs.close()
    assert not jobs.at("chat")
    with pytest.raises(NotReadyError):
        jobs.start(OWNER, "chat", until_stopped, print)


@pytest.mark.parametrize(("error", "shown"), [(SpecguiError("No room."), "No room."), (OSError("/a/path"), OWN_FAULT)])
def test_a_job_runs_in_its_requests_context_and_shows_only_errors_meant_for_users(jobs, error, shown):
    request, ended = contextvars.ContextVar("request"), queue.Queue()

    def failing(cancel):
        yield None
        yield request.get()
        raise error

    request.set("whose quota pays")
    jobs.start(OWNER, "chat", failing, ended.put)
    job = ended.get(timeout=30)
    assert (job.state, job.failure, job.was_stopped) == ("whose quota pays", shown, False)
    eventually(job.over.is_set)


def test_the_owners_token_is_kept_privately_and_a_weak_one_is_replaced(tmp_path):
    token, path = kept_token(tmp_path), tmp_path / "owner-token"
    assert kept_token(tmp_path) == token and path.stat().st_mode & 0o077 == 0
    for weak in ("", "\n", "short"):
        path.write_text(weak)
        assert len(kept_token(tmp_path)) == len(token) and path.read_text() != token
    assert kept_token(path / "not a folder") != kept_token(path / "not a folder")


def test_a_ticket_outlasts_a_restart_but_not_its_password_its_month_or_signing_out(tmp_path):
    first, second, third = (Logins(tmp_path, ["me:old"]).begin("me:old") for _ in range(3))
    logins = Logins(tmp_path, ["you:old", "me:old"])
    logins.end(second)
    assert [logins.user_of(ticket) for ticket in (first, second, third, "", "made up")] == [
        "me",
        None,
        "me",
        None,
        None,
    ]
    assert Logins(tmp_path, ["me:new"]).user_of(first) is None
    for path in (tmp_path / "logins").iterdir():
        os.utime(path, (0, time.time() - LOGIN_SECONDS - 1))
    assert logins.user_of(first) is None
