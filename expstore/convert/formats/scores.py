"""A list of scores for each task, one for each run, as papers publish them for rliable."""

from expstore.convert import names
from expstore.convert.containers import text
from expstore.convert.containers.cells import are_numbers
from expstore.convert.formats.declaration import Format, Reader
from expstore.convert.ingest.destination import Destination
from expstore.convert.probe import Probe
from expstore.convert.sources.files import SourceFile


def _is_scores(probe: Probe) -> bool:
    has_tasks = bool(probe.names) and not names.recognised(probe.names)
    return has_tasks and all(map(_has_scores, probe.first_record.values()))


def _has_scores(value: object) -> bool:
    """Whether this is a list with a number in it. A run that failed may have left a null."""
    return isinstance(value, list) and any(are_numbers([score]) for score in value)


def _read(file: SourceFile, destination: Destination) -> None:
    rows = (
        {"env_id": task, "run": run, "episode_return": score}
        for task, scores in text.document(file).items()
        for run, score in enumerate(scores)
    )
    destination.add_evals(destination.name_for(file), rows)


# Beside a run's logs, lists of numbers are more likely its settings, so this format yields.
SCORES = Format("scores", readers=(Reader("json", _read, _is_scores),), yields_to_others=True)
