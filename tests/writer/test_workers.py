"""Rows that a multiprocessing worker has buffered are stored when its parent terminates it."""

import signal

import pytest

import expstore
from tests.support.batches import assert_holds, run_python, steps

pytestmark = pytest.mark.slow

# Each case is a worker with a store of its own. They share a parent, which saves its imports.
CASES = """
import ctypes, multiprocessing, os, signal, sys, time
import expstore.store
from tests.support.batches import steps

def write(name):
    writer = expstore.open(f"{sys.argv[1]}/{name}", "a").writer()
    writer.write(steps(7))
    return writer

def idle(name, ready):
    write(name)
    ready.set()
    time.sleep(600)

def busy(name, ready):
    write(name)
    ready.set()
    while True:
        pass

def deadlock(libc, ready):
    mutex = ctypes.create_string_buffer(128)
    libc.pthread_mutex_init(mutex, None)
    libc.pthread_mutex_lock(mutex)
    ready.set()
    libc.pthread_mutex_lock(mutex)

def stuck_in_native_code(name, ready):
    write(name)
    deadlock(ctypes.CDLL(None), ready)

def closed_and_stuck_with_the_gil(name, ready):
    write(name).close()
    deadlock(ctypes.PyDLL(None), ready)

def own_handler_before(name, ready):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(5))
    idle(name, ready)

def own_handler_after(name, ready):
    writer = write(name)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(5))
    writer.close()
    ready.set()
    time.sleep(600)

def terminates_its_own_child(name, ready):
    write(name)
    if not (child := os.fork()):
        time.sleep(600)
    os.kill(child, signal.SIGTERM)
    assert os.waitpid(child, 0)[1] == signal.SIGTERM
    time.sleep(0.2)
    ready.set()
    time.sleep(600)

write("imports").close()
context = multiprocessing.get_context("fork")
for name in sys.argv[2:]:
    ready = context.Event()
    worker = context.Process(target=globals()[name], args=(name, ready))
    worker.start()
    assert ready.wait(30), name
    time.sleep(0.05)
    worker.terminate()
    worker.join(30)
    print(worker.exitcode)
    worker.kill()
"""
EXIT_CODES = {
    "idle": -signal.SIGTERM,
    "busy": -signal.SIGTERM,
    "stuck_in_native_code": -signal.SIGTERM,
    "closed_and_stuck_with_the_gil": -signal.SIGTERM,
    "own_handler_before": 5,
    "own_handler_after": 5,
    "terminates_its_own_child": -signal.SIGTERM,
}


def test_a_terminated_worker_stores_its_rows_and_ends_as_it_would_have(tmp_path):
    result = run_python(CASES, tmp_path, *EXIT_CODES)
    assert dict(zip(EXIT_CODES, result.stdout.split(), strict=True)) == {
        name: str(int(code)) for name, code in EXIT_CODES.items()
    }
    for name in EXIT_CODES:
        assert_holds(expstore.open(tmp_path / name).read(), steps(7))


@pytest.mark.usefixtures("usual_exit")
def test_vector_envs_and_a_pool_that_are_never_closed_lose_nothing(tmp_path):
    code = """
        import functools, multiprocessing, sys, gymnasium as gym, expstore
        from stable_baselines3.common.vec_env import SubprocVecEnv
        from expstore.run import publisher
        from tests.support.envs import Counting

        def make(path):
            return expstore.record(Counting(lengths=(1000,)), path)
        def makers(name):
            return [functools.partial(make, f"{sys.argv[1]}/{name}")] * 2
        envs = [
            SubprocVecEnv(makers("sb3"), start_method="fork"),
            gym.vector.AsyncVectorEnv(makers("fork"), context="fork"),
            gym.vector.AsyncVectorEnv(makers("forkserver")[:1], context="forkserver"),
        ]
        for env in envs:
            env.reset()
            for _ in range(100):
                env.step([0] * env.num_envs)

        publisher._PAUSE = 3600
        run = expstore.open(f"{sys.argv[1]}/pool", "a").run("r")
        def work(_):
            run.increment("n")
        pool = multiprocessing.get_context("fork").Pool(2)
        pool.map(work, range(10))
    """
    run_python(code, tmp_path)
    stored = {name: len(expstore.open(tmp_path / name)) for name in ("sb3", "fork", "forkserver")}
    assert stored == {"sb3": 200, "fork": 200, "forkserver": 100}
    with expstore.open(tmp_path / "pool").run("r") as run:
        assert run.counter("n") == 10
