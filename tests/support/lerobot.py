"""Small datasets laid out as LeRobot's, written and read without expstore."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.scenes import as_file, filmed

FPS = 10
CAMERA = "observation.images.top"
TASKS = ["lift the cube", "放下"]
# These are LeRobot's settings. They allow reordering, but leave no room for it.
H264 = ("libx264", {"g": "2"})
REORDERED = ("libx264", {"g": "250", "x264-params": "bframes=2:b-adapt=0"})
AV1 = ("libsvtav1", {"g": "2", "preset": "12"})


def write_video(path, pictures, encoder=H264, *, fps=FPS, keys=(), format="yuv420p"):
    """Encode pictures with FFmpeg's usual settings, and with key frames at least at `keys`."""

    def write():
        with av.open(str(path), "w") as file:
            forced = {"forced-idr": "1"} if encoder[0] == "libx264" else {}
            stream = file.add_stream(encoder[0], fps, options=encoder[1] | forced)
            stream.codec_context.pix_fmt = format
            stream.codec_context.height, stream.codec_context.width = pictures[0].shape[:2]
            for number, picture in enumerate(pictures):
                frame = av.VideoFrame.from_ndarray(picture)
                if number in keys:
                    frame.pict_type = av.video.frame.PictureType.I
                file.mux(stream.encode(frame))
            file.mux(stream.encode())

    os.environ.setdefault("SVT_LOG", "1")
    path.parent.mkdir(parents=True, exist_ok=True)
    # Under root, SVT-AV1 gives its caller real-time priority, which the tests must not keep.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(write).result()


def videos_of(folder, camera=CAMERA):
    return sorted(path for path in folder.rglob("*.mp4") if camera in path.parts)


def played(folder, camera=CAMERA):
    """All the pictures in a camera's files."""
    pictures = []
    for path in videos_of(folder, camera):
        with av.open(str(path)) as file:
            pictures += [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]
    return np.stack(pictures)


def image_files(pictures, format):
    """A column as Hugging Face's `datasets` embeds pictures."""
    return [{"bytes": as_file(picture, format), "path": "frame.png"} for picture in pictures]


def frames_of(lengths, extra):
    """A table of all the frames. The state is (episode, frame), and the action is the row."""
    episode = np.repeat(np.arange(len(lengths)), lengths)
    frame = np.concatenate([np.arange(length) for length in lengths])
    columns = {
        "observation.state": list(np.stack([episode, frame], axis=1).astype(np.float32)),
        "action": list(np.arange(len(frame), dtype=np.float32)[:, None]),
        "timestamp": (frame / FPS).astype(np.float32),
        "frame_index": frame,
        "episode_index": episode,
        "index": np.arange(len(frame)),
        "task_index": episode % 2,
    }
    return pa.table({k: v for k, v in (columns | extra).items() if v is not None})


def write_dataset(folder, version, lengths=(5, 7, 4), *, encoder=H264, extra=None, features=None):
    """A dataset with one camera, or none if there is no `encoder`. `extra` replaces columns."""
    table = frames_of(lengths, extra or {})
    starts = np.cumsum([0, *lengths]).tolist()
    features = {
        "observation.state": {"dtype": "float32", "shape": [2], "names": {"motors": ["e", "f"]}},
        "action": {"dtype": "float32", "shape": [1], "names": [["row"]]},
        **({CAMERA: {"dtype": "video", "shape": [3, 64, 80]}} if encoder else {}),
        **(features or {}),
    }
    info = {"codebase_version": version, "fps": FPS, "robot_type": "arm", "features": features}
    info |= {"total_episodes": len(lengths), "chunks_size": 2}
    (folder / "meta").mkdir(parents=True)
    write = _write_version_2 if version.startswith("v2") else _write_version_3
    info |= write(folder, table, starts, filmed(starts[-1], 64, 80, speed=3), encoder)
    (folder / "meta/info.json").write_text(json.dumps(info))
    return folder


def _write_table(table, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)


def _write_version_2(folder, table, starts, pictures, encoder):
    chunk = "chunk-{episode_chunk:03d}"
    file = "episode_{episode_index:06d}"
    paths = {
        "data_path": f"data/{chunk}/{file}.parquet",
        "video_path": f"videos/{chunk}/{{video_key}}/{file}.mp4",
    }
    episodes = []
    for number in range(len(starts) - 1):
        rows = slice(*starts[number : number + 2])
        place = {"episode_chunk": number // 2, "episode_index": number, "video_key": CAMERA}
        _write_table(table[rows], folder / paths["data_path"].format(**place))
        if encoder:
            write_video(folder / paths["video_path"].format(**place), pictures[rows], encoder)
        episodes.append({"episode_index": number, "length": len(table[rows]), "grade": number})
    tasks = [{"task_index": number, "task": task} for number, task in enumerate(TASKS)]
    for name, rows in {"episodes": episodes, "tasks": tasks}.items():
        (folder / f"meta/{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return paths


def _write_version_3(folder, table, starts, pictures, encoder):
    file = "chunk-000/file-000"
    _write_table(table, folder / f"data/{file}.parquet")
    count = len(starts) - 1
    episodes = {"episode_index": range(count), "grade": range(count), "length": np.diff(starts)}
    episodes |= {f"data/{kind}_index": [0] * count for kind in ("chunk", "file")}
    if encoder:
        write_video(folder / f"videos/{CAMERA}/{file}.mp4", pictures, encoder, keys=starts)
        episodes |= {f"videos/{CAMERA}/{kind}_index": [0] * count for kind in ("chunk", "file")}
        episodes[f"videos/{CAMERA}/from_timestamp"] = np.array(starts[:-1]) / FPS
        episodes[f"videos/{CAMERA}/to_timestamp"] = np.array(starts[1:]) / FPS
    _write_table(pa.table(episodes), folder / f"meta/episodes/{file}.parquet")
    tasks = pa.table({"task_index": [0, 1], "__index_level_0__": TASKS})
    _write_table(tasks, folder / "meta/tasks.parquet")
    template = "chunk-{chunk_index:03d}/file-{file_index:03d}"
    return {
        "data_path": f"data/{template}.parquet",
        "video_path": f"videos/{{video_key}}/{template}.mp4",
    }


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
