"""Each rule fires exactly where PyTorch's CPU kernel refuses, and its stand-in is accepted forward and backward."""

import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from operations import OPERATIONS

from lightning_guard.policy import Policy
from lightning_guard.rules import RULES
from lightning_guard.watch import Watcher

POLICY = Policy({rule.part: {} for rule in RULES.values()})


def watched(call, prevent=True):
    watcher = Watcher(POLICY, torch.device("cpu"), prevent)
    watcher.start()
    try:
        result = call()
        if result.requires_grad:
            result.sum().backward()
    finally:
        watcher.stop()
        watcher.close()
    return result, watcher.take()


@pytest.mark.parametrize("inference", [False, True], ids=["grad", "inference"])
@pytest.mark.parametrize("name", OPERATIONS)
def test_rule_fires_exactly_where_the_cpu_refuses(name, inference):
    rule, build = OPERATIONS[name]
    refusals = 0
    for seed in range(60):
        with torch.inference_mode(inference):
            try:
                expected = build(random.Random(seed), "cpu")
            except IndexError, RuntimeError:
                expected = None
            result, faults = watched(lambda seed=seed: build(random.Random(seed), "cpu"))
        errors = [fault.rule for fault in faults if fault.severity == "error"]
        assert set(errors) == ({rule} if expected is None else set()), seed
        assert expected is None or torch.allclose(result, expected, 0, 0, equal_nan=True)
        refusals += expected is None
    assert 0 < refusals < 60


def test_every_asserting_rule_has_a_property_test():
    assert {rule.name for rule in RULES.values() if rule.asserts} == {rule for rule, _ in OPERATIONS.values()}


@pytest.mark.parametrize("seed", range(40))
def test_ctc_length_fires_exactly_where_the_loss_is_infinite(seed):
    from lightning_guard.rules import Call

    torch.manual_seed(seed)
    labels, lengths, frames = torch.randint(1, 3, (3, 4)), torch.randint(1, 5, (3,)), torch.randint(2, 8, (3,))
    joined = torch.cat([row[:n] for row, n in zip(labels, lengths, strict=True)])
    infinite = F.ctc_loss(torch.randn(8, 3, 3).log_softmax(2), labels, frames, lengths, reduction="none").isinf()
    for targets in (labels, joined):
        (check,) = RULES["ctc-length"].check(
            Call(targets=targets, target_lengths=lengths, input_lengths=frames, zero_infinity=False)
        )
        assert torch.equal(check.bad(), infinite)


@pytest.mark.parametrize("seed", range(30))
def test_ctc_labels_count_only_within_their_length(seed):
    torch.manual_seed(seed)
    labels, lengths = torch.randint(1, 4, (2, 4)), torch.randint(1, 5, (2,))
    row, column = seed % 2, seed % 4
    labels[row, column] = [-1, 4, 99][seed % 3]
    _, faults = watched(lambda: F.ctc_loss(torch.randn(9, 2, 4).log_softmax(2), labels, torch.tensor([9, 9]), lengths))
    assert [fault.rule for fault in faults] == ["ctc-label-range"] * bool(column < lengths[row])


@pytest.mark.parametrize("value", [0.0, 0.3, 1.0, 2.0, -1e-3, -4.0])
def test_kl_target_fires_exactly_where_the_loss_is_nan(value):
    result, faults = watched(
        lambda: F.kl_div(torch.zeros(1, 2).log_softmax(1), torch.tensor([[0.5, value]]), reduction="sum")
    )
    assert [fault.rule for fault in faults] == ["kl-target-range"] * math.isnan(result)


@pytest.mark.parametrize(
    ("value", "rules"),
    [
        (0, []),
        (1 + 1e-6, []),
        (1.2, ["target-overshoot"]),
        (-0.1, ["target-overshoot"]),
        (-1, ["bce-target-range"]),
        (255, ["bce-target-range"]),
    ],
)
def test_targets_that_torch_does_not_check(value, rules):
    _, faults = watched(lambda: F.binary_cross_entropy_with_logits(torch.zeros(2), torch.tensor([0.5, value])))
    assert [fault.rule for fault in faults] == rules


@pytest.mark.parametrize("masked", [False, True])
def test_a_marker_that_is_masked_after_the_loss_is_deliberate(masked):
    target = torch.tensor([1.0, -1.0])

    def loss():
        each = F.binary_cross_entropy_with_logits(torch.zeros(2, requires_grad=True), target, reduction="none")
        return each * (target >= 0) if masked else each

    assert [fault.rule for fault in watched(loss)[1]] == ["bce-target-range"] * (not masked)


@pytest.mark.parametrize("loss", [F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss])
@pytest.mark.filterwarnings("ignore:Using a target size")
def test_broadcast_fires_where_a_prediction_meets_several_targets(loss):
    for first, second in itertools.product([(4,), (4, 1), (1, 4), (4, 4), ()], repeat=2):
        scores = torch.randn(first, requires_grad=True)
        _, faults = watched(lambda scores=scores, second=second: loss(scores, torch.randn(second)))
        assert bool(faults) == (math.prod(torch.broadcast_shapes(first, second)) > scores.numel()), (first, second)


LABELS, UNIT = torch.tensor([0, 1, 2, 1]), torch.rand(4, 3)
WIRINGS = {
    "doubled-activation": [
        lambda x: F.cross_entropy(x.softmax(1), LABELS),
        lambda x: F.cross_entropy(x.sigmoid(), LABELS),
        lambda x: F.cross_entropy(x.exp() / x.exp().sum(1, keepdim=True), LABELS),
        lambda x: F.binary_cross_entropy_with_logits(x.sigmoid().flatten(), UNIT.flatten()),
        lambda x: F.binary_cross_entropy(x.sigmoid().sigmoid(), UNIT),
    ],
    "missing-log-softmax": [
        lambda x: F.nll_loss(x, LABELS),
        lambda x: F.nll_loss(x.log_softmax(0), LABELS),
        lambda x: F.kl_div(x.softmax(1), UNIT.softmax(1), reduction="batchmean"),
    ],
    "single-class": [lambda x: F.cross_entropy(x[:, :1], LABELS * 0)],
    None: [
        lambda x: F.cross_entropy(x.log_softmax(1), LABELS),
        lambda x: F.cross_entropy(x * x.sigmoid(), LABELS),
        lambda x: F.nll_loss((x.softmax(1) + 1e-8).log(), LABELS),
        lambda x: F.nll_loss(x, LABELS, reduction="none"),
        lambda x: F.binary_cross_entropy(x.softmax(1), UNIT),
    ],
}


@pytest.mark.parametrize(("rule", "loss"), [(rule, loss) for rule, losses in WIRINGS.items() for loss in losses])
def test_wiring(rule, loss):
    _, faults = watched(lambda: loss(torch.randn(4, 3, requires_grad=True)), prevent=False)
    assert [fault.rule for fault in faults] == [rule] * bool(rule)


@pytest.mark.parametrize(
    ("labels", "classes", "advice"),
    [
        ([1, 2, 3], 3, "If they count from 1, subtract 1."),
        ([0, 255, 0], 2, "the mask is stored as 0 and 255. Divide it by 255."),
        ([0, 2, 255], 3, "ignore_index is -100. Pass ignore_index=255."),
        ([0, -1, 2], 3, "Pass ignore_index=-1."),
        ([0, 9, 2], 3, "there must be at least 10 classes."),
    ],
)
def test_the_values_show_the_usual_cause(labels, classes, advice):
    _, (fault,) = watched(lambda: F.cross_entropy(torch.randn(3, classes), torch.tensor(labels)))
    assert advice in fault.advice
