"""What the status says that a request waits for is true when it is read."""

from kvresume.bridge.admission import decision
from tests.rig.config import BLOCK
from tests.rig.engine import tokens
from tests.rig.talk import Talk
from tests.test_admission import waiter
from tests.test_holds import MEMORY, crowd


def awaited(engine):
    return [one["awaits"] for one in engine.status["waiting"]]


def test_free_blocks_are_those_of_now_though_polls_are_skipped(start):
    engine = start()
    make_more_room = engine.hog(2)
    make_room = engine.hog(11)
    engine.add(tokens(100), session_id="talk")
    engine.step(3)
    assert awaited(engine) == ["GPU blocks: it needs 7, and the pool has 3 free"]
    make_more_room()
    engine.step(3)
    assert awaited(engine) == ["GPU blocks: it needs 7, and the pool has 5 free"]
    assert engine.status["waiting"][0]["conversation"] == "talk"
    make_room()


def test_free_blocks_that_are_promised_are_not_called_free(start):
    engine = start()
    running = engine.add(tokens(4 * BLOCK), reply=80)
    engine.run_until(lambda: running.num_output_tokens)
    engine.add(tokens(9 * BLOCK, seed=1))
    engine.step(5)
    assert awaited(engine) == [
        "GPU blocks: it needs 10, and too many of the 11 that are free are kept for other requests"
    ]


def test_waiter_whose_blocks_came_free_waits_for_a_run_slot(start):
    engine = start(max_num_seqs=1)
    request, make_room = waiter(engine)
    passer = engine.add(tokens(4, seed=1), reply=20)
    engine.run_until(lambda: passer.num_output_tokens)
    make_room()
    engine.step(2)
    assert request.num_computed_tokens == 0
    assert awaited(engine)[0].startswith("A run slot or token budget")


def test_request_that_goes_first_is_named_only_while_it_waits(start):
    engine = start({"max_wait": 5})
    make_room = engine.hog(12)
    first = engine.add(tokens(14 * BLOCK))
    engine.step()
    engine.step(seconds=6)
    engine.add(tokens(10 * BLOCK, seed=1))
    engine.step(2)
    assert [one["behind"] for one in engine.status["waiting"]] == [None, first.request_id]
    assert awaited(engine)[1] == "Its turn: another request goes first, as it is past max_wait"
    engine.abort(first)
    engine.step()
    assert [one["behind"] for one in engine.status["waiting"]] == [None]
    assert awaited(engine) == ["GPU blocks: it needs 11, and the pool has 4 free"]
    make_room()


def test_waiter_with_room_waits_for_the_directory(start):
    engine = start()
    _, make_room = waiter(engine)
    engine.gate(engine.directory, "is_listed")
    make_room()
    engine.step(2)
    assert awaited(engine)[0].startswith("The directory: it has room")


def test_wait_for_copies(start, monkeypatch):
    monkeypatch.setattr(decision, "MAX_COPIES", 1)
    engine = start()
    prompts = [engine.stored_turn(tokens(40, seed)) for seed in range(2)]
    engine.gate(engine.transfers().loader._lane, "load")
    for prompt in prompts:
        engine.add(prompt)
    engine.step(5)
    assert awaited(engine) == ["Other restores to finish copying: 1 in flight, of at most 1"]


def test_cold_conversation_waits_for_room_in_the_store(tight):
    engine = tight(MEMORY)
    crowd(engine)
    Talk(engine, 18, 9).send()
    engine.step(5)
    assert awaited(engine)[0].startswith("Room in the store")
