"""Public pretrained models, healthy and with their users' usual mistakes: `pytest -m models`."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import Model, fit, line_of, same, state
from torch.utils.data import DataLoader

from lightning_guard import Guard

pytestmark = pytest.mark.models

TEXTS = [f"Step {number} of the run went as well as the one before it." for number in range(6)]
GUILTY = 4


def with_library_loss(net, batch):
    return net(**batch).loss  # library


def gpt2(broken):
    """A padding token is added, and the table is not resized."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    net = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    if not broken:
        net.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    texts = ["Too short." if number == GUILTY else text for number, text in enumerate(TEXTS)]
    rows = tokenizer(texts, padding=True, return_tensors="pt")
    rows["labels"] = rows["input_ids"].masked_fill(rows["attention_mask"] == 0, -100)
    return net, with_library_loss, DataLoader([{k: v[row] for k, v in rows.items()} for row in range(6)], 2)


def t5(broken):
    """More tokens are added than the table has spare rows. The collate function pads."""
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, DataCollatorForSeq2Seq

    tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
    tokenizer.add_tokens([f"<term{number}>" for number in range(40 * broken)])
    samples = [
        dict(tokenizer(text + " <term39>" * (number == GUILTY), text_target=text[: 10 + 5 * number]))
        for number, text in enumerate(TEXTS)
    ]
    net = AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    return net, with_library_loss, DataLoader(samples, 2, collate_fn=DataCollatorForSeq2Seq(tokenizer))


def resnet(broken):
    """The head has too few classes."""
    import timm

    def step(net, batch):
        return F.cross_entropy(net(batch[0]), batch[1], label_smoothing=0.1)  # resnet

    net = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10 if broken else 11)
    return net, step, DataLoader([(torch.rand(3, 64, 64), 10 if n == GUILTY else n) for n in range(6)], 2)


def wav2vec2(broken):
    """One clip is too short for its transcript."""
    from transformers import AutoModelForCTC

    def padded(samples):
        audio = torch.nn.utils.rnn.pad_sequence([clip for clip, _ in samples], batch_first=True)
        mask = torch.arange(audio.shape[1]) < torch.tensor([[len(clip)] for clip, _ in samples])
        return {"input_values": audio, "attention_mask": mask.long(), "labels": torch.stack([y for _, y in samples])}

    net = AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h", mask_time_prob=0.0)
    net.freeze_feature_encoder()
    samples = [(torch.randn(2000 if broken and n == GUILTY else 8000), torch.arange(5, 17)) for n in range(6)]
    return net, with_library_loss, DataLoader(samples, 2, collate_fn=padded)


def detr(broken):
    """A class id is past the end."""
    from transformers import DetrForObjectDetection

    def together(samples):
        return {"pixel_values": torch.stack([image for image, _ in samples]), "labels": [y for _, y in samples]}

    def objects(number):
        labels = torch.tensor([1, 95 if broken and number == GUILTY else 17][: 1 + (number % 2 == 0)])
        return {"class_labels": labels, "boxes": torch.rand(len(labels), 4) * 0.2 + 0.3}

    net = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    samples = [(torch.rand(3, 96, 96), objects(number)) for number in range(6)]
    return net, with_library_loss, DataLoader(samples, 2, collate_fn=together)


def tuned(build, broken, *callbacks):
    torch.manual_seed(0)
    np.random.seed(0)
    net, step, loader = build(broken)
    model = Model(net.train(), step, lambda parameters: torch.optim.AdamW(parameters, 1e-5))
    return model, *fit(list(callbacks), model, loader)


@pytest.mark.parametrize("build", [gpt2, t5, resnet, wav2vec2, detr])
def test_a_healthy_run_gives_no_finding_and_the_same_weights(build):
    guarded, runner, error, warned = tuned(build, False, Guard())
    assert (error, warned, runner.global_step) == (None, [], 3)
    assert same(state(guarded), state(tuned(build, False)[0]))


@pytest.mark.parametrize(
    ("build", "rule", "marker", "facts"),
    [
        (gpt2, "embedding-range", "library", ["50257 rows", "adding tokens", "reached transformers/"]),
        (t5, "embedding-range", "library", ["32128 rows", "32139", "reached transformers/"]),
        (resnet, "class-range", "resnet", ["10 classes", "outside: 10."]),
        (wav2vec2, "ctc-length", "library", ["6 frames where 12 are needed", "reached transformers/"]),
        (detr, "index-range", "library", ["size 92", "outside: 95.", "reached transformers/"]),
    ],
)
def test_the_usual_mistake(build, rule, marker, facts, on_cpu):
    finding = tuned(build, True, Guard())[2].finding
    assert finding.capsule, str(finding)
    assert (finding.rule, finding.samples) == (rule, (GUILTY,)), str(finding)
    assert finding.location.endswith(line_of(marker))
    assert all(fact in str(finding) for fact in facts), str(finding)
