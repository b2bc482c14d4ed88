"""Writing a dataset of LeRobot's version 3."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from expstore.convert.export.steps import ExportSteps
from expstore.convert.formats.lerobot import outputs
from expstore.convert.formats.lerobot.choosing import chosen_outputs
from expstore.convert.formats.lerobot.features import COUNTERS, DONE, TASK, TIMESTAMP
from expstore.convert.formats.lerobot.metadata import INFO, OWN_FILE, TASKS
from expstore.convert.formats.lerobot.outputs import Output, VideoOutput
from expstore.errors import SchemaError
from expstore.schema.arrays import Array
from expstore.schema.block import Block
from expstore.schema.card import Card
from expstore.schema.columns import FLAGS, Column
from expstore.schema.kinds.table import DTYPES
from expstore.storage.records.documents import Document
from expstore.storage.records.entry import ColumnRecord
from expstore.storage.records.record import Record

WRITTEN_FILES = (
    r"meta/((info|stats|expstore)\.json|tasks\.parquet)"
    r"|(data|meta/episodes|videos/[^/]+)/chunk-[0-9]+/file-[0-9]+\.(parquet|mp4)"
)
_EPISODES_PATH = "meta/episodes/chunk-000/file-000.parquet"
_ROW_GROUP_BYTES = 8 * 2**20
_MOST_WAITING_TABLES = 1000
# Arrow's offsets have 32 bits, so an episode's rows are converted about this much at a time.
_PIECE_BYTES = 64 * 2**20


def write(steps: ExportSteps, folder: Path) -> None:
    """Raises `SchemaError` if there are no steps, or the card has no `fps`."""
    fps = Card.of(steps.dataset.card).fps
    if not fps:
        raise SchemaError(
            "LeRobot needs the steps a second, and the card has no fps; set it with "
            "'expstore describe STORE fps=30', or store.describe(fps=30)"
        )
    if not steps.rows:
        raise SchemaError("LeRobot needs at least one step, and the selection has none")
    _Writer(steps, folder, int(fps) if fps == int(fps) else fps).write()


class _Writer:
    def __init__(self, steps: ExportSteps, folder: Path, fps: float) -> None:
        self._steps = steps
        self._folder = folder
        self._fps = fps
        self._chosen, self._implied = chosen_outputs(steps, folder, fps)
        made = {DONE: "bool", TIMESTAMP: "float32"} | dict.fromkeys(COUNTERS, "int64")
        self._made = [Output(name, Column((name,), DTYPES[made[name]])) for name in made]
        self._outputs = [*self._chosen, *self._made]
        self._tasks: dict[str, int] = {}
        self._episodes = 0
        self._frames = 0
        self._data_files = 0

    def write(self) -> None:
        with ExitStack() as stack:
            for output in self._outputs:
                stack.enter_context(closing(output))
            records = stack.enter_context(closing(_ParquetOutput(self._folder / _EPISODES_PATH)))
            episodes = self._each_episode()
            episode = next(episodes, None)
            while episode is not None:
                place = outputs.place_of(self._data_files)
                self._data_files += 1
                path = self._folder / outputs.DATA_PATH.format(**place)
                with closing(_ParquetOutput(path)) as data:
                    while episode is not None and data.nbytes < outputs.DATA_FILE_MB * 2**20:
                        record = self._add(episode, data)
                        record |= {f"data/{key}": value for key, value in place.items()}
                        records.add(pa.Table.from_pylist([record]))
                        episode = next(episodes, None)
        self._write_metadata()

    def _each_episode(self) -> Iterator[Block]:
        schema = self._steps.selection.schema
        names = [*(output.column.name for output in self._chosen), *FLAGS]
        columns = [*(schema[name] for name in dict.fromkeys(names)), *self._implied.values()]
        for block in self._steps.blocks(columns):
            for start, stop in block.runs():
                yield block.slice(start, stop)

    def _add(self, episode: Block, data: "_ParquetOutput") -> Document:
        """Write an episode's frames, and return its record."""
        tasks = self._tasks_of(episode)
        t = episode["t"]
        values: dict[str, Array] = {
            DONE: episode.done,
            TIMESTAMP: (t / self._fps).astype(np.float32),
            "frame_index": t,
            "episode_index": np.full(episode.rows, self._episodes),
            "index": self._frames + t,
            "task_index": np.array([self._tasks.setdefault(k, len(self._tasks)) for k in tasks]),
        }
        for output in self._chosen:
            values[output.name] = output.stored(episode[output.column.name])
        pieces = Block(episode.rows, values).bytes_before_rows() // _PIECE_BYTES
        starts = np.flatnonzero(np.diff(pieces, prepend=-1))
        for rows in map(slice, starts, [*starts[1:], None]):
            arrays = {out.name: out.arrow(values[out.name][rows]) for out in self._outputs}
            data.add(pa.table({name: cells for name, cells in arrays.items() if cells is not None}))
        record = {
            "episode_index": self._episodes,
            "tasks": list(dict.fromkeys(tasks)),
            "length": episode.rows,
            "dataset_from_index": self._frames,
            "dataset_to_index": self._frames + episode.rows,
            "meta/episodes/chunk_index": 0,
            "meta/episodes/file_index": 0,
        }
        for output in self._outputs:
            described = output.add_episode(values[output.name])
            # Nothing is normalised by the others, and each costs a file ten columns.
            if output.name.startswith(("observation", "action")) or output.column.codec:
                record |= described
        self._episodes += 1
        self._frames += episode.rows
        return record

    def _tasks_of(self, episode: Block) -> list[str]:
        """A tag is what users correct, so it outranks a column, unless that changes on the way."""
        steps = self._steps
        given: list[str] = episode[TASK].tolist() if TASK in self._implied else []
        if len(set(given)) > 1:
            return given
        (position,) = steps.selection.positions(episode["episode"][:1])
        (row,) = steps.episodes.slice(position, 1).to_pylist()
        task = next((text for text in (row.get(TASK), *given[:1]) if text is not None), None)
        if task is None:
            steps.notes.add(
                "# episode(s) [has|have] no tag or column 'task', so the task is the env's id, or "
                "else empty; see 'expstore tag'"
            )
            task = row.get("env_id") or ""
        return [str(task)] * episode.rows

    def _write_metadata(self) -> None:
        card = self._steps.dataset.card
        videos = [output for output in self._chosen if isinstance(output, VideoOutput)]
        for video in videos:
            video.note_padding(self._steps.notes)
        info = {
            "codebase_version": "v3.0",
            "robot_type": card.get("robot_type"),
            "total_episodes": self._episodes,
            "total_frames": self._frames,
            "total_tasks": len(self._tasks),
            "chunks_size": outputs.FILES_IN_CHUNK,
            "data_files_size_in_mb": outputs.DATA_FILE_MB,
            "video_files_size_in_mb": outputs.VIDEO_FILE_MB,
            "fps": self._fps,
            "splits": {"train": f"0:{self._episodes}"},
            "data_path": outputs.DATA_PATH,
            "video_path": outputs.VIDEO_PATH if videos else None,
            "features": {output.name: output.description() for output in self._outputs},
        }
        statistics = {out.name: summary for out in self._outputs if (summary := out.statistics())}
        columns = {output.name: output.column for output in self._chosen} | self._implied
        records = {name: ColumnRecord.of(column) for name, column in columns.items()}
        own = {"columns": records, "card": card}
        for path, document in {INFO: info, "meta/stats.json": statistics, OWN_FILE: own}.items():
            text = json.dumps(document, indent=2 if path == INFO else None, default=Record.members)
            (self._folder / path).write_text(text)
        _write_tasks(list(self._tasks), self._folder / TASKS)


def _write_tasks(tasks: list[str], path: Path) -> None:
    """LeRobot reads this file with pandas, and needs the texts to be its index."""
    columns = [
        {
            "name": name,
            "field_name": name,
            "pandas_type": kind,
            "numpy_type": dtype,
            "metadata": None,
        }
        for name, kind, dtype in [("task_index", "int64", "int64"), (TASK, "unicode", "object")]
    ]
    for_pandas = {"index_columns": [TASK], "column_indexes": [], "columns": columns}
    table = pa.table({"task_index": range(len(tasks)), TASK: tasks})
    pq.write_table(table.replace_schema_metadata({"pandas": json.dumps(for_pandas)}), path)


class _ParquetOutput:
    """A Parquet file that gathers small tables into row groups. The first one gives its schema."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._writer: pq.ParquetWriter | None = None
        self._waiting: list[pa.Table] = []
        self._waiting_bytes = 0
        # This is the size of all the tables in memory, by which LeRobot too measures a file.
        self.nbytes = 0

    def add(self, table: pa.Table) -> None:
        self._waiting.append(table)
        self._waiting_bytes += table.nbytes
        self.nbytes += table.nbytes
        if self._waiting_bytes >= _ROW_GROUP_BYTES or len(self._waiting) >= _MOST_WAITING_TABLES:
            self._flush()

    def _flush(self) -> None:
        if not self._waiting:
            return
        table = pa.concat_tables(self._waiting)
        self._waiting = []
        self._waiting_bytes = 0
        if self._writer is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._writer = pq.ParquetWriter(
                self._path,
                table.schema,
                compression="zstd",
                use_dictionary=False,
                write_statistics=["episode_index"],
            )
        self._writer.write_table(table)

    def close(self) -> None:
        try:
            self._flush()
        finally:
            if self._writer:
                self._writer.close()
