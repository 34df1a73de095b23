import fitting
import torch
import torch.nn.functional as F

from haltwise.data.samples import Samples
from haltwise.fitting.heads import MANY_CLASSES, fit_heads
from haltwise.models.backbone import Backbone, open_feed
from haltwise.models.sources import open_model
from haltwise.outputs.single_label import SingleLabel


@torch.no_grad()
def test_a_new_head_does_not_blow_up_the_rounding_of_a_first_token_that_hardly_varies(bert):
    samples = Samples("text", *fitting.texts(200))
    source = open_model(bert)
    feed = open_feed(source, samples, None, None, torch.device("cpu"))
    backbone = Backbone.attach(source, feed, samples, 3, new_head=True, blocks=["encoder.layer.0"])
    fit_heads(backbone, SingleLabel.of(samples.labels, None), samples, 0, None)

    head = backbone.attached.heads[0]
    of_first_token, of_mean = (head.hidden or head.classifier).weight.chunk(2, dim=1)
    assert of_first_token.norm() < 3 * of_mean.norm()


@torch.no_grad()
def test_heads_for_many_classes_learn_as_well_in_bfloat16(bert):
    texts, labels = fitting.texts(120)
    samples = Samples("text", texts, labels)
    output = SingleLabel.of([*labels, *(f"rare {number // 20}" for number in range(20 * MANY_CLASSES))], None)
    source = open_model(bert)
    feed = open_feed(source, samples, None, None, torch.device("cpu"))
    losses = []
    for in_bfloat16 in (False, True):
        torch.manual_seed(0)
        backbone = Backbone.attach(source, feed, samples, output.decoder.width, new_head=True, blocks=["embeddings"])
        with torch.autocast("cpu", torch.bfloat16, enabled=in_bfloat16):
            found = fit_heads(backbone, output, samples, 0, None)
        losses.append(float(F.cross_entropy(found.logits[0], found.targets)))
    assert 0 < abs(losses[1] - losses[0]) < 0.1
