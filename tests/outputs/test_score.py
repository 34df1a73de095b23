import numpy as np
import pytest
import torch
from scipy.stats import spearmanr

import haltwise as hw
from haltwise.outputs.base import OwnHead
from haltwise.outputs.kinds import OUTPUTS, choose_output

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")
LOGITS = 3 * torch.randn(300, 1, generator=torch.Generator().manual_seed(0))
VALUES = LOGITS[:, 0]
TWO = OwnHead(torch.cat([-LOGITS, LOGITS], 1))
YES = (VALUES > 0).long().tolist()


def output_for(labels, head=None, choice=None, problem_type=None):
    return choose_output(choice, labels.tolist() if torch.is_tensor(labels) else labels, head, problem_type)


@pytest.mark.parametrize(
    ("labels", "head", "choice", "name", "own"),
    [
        (VALUES, OwnHead(LOGITS), None, "score", True),
        (None, OwnHead(LOGITS), None, "score", True),
        (VALUES, None, None, "score", False),
        ([f"{value:.2f}".replace(".", ",") for value in VALUES], None, None, "score", False),
        (VALUES, TWO, None, "score", False),
        (VALUES.flip(0), OwnHead(LOGITS), None, "score", False),
        (VALUES.round().long(), None, "score", "score", False),
        ([f"{code}.9" for code in range(400, 430)] * 10, None, None, "single-label", False),
        (["0.5", "1.0", "1.5"] * 100, None, None, "single-label", False),
        (YES, OwnHead(LOGITS), None, "yes-no", True),
        (YES, None, "score", "yes-no", False),
        (None, OwnHead(LOGITS), "single-label", "yes-no", True),
        (YES, TWO, None, "single-label", True),
        (["a", "b", "c"] * 100, OwnHead(LOGITS), "single-label", "single-label", False),
    ],
)
def test_the_kind_is_read_from_the_model_and_the_labels(labels, head, choice, name, own):
    output = output_for(labels, head, choice)
    assert (output.name, output.own) == (name, own)
    assert OUTPUTS[name].restore(output.settings()).decoder == output.decoder


@pytest.mark.parametrize(
    ("labels", "head", "choice", "problem_type", "message"),
    [
        (None, TWO, "score", None, "no head for a score"),
        (None, None, None, None, "no head for a single-label"),
        (YES, TWO, None, "regression", "classes or one score"),
        (["a", "b", "c"] * 100, OwnHead(LOGITS), None, None, "Expected numbers"),
        (["1", "2", "nan"] * 100, None, "score", None, "finite"),
        (["1,200", "950", "3,400"] * 100, None, "score", None, "thousands or decimals"),
        ([2.5] * 300, None, "score", None, "scores that differ"),
    ],
)
def test_what_fits_no_kind_is_refused(labels, head, choice, problem_type, message):
    with pytest.raises(hw.HaltwiseError, match=message):
        output_for(labels, head, choice, problem_type)


@pytest.mark.parametrize("labels", [VALUES, VALUES.sigmoid(), 5 * VALUES.sigmoid(), 1e4 * VALUES + 3e5])
def test_the_model_s_own_logit_is_brought_to_the_labels_units(labels):
    output = output_for(labels, OwnHead(LOGITS))
    assert output.quality(LOGITS, labels) < 1e-3


def test_a_head_that_is_in_the_labels_units_already_is_left_as_it_is():
    noisy = VALUES + torch.randn(300, generator=torch.Generator().manual_seed(1))
    assert torch.equal(output_for(noisy, OwnHead(LOGITS)).answers(LOGITS), VALUES)


def test_the_losses_by_hand():
    output = output_for([0.0, 1.5, 10.0] * 10, choice="score")
    reference = torch.tensor([[2.0], [2.0], [2.0]])
    early = torch.tensor([[3.0], [1.0], [2.0]])
    assert output.losses(early, reference, torch.tensor([1.0, 1.0, 1.0])).tolist() == pytest.approx([0.1, -0.1, 0])
    assert output.losses(early, reference, None).tolist() == pytest.approx([0.1, 0.1, 0])
    assert output.changed(early, reference).tolist() == [True, True, False]


def test_the_correlations_are_the_usual_ones():
    labels = (VALUES + 2 * torch.randn(300, generator=torch.Generator().manual_seed(1))).round()
    figures = output_for(labels, OwnHead(LOGITS)).figures(LOGITS, labels)
    assert figures["pearson"] == pytest.approx(np.corrcoef(VALUES, labels)[0, 1])
    assert figures["spearman"] == pytest.approx(spearmanr(VALUES, labels).statistic)


def test_a_reference_that_is_no_better_than_a_constant_is_doubted():
    output = output_for(VALUES, OwnHead(LOGITS))
    assert output.check_reference(LOGITS, VALUES.tolist()) == []
    assert "hardly better than a constant" in output.check_reference(LOGITS, (VALUES + 20).tolist())[0]


@pytest.mark.parametrize("logits", [LOGITS, LOGITS.sigmoid()], ids=["logit", "probability"])
@pytest.mark.parametrize("names", [("no", "yes"), ("ok", "fraud")])
def test_yes_and_no_by_any_names(logits, names):
    labels = [names[answer] for answer in YES]
    output = output_for(labels, OwnHead(logits))
    columns = output.decoder.columns(output.decoder.decode(hw.Result(logits.numpy(), None, None)))
    assert output.own
    assert columns["class"] == labels
    assert columns["prediction"] == pytest.approx(VALUES.sigmoid().tolist(), abs=1e-6)


def test_the_policy_stops_where_the_score_has_settled():
    """The first exit is right for positive scores, and noise for the others, in a unit of thousands."""
    noise = torch.randn(300, 1, generator=torch.Generator().manual_seed(1))
    final = 1000 * LOGITS
    first = torch.where(final > 0, final, -1000 * noise.abs())
    output = output_for(final[:, 0], OwnHead(final))
    trace = output.trace([first, final], final, None, [0.1, 1.0])
    [family] = output.families(trace)
    exits = trace.replay(family.policy(float(family.scores.quantile(0.6))))
    assert (exits == 0).float().mean() == pytest.approx(0.4, abs=0.02)
    assert trace.loss_at(exits).mean() < 0.02 * trace.losses[:, 0].mean()


def test_a_new_head_s_logits_are_near_zero_however_far_the_scores_are():
    output = output_for(VALUES + 2000)
    logits = (VALUES + 2000 - output.decoder.offset)[:, None] / output.decoder.scale
    assert output.errors(logits.bfloat16(), VALUES + 2000).max() < 0.01


def test_a_score_that_is_not_a_number_has_changed():
    assert output_for(VALUES).changed(torch.tensor([[torch.nan], [1.0]]), torch.ones(2, 1)).tolist() == [True, False]
