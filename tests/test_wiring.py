"""Losses that are wired up wrongly, beside their deliberate look-alikes."""

import pytest
import torch.nn.functional as F
from helpers import Model, fit

from lightning_guard import Guard

LOSSES = {
    "dropout after softmax": ("doubled-activation", lambda s, y: F.cross_entropy(F.dropout(s.softmax(1)), y)),
    "bounded logits": (None, lambda s, y: F.cross_entropy(s.sigmoid() * 30, y)),
    "kl over the batch": ("missing-log-softmax", lambda s, y: F.kl_div(s.log_softmax(0), s.detach().softmax(1))),
    "kl both over the batch": (None, lambda s, y: F.kl_div(s.log_softmax(0), (2 * s.detach()).softmax(0))),
    "advantages": (None, lambda s, y: F.nll_loss(s.log_softmax(1) * (y[:, None] - 1), y)),
    "temporal difference": ("broadcast", lambda s, y: (s.gather(1, y[:, None]) - s.amax(1)).square().mean()),
    "pairs of one score": (None, lambda s, y: (s[:, :1] - s[:, 0]).square().mean()),
    "mask without a channel": ("broadcast", lambda s, y: (s.view(8, 1, 3) - s.detach()).abs().mean()),
    "pairwise distances": (None, lambda s, y: (s[:, None] - s.detach()).abs().mean()),
    "hand-written bce": ("broadcast", lambda s, y: -(y * s[:, :1].sigmoid().log()).mean()),
    "hand-written bce, mended": (None, lambda s, y: -(y * s[:, 0].sigmoid().log()).mean()),
}


@pytest.mark.parametrize("name", LOSSES)
def test_loss(name, anywhere):
    rule, loss = LOSSES[name]
    assert fit(guard := Guard(), Model(step=lambda net, batch: loss(net(batch[0]), batch[1])))[1] is None
    assert [finding.rule for finding in guard.findings] == [rule] * bool(rule)
