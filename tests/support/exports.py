"""What should work on any recorded store."""

import expstore
from tests.support.commands import run


def check_that_tools_take(store, folder):
    """Audit, report, show and export the store. Returns the export, as Minari loads it."""
    import minari

    assert expstore.audit(store).rows() == []
    assert "<html" in expstore.report(store)
    run("show", store.uri, "--output", folder / "episode.png")
    exported = expstore.export_data(store, folder / "export-v0", format="minari")
    assert not any("widest" in note for note in exported.notes)
    loaded = minari.MinariDataset(folder / "export-v0" / "data")
    assert loaded.total_steps == len(store)
    return loaded
