"""An engine in the caller's process, which steps only while it generates."""

import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from safetensors.torch import save_file

from e2e.models import build_llama
from e2e.serving import tokens
from kvresume.tools import launch


def build_adapter(folder, seed):
    folder.mkdir()
    config = {"r": 8, "lora_alpha": 16, "target_modules": ["v_proj"], "peft_type": "LORA"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    torch.manual_seed(seed)
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.v_proj.lora_{name}.weight": torch.randn(
            shape
        )
        / 5
        for layer in range(4)
        for name, shape in {"A": (8, 256), "B": (128, 8)}.items()
    }
    save_file(weights, folder / "adapter_model.safetensors")


def generate_all(folder):
    """Each case's cached tokens and reply. The GPU cache is emptied after every request."""
    os.environ.update(
        launch.ONE_CPU_THREAD, VLLM_ENABLE_V1_MULTIPROCESSING="0", TORCH_COMPILE_DISABLE="1"
    )
    from vllm import LLM, SamplingParams
    from vllm.config import KVTransferConfig
    from vllm.lora.request import LoRARequest
    from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope

    settings = {"store": str(folder / "store"), "host_memory": "64MiB", "status_port": "off"}
    llm = LLM(
        str(folder / "model"),
        dtype="bfloat16",
        enforce_eager=True,
        block_size=128,
        max_model_len=2048,
        kv_cache_memory_bytes=2**30,
        enable_lora=True,
        enable_prompt_embeds=True,
        kv_transfer_config=KVTransferConfig(**json.loads(launch.connector_flags(settings)[1])),
    )

    def generate(prompt, **options):
        sampling = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
        (output,) = llm.generate(prompt, sampling, use_tqdm=False, **options)
        assert llm.reset_prefix_cache()
        return output.num_cached_tokens, list(output.outputs[0].token_ids)

    prompt = tokens(300, seed=1)
    first = generate({"prompt_token_ids": prompt})
    rows = torch.randn(300, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    other_rows = rows.clone()
    other_rows[200] += 1
    adapters = [LoRARequest(f"lora{n}", n, str(folder / f"lora{n}")) for n in (1, 2, 1)]
    results = {
        "turns": [first, generate({"prompt_token_ids": [*prompt, *first[1], 5]})],
        "adapters": [generate({"prompt_token_ids": prompt}, lora_request=one) for one in adapters],
        "embeddings": [generate({"prompt_embeds": one}) for one in (rows, other_rows, rows)],
    }
    unsaved = {"prompt_token_ids": tokens(300, seed=2)}
    action = KvHintAction("1", "cpu.invalidate", "1.0", {"scope": "request"})
    hints = KvHintsEnvelope("0.1", "1", [action])
    llm.llm_engine.add_request("hinted", unsaved, SamplingParams(max_tokens=1), kv_hints=hints)
    while llm.llm_engine.has_unfinished_requests():
        llm.llm_engine.step()
    assert llm.reset_prefix_cache()
    results["kv_hints"] = [generate(unsaved) for _ in "12"]
    # As a trainer in the same process does, past vLLM's API.
    model = llm.llm_engine.model_executor.driver_worker.get_model()
    model.model.embed_tokens.weight.data.neg_()
    return results | {
        "new weights": [first, *(generate({"prompt_token_ids": prompt}) for _ in "12")]
    }


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("in_process")
    build_llama(folder / "model", seed=0)
    for number in (1, 2):
        build_adapter(folder / f"lora{number}", seed=number)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(generate_all, folder).result()


def test_next_call_resumes_at_the_end_of_the_reply(results):
    assert [cached for cached, _ in results["turns"]] == [0, 307]


def test_each_adapter_has_its_own_checkpoints(results):
    cached, replies = zip(*results["adapters"], strict=True)
    assert cached == (0, 0, 299)
    assert replies[0] == replies[2] != replies[1]


def test_embeddings_hit_only_up_to_their_first_difference(results):
    cached, replies = zip(*results["embeddings"], strict=True)
    assert cached == (0, 128, 299)
    assert replies[0] == replies[2]


def test_request_that_kv_hints_invalidate_is_not_saved(results):
    assert [cached for cached, _ in results["kv_hints"]] == [0, 299]


def test_write_to_the_model_is_noticed_without_a_reset(results):
    cached, replies = zip(*results["new weights"], strict=True)
    assert cached == (0, 0, 299)
    assert replies[0] != replies[1] == replies[2]
