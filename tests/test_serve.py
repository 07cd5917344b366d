"""Fragments, and the command that `kvresume serve` makes of them."""

import codecs
import json
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from kvresume.cli import app
from kvresume.fragments import FOLDER, FragmentError, flag_words, fragment_for, load_fragments
from kvresume.settings import parse_settings
from kvresume.tools.serve import vllm_command, without_secrets

GLM = "zai-org/GLM-5.3-Flash"


def serve(*words):
    return CliRunner().invoke(app, ["serve", "--dry-run", *words])


def printed(*words):
    result = serve(*words)
    assert result.exit_code == 0, result.output
    return shlex.split(result.stdout)


@pytest.fixture(scope="module")
def parser():
    from vllm.entrypoints.cli.serve import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    return make_arg_parser(FlexibleArgumentParser())


@pytest.fixture
def read_by_vllm(parser):
    def read(model, *words):
        command = printed(model, *words)
        return parser.parse_args(command[command.index(model) + 1 :])

    return read


@pytest.mark.parametrize("fragment", load_fragments(), ids=lambda fragment: fragment.family)
def test_vllm_knows_all_that_a_fragment_names(fragment, parser):
    from vllm.model_executor.models.registry import ModelRegistry
    from vllm.reasoning import ReasoningParserManager
    from vllm.tool_parsers import ToolParserManager

    arguments = parser.parse_args(flag_words(fragment.flags))
    assert set(fragment.architectures) <= set(ModelRegistry.get_supported_archs())
    assert arguments.tool_call_parser in [None, *ToolParserManager.list_registered()]
    assert arguments.reasoning_parser in ["", *ReasoningParserManager.list_registered()]


@pytest.mark.parametrize(
    ("model", "family"),
    [
        (GLM, "GLM-5.3-Flash"),
        ("/models/glm-5.3-flash-fp8/", "GLM-5.3-Flash"),
        ("Qwen/Qwen3.8-Flash-Next-FP8", "Qwen3.8-Flash-Next"),
        ("Qwen/Qwen3.5-9B", "Qwen3.5"),
        ("Qwen/Qwen3.8-27B", "Qwen3.6, Qwen3.8"),
        ("Qwen/Qwen3-Coder-480B-A35B-Instruct-FP8", "Qwen3-Coder"),
        ("zai-org/GLM-5.3-BF16", "GLM-5 to 5.3"),
        ("zai-org/GLM-4.5V", None),
        ("deepseek-ai/DeepSeek-V4-Pro", "DeepSeek V4"),
        ("deepseek-ai/DeepSeek-V4.1-Flash", "DeepSeek V4.1"),
        ("google/gemma-3n-E2B", None),
        ("GLM-5.3-Flash/something-else", None),
    ],
)
def test_fragment_is_picked_by_name(model, family):
    assert getattr(fragment_for(model, load_fragments()), "family", None) == family


def test_local_model_is_picked_by_its_architecture(tmp_path):
    (folder := tmp_path / "Llama-3").mkdir()
    (folder / "config.json").write_text('{"architectures": ["Qwen4ExpForCausalLM"]}')
    assert "qwen3_xml" in printed(str(folder))
    (folder / "config.json").write_text("{")
    assert "config.json isn't a model's config" in serve(str(folder)).stderr


@pytest.mark.parametrize(
    ("name", "architecture", "family"),
    [
        ("Kimi-K2-Thinking", "DeepseekV3ForCausalLM", "Kimi K2-Thinking, K2.5 to K2.7"),
        ("mine", "DeepseekV3ForCausalLM", "DeepSeek V3, V3.2"),
        ("Qwen3-Coder-30B-A3B", "Qwen3MoeForCausalLM", "Qwen3-Coder"),
        ("Qwen3-30B-A3B", "Qwen3MoeForCausalLM", None),
    ],
)
def test_local_model_of_a_shared_architecture_needs_the_name(tmp_path, name, architecture, family):
    (folder := tmp_path / name).mkdir()
    (folder / "config.json").write_text(json.dumps({"architectures": [architecture]}))
    assert getattr(fragment_for(str(folder), load_fragments()), "family", None) == family


def test_no_preset_runs_a_models_own_code():
    assert not [one.family for one in load_fragments() if "trust-remote-code" in one.flags]


def test_preset(read_by_vllm):
    arguments = read_by_vllm(GLM)
    assert (arguments.host, arguments.tool_call_parser) == ("127.0.0.1", "glm47")
    assert arguments.enable_prefix_caching
    assert arguments.kv_transfer_config.kv_connector == "KVResumeConnector"
    assert arguments.kv_transfer_config.kv_connector_extra_config == {}


def test_unknown_model_gets_the_defaults(read_by_vllm):
    arguments = read_by_vllm("someone/something")
    assert (arguments.host, arguments.tool_call_parser) == ("127.0.0.1", None)
    assert arguments.kv_transfer_config.kv_connector_extra_config == {}
    assert "no preset" in serve("someone/something").stderr


def test_users_flags_win_however_they_are_spelt(read_by_vllm):
    words = ["--tool_call_parser=hermes", "--no-enable-prefix-caching", "-tp", "4", "--seed", "-1"]
    arguments = read_by_vllm(GLM, *words, "--host", "::1", "--served-model-name", "a b", "$c")
    assert (arguments.tool_call_parser, arguments.enable_prefix_caching) == ("hermes", False)
    assert (arguments.tensor_parallel_size, arguments.seed, arguments.host) == (4, -1, "::1")
    assert (arguments.served_model_name, arguments.reasoning_parser) == (["a b", "$c"], "glm47")


def test_users_config_file_wins(tmp_path):
    file = tmp_path / "vllm.yaml"
    file.write_text(
        "tool_call_parser: hermes\nkv-transfer-config:\n  kv_connector_extra_config:\n"
        "    host_memory: 1GiB\n"
    )
    command = printed(GLM, "--config", str(file))
    assert "--tool-call-parser" not in command
    assert json.loads(command[-1])["kv_connector_extra_config"] == {"host_memory": "1GiB"}


@pytest.mark.parametrize(
    "words",
    [
        ["--kv-transfer-config", '{"kv_connector_extra_config": {"max_wait": 5}}'],
        ["--kv-transfer-config.kv_connector_extra_config.max_wait", "5"],
        ["--kv_transfer_config.kv_connector_extra_config.max_wait=5"],
    ],
)
def test_users_settings_reach_the_connector(read_by_vllm, words):
    config = read_by_vllm(GLM, *words).kv_transfer_config
    assert config.kv_connector == "KVResumeConnector"
    assert config.kv_connector_extra_config == {"max_wait": 5}


def test_another_connector_gets_none_of_our_settings():
    theirs = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
    assert json.loads(printed(GLM, "--kv-transfer-config", json.dumps(theirs))[-1]) == theirs


def test_secrets_are_not_printed():
    command = printed(GLM, "--api-key", "secret1", "secret2", "--hf_token=secret3", "--port", "1")
    assert "secret" not in " ".join(command)
    assert "--port" in command


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--kv-transfer-config", "{"], "isn't JSON"),
        (["--kv-transfer-config", "[]"], "must be JSON objects"),
        (["--kv-transfer-config"], "takes one value"),
        (["--kv-transfer-config.kv_connector_extra_config.stor", "x"], "did you mean 'store'"),
        (["--config", "missing.yaml"], "missing.yaml isn't a YAML file"),
    ],
)
def test_bad_flag_is_refused_before_vllm_starts(words, message):
    result = serve(GLM, *words)
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"scheduler only"', '"a little"', "tested: Input should be 'real engine' or"),
        ("family =", "famly =", "family: Field required"),
        ("\ntool-call-parser", "\n--tool-call-parser", "flags.--tool-call-parser"),
        ("[flags]", "[settings]", "settings: Extra inputs are not permitted"),
        ("[flags]", "[flags", "line 8"),
    ],
)
def test_bad_fragment_names_its_file_and_field(tmp_path, old, new, message):
    text = (FOLDER / "glm-5.3-flash.toml").read_text()
    (tmp_path / "mine.toml").write_text(text.replace(old, new))
    with pytest.raises(FragmentError, match=rf"^mine\.toml: .*{message}"):
        load_fragments(tmp_path)


def test_docs_have_the_table_that_the_fragments_give():
    docs = (Path(__file__).parents[1] / "docs" / "compatibility.md").read_text()
    assert f"\n\n{CliRunner().invoke(app, ['models']).stdout}\n" in docs


def test_credentials_leave_the_command_line_for_the_environment(monkeypatch):
    pages = {"type": "s3", "aws_secret_access_key": "hunter3", "inner": {"password": "hunter4"}}
    settings = {"store": "rediss://me:hunter%32@host/1?name=a", "pages": pages}
    flags = ["--kv-transfer-config", json.dumps({"kv_connector_extra_config": settings})]
    assert "hunter" not in serve("model", *flags).output
    command, environment = without_secrets(vllm_command("model", None, flags))
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    moved = parse_settings(json.loads(command[-1])["kv_connector_extra_config"])
    assert (moved.address, moved.pages) == (parse_settings(settings).address, pages)


@pytest.mark.parametrize("start", [b"", codecs.BOM_UTF8])
def test_config_file_as_people_write_it(read_by_vllm, tmp_path, monkeypatch, start):
    monkeypatch.setenv("HOME", str(tmp_path))
    text = (
        "kv-transfer-config:\r\n  kv_connector_extra_config: {host_memory: 16 GiB}\r\nport: 9\r\n"
    )
    (tmp_path / "flags.yaml").write_bytes(start + text.encode())
    flags = read_by_vllm("model", "--config=~/flags.yaml")
    settings = parse_settings(flags.kv_transfer_config.kv_connector_extra_config)
    assert (flags.port, settings.host_memory) == (9, 2**34)
