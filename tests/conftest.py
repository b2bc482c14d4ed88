import gc
import os
import signal
import uuid

# Before any client is imported: without these, S3 clients ask a cloud metadata address.
for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
    del os.environ[name]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="ambient-key",
    AWS_SECRET_ACCESS_KEY="ambient-secret",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    NO_PROXY="127.0.0.1,localhost",
)

# The tests keep every core busy, and the idle threads of these libraries spin as they wait.
os.environ.update(OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")

# tools/test sets these variables so that pytest's own processes keep the memory that they free.
KEEPING_MEMORY = [
    "MALLOC_MMAP_THRESHOLD_",
    "MALLOC_TOP_PAD_",
    "MALLOC_TRIM_THRESHOLD_",
    "MIMALLOC_PURGE_DELAY",
]

# xdist's workers are among the processes that this speeds up.
STARTUP = os.path.join(os.path.dirname(__file__), "support", "startup")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [STARTUP, os.environ.get("PYTHONPATH")]))

# A shell that runs us in the background has us ignore Ctrl-C, which some tests wait for.
signal.signal(signal.SIGINT, signal.default_int_handler)

import pytest  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

from tests.support.places import Place  # noqa: E402

pytest_plugins = [
    "tests.support.cells",
    "tests.support.clouds",
    "tests.support.first_release",
    "tests.support.hangs",
    "tests.support.packages",
    "tests.support.row_groups",
    "tests.support.tiers",
]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_finish(session):
    # Libraries and tests stay to the end, so no search for garbage need look at them again.
    gc.freeze()
    # Hypothesis warns if the garbage collector finds nothing that refers to its random generator,
    # and the collector does not look among frozen objects.
    false_alarm = "ignore:It looks like `register_random` was passed an object"
    session.config.addinivalue_line("filterwarnings", false_alarm)
    # This process lasts longer than those that sitecustomize.py chose its threshold for.
    gc.set_threshold(100_000)
    # Tests measure the memory of the processes that they start, so those give back what they free.
    for name in KEEPING_MEMORY:
        os.environ.pop(name, None)


@pytest.fixture
def usual_exit(monkeypatch):
    """The processes that this test starts collect their garbage as they exit, as a user's do."""
    monkeypatch.setenv("TESTS_USUAL_EXIT", "1")


@pytest.fixture(scope="session", autouse=True)
def no_waiting_for_the_disk():
    """Only a power cut would show a difference. Tests of durability watch the calls instead."""
    with pytest.MonkeyPatch.context() as patch:
        # A descriptor that is not open is still an error.
        patch.setattr(os, "fsync", os.fstat)
        yield


@pytest.fixture(scope="session")
def s3_server():
    from tests.support.s3 import S3Server

    server = S3Server()
    yield server
    server.stop()


@pytest.fixture
def s3(s3_server):
    yield s3_server
    s3_server.intercept = None


@pytest.fixture
def s3_place(s3):
    from tests.support.s3 import BUCKET

    return Place(f"s3://{BUCKET}/{uuid.uuid4().hex}/run [1] é", s3.options)


@pytest.fixture
def local_place(tmp_path):
    return Place(str(tmp_path / "run [1] é"))


@pytest.fixture
def memory_place():
    return Place.in_memory()


@pytest.fixture(params=["local", "memory", "s3"])
def place(request):
    """Where a store can be made, on each file system in turn."""
    return request.getfixturevalue(f"{request.param}_place")


@pytest.fixture(params=["parquet", "jsonl"])
def format(request):
    return request.param


@pytest.fixture
def store(local_place):
    return local_place.open("a")
