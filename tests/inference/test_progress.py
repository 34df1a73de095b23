import io
import logging
import threading

import pytest
from rich.console import Console

from haltwise.inference import progress
from haltwise.inference.progress import Steps, track

SHOW_CURSOR = "\x1b[?25h"


class Clock:
    now = 0.0

    def items(self, count, seconds):
        for item in range(count):
            self.now += seconds
            yield item


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(progress, "monotonic", lambda: clock.now)
    return clock


@pytest.fixture
def screen(monkeypatch):
    screen = io.StringIO()
    monkeypatch.setattr(progress, "console", Console(file=screen, force_terminal=True, _environ={"TERM": "xterm"}))
    return screen


@pytest.fixture
def notes(monkeypatch, caplog):
    monkeypatch.setattr(progress, "console", Console(force_terminal=False))
    caplog.set_level(logging.INFO, "haltwise")
    return caplog


@pytest.mark.parametrize(("count", "seconds"), [(1, 60), (50, 0.01)])
def test_short_work_draws_nothing_and_starts_no_thread(clock, screen, count, seconds):
    before = set(threading.enumerate())
    for _ in track(clock.items(count, seconds), "Predicting", count):
        assert set(threading.enumerate()) <= before
    assert screen.getvalue() == ""


def test_a_bar_shows_the_time_left(clock, screen):
    assert list(track(clock.items(4, 2), "Reading [train]", 4)) == [0, 1, 2, 3]
    assert "Reading [train]" in screen.getvalue()
    assert "1 of 4, about 6 s left" in screen.getvalue()
    assert screen.getvalue().count(SHOW_CURSOR) == 1


def test_nested_bars_share_the_screen(clock, screen):
    for _ in track(range(3), "Outer"):
        list(track(clock.items(2, 2), "Inner", 2))
    frames = screen.getvalue().split("\x1b[2K")
    assert any("Outer" in frame and "Inner" in frame for frame in frames)
    assert screen.getvalue().rindex(SHOW_CURSOR) > screen.getvalue().rindex("Inner")


def test_a_bar_goes_on_after_an_earlier_one_has_ended(clock, screen):
    first = track(clock.items(3, 2), "First", 3)
    second = track(clock.items(9, 2), "Second", 9)
    list(zip(first, second, strict=False))
    assert SHOW_CURSOR not in screen.getvalue()
    list(second)
    assert "8 of 9" in screen.getvalue()
    assert screen.getvalue().count(SHOW_CURSOR) == 1


def test_leaving_a_loop_gives_the_cursor_back(clock, screen):
    for item in track(clock.items(9, 2), "Training", 9):
        if item == 2:
            break
    assert SHOW_CURSOR in screen.getvalue()


@pytest.mark.parametrize(
    ("total", "status"),
    [
        (6, "4 of 6, about 10 s left"),
        (40, "4 of 40, about 3 min left"),
        (1804, "4 of 1804, about 2.5 h left"),
        (None, "4 done in 20 s"),
    ],
)
def test_a_log_line_shows_the_time_left(clock, notes, total, status):
    list(track(clock.items(6, 5), "Training", total))
    assert notes.messages == [f"Training: {status}"]


def test_steps_are_counted(notes):
    steps = Steps(2)
    steps.begin("Converting")
    steps.begin("Checking")
    assert notes.messages == ["Step 1 of 2: Converting", "Step 2 of 2: Checking"]
