import json
import socket

import aiohttp

from tests.rig.engine import tokens


async def test_status_is_served_on_loopback_and_holds_no_prompt(start, log):
    engine = start({"status_port": 0})
    prompt = engine.stored_turn([31337] * 100, cache_salt="pepper")
    make_room = engine.hog(13)
    request = engine.add(prompt, cache_salt="pepper")
    engine.step()
    url = engine.connector.status_server.url
    assert url.startswith("http://127.0.0.1:")
    async with aiohttp.ClientSession() as session, session.get(url) as response:
        status = await response.json()
    make_room()
    assert status == json.loads(json.dumps(engine.status))
    assert (status["restores"], status["waits"]) == (0, 1)
    assert [entry["request_id"] for entry in status["waiting"]] == [request.request_id]
    assert set(status["recomputed"].values()) == {0}
    del status["namespace"]["id"]  # random digits
    for text in (json.dumps(status), *log.lines("request")):
        assert "31337" not in text
        assert "pepper" not in text


def test_taken_port_costs_a_warning(start, log):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        engine = start({"status_port": port})
    assert len(log.warnings(f"can't listen on 127.0.0.1 port {port}")) == 1
    assert engine.cached(engine.turn(engine.stored_turn(tokens(20)))) == 23
