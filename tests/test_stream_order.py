"""The CUDA lane's order of calls, on CPU tensors with stand-in streams and events."""

import threading
from contextlib import nullcontext

import torch

from kvresume.connectors.pages import CudaLane, GroupCache
from kvresume.connectors.transfers import loader, rank, saver
from tests.rig.engine import tokens
from tests.rig.model import TagModel


def test_copies_wait_for_the_steps_before_them_and_end_before_they_are_reported(start, monkeypatch):
    calls = []

    def note(name):
        calls.append((threading.current_thread().name, name))

    class Event:
        """It stands after the model's steps so far."""

        def __init__(self, device):
            self.steps = sum(name == "_run" for _, name in calls)

        def synchronize(self):
            note(f"wait for {self.steps}")

    class Stream:
        def __init__(self, device):
            pass

        def wait_event(self, event):
            event.synchronize()

        def synchronize(self):
            note("finish")

    def noting(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: (note(name), method(*given))[1])

    for name in ("gather", "scatter", "capture"):
        noting(GroupCache, name)
    noting(TagModel, "_run")
    monkeypatch.setattr(rank, "mark_compute_stream", Event)
    monkeypatch.setattr(loader, "open_lane", CudaLane)
    monkeypatch.setattr(saver, "open_lane", CudaLane)
    monkeypatch.setattr(torch.cuda, "Stream", Stream)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: note("select"))

    def on(thread):
        return [name for owner, name in calls if owner == thread]

    engine = start()
    prompt = engine.stored_turn(tokens(40), reply=3)
    assert on("MainThread") == ["_run", "capture", "_run", "_run"]
    whole_pages, tail = ["select", "wait for 1", "gather", "finish"], ["select", "wait for 1"]
    reply = ["select", "wait for 3", "gather", "finish"]
    assert on("kvresume-save") == whole_pages + tail + reply
    assert engine.cached(engine.turn(prompt)) == 42
    assert on("kvresume-load") == [*["select", "wait for 3"] * 2, "scatter", "finish"]
