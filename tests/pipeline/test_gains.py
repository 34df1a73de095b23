"""What the summary says of more time."""

import fitting
import pytest
import streamed

import haltwise as hw
from haltwise.cli import summary
from haltwise.selection.shortlist import Shortlist
from haltwise.stopping.rules import Fixed, Rule


@pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")
def test_a_figure_replaces_the_hint_about_time_where_the_plan_uses_the_encoder(bert, tmp_path, monkeypatch):
    streamed.hurry(monkeypatch)
    monkeypatch.setattr("haltwise.fitting.rounds.doubling_gain", lambda *_: 1.25)
    monkeypatch.setattr("haltwise.fitting.searching.Plans.speedup", 1.0)
    monkeypatch.setattr(Shortlist, "used_exits", lambda self, *_: set(range(len(self.fixed))))
    hw.fit(bert, fitting.texts(200), student=bert, tolerance=0.2, out=tmp_path)
    fitted = hw.load(tmp_path)
    fitted.model.students_lacked = "time"
    ngrams, encoder = (fitted.model.lacks(Rule((exit,), Fixed())) for exit in (0, 1))
    assert list(ngrams.values()) == [None]
    assert list(encoder.values()) == [1.25]
    monkeypatch.setattr(fitted.model, "lacks", lambda rule: encoder)
    assert {"change": next(iter(encoder)), "speedup": 1.25 * fitted.speedup} in summary.of_fit(fitted, None)["gains"]
