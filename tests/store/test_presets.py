import pytest
import yaml

from specgui import Settings, SpecguiError
from specgui.store.presets import Presets, read_preset

MINE = Settings(temperature=1.25, top_k=40, mirostat=True, speculation="off", stop=["\n\n", "É:"], logit_bias={7: -2})


@pytest.fixture
def presets(tmp_path):
    return Presets(tmp_path)


def read(tmp_path, content):
    (tmp_path / "mine.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_preset(tmp_path / "mine.yaml")


def test_shipped_presets_load_and_differ(presets):
    loaded = [presets.load(name) for name in presets.names()]
    assert len({preset.settings.model_dump_json() for preset in loaded}) == len(loaded) >= 5
    assert not presets.faults() and not any(preset.notices for preset in loaded)


@pytest.mark.parametrize("text", ["Be brief.", "no", "0123", " Two\nlines: # 好\n", "null"])
def test_a_preset_keeps_a_system_prompt_as_it_was_typed(presets, text):
    presets.save("Mine", MINE, text)
    assert (presets.load("Mine").system_prompt, presets.load("Mine").settings) == (text, MINE)


def test_save_load_and_delete(presets, tmp_path):
    presets.save("My own", MINE)
    assert presets.load("my OWN").settings == MINE
    stored = yaml.safe_load((tmp_path / "presets/My own.yaml").read_text("utf-8"))
    assert stored.keys() == {"version", "temperature", "top_k", "mirostat", "speculation", "stop", "logit_bias"}
    presets.delete("My own")
    assert "My own" not in presets.names()
    with pytest.raises(SpecguiError, match="comes with specgui"):
        presets.delete("Greedy")


@pytest.mark.parametrize(
    "variant",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("top_k: ", "top_k:\xa0"),
        lambda text: (
            text.replace("1.25", '"1.25"')
            .replace("40", "' 40'")
            .replace("version: 1", 'version: "1"')
            .replace("true", '"TRUE"')
        ),
        lambda text: text.replace("top_k", "Top-K").replace("version", "VERSION").replace("'off'", "'OFF'"),
        lambda text: "---\n# mine\n" + text.replace("'off'", "off") + "seed:\n\n",
    ],
)
def test_a_saved_preset_survives_an_editor(presets, tmp_path, variant):
    presets.save("saved", MINE)
    assert read(tmp_path, variant((tmp_path / "presets/saved.yaml").read_text("utf-8"))).settings == MINE


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("seed: 0123", 123),
        ("seed: 089", 89),
        ("seed: # any will do", None),
        ("seed: ~", None),
        ("max_tokens: 200.0", 200),
        ("max_tokens: none", None),
        ("temperature: 1.000", 1),
        ("min_p: 5e-2", 0.05),
        ("min_p: .05", 0.05),
        ("stop: no", ("no",)),
        ("stop: 010", ("010",)),
        ("stop: '###'", ("###",)),
        ("stop: [1.10, off, null, 2026-01-02, 1:30]", ("1.10", "off", "null", "2026-01-02", "1:30")),
        ("stop_token_ids: [010, 7]", (10, 7)),
        ("logit_bias: {010: -1}", {10: -1}),
        ("negative_prompt: 1_000", "1_000"),
        ("negative_prompt: Yes", "Yes"),
        ("speculation: false", "off"),
        ("mirostat: yes", True),
    ],
)
def test_a_value_is_read_as_typed_by_the_schemas_type(tmp_path, line, value):
    assert getattr(read(tmp_path, f"version: 1\n{line}\n").settings, line.partition(":")[0]) == value


def test_a_text_generation_webui_preset_gets_that_programs_defaults_not_the_models(tmp_path):
    settings = read(tmp_path, "repetition_penalty: 1.1").settings.over(Settings(top_k=20, temperature=0.6))
    assert (settings.penalty_range, settings.repetition_decay, settings.top_k, settings.temperature) == (1024, 0, 0, 1)


def test_a_text_generation_webui_preset(tmp_path):
    content = """
        typical_p: 0.9
        repetition_penalty_range: 512
        mirostat_mode: 2
        dry_sequence_breakers: '"\\n", ":"'
        temperature: 0.5
        smoothing_factor: 0.2
        epsilon_cutoff: 1.49
    """
    preset = read(tmp_path, content)
    assert preset.settings == Settings(
        typical=0.9,
        penalty_range=512,
        repetition_decay=0,
        mirostat=True,
        dry_sequence_breakers=["\n", ":"],
        temperature=0.5,
        top_p=1,
    )
    assert "epsilon_cutoff, smoothing_factor" in preset.notices[0] and "top_p at 1" in preset.notices[1]
    assert read(tmp_path, "do_sample: false").settings.temperature == 0


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("- 1", "not a list of settings"),
        ("top_k: [", "not valid YAML at line"),
        ("temprature: 1", "'temprature' is not a setting. Did you mean temperature"),
        ("top_p: 7", "top_p cannot be 7: it must be a number from 0 to 1"),
        ("temperature: 0,7", "temperature cannot be '0,7'"),
        ("temperature: .nan", "temperature cannot be '.nan'"),
        ("top_k: 1\nTop_K: 2", "top_k more than once"),
        ("version: 3", "Upgrade"),
        ("stop: &a [x]\nn: *a", "alias"),
        ("n: !!python/name:os.getcwd", "is a tag"),
        (b"stop: \0", "binary"),
        ("version: 1\nstop: ###", "line 2: stop has no value.*quotes"),
        ("stop: ### Instruction:", "stop has no value.*quotes"),
        ("stop:\n  - a\n  - # b", "line 3: stop has no value"),
        ("negative_prompt: !bad words", "is a tag.*quotes"),
        ("negative_prompt: &c so on", "alias.*quotes"),
        ("max_tokens: 2.000", "max_tokens cannot be 2.000.*thousands"),
        ("max_tokens: 2,000", "max_tokens cannot be '2,000'"),
        ("seed: 1:30", "seed cannot be '1:30'"),
        ("#" * 300_000, "larger than the limit"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_preset_names_the_file_and_the_cause(tmp_path, content, cause):
    with pytest.raises(SpecguiError, match=f"mine.yaml.*{cause}"):
        read(tmp_path, content)


@pytest.mark.parametrize("name", ["", "../up", "a/b", ".hidden", "NUL", "<b>", "x" * 61])
def test_a_name_cannot_be_a_path(presets, tmp_path, name):
    with pytest.raises(SpecguiError, match="name"):
        presets.save(name, MINE)
    assert not list(tmp_path.rglob("*"))


def test_a_failed_save_keeps_the_old_preset(presets, monkeypatch):
    presets.save("mine", MINE)

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(SpecguiError, match="No space left"):
        presets.save("mine", Settings())
    assert presets.load("mine").settings == MINE


def test_json_settings_keep_their_types_and_order(tmp_path):
    values = ["no", "true", "1", "1e5", "null", "", "# *a", True, None, 0, -2.5, 1e20]
    schema = {"properties": {"b": {"enum": values}, "a": {"maxItems": 2}}, "additionalProperties": False}
    chosen = Settings(
        response_format=schema, tools=[{"name": "f", "parameters": schema}], regex="[a]: #\n", choice=["1"]
    )
    presets = Presets(tmp_path)
    assert presets.load(presets.save("Mine", chosen)).settings.model_dump_json() == chosen.model_dump_json()
    (tmp_path / "typed.yaml").write_text("version: 1\nchat_template_kwargs:\n  enable_thinking: False\n  word: no")
    assert read_preset(tmp_path / "typed.yaml").settings.chat_template_kwargs == {
        "enable_thinking": False,
        "word": "no",
    }
