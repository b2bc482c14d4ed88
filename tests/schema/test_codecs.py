"""Codecs, against Pillow, against PyAV's own containers, and against damage."""

import io
import os
import pickle
import signal
import struct
import sys
import threading
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest
from PIL import Image

from expstore.errors import ArgumentError, MissingExtraError, SchemaError
from expstore.schema.codecs.codec import SETTINGS, Codec, named_codecs
from expstore.schema.codecs.coder import BadPacketError
from expstore.schema.codecs.table import CODERS, coder_for
from tests.support.batches import run_python
from tests.support.lerobot import write_video
from tests.support.processes import checking_process

UINT8 = np.dtype("uint8")
UINT16 = np.dtype("uint16")
VIDEO = ["h264", "av1"]
COLOUR = (48, 64, 3)


def footage(count, shape=COLOUR, seed=0):
    """Waves that drift. Each channel and each frame is unlike the others, and so is a transpose."""
    is_channels_first = len(shape) == 3 and shape[2] not in (1, 3, 4)
    last = (*shape[1:], shape[0]) if is_channels_first else (*shape, 1)[:3]
    t, y, x, channel = np.indices((count, *last))
    waves = np.sin(y / 9 + t / 2 + seed) + np.sin(x / 17 + 2 * channel + t / 3)
    frames = (128 + 50 * waves).astype(np.uint8)
    if is_channels_first:
        frames = frames.transpose(0, 3, 1, 2)
    return frames.reshape(count, *shape)


def new_coder(name, shape=COLOUR, dtype=UINT8, **settings):
    """A coder that has no decoder left over from another test."""
    return CODERS[name](Codec(name, **settings), dtype, shape)


def pixels(coder, packets):
    rows = np.full((len(packets), *coder.shape), 7, coder.dtype)
    for frame, row in zip(coder.decode(packets), rows, strict=True):
        coder.paint(frame, row)
    return rows


def error_of(decoded, original):
    return np.abs(decoded.astype(int) - original).mean()


def saved(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def png_chunk(name, body):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


def png_file(height, width, depth, colour_type, lines, *, interlaced=False):
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, interlaced)
    body = zlib.compress(b"".join(b"\0" + line.tobytes() for line in lines))
    chunks = [png_chunk(b"IHDR", header), png_chunk(b"IDAT", body), png_chunk(b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


def test_a_codec_is_a_value():
    codec = Codec("h264", gop=np.int64(8))
    assert str(codec) == "h264(gop=8)"
    assert type(codec.gop) is int
    assert str(codec.with_defaults()) == "h264(crf=24, gop=8)"
    assert Codec("av1").with_defaults().settings == {"crf": 30, "gop": 2}
    assert Codec("jpeg").with_defaults().gop is None
    assert str(Codec("png").with_defaults()) == "png"
    assert {pickle.loads(pickle.dumps(codec))} == {Codec("h264", gop=8)}
    assert list(SETTINGS) == list(CODERS)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("H264", {}, "did you mean 'h264'"),
        ("jpg", {}, "did you mean 'jpeg'"),
        (["png"], {}, "unknown codec"),
        ("png", {"quality": 9}, "has no quality; it takes no settings"),
        ("jpeg", {"gop": 2}, "has no gop; it takes quality"),
        ("jpeg", {"quality": 101}, "from 1 to 100, got 101"),
        ("h264", {"crf": 52}, "from 1 to 51"),
        ("h264", {"crf": 23.5}, "must be an integer"),
        ("av1", {"gop": 0}, "from 1 to 1000"),
        ("av1", {"gop": True}, "got True"),
    ],
)
def test_a_bad_codec_is_refused(name, settings, message):
    with pytest.raises(ArgumentError, match=message):
        Codec(name, **settings)


def test_codecs_are_named_by_column():
    jpeg = Codec("jpeg", quality=90)
    assert named_codecs(None) == {}
    assert named_codecs({"a": "png", "b": jpeg}) == {"a": Codec("png"), "b": jpeg}
    for given in ("h264", {0: "png"}, {"obs": {"wrist": "h264"}}, {"obs": "h265"}):
        with pytest.raises(ArgumentError):
            named_codecs(given)


@pytest.mark.parametrize("name", CODERS)
def test_rows_that_are_no_pictures_do_not_fit(name):
    for shape in [(), (9,), (8, 8, 2), (2, 8, 8, 3), (0, 8, 3), (8, 70_000, 3)]:
        assert "pictures" in CODERS[name].misfit(UINT8, shape)
    assert "uint8" in CODERS[name].misfit(np.dtype("float32"), COLOUR)
    for dtype, shape in [(UINT16, COLOUR), (UINT8, (8, 8, 4)), (UINT8, (4, 8, 8))]:
        assert (CODERS[name].misfit(dtype, shape) is None) == (name == "png")
    with pytest.raises(SchemaError, match=f"{name} takes uint8"):
        coder_for(Codec(name), UINT8, (9,))


@pytest.mark.parametrize("name", CODERS)
def test_a_missing_library_names_the_extra(name, monkeypatch):
    monkeypatch.setitem(sys.modules, CODERS[name].library, None)
    with pytest.raises(MissingExtraError, match=r"\[video\]"):
        CODERS[name].require()


@pytest.mark.parametrize("name", CODERS)
@pytest.mark.parametrize(
    "shape",
    [COLOUR, (3, 33, 47), (67, 131, 3), (33, 47), (33, 47, 1), (1, 33, 47), (1, 1), (1, 1, 3)],
)
def test_pictures_come_back_in_their_layout(name, shape):
    coder = new_coder(name, shape)
    frames = footage(6, shape)[::-1]
    clips = np.split(frames, 3 if coder.is_video else 6)
    decoded = np.concatenate([pixels(coder, packets) for packets in coder.encode(clips)])
    if name == "png":
        np.testing.assert_array_equal(decoded, frames)
    assert error_of(decoded, frames) < 5


@pytest.mark.parametrize("name", VIDEO)
def test_every_width_is_painted_to_its_edge(name):
    for width in range(58, 76):
        frame = np.full((5, width, 3), (200, 60, 120), np.uint8)
        coder = new_coder(name, frame.shape)
        (packets,) = coder.encode([[frame]])
        assert np.abs(pixels(coder, packets).astype(int) - frame).max() < 8


@pytest.mark.slow
@pytest.mark.parametrize("name", CODERS)
def test_the_longest_side_that_fits_is_encoded(name):
    side = CODERS[name].longest_side
    for shape in [(side, 5, 3), (5, side, 3)]:
        coder = new_coder(name, shape)
        frames = footage(1, shape)
        assert error_of(pixels(coder, *coder.encode([frames])), frames) < 6


@pytest.mark.parametrize("name", VIDEO)
def test_grey_video_keeps_every_level(name):
    levels = np.arange(256, dtype=np.uint8).repeat(16) * np.ones((16, 1), np.uint8)
    coder = new_coder(name, levels.shape, crf=1)
    decoded = pixels(coder, *coder.encode([[levels]]))
    assert len(np.unique(decoded)) > 250
    assert error_of(decoded, levels) < 0.2


@pytest.mark.parametrize(
    ("name", "better", "worse"),
    [
        ("jpeg", {"quality": 95}, {"quality": 20}),
        ("h264", {"crf": 10}, {"crf": 45}),
        ("av1", {"crf": 10}, {"crf": 60}),
    ],
)
def test_settings_trade_bytes_for_error(name, better, worse):
    frames = footage(1)
    sizes = []
    errors = []
    for settings in (better, worse):
        coder = new_coder(name, **settings)
        (packets,) = coder.encode([frames])
        sizes.append(len(packets[0]))
        errors.append(error_of(pixels(coder, packets), frames))
    assert sizes[0] > sizes[1]
    assert errors[0] < errors[1]


@pytest.mark.parametrize("name", VIDEO)
@pytest.mark.parametrize("gop", [1, 2, 3, 8, 37])
def test_clips_of_any_length_decode_alone_and_in_part(name, gop):
    random = np.random.default_rng(gop)
    lengths = [gop, 1, 1, gop, gop, *random.integers(1, gop + 1, 6)]
    clips = [footage(length, seed=seed) for seed, length in enumerate(lengths)]
    coder = new_coder(name, gop=gop, crf=15)
    encoded = coder.encode(clips)
    for position in random.permutation(len(clips)):
        clip = clips[position]
        packets = encoded[position]
        assert list(map(coder.is_key, packets)) == [True] + [False] * (len(clip) - 1)
        whole = pixels(new_coder(name), packets)
        assert max(map(error_of, whole, clip)) < 5
        count = random.integers(1, len(clip) + 1)
        np.testing.assert_array_equal(pixels(coder, packets[:count]), whole[:count])


@pytest.mark.slow
@pytest.mark.parametrize("name", VIDEO)
def test_the_longest_clip_has_one_key_frame_though_its_scene_changes(name):
    coder = new_coder(name, gop=1000)
    clip = footage(1000)
    clip[400:700] = np.random.default_rng(0).integers(256, size=COLOUR)
    (packets,) = coder.encode([clip])
    assert sum(map(coder.is_key, packets)) == 1
    assert error_of(pixels(coder, packets)[-1], clip[-1]) < 10


def test_x264_leaves_no_remark():
    ((packet,),) = new_coder("h264").encode([footage(1)])
    assert b"x264" not in packet


@pytest.mark.parametrize(("name", "container"), [("h264", "h264"), ("av1", "obu")])
@pytest.mark.parametrize("shape", [(64, 96, 3), (64, 96)])
def test_a_player_shows_joined_clips_as_they_are_painted(name, container, shape):
    coder = new_coder(name, shape)
    clips = [coder.encode([footage(length, shape, length)])[0] for length in (2, 1, 1, 2)]
    stream = b"".join(packet for clip in clips for packet in clip)
    with av.open(io.BytesIO(stream), format=container) as file:
        format = "rgb24" if len(shape) == 3 else "gray"
        played = [frame.to_ndarray(format=format) for frame in file.decode(video=0)]
    np.testing.assert_array_equal(played, np.concatenate([pixels(coder, clip) for clip in clips]))


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid(), reason="it takes root's rights")
def test_av1_leaves_its_thread_no_real_time_priority():
    def policy_after_encoding():
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
        new_coder("av1").encode([footage(1)])
        return os.sched_getscheduler(0)

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(policy_after_encoding).result() == os.SCHED_OTHER


def test_packets_of_a_lerobot_video_decode_as_its_file_does(tmp_path):
    path = tmp_path / "episode.mp4"
    write_video(path, footage(7), ("libsvtav1", {"g": "2", "crf": "30"}), fps=30)
    with av.open(path) as container:
        demuxed = list(container.demux())
        played = [frame for packet in demuxed for frame in packet.decode()]
    coder = new_coder("av1")
    packets = [bytes(packet) for packet in demuxed if packet.size]
    assert list(map(coder.is_key, packets)) == [packet.is_keyframe for packet in demuxed[:7]]
    decoded = np.concatenate([pixels(coder, packets[n : n + 2]) for n in range(0, 7, 2)])
    np.testing.assert_array_equal(decoded, [frame.to_ndarray(format="rgb24") for frame in played])


@pytest.mark.parametrize("dtype", [UINT8, UINT16])
@pytest.mark.parametrize("shape", [(9, 11), (9, 11, 3), (9, 11, 4), (4, 9, 11)])
def test_png_keeps_every_bit(dtype, shape):
    frames = np.random.default_rng(0).integers(256**dtype.itemsize, size=(3, *shape), dtype=dtype)
    coder = new_coder("png", shape, dtype)
    packets = [packet for (packet,) in coder.encode(frames[:, None])]
    np.testing.assert_array_equal(pixels(coder, packets), frames)


def test_png_has_the_byte_order_of_other_programs():
    depth = np.random.default_rng(0).integers(2**16, size=(9, 11, 3), dtype=np.uint16)
    theirs = png_file(9, 11, 16, 2, depth.astype(">u2"))
    assert CODERS["png"].declared_by(theirs) == (UINT16, (9, 11, 3))
    np.testing.assert_array_equal(pixels(new_coder("png", depth.shape, UINT16), [theirs]), [depth])
    ((ours,),) = new_coder("png", (9, 11), UINT16).encode([[depth[..., 0]]])
    np.testing.assert_array_equal(Image.open(io.BytesIO(ours)), depth[..., 0])


@pytest.mark.parametrize(
    ("name", "mode", "options", "decoded_mode"),
    [
        ("png", "1", {}, "L"),
        ("png", "L", {"transparency": 128}, "L"),
        ("png", "P", {}, "RGB"),
        ("png", "P", {"bits": 2}, "RGB"),
        ("png", "P", {"transparency": bytes(range(200))}, "RGBA"),
        ("png", "RGB", {"transparency": (1, 2, 3), "icc_profile": b"profile"}, "RGB"),
        ("png", "RGBA", {}, "RGBA"),
        ("jpeg", "L", {}, "L"),
        ("jpeg", "RGB", {"progressive": True}, "RGB"),
        ("jpeg", "RGB", {"subsampling": "4:4:4"}, "RGB"),
        ("jpeg", "RGB", {"subsampling": "4:2:2", "comment": "wrist"}, "RGB"),
    ],
)
def test_files_of_other_programs_decode_as_in_pillow(name, mode, options, decoded_mode):
    image = Image.fromarray(footage(1, (33, 47, 3))[0])
    image = image.quantize(2 ** options.get("bits", 8)) if mode == "P" else image.convert(mode)
    file = saved(image, name, **options)
    expected = np.asarray(Image.open(io.BytesIO(file)).convert(decoded_mode))
    assert CODERS[name].declared_by(file) == (UINT8, expected.shape)
    channels_last = np.atleast_3d(expected)
    for row in (expected, channels_last, channels_last.transpose(2, 0, 1)):
        decoded = pixels(new_coder(name, row.shape), [file])
        assert error_of(decoded, row) <= (0 if name == "png" else 0.5)


def test_interlaced_and_four_bit_pngs_decode():
    grey = np.random.default_rng(0).integers(256, size=(16, 16), dtype=np.uint8)
    passes = [(0, 8, 0, 8), (0, 8, 4, 8), (4, 8, 0, 4), (0, 4, 2, 4), (2, 4, 0, 2), (0, 2, 1, 2)]
    passes.append((1, 2, 0, 1))
    lines = [line for top, down, left, right in passes for line in grey[top::down, left::right]]
    coder = new_coder("png", grey.shape)
    interlaced = png_file(16, 16, 8, 0, lines, interlaced=True)
    np.testing.assert_array_equal(pixels(coder, [interlaced]), [grey])
    levels = grey >> 4
    four_bits = png_file(16, 16, 4, 0, levels[:, ::2] << 4 | levels[:, 1::2])
    np.testing.assert_array_equal(pixels(coder, [four_bits]), [levels * 17])


@pytest.mark.parametrize(
    ("name", "mode", "format", "message"),
    [
        ("png", "LA", "png", "grey with alpha"),
        ("jpeg", "CMYK", "jpeg", "CMYK"),
        ("png", "RGB", "jpeg", "not a PNG file"),
        ("jpeg", "RGB", "png", "not a JPEG file"),
        ("h264", "RGB", "png", "arrays"),
    ],
)
def test_other_files_are_refused_by_name(name, mode, format, message):
    with pytest.raises(BadPacketError, match=message):
        CODERS[name].declared_by(saved(Image.new(mode, (8, 8)), format))


def test_a_png_that_lacks_lines_is_refused():
    grey = footage(1, (100, 8))[0]
    with pytest.raises(BadPacketError):
        pixels(new_coder("png", grey.shape), [png_file(100, 8, 8, 0, grey[:-1])])


@pytest.mark.parametrize("name", CODERS)
def test_a_packet_that_is_cut_short_raises_and_spoils_nothing(name):
    coder = new_coder(name)
    noise = np.random.default_rng(0).integers(256, size=(2, *COLOUR), dtype=np.uint8)
    (packets,) = coder.encode([noise if coder.is_video else noise[:1]])
    expected = pixels(coder, packets)
    for position, packet in enumerate(packets):
        for length in [*range(50), *range(50, len(packet) - 4, 97)]:
            with pytest.raises(BadPacketError):
                pixels(coder, [*packets[:position], packet[:length]])
            np.testing.assert_array_equal(pixels(coder, packets), expected)


@pytest.mark.parametrize("name", CODERS)
def test_changed_bytes_raise_no_other_error_and_spoil_nothing(name):
    """Only PNG has checksums, so the others may decode to some picture. Shards have their own."""
    random = np.random.default_rng(0)
    coder = new_coder(name)
    (packets,) = coder.encode([footage(2 if coder.is_video else 1)])
    expected = pixels(coder, packets)
    refusals = 0
    for _ in range(300):
        damaged = list(map(bytearray, packets))
        packet = damaged[random.integers(len(damaged))]
        packet[random.integers(len(packet))] ^= random.integers(1, 256)
        try:
            decoded = pixels(coder, list(map(bytes, damaged)))
        except BadPacketError:
            refusals += 1
        else:
            assert name != "png" or np.array_equal(decoded, expected)
        np.testing.assert_array_equal(pixels(coder, packets), expected)
    assert refusals > 50


@pytest.mark.parametrize("name", VIDEO)
def test_a_clip_must_be_whole_packets_from_its_key_frame_on(name):
    coder = new_coder(name, gop=3)
    (packets,) = coder.encode([footage(3)])
    expected = pixels(coder, packets)
    with pytest.raises(BadPacketError, match="key frame"):
        coder.decode(packets[1:])
    for surplus in (packets[0], packets[1], packets[1][:-3]):
        with pytest.raises(BadPacketError):
            coder.decode([packets[0] + surplus])
        np.testing.assert_array_equal(pixels(coder, packets), expected)


@pytest.mark.parametrize("name", VIDEO)
def test_any_bytes_can_be_asked_for_a_key_frame(name):
    random = np.random.default_rng(0)
    coder = new_coder(name)
    for packet in [b"", b"\0\0\1", b"\x0a" + b"\xff" * 20, *map(random.bytes, range(200))]:
        assert coder.is_key(packet) is False


@pytest.mark.parametrize("name", CODERS)
@pytest.mark.parametrize("other", [(80, 64, 3), (48, 62, 3), (600, 800, 3)])
def test_a_picture_of_another_size_is_refused(name, other):
    (packets,) = new_coder(name, other).encode([np.zeros((1, *other), np.uint8)])
    with pytest.raises(BadPacketError, match="picture"):
        new_coder(name, (48, 66, 3)).decode(packets)


def test_video_of_another_format_is_refused():
    encoder = av.CodecContext.create("libx264", "w")
    encoder.height, encoder.width, _ = COLOUR
    encoder.pix_fmt = "yuv444p"
    encoder.max_b_frames = 0
    (packet,) = encoder.encode(av.VideoFrame.from_ndarray(footage(1)[0])) + encoder.encode()
    with pytest.raises(BadPacketError, match="yuv444p"):
        new_coder("h264").decode([bytes(packet)])


def test_a_file_that_declares_a_huge_size_is_refused_by_its_header():
    jpeg = bytearray(saved(Image.new("RGB", (64, 48)), "jpeg"))
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, 60_000, 60_000)
    for name, file in [("jpeg", bytes(jpeg)), ("png", png_file(60_000, 60_000, 8, 2, []))]:
        assert CODERS[name].declared_by(file) == (UINT8, (60_000, 60_000, 3))
        with pytest.raises(BadPacketError, match=r"\(60000, 60000, 3\)"):
            new_coder(name).decode([file])


@pytest.mark.slow
@pytest.mark.parametrize("name", VIDEO)
def test_a_huge_video_frame_is_refused_before_it_is_allocated(name):
    shape = (4096, 8192)
    (packets,) = new_coder(name, shape).encode([np.zeros((1, *shape), np.uint8)])
    with pytest.raises(BadPacketError, match="too large"):
        new_coder(name).decode(packets)


@pytest.mark.parametrize("name", CODERS)
def test_threads_share_a_coder(name):
    coder = new_coder(name)
    clips = [footage(2 if coder.is_video else 1, seed=seed) for seed in range(6)]
    encoded = [coder.encode([clip])[0] for clip in clips]
    expected = [pixels(coder, packets) for packets in encoded]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda clip: coder.encode([clip])[0], clips)) == encoded
        decoded = list(threads.map(lambda packets: pixels(coder, packets), encoded * 50))
    np.testing.assert_array_equal(decoded, expected * 50)
    unpickled = pickle.loads(pickle.dumps(coder))
    np.testing.assert_array_equal(pixels(unpickled, encoded[0]), expected[0])


@pytest.mark.slow
def test_a_child_that_is_forked_during_the_work_can_do_the_same():
    # A new process is far quicker to fork than this one, which holds every test's libraries.
    with checking_process("tests.schema") as check:
        for name in CODERS:
            check("test_codecs:fork_during_the_work", name)


def fork_during_the_work(name):
    coder = new_coder(name)
    clips = [footage(1)]
    encoded = coder.encode(clips)
    expected = pixels(coder, *encoded)
    is_done = threading.Event()

    def works():
        return coder.encode(clips) == encoded and np.array_equal(pixels(coder, *encoded), expected)

    def keep_working():
        while not is_done.is_set():
            works()

    thread = threading.Thread(target=keep_working)
    thread.start()
    try:
        for _ in range(30):
            # Python warns of a fork beside threads, which is what this tests.
            with warnings.catch_warnings(action="ignore"):
                child = os.fork()
            if child == 0:
                try:
                    signal.signal(signal.SIGALRM, signal.SIG_DFL)
                    signal.alarm(20)
                    os._exit(0 if works() else 1)
                finally:
                    os._exit(2)
            assert os.waitpid(child, 0)[1] == 0, name
    finally:
        is_done.set()
        thread.join()


@pytest.mark.slow
def test_libraries_load_on_first_use_and_print_nothing():
    script = """
import os, sys
import numpy as np
from expstore.schema.codecs.table import CODERS, Codec, coder_for

os.environ.pop("SVT_LOG", None)
coders = [coder_for(Codec(name), np.dtype("uint8"), (48, 64, 3)) for name in CODERS]
for coder in coders:
    coder.is_key(b"")
assert not {"av", "simplejpeg", "pyarrow", "numba"} & set(sys.modules)
for coder in coders:
    row = np.zeros(coder.shape, coder.dtype)
    coder.paint(*coder.decode(*coder.encode([[row]])), row)
"""
    finished = run_python(script)
    assert finished.stdout + finished.stderr == ""
