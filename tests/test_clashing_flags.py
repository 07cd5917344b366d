"""The flags and variables under which vLLM won't run kvresume."""

import pytest
from typer.testing import CliRunner

from kvresume.cli import app
from kvresume.tools.simulator.config import engine_config
from tests.test_doctor import problems, quick, run  # noqa: F401

MEMORY = {"store": "memory"}
EXPANDABLE = "max_split_size_mb:64,expandable_segments:True"


@pytest.fixture
def flags_file(tmp_path):
    def flags_file(text):
        (tmp_path / "flags.yaml").write_text(text)
        return ["--config", str(tmp_path / "flags.yaml")]

    return flags_file


@pytest.mark.usefixtures("quick")
def test_offloading_size_is_named_however_it_is_given(flags_file):
    spellings = [["--kv-offloading-size", "8"], ["--kv_offloading_size=8"]]
    for flags in (*spellings, flags_file("kv_offloading_size: 0")):
        result = CliRunner().invoke(app, ["serve", "any/model", *flags, "--dry-run"])
        assert result.exit_code == 1
        assert "--kv-offloading-size makes vLLM replace" in result.output
        (problem,) = problems(run(MEMORY, *flags), "settings")
        assert problem.startswith("error: --kv-offloading-size makes vLLM replace")
    assert problems(run(MEMORY, *flags_file("kv-offloading-size:")), "settings") == []


@pytest.mark.usefixtures("quick")
def test_expandable_segments_need_the_cumem_allocator(flags_file, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", EXPANDABLE)
    in_file = flags_file("enable_cumem_allocator: true")
    for flags in ([], [*in_file, "--no-enable-cumem-allocator"]):
        (problem,) = problems(run(MEMORY, *flags), "settings")
        assert "add --enable-cumem-allocator" in problem
    for flags in (in_file, ["--enable-cumem-allocator"], ["--enable-sleep-mode"]):
        assert problems(run(MEMORY, *flags), "settings") == []
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:False")
    assert problems(run(MEMORY), "settings") == []


@pytest.mark.usefixtures("start")  # which puts the environment back
def test_vllm_started_without_our_command_warns_of_offloading_size(model, log):
    """Without our module's path in the config, vLLM would go on with its own connector."""
    with pytest.raises(AttributeError, match="OffloadingConnector not found in kvresume"):
        engine_config(model, MEMORY, kv_offloading_size=1)
    (warning,) = log.warnings()
    assert "checkpoints are off: --kv-offloading-size" in warning


def test_vllm_does_refuse_expandable_segments(start, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", EXPANDABLE)
    with pytest.raises(ValueError, match="incompatible with PYTORCH_CUDA_ALLOC_CONF"):
        start()
