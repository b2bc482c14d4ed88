import signal

import pytest

from expstore.support.interrupts import uninterrupted


@pytest.fixture(autouse=True)
def pythons_own_ctrl_c():
    """Libraries that earlier tests used may have installed a handler of their own."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture
def terminations():
    """Each SIGTERM that reached the program's own handler."""
    seen = []
    previous = signal.signal(signal.SIGTERM, lambda number, _: seen.append(number))
    yield seen
    signal.signal(signal.SIGTERM, previous)


def test_ctrl_c_waits_for_the_end_of_an_uninterrupted_block():
    reached = []

    def work():
        with uninterrupted():
            signal.raise_signal(signal.SIGINT)
            reached.append("end")

    with pytest.raises(KeyboardInterrupt):
        work()
    assert reached == ["end"]


def test_a_handler_that_raises_does_not_drop_the_signals_after_it(terminations):
    def work():
        with uninterrupted():
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(KeyboardInterrupt):
        work()
    assert terminations == [signal.SIGTERM]


def test_ctrl_c_while_handlers_are_put_back_leaves_none_muted(terminations, monkeypatch):
    install = signal.signal

    def install_and_interrupt(number, handler):
        previous = install(number, handler)
        if handler is signal.default_int_handler:
            signal.raise_signal(signal.SIGINT)
        return previous

    monkeypatch.setattr(signal, "signal", install_and_interrupt)
    with pytest.raises(KeyboardInterrupt), uninterrupted():
        signal.raise_signal(signal.SIGTERM)
    signal.raise_signal(signal.SIGTERM)
    assert terminations == [signal.SIGTERM] * 2


def test_ctrl_c_just_before_its_handler_is_put_back_leaves_the_programs_handlers(
    terminations, monkeypatch
):
    before = [signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)]
    install = signal.signal
    presses = [signal.SIGINT]

    def interrupt_and_install(number, handler):
        if handler is signal.default_int_handler and presses:
            signal.raise_signal(presses.pop())
        return install(number, handler)

    monkeypatch.setattr(signal, "signal", interrupt_and_install)
    with pytest.raises(KeyboardInterrupt), uninterrupted():
        pass
    assert [signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)] == before
