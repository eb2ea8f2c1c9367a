"""Tools from real MCP servers."""

import json
import subprocess
import sys
import threading
from contextlib import closing

import pytest
from servers import free_port, status_of
from support import ROOT, eventually

from specgui import SpecguiError
from specgui.serving.toolbox import Toolbox, read_servers

SERVER = str(ROOT / "tests/mcp_server.py")


@pytest.mark.slow
def test_servers_of_both_kinds_and_one_that_fails(tmp_path):
    port, log, file = free_port(), str(tmp_path / "calls"), tmp_path / "mcp.json"
    url, never = f"http://127.0.0.1:{port}/mcp", threading.Event()
    servers = {
        "near": {"command": sys.executable, "args": [SERVER, log]},
        "far": {"url": url, "headers": {"x-key": "1"}},
    }
    file.write_text(json.dumps({"mcpServers": servers | {"off": {"command": "nothing", "disabled": True}}}))
    with (
        subprocess.Popen([sys.executable, SERVER, log, str(port)]) as process,
        closing(Toolbox([str(file), f"{url}/s3cret"])) as toolbox,
    ):
        try:
            eventually(lambda: status_of(f"{url}/up"), 120)
            toolbox.start()
            eventually(lambda: len(toolbox.tools) == 2 and "cannot be used" in toolbox.faults[0], 120)
            assert [tool["name"] for tool in toolbox.tools] == ["near_weather", "far_weather"]
            assert len(toolbox.faults) == 1 and "s3cret" not in toolbox.faults[0]
            for name in ("near_weather", "far_weather"):
                assert toolbox.run(name, {"city": "Åre", "days": 2}, never) == "<b>Rain</b> in Åre for 2"
                assert toolbox.run(name, {"city": "Nowhere"}, never).startswith("Error: ")
                threading.Timer(0.3, (cancel := threading.Event()).set).start()
                assert "stopped" in toolbox.run(name, {"city": "Slow"}, cancel)
        finally:
            process.kill()
        process.wait()
        assert toolbox.run("far_weather", {"city": "Rome"}, never).startswith("Error: ")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_how_servers_are_named(tmp_path, encoding):
    (file := tmp_path / "my servers.json").write_text('{"servers": {"é": {"command": "run"}}}', encoding)
    entries = [server.entry for server in read_servers([str(file), 'npx "a b" --config c.json'])]
    assert entries == [{"command": "run"}, {"command": "npx", "args": ["a b", "--config", "c.json"]}]
    file.write_text('{"mcpServers": {"x": {}}}')
    for entry, cause in ((str(file), "x needs a command"), ("gone.json", "is missing"), ('run "', "open quote")):
        with pytest.raises(SpecguiError, match=cause):
            read_servers([entry])
