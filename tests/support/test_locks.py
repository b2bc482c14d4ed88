from tests.support.batches import run_python


def test_an_interrupt_never_leaves_the_lock_held():
    code = """
        import signal
        from expstore.support.locks import reentrant_lock

        def interrupt_often(lock):
            for _ in range(300):
                try:
                    signal.setitimer(signal.ITIMER_REAL, 1e-4)
                    while True:
                        with lock:
                            pass
                except KeyboardInterrupt:
                    pass

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        lock = reentrant_lock()
        interrupt_often(lock)
        print(lock._is_owned())
        with lock:
            interrupt_often(lock)
            print(lock._is_owned())
        print(lock._is_owned())
    """
    assert run_python(code).stdout.split() == ["False", "True", "False"]
