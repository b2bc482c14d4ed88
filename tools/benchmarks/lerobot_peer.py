"""Episodes as LeRobot stores and reads them by default: AV1 in MP4, through torchcodec.

torchcodec is not in the `bench` extra, since it needs FFmpeg's shared libraries on the system.
Without it, the files' packets go through one reused decoder, which is a little faster.
"""

import importlib.util
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np

GOP = 2
OPTIONS = {"g": str(GOP), "crf": "30", "preset": "12"}
FRAME_RATE = 30


class Torchcodec:
    """Keeps a decoder open for each file, as LeRobot does, but leaves its frames as uint8."""

    name = "LeRobot, by torchcodec"

    def __init__(self, files: Sequence[Path]) -> None:
        from torchcodec.decoders import VideoDecoder

        self._decoders = [VideoDecoder(str(file), seek_mode="approximate") for file in files]

    def read(self, episode: int, steps: range) -> Sequence[np.ndarray]:
        frames = self._decoders[episode].get_frames_at(list(steps)).data
        return frames.numpy().transpose(0, 2, 3, 1)


class ReusedDecoder:
    """Holds the files' packets in memory, so it neither seeks nor demuxes."""

    name = "LeRobot, by one reused decoder"

    def __init__(self, files: Sequence[Path]) -> None:
        self._packets = []
        for file in files:
            with av.open(file) as video:
                self._packets.append([packet for packet in video.demux() if packet.size])
        self._decoder = av.CodecContext.create("libdav1d", "r")
        self._decoder.thread_count = 1
        self._decoder.options = {"max_frame_delay": "1"}
        self._reformatter = av.video.reformatter.VideoReformatter()

    def read(self, episode: int, steps: range) -> Sequence[np.ndarray]:
        packets = self._packets[episode][steps.start - steps.start % GOP : steps.stop]
        frames = [frame for packet in packets for frame in self._decoder.decode(packet)]
        return [
            self._reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray()
            for frame in frames[-len(steps) :]
        ]


Reader = Torchcodec | ReusedDecoder


def written(episodes: Sequence[np.ndarray], folder: Path) -> Reader:
    """Encode each episode as a file in a new folder, and open them."""
    os.environ.setdefault("SVT_LOG", "1")
    folder.mkdir()
    files = [folder / f"{number}.mp4" for number in range(len(episodes))]
    # Under root, SVT-AV1 gives its caller real-time priority, which the timing thread must not get.
    with ThreadPoolExecutor(1) as thread:
        list(thread.map(_encode, episodes, files))
    return Torchcodec(files) if importlib.util.find_spec("torchcodec") else ReusedDecoder(files)


def _encode(frames: np.ndarray, file: Path) -> None:
    with av.open(file, "w") as video:
        stream = video.add_stream("libsvtav1", FRAME_RATE, options=OPTIONS)
        stream.codec_context.pix_fmt = "yuv420p"
        stream.codec_context.height, stream.codec_context.width = frames.shape[1:3]
        for frame in frames:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        video.mux(stream.encode())
