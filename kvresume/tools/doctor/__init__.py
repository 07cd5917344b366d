"""``kvresume doctor``. Each check is a function that yields findings."""

from collections.abc import Iterator, Sequence

from kvresume.fragments import FragmentError
from kvresume.settings import SettingsError
from kvresume.tools.doctor import allocator, engine, memory, store, versions
from kvresume.tools.doctor.setup import Finding, Level, read_setup
from kvresume.tools.launch import LaunchError


def examine(model: str | None, user_words: Sequence[str]) -> Iterator[Finding]:
    yield from versions.check_versions()
    try:
        setup = read_setup(model, user_words)
    except (FragmentError, LaunchError, SettingsError) as error:
        fix = "Correct that and run this again, as the other checks depend on it."
        yield Finding("settings", Level.ERROR, " ".join(f"{error}.".split()), fix)
        return
    yield from engine.check_settings(setup)
    yield from allocator.check_allocator(setup)
    yield from engine.check_preset(setup)
    # The others read ``setup.facts``, and so wait for vLLM to import.
    yield from engine.check_engine(setup)
    yield from engine.check_admission(setup)
    yield from engine.check_layout(setup)
    yield from memory.check_memory(setup)
    yield from store.check_store(setup)
