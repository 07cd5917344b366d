"""A prefill and a decode engine with the real NIXL and one store: `make test-release`."""

from contextlib import ExitStack

from e2e.models import greedy_reply
from e2e.serving import cached, reply, restored, serve, tokens
from kvresume.tools import launch

LOOPBACK = {
    "UCX_TLS": "tcp,self",
    "UCX_NET_DEVICES": "lo",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
}
REPLY_TOKENS = 6


def start(running, model, scratch, role, *, is_ours_first):
    nixl = {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}
    settings = {"store": str(scratch / "store"), "host_memory": "64MiB"}
    environment = LOOPBACK | {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(launch.free_port())}
    children = [None, nixl] if is_ours_first else [nixl, None]
    return running.enter_context(
        serve(model, scratch / role, settings, others=children, **environment)
    )


def test_prefill_engine_resumes_from_the_decode_engines_reply(model, tmp_path):
    prompt, turns = tokens(600, seed=1), []
    with ExitStack() as running:
        prefill = start(running, model, tmp_path, "kv_producer", is_ours_first=True)
        decode = start(running, model, tmp_path, "kv_consumer", is_ours_first=False)
        for turn in range(4):  # the second reply crosses a block's edge
            first = prefill.complete(
                prompt, max_tokens=1, kv_transfer_params={"do_remote_decode": True}
            )
            second = decode.complete(
                prompt, max_tokens=REPLY_TOKENS, kv_transfer_params=first["kv_transfer_params"]
            )
            decode.status()
            turns.append((prompt, first, second))
            prompt = prompt + reply(second) + tokens(31, seed=2 + turn)
        statuses = prefill.status(), decode.status()
    for prompt, _, second in turns:
        assert reply(second) == greedy_reply(model, prompt, REPLY_TOKENS)
        assert restored(second) == 0
    known = [second["usage"]["total_tokens"] for *_, second in turns[:-1]]
    assert [cached(first) for _, first, _ in turns[1:]] == [count - 1 for count in known]
    assert all(restored(first) >= REPLY_TOKENS - 1 for _, first, _ in turns[1:])
    print(f"reuse {1 - len(known) / sum(known):.4f}")
    assert statuses[1]["other_connector_tokens"] > 600
    assert [sum(status["recomputed"].values()) for status in statuses] == [0, 0]
