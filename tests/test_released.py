"""Ring files, pickles and `batches` states that release 0.1.0 made still open whole.

If one of these fails, mend the code and not the frozen files. The pickles that need PyTorch are
tested with the adapters.
"""

import importlib
import pickle
import pkgutil

import pytest

import expstore
from expstore.convert.committing import Imported
from expstore.former_names import PRESENT_NAMES
from expstore.replay.persistence import contents
from tests.support import released
from tests.support.batches import run_python
from tests.support.released import RELEASE, answers
from tests.support.tiers import slow

# Today's readers may say what they leave out, where that release was silent.
pytestmark = pytest.mark.filterwarnings("ignore::expstore.ExpstoreWarning")


def pickles_in(*groups):
    return [name for name in answers("pickles") if name.partition("/")[0] in groups]


@pytest.fixture
def frozen_store(tmp_path):
    return expstore.open(released.copy_store(RELEASE, tmp_path), version="pickled")


@pytest.mark.parametrize("name", [name for name in answers("rings") if name != "dataset"])
def test_a_stand_alone_rings_file_opens_whole(tmp_path, name):
    expected = answers("rings")[name]
    path = released.copy_ring_file(RELEASE, name, tmp_path)
    ring = expstore.RingBuffer(expected["capacity"], path=path)
    assert released.describe(ring, tmp_path) == expected


def test_a_datasets_ring_file_is_mapped_and_not_decoded_again(frozen_store, tmp_path):
    path = released.copy_ring_file(RELEASE, "dataset", tmp_path)
    frozen_bytes = path.read_bytes()
    decoded = []
    ring = frozen_store.ring(30, path=path, fill={"late": -1}, progress=decoded.append)
    assert not decoded
    assert released.describe(ring, tmp_path) == answers("rings")["dataset"]
    assert path.read_bytes() == frozen_bytes


@pytest.mark.parametrize("name", pickles_in("local", "other"))
def test_a_pickle_opens_whole(tmp_path, name):
    released.copy_store(RELEASE, tmp_path)
    released.assert_pickle_is_whole(name, {released.FOLDER: str(tmp_path)}, tmp_path)


def test_a_pickle_of_an_imports_result_opens_whole():
    by_the_release = (
        b"\x80\x04\x95\x97\x00\x00\x00\x00\x00\x00\x00\x8c\x1aexpstore.convert.importing\x94"
        b"\x8c\x08Imported\x94\x93\x94)\x81\x94}\x94(\x8c\x07formats\x94]\x94\x8c\x05table\x94a"
        b"\x8c\x05steps\x94K\x02\x8c\x08episodes\x94K\x01\x8c\x05evals\x94K\x00\x8c\x07metrics\x94"
        b"K\x00\x8c\x07skipped\x94K\x00\x8c\x05notes\x94]\x94\x8c\x07version\x94K\x02ub."
    )
    assert pickle.loads(by_the_release) == Imported(["table"], 2, 1, 0, 0, 0, [], 2)


@pytest.mark.parametrize("name", pickles_in("memory"))
def test_a_pickle_of_a_store_in_memory_opens_whole(memory_place, tmp_path, name):
    released.upload_store(RELEASE, memory_place.fs, "/frozen")
    released.assert_pickle_is_whole(name, {}, tmp_path)


@pytest.mark.parametrize("name", pickles_in("s3"))
def test_a_pickle_of_a_store_on_s3_opens_whole(s3, s3_place, tmp_path, name):
    root = s3_place.uri.removeprefix("s3://")
    released.upload_store(RELEASE, s3_place.fs, root)
    places = {released.BUCKET: root, released.ENDPOINT: s3.endpoint}
    released.assert_pickle_is_whole(name, places, tmp_path)


@pytest.mark.parametrize(("former", "present"), PRESENT_NAMES.items())
def test_a_former_name_gives_the_module_itself(former, present):
    assert importlib.import_module(former) is importlib.import_module(present)
    assert importlib.import_module(present).__spec__.name == present


def test_threads_may_import_a_former_name_at_once():
    code = """
        import importlib, threading, time, expstore
        from concurrent.futures import ThreadPoolExecutor

        is_loading = threading.Event()
        import_module = importlib.import_module

        def import_slowly(name):
            is_loading.set()
            time.sleep(0.2)
            return import_module(name)

        def use():
            from expstore.strict_json import to_json
            return to_json([1])

        importlib.import_module = import_slowly
        with ThreadPoolExecutor() as pool:
            first = pool.submit(use)
            is_loading.wait()
            print(use(), first.result())
    """
    assert run_python(code).stdout == "[1] [1]\n"


def test_every_name_in_the_pickles_can_be_imported():
    for name in (RELEASE / "pickled-names.txt").read_text().split():
        # The adapters' own tests load the pickles that name them.
        if not name.startswith("expstore.adapters."):
            assert callable(pkgutil.resolve_name(name)), name


@pytest.mark.parametrize(
    "name", ["one rank", *slow(*sorted(released.BATCHES.keys() - {"one rank"}))]
)
def test_a_state_resumes_with_exactly_the_rows_that_remained(frozen_store, name):
    for frozen in answers("batches")[name]:
        batches = released.make_batches(frozen_store, name)
        batches.load_state_dict(frozen["state"])
        assert released.rewards_in(batches) == list(map(int, frozen["remaining"].split()))


def test_a_ring_from_a_later_layout_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(contents, "LAYOUT_VERSION", contents.LAYOUT_VERSION + 1)
        data = pickle.dumps(expstore.RingBuffer(3))
    with pytest.raises(NotImplementedError, match=r"newer expstore.*upgrade"):
        pickle.loads(data)
