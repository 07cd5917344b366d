"""No script of the Redis directory does much work, and long calls are right in every step."""

import random
from contextlib import closing, contextmanager
from unittest.mock import patch

import pytest

from kvresume.bridge.messages import Claim
from kvresume.connectors.directory.redis import link, parts
from kvresume.connectors.directory.redis import tree as redis_tree
from kvresume.connectors.directory.sqlite.tree import SqliteTree
from tests.rig import scripts
from tests.rig.scripts import NOBODY, PAGE_BYTES, STEP_TOKENS, Checkpoint, assert_empty, open_tree

pytestmark = pytest.mark.any_release
SCRIPT = link._SCRIPT
# It counts each command, and each word and 64 bytes that a command takes or returns.
COUNTED = """#!lua flags=allow-oom
local server, weight = redis, 0
local function weigh(value)
  weight = weight + 1 + (type(value) == "string" and math.floor(#value / 64) or 0)
  if type(value) == "table" then for _, inner in ipairs(value) do weigh(inner) end end
  return value
end
local redis = {error_reply = server.error_reply}
function redis.call(...) return weigh(server.call(unpack(weigh({...})))) end
local reply = (function() %s end)()
server.call("INCRBY", "weight", weight)
return reply
"""


def use_script(monkeypatch, server, script):
    monkeypatch.setattr(link, "_SCRIPT", script)
    monkeypatch.setattr(link, "_SCRIPT_SHA", server.client.script_load(script))


@pytest.fixture
def small_steps(monkeypatch, server):
    """The limits on one script are far below their real values, so that small stores meet them."""
    script = SCRIPT.replace("MAX_WORK = 2500", "MAX_WORK = 150")
    script = script.replace("MAX_CHUNK_BYTES = 2 ^ 16", "MAX_CHUNK_BYTES = 2 ^ 12")
    use_script(monkeypatch, server, script.replace('"COUNT", 256', '"COUNT", 16'))
    monkeypatch.setattr(parts, "CHUNK_ITEMS", 32)
    monkeypatch.setattr(redis_tree, "_ITEMS_PER_CALL", 16)
    monkeypatch.setattr(redis_tree, "MAX_BLOB_BYTES", 2**13)


def heaviest(monkeypatch, server, url, scenario, num_pages):
    use_script(monkeypatch, server, COUNTED % link._SCRIPT.partition("\n")[2])
    meter = scripts.Meter(lambda: int(server.client.get("weight") or 0))
    scenario(url, num_pages, meter)
    return max(meter.most.items(), key=lambda item: item[1])


@pytest.mark.slow
@pytest.mark.parametrize("scenario", scripts.SCENARIOS[:4])
def test_long_checkpoints_take_small_scripts(monkeypatch, server, url, scenario):
    kind, weight = heaviest(monkeypatch, server, url, scenario, 2**14)
    assert weight < 25_000, kind


@pytest.mark.slow
@pytest.mark.usefixtures("small_steps")
@pytest.mark.parametrize("scenario", scripts.SCENARIOS[4:])
def test_many_records_take_small_scripts(monkeypatch, server, url, scenario):
    script = link._SCRIPT.replace("MAX_FORECAST_WORK = 2500", "MAX_FORECAST_WORK = 150")
    use_script(monkeypatch, server, script)
    kind, weight = heaviest(monkeypatch, server, url, scenario, 2**12)
    assert weight < 2_500, kind


@contextmanager
def after_each_script(tree, action):
    call = tree.link.call

    def then_act(*arguments):
        reply = call(*arguments)
        action()
        return reply

    with patch.object(tree.link, "call", then_act):
        yield


def lose_every_reply(tree):
    """Each script runs twice, as when the link sends it again."""
    call = tree.link.call

    def twice(result_type, request, *manifest):
        if request["call"] != "take_trash":  # which would find nothing due the second time
            call(result_type, request, *manifest)
        return call(result_type, request, *manifest)

    tree.link.call = twice


def stored_tokens(tree, checkpoint):
    return tree.last_stored([key for key, _ in checkpoint.boundaries])[0] * STEP_TOKENS


@pytest.mark.usefixtures("small_steps")
class TestInSteps:
    def test_long_checkpoint_is_seen_whole_or_not_at_all(self, url):
        one, seen = Checkpoint(100), []
        with open_tree(url) as tree, open_tree(url) as other:
            one.reserve(tree)
            with after_each_script(tree, lambda: seen.append(stored_tokens(other, one))):
                assert one.publish(tree)
        assert seen == [0] * 6 + [1600]

    def test_what_is_seen_of_a_checkpoint_that_is_being_removed_has_its_pages(self, url):
        with open_tree(url) as tree, open_tree(url) as other:
            one, seen = Checkpoint(200).save(tree), set()

            def check():
                num_tokens = stored_tokens(other, one)
                seen.add(num_tokens)
                assert other.kept_tokens([one.id]) == [num_tokens]
                assert other.wanted_ids() == {
                    o.id for o in one.objects[: num_tokens // STEP_TOKENS]
                }

            with after_each_script(tree, check):
                tree.retire(one.id)
            assert len(seen) > 3

    def test_lease_between_two_scripts_stops_an_eviction(self, url):
        with open_tree(url, 200) as tree, open_tree(url) as other:
            one, leased = Checkpoint(200).save(tree), []

            def lease():
                leased.append(stored_tokens(other, one))
                assert other.lease(0, one.head, leased[0], NOBODY, needs_state=False)

            refused = Checkpoint(200)
            with after_each_script(tree, lease):
                room = refused.reserve(tree)
            kept = {o.id for o in one.objects[: leased[0] // STEP_TOKENS]}
            assert (room.lacking_bytes > 0, set(room.evicted_ids)) == (True, one.object_ids - kept)
            assert (tree.wanted_ids(), tree.used_bytes) == (kept, len(kept) * PAGE_BYTES)

    def test_cap_holds_and_room_stays_taken_while_a_save_evicts(self, url):
        with open_tree(url, 200) as tree, open_tree(url, 200) as other:
            Checkpoint(200).save(tree)
            used = []

            def note():
                other.probe()
                used.append(other.used_bytes // PAGE_BYTES)

            with after_each_script(tree, note):
                assert Checkpoint(200).reserve(tree).lacking_bytes == 0
        assert len(used) > 3
        assert set(used) == {200}

    @pytest.mark.parametrize("ending", ["dropped", "killed"])
    def test_checkpoint_that_ends_while_it_is_published_leaves_nothing(self, url, ending):
        one, steps = Checkpoint(200), iter(range(99))
        with open_tree(url) as tree, open_tree(url) as other:
            one.reserve(tree)

            def end():
                if next(steps) == 9:  # one script of the removal, which takes several
                    if ending == "dropped":
                        other._change(list[str], "drop", line=[one.id.hex()])
                    else:
                        tree._change(bool, "leave")

            with after_each_script(tree, end):
                assert not one.publish(tree)
            assert other.kept_tokens([one.id]) != [0]
            tree.drop(one.id)
            assert_empty(tree)

    @pytest.mark.parametrize(
        "lose",
        [
            lambda tree, one: tree.drop(one.id),
            lambda tree, _: tree.link.run(lambda client: client.delete(tree.link._keys[0])),
            lambda tree, _: tree.link.run(lambda client: client.delete(*tree.link._keys)),
        ],
        ids=["checkpoint", "hash", "directory"],
    )
    def test_large_manifest_of_a_checkpoint_that_is_gone_is_removed(self, url, lose):
        one = Checkpoint(200)
        with open_tree(url) as tree:
            one.reserve(tree)
            lose(tree, one)
            assert not one.publish(tree)
            tree.drop(one.id)
            assert_empty(tree)

    def test_two_engines_split_one_record_at_once(self, url):
        with open_tree(url) as tree, open_tree(url) as other:
            one, steps, removed = Checkpoint(200).save_in_one_record(tree), iter(range(99)), []
            with after_each_script(
                tree, lambda: next(steps) == 3 and removed.extend(other.retire(one.id))
            ):
                assert tree.retire(one.id) == []
            assert sorted(removed) == sorted(one.object_ids)
            assert_empty(tree)

    def test_work_that_can_wait_is_left_for_later_calls(self, url, monkeypatch):
        monkeypatch.setattr(redis_tree, "BACKLOG_SECONDS", 0)
        with open_tree(url) as large, open_tree(url, 20) as tree:
            Checkpoint(500).save(large)
            assert 0 < len(tree.expire(0)) < 100
            before_bytes = tree.used_bytes
            room = Checkpoint(10).reserve(tree)
            assert (room.lacking_bytes, 10 <= len(room.evicted_ids) < 100) == (0, True)
            assert tree.used_bytes <= before_bytes

    def test_scripts_are_safe_to_repeat(self, url):
        with open_tree(url, 300) as tree:
            lose_every_reply(tree)
            old = Checkpoint(150).save_in_one_record(tree)
            child = Checkpoint(150, old).save(tree)
            assert tree.wanted_ids() == old.object_ids | child.object_ids
            new = Checkpoint(200).save(tree)
            assert tree.wanted_ids() == new.object_ids | {one.id for one in old.objects[:100]}
            tree.drop(old.id)
            tree.retire(new.id)
            trash = set()
            tree.empty_trash(trash.update, is_all=True)
            assert trash == scripts.all_objects([old, child, new])
            assert_empty(tree)

    @pytest.mark.slow
    @pytest.mark.parametrize("has_state", [False, True])
    @pytest.mark.parametrize("seed", range(2))
    def test_it_evicts_what_sqlite_does(self, url, monkeypatch, seed, has_state):
        monkeypatch.setattr(redis_tree, "BACKLOG_SECONDS", 3600)
        chance, step_tokens = random.Random(seed), STEP_TOKENS * (not has_state)
        saved = []
        with (
            open_tree(url, 400, step_tokens) as tree,
            closing(SqliteTree("owner", 400 * PAGE_BYTES, step_tokens, lambda: 0)) as model,
        ):
            for turn in range(40):
                whole = [
                    one for one in saved if model.kept_tokens([one.id]) == [one.head.num_tokens]
                ]
                parent = chance.choice([None, *whole])
                new = Checkpoint(chance.choice([1, 20, 150]), parent, has_state=has_state)
                rooms = [new.reserve(one, Claim(0, turn)) for one in (tree, model)]
                assert len({(not r.lacking_bytes, frozenset(r.evicted_ids)) for r in rooms}) == 1
                if not rooms[0].lacking_bytes:
                    assert all(map(new.publish, (tree, model)))
                    saved.append(new)
                assert tree.wanted_ids() == model.wanted_ids()


def test_trash_stays_listed_if_deleting_fails(url):
    def fail(_):
        raise OSError("refused")

    with open_tree(url) as tree:
        one, trash = Checkpoint(3).save(tree), set()
        tree.retire(one.id)
        with pytest.raises(OSError, match="refused"):
            tree.empty_trash(fail, is_all=True)
        tree.empty_trash(trash.update, is_all=True)
        assert trash == one.object_ids
        assert_empty(tree)
