"""`isolated` keeps a child that succeeds, and replaces one that ends."""

import os
import signal

import pytest

import rocke
from rocke.plugin import isolated


def in_child(expression):
    return isolated(eval, f"str({expression}).encode()").decode()


def child_id():
    return int(in_child("__import__('os').getpid()"))


def test_one_child_serves_many_calls_with_the_callers_present_environment(monkeypatch):
    first = child_id()
    monkeypatch.setenv("ROCKE_TEST_WORD", "later")
    assert in_child("print('noise') or __import__('os').environ['ROCKE_TEST_WORD']") == "later"
    assert child_id() == first != os.getpid()


def test_a_child_that_ends_gives_its_own_last_words_and_is_replaced():
    in_child("__import__('os').write(2, b'of an earlier call\\n')")
    with pytest.raises(rocke.CompileError, match="^fatal$"):
        in_child("(os := __import__('os')).write(2, b'fatal') and os.abort()")
    os.kill(idle := child_id(), signal.SIGKILL)
    os.waitid(os.P_PID, idle, os.WEXITED | os.WNOWAIT)
    assert child_id() != idle


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_starts_a_child_of_its_own():
    ours = child_id()
    if not (fork := os.fork()):
        try:
            os._exit(child_id() == ours)
        finally:
            os._exit(2)
    assert os.waitpid(fork, 0)[1] == 0
    assert child_id() == ours
