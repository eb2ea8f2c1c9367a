"""One caller cannot read, stall or impersonate another."""

import http.client
import json
from contextlib import closing

import pytest
from servers import OWNER, PUBLIC, api_server, basic, call, hosting, mock_server, serving
from support import answers, ask, assert_all_slots_free, draft_model_of, engine_of, eventually, user

import specgui
from specgui import Settings
from specgui.cli.flags import read_flags
from specgui.cli.main import build_parser
from specgui.engine import scheduler
from specgui.engine.reply import Tenant
from specgui.errors import SpecguiError
from specgui.serving.access import Access
from specgui.serving.remote import Remote
from specgui.settings import ServerOptions

ENDLESS = {"max_tokens": 10**6, "ban_eos_token": True, "truncation": "auto"}
SECRET = {"prompt": "My PIN is 123588, and my dog is lazy", "max_tokens": 4, "draft_tokens": 2}
# A caller's headers, and their fields.
CALLERS = {
    "the owner": (OWNER, {}),
    "the owner, under a key": (OWNER, {"prompt_cache_key": "a"}),
    "a browser": ({"x_specgui_browser": "one"}, {}),
    "another browser": ({"x_specgui_browser": "two"}, {}),
    "a cache key": ({}, {"prompt_cache_key": "a"}),
    "another cache key": ({}, {"prompt_cache_key": "b"}),
    "that key, from elsewhere": ({"X_Forwarded_For": "8.8.8.8"}, {"prompt_cache_key": "a"}),
}


def cached(url, headers, fields):
    status, answer = call(f"{url}/v1/completions", SECRET | fields, **headers)
    assert status == 200, answer
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_cached_tokens_are_reused_only_within_one_caller(tiny, tiny_draft):
    with specgui.load(tiny, draft=tiny_draft) as generator, serving(generator, **PUBLIC) as url:
        for name, caller in CALLERS.items():
            assert cached(url, *caller) == 0 < cached(url, *caller), name
        assert cached(url, {}, {}) == cached(url, {}, {}) == 0
        draft_roots = {key[0] for key in draft_model_of(generator).pool._published if type(key[0]) is tuple}
        assert len(draft_roots) == len(CALLERS) + 2


def test_each_login_has_its_own_cache_and_a_shared_key_has_none(generator):
    with serving(generator, **PUBLIC, auth=["me:a", "you:b", "them:c"], api_key="sesame") as url:
        for login in ("you:b", "them:c"):
            assert cached(url, basic(login), {}) == 0 < cached(url, basic(login), {})
        assert [cached(url, {"x_api_key": "sesame"}, {}) for _ in range(2)] == [0, 0]


def test_a_remote_specgui_keeps_our_callers_apart(generator):
    with serving(generator) as behind:
        remote = Remote(behind, None, 60, is_shared=True).open(None)
        with serving(remote, **PUBLIC) as url:
            for name in ("the owner", "a browser"):
                assert cached(url, *CALLERS[name]) == 0 < cached(url, *CALLERS[name])


@pytest.mark.parametrize("kind", ["vllm", "sglang", "llamacpp", "someone"])
def test_other_remote_servers_are_told_to_keep_callers_apart_or_are_not_quoted(kind):
    asked = []

    def respond(request):
        if request.command == "GET":
            return request.answer(200, {"data": [{"id": "m", "owned_by": kind}]})
        asked.append(json.loads(request.rfile.read(int(request.headers["Content-Length"]))))
        usage = {"prompt_tokens": 9, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 7}}
        chunk = {"choices": [{"index": 0, "text": "a", "finish_reason": "stop"}], "usage": usage}
        return request.answer(200, f"data: {json.dumps(chunk)}\n\n".encode(), Content_Type="text/event-stream")

    with mock_server(respond) as behind, serving(Remote(behind, None, 60, True).open(None), **PUBLIC) as url:
        told = [cached(url, *CALLERS[name]) for name in ("the owner", "the owner", "a browser")]
    salts = [request.get("cache_salt") for request in asked]
    if kind in ("vllm", "sglang"):
        assert salts[0] == salts[1] != salts[2] and told == [7] * 3
    else:
        assert told == [0] * 3 and asked[0].get("cache_prompt") == (False if kind == "llamacpp" else None)


def steps_for_a_newcomer(generator, monkeypatch, prompt, settings):
    """Of the engine, from a short request's arrival to its end, while another tenant has the engine busy."""
    engine, steps, plan = engine_of(generator), [], scheduler.plan

    def watched(queue, *others):
        works = plan(queue, *others)
        if any(reply.tenant == "newcomer" for reply in queue):
            steps.append(works)
        return works

    monkeypatch.setattr(scheduler, "plan", watched)
    hogs = [generator.complete(prompt, settings.changed(seed=seed), tenant=Tenant("hog", str(seed))) for seed in (1, 2)]
    with closing(hogs[0]), closing(hogs[1]):
        for events in hogs:
            next(events)
        if settings.n > 1:
            eventually(lambda: engine.pool.available < 64 and max(reply.written for reply in engine.replies) > 4)
        short = Settings(seed=1, max_tokens=5, ban_eos_token=True)
        (answer,) = answers(generator.chat(user("Hello there"), short, tenant=Tenant("newcomer")))
        assert engine.replies
    assert answer.ids == ask(generator, max_tokens=5, ban_eos_token=True).ids
    assert_all_slots_free(generator)
    return steps


@pytest.mark.parametrize("n", [8, 32], ids=["the slots", "the rows"])
def test_a_newcomer_starts_at_once_though_another_has_filled(generator, monkeypatch, n):
    assert len(steps_for_a_newcomer(generator, monkeypatch, "fox", Settings(n=n, **ENDLESS))) <= 8


def test_a_newcomers_prompt_is_read_beside_anothers_long_one(tiny, monkeypatch):
    with specgui.load(tiny, chunk_size=8) as generator:
        steps = steps_for_a_newcomer(generator, monkeypatch, "x" * 2000, Settings(**ENDLESS))
    assert len(steps) <= 16 and all(sum(sum(work.counts) for work in works) <= 8 + 3 for works in steps)


def test_a_fixed_tree_takes_only_its_tenants_part_of_the_rows(generator, monkeypatch):
    steps = steps_for_a_newcomer(generator, monkeypatch, "fox", Settings(draft_tokens=63, **ENDLESS))
    trees = [sum(len(w.tree.nodes) for w in works if w.reply.tenant == "hog") for works in steps]
    assert 0 < max(trees) <= 32


def test_a_small_reply_gets_past_one_that_fills_the_cache(tiny):
    with specgui.load(tiny, context=512, cache_tokens=512) as generator:
        settings = Settings(seed=1, max_tokens=8, ban_eos_token=True)
        large = generator.complete("x" * 480, Settings(generate_window=8, **ENDLESS), tenant=Tenant("large"))
        with closing(large):
            next(large)
            assert answers(generator.complete("y" * 200, settings, tenant=Tenant("small")))[0].ids
        assert_all_slots_free(generator)


def test_the_order_of_turns():
    class Stub:
        def __init__(self, tenant, size, waited=0):
            self.tenant, self.waited, self.lanes = tenant, waited, [type("Lane", (), {"tokens": range(size)})]

    first, second, large, small = replies = [Stub("a", 10), Stub("a", 10), Stub("b", 90), Stub("c", 10)]
    assert scheduler.in_turn(replies, 100) == [first, small, large, second]
    large.waited = scheduler.PATIENCE
    assert scheduler.in_turn(replies, 100) == [first, large, small, second]


def test_rights_follow_the_login_whatever_token_the_browser_holds():
    access = Access(ServerOptions(**PUBLIC, auth=["me:a", "you:b"]))
    held = {"x-specgui-owner": access.owner_token, "x-specgui-browser": "one"}
    owner, visitor, script = (access.identify(held, "127.0.0.1", login) for login in ("me", "you", None))
    assert (owner.is_owner, visitor.is_owner, script.is_owner) == (True, False, True) and visitor.visitor


@pytest.mark.parametrize(
    ("options", "peer", "forwarded", "address"),
    [
        ({"public": True}, "127.0.0.1", "11.0.2.7, 192.168.1.5", "192.168.1.5"),
        ({"public": True}, "172.17.0.1", "11.0.2.7, 9.9.9.9:4711", "9.9.9.9"),
        ({"public": True}, "127.0.0.1", "11.0.2.7, ::ffff:9.9.9.9", "9.9.9.9"),
        ({"public": True}, "127.0.0.1", "[2606:4700::1]:80", "2606:4700::/64"),
        ({"public": True}, "127.0.0.1", "11.0.2.7, nonsense", "127.0.0.1"),
        ({"public": True, "host": "0.0.0.0"}, "9.9.9.9", "11.0.2.7", "9.9.9.9"),  # no proxy of ours is out there
        ({"share": True, "host": "0.0.0.0"}, "192.168.1.5", "11.0.2.7", "192.168.1.5"),
        ({"share": True}, "127.0.0.1", "8.8.8.8, 9.9.9.9, 10.0.0.1", "9.9.9.9"),
        ({"host": "0.0.0.0"}, "192.168.1.5", "8.8.8.8", "192.168.1.5"),
    ],
)
def test_only_the_hop_that_our_own_proxy_wrote_counts(options, peer, forwarded, address):
    assert Access(ServerOptions(**options)).identify({"x-forwarded-for": forwarded}, peer, None).address == address


def test_a_forged_hop_does_not_get_past_the_limit(generator):
    with api_server(hosting(generator), **PUBLIC, visitor_requests=3) as port:
        statuses = []
        for number in range(6):
            with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
                connection.putrequest("POST", "/v1/token/encode")
                hops = [f"11.0.2.{number}", "192.168.1.5"]
                for header in hops if number % 2 else [", ".join(hops)]:  # some proxies add a header of their own
                    connection.putheader("X-Forwarded-For", header)
                connection.putheader("Content-Length", 12)
                connection.endheaders(b'{"text":"a"}')
                statuses.append(connection.getresponse().status)
    assert statuses == [200] * 3 + [429] * 3


def test_a_private_server_does_not_take_a_proxys_callers_for_its_owner(generator):
    with serving(generator) as url:
        status, answer = call(f"{url}/v1/models", X_Forwarded_For="9.9.9.9")
    assert status == 403 and "--public" in answer["error"]["message"]


def server_options(tmp_path, config="port: 1", *flags):
    (tmp_path / "config.yaml").write_text(config)
    return read_flags(
        build_parser().parse_args(["serve", "--config", str(tmp_path / "config.yaml"), *flags]), ServerOptions
    )


@pytest.mark.parametrize("name", ["api_key", "auth"])
@pytest.mark.parametrize(
    "value", ["#me:Xy12", "# me:Xy12", "", "''", "' '", "null", "~", "!me:Xy12", "&Xy12", "\n- #Xy12"]
)
def test_an_empty_secret_never_means_open(tmp_path, name, value):
    with pytest.raises(SpecguiError, match="quotes") as refusal:
        server_options(tmp_path, f"{name}: {value}\n")
    assert "Xy12" not in str(refusal.value)


@pytest.mark.parametrize("name", ["api_key", "auth"])
def test_nor_in_a_variable_or_a_flag(tmp_path, monkeypatch, name):
    with pytest.raises(SpecguiError, match=name):
        server_options(tmp_path, "port: 1", f"--{name.replace('_', '-')}", "")
    monkeypatch.setenv(f"SPECGUI_{name.upper()}", "")
    with pytest.raises(SpecguiError, match=f"{name} is empty"):
        server_options(tmp_path)


@pytest.mark.parametrize("typed", ["01234567", "1e3", "0x1F", "1_000", "12:30", "no", "1.10", "2026-01-02"])
def test_a_secret_is_read_as_typed(tmp_path, typed):
    options = server_options(tmp_path, f"api_key: {typed}\nauth: 12:30\nremote_key: '#{typed}'")
    assert (options.api_key, options.auth, options.remote_key) == (typed, ("12:30",), f"#{typed}")
