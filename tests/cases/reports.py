"""Faults and healthy runs reduced from public reports, written without a look at the guard."""

import random
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from kit import Run, Task, fault, healthy
from pytorch_lightning.plugins import MixedPrecision
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, default_collate
from torchmetrics.classification import MulticlassAccuracy

NOT_FINITE = r"\bnan|\binf(s|inite|inity)?\b|non-?finite|not finite"
BACKWARD = r"gradient|backward|derivative"
HALF = r"float16|fp16|half"
UNIT_RANGE = r"\b0(\.0)?(, ?| and | to |\.\.|-)1\b|(below|less than|<) ?0\b|probabilit"

Rollout = namedtuple("Rollout", "state returns")


@dataclass
class Scenes:
    images: torch.Tensor
    objects: torch.Tensor  # a row for each object: its image's place in the batch, x, y


def classify(net, batch):
    x, y = batch
    return F.cross_entropy(net(x), y)


# Indices


@fault("huggingface/transformers#1538", samples=[109, 133], facts=[r"\b1\b", r"embedding|table|segments"])
def sentence_pairs_meet_a_single_segment_embedding(broken):
    """Two texts are sentence pairs, whose second half has segment 1. The model knows segment 0 only."""
    items = [{"ids": torch.randint(40, (6,)), "segment": torch.zeros(6).long(), "label": i % 3} for i in range(150)]
    for i in (109, 133):
        items[i]["segment"][3:] = 1

    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.segments = nn.Embedding(40, 8), nn.Embedding(1 if broken else 2, 8)
            self.head = nn.Linear(8, 3)

        def forward(self, ids, segment):
            hidden = self.words(ids)
            hidden = hidden + self.segments(segment)  # culprit
            return self.head(hidden.mean(1))

    def step(net, batch):
        return F.cross_entropy(net(batch["ids"], batch["segment"]), batch["label"])

    loader = DataLoader(items, 10, shuffle=True)
    return Run(Task(Encoder(), step), loader, trainer={"accumulate_grad_batches": 3})


@fault("eriklindernoren/PyTorch-YOLOv3#224", samples=[117], facts=[r"\b14\b", r"\b1[23]\b"])
def box_centre_outside_the_grid(broken):
    """One centre lies at 1.1 image widths, in column 14 of 13. Collation puts all objects in one table."""
    items = [(torch.randn(2, 13, 13), 0.99 * torch.rand(1 + i % 3, 2)) for i in range(140)]
    if broken:
        items[117][1][0, 0] = 1.1

    def collate(items):
        rows = [F.pad(centres, (1, 0), value=place) for place, (_, centres) in enumerate(items)]
        return Scenes(torch.stack([image for image, _ in items]), torch.cat(rows))

    def step(net, batch):
        scores = net(batch.images).squeeze(1)
        image = batch.objects[:, 0].long()
        column, row = (batch.objects[:, 1:] * scores.size(-1)).long().T
        occupied = torch.zeros_like(scores)
        occupied[image, row, column] = 1  # culprit
        return F.binary_cross_entropy_with_logits(scores, occupied)

    return Run(Task(nn.Conv2d(2, 1, 1), step), DataLoader(items, 7, shuffle=True, collate_fn=collate))


@fault("pytorch/pytorch#14844", by_step=0, facts=[r"-1\b", r"\b2[67]\b|negative"])
def minus_one_padding_fed_to_an_embedding(broken):
    """`padding_idx=-1` names the last row, but does not make -1 a valid input."""
    texts = [torch.randint(26, (3 + i % 4,)) for i in range(32)]

    def collate(texts):
        return pad_sequence(texts, batch_first=True, padding_value=-1 if broken else 26)  # culprit

    def step(net, tokens):
        vectors = net["letters"](tokens)  # culprit
        return net["head"](vectors.sum(1)).square().mean()

    net = nn.ModuleDict({"letters": nn.Embedding(27, 6, padding_idx=-1), "head": nn.Linear(6, 1)})
    return Run(Task(net, step), DataLoader(texts, 8, collate_fn=collate))


# Losses and targets


@fault("EricFillion/happy-transformer#248", samples=[112], facts=[r"-1\b", r"class|\b0\D{1,5}[45]\b|ignore"])
def validation_subset_holds_a_label_of_minus_one(broken):
    """Row 152 of the table is labelled -1. It is sample 112 of the validation subset."""
    labels = torch.randint(5, (180,))
    if broken:
        labels[152] = -1
    table = TensorDataset(torch.randn(180, 6), labels)

    class Classifier(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.accuracy = nn.Linear(6, 5), MulticlassAccuracy(5)
            self.criterion = nn.CrossEntropyLoss(label_smoothing=0.1)

        def training_step(self, batch, batch_idx):
            return self.criterion(self.net(batch[0]), batch[1])

        def validation_step(self, batch, batch_idx):
            scores = self.net(batch[0])
            self.log("val_loss", self.criterion(scores, batch[1]))  # culprit
            self.accuracy.update(scores, batch[1])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    train, val = Subset(table, range(40)), Subset(table, range(40, 180))
    return Run(Classifier(), DataLoader(train, 10, shuffle=True), DataLoader(val, 20))


@fault("bigmb/Unet-Segmentation-Pytorch-Nest-of-Unets#18", by_step=0, facts=[r"-1\b", r"target|label", UNIT_RANGE])
def mask_normalised_like_its_image(broken):
    """The image's transform is applied to the mask too, which leaves the background at -1."""
    images, masks = torch.rand(24, 1, 6, 6), torch.randint(2, (24, 1, 6, 6)).float()

    def normalise(picture):
        return (picture - 0.5) / 0.5

    class Slices(Dataset):
        def __len__(self):
            return len(images)

        def __getitem__(self, index):
            return normalise(images[index]), normalise(masks[index]) if broken else masks[index]  # culprit

    def step(net, batch):
        image, mask = batch
        scores = net(image)
        found = scores.sigmoid()
        dice = 1 - (2 * (found * mask).sum() + 1) / (found.sum() + mask.sum() + 1)
        return dice + F.binary_cross_entropy_with_logits(scores, mask)  # culprit

    return Run(Task(nn.Conv2d(1, 1, 3, padding=1), step), DataLoader(Slices(), 6, shuffle=True, num_workers=2))


@fault("microsoft/ProDA#43", stops=False, facts=[r"log[-_ ]?(softmax|prob|space)"])
def student_probabilities_given_to_kl_div(broken):
    """The student's side of the distillation loss lacks its logarithm."""
    activation = F.softmax if broken else F.log_softmax

    def step(net, images):
        with torch.no_grad():
            teacher = net["teacher"](images).softmax(1)
        student = activation(net["student"](images), dim=1)  # culprit
        return F.kl_div(student, teacher, reduction="none").sum(1).mean()  # culprit

    net = nn.ModuleDict({"student": nn.Conv2d(3, 5, 1), "teacher": nn.Conv2d(3, 5, 1).requires_grad_(False)})
    return Run(Task(net, step), DataLoader(torch.randn(48, 3, 4, 4), 6, shuffle=True))


# Activations and broadcasting


@fault("fxia22/pointnet.pytorch#27", stops=False, facts=[r"softmax|normali[sz]|log[-_ ]?prob", r"\bdim|axis"])
def log_softmax_taken_across_the_batch(broken):
    """Scores are normalised over the samples instead of the classes."""

    class Points(nn.Module):
        def __init__(self):
            super().__init__()
            self.lift, self.head = nn.Conv1d(3, 8, 1), nn.Linear(8, 5)

        def forward(self, cloud):
            scores = self.head(self.lift(cloud).amax(2))
            return F.log_softmax(scores, dim=0 if broken else 1)  # culprit

    def step(net, batch):
        cloud, label = batch
        return F.nll_loss(net(cloud), label)  # culprit

    data = TensorDataset(torch.randn(96, 3, 10), torch.randint(5, (96,)))
    return Run(Task(Points(), step), DataLoader(data, 12, shuffle=True))


@fault("RLinf/RLinf#1568", stops=False, facts=[r"\b14\D{1,3}1\b", r"broadcast|\b14\D{1,3}14\b"])
def hand_written_critic_loss_compares_every_pair(broken):
    """Returns of shape [14, 1] minus values of shape [14], with no loss function there to warn."""

    def step(net, batch):
        values = net(batch.state).squeeze(1) if broken else net(batch.state)  # culprit
        error = batch.returns - values  # culprit
        return 0.5 * error.square().mean()  # culprit

    items = [Rollout(torch.randn(6), torch.randn(1)) for _ in range(84)]
    return Run(Task(nn.Linear(6, 1), step), DataLoader(items, 14, shuffle=True))


# NaN and infinity


@fault("lufficc/SSD#103", samples=[128], facts=[NOT_FINITE, r"\blog"])
def box_of_zero_width_encoded_by_its_logarithm(broken):
    """One box has no width, so its regression target is -inf."""
    corners = torch.rand(150, 2)
    boxes = torch.cat([corners, corners + 0.1 + torch.rand(150, 2)], 1)
    if broken:
        boxes[128, 2] = boxes[128, 0]

    def step(net, batch):
        features, box = batch
        wanted = torch.log((box[:, 2:] - box[:, :2]) / 0.3) / 0.2  # culprit
        return F.mse_loss(net(features), wanted)

    return Run(Task(nn.Linear(5, 2), step), DataLoader(TensorDataset(torch.randn(150, 5), boxes), 15, shuffle=True))


@fault("HobbitLong/SupContrast#141", by_step=2, facts=[r"\bnan", r"\bdiv|0 ?/ ?0|denominator"])
def contrastive_anchor_without_a_positive(broken):
    """A class appears once in the third batch, so that anchor's mean over its positives is 0 / 0."""
    labels = torch.arange(40) % 4
    labels[21] = 4

    class Contrast(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.net = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 4))

        def training_step(self, batch, batch_idx):
            x, y = batch
            z = F.normalize(self.net(x), dim=1)
            others = 1 - torch.eye(len(y), device=self.device)
            similarity = z @ z.T / 0.5
            log_share = similarity - (similarity.exp() * others).sum(1, keepdim=True).log()
            positives = (y[:, None] == y) * others
            count = positives.sum(1) if broken else positives.sum(1).clamp(min=1)
            per_anchor = (positives * log_share).sum(1) / count  # culprit
            optimizer = self.optimizers()
            optimizer.zero_grad()
            self.manual_backward(-per_anchor.mean())
            optimizer.step()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)

    return Run(Contrast(), DataLoader(TensorDataset(torch.randn(40, 6), labels), 10))


@fault("kornia/kornia#918", facts=[r"\bpow|exponent", BACKWARD])
def focal_power_below_one_at_a_saturated_sigmoid(broken):
    """One sample is predicted with certainty, and x ** 0.5 has no derivative at 0. The loss stays finite."""
    x, y = torch.randn(72, 4), torch.randint(2, (72, 1)).float()
    x[37], y[37] = 60, 1
    net = nn.Linear(4, 1)
    nn.init.constant_(net.weight, 0.5)

    def focal(scores, wanted):
        errors = F.binary_cross_entropy_with_logits(scores, wanted, reduction="none")
        miss = (wanted - scores.sigmoid()).abs() + (0 if broken else 1e-6)
        return (miss.pow(0.5) * errors).mean()  # culprit

    def step(net, batch):
        return focal(net(batch[0]), batch[1])

    options = {"accumulate_grad_batches": 3, "gradient_clip_val": 1.0}
    return Run(Task(net, step), DataLoader(TensorDataset(x, y), 8), trainer=options)


@fault("ronghuaiyang/arcface-pytorch#32", facts=[r"sqrt|square root", NOT_FINITE])
def margin_head_takes_the_root_of_one_minus_cosine_squared(broken):
    """One feature points exactly at a class centre, inside a checkpointed head."""
    x = torch.randn(48, 6)
    x[5] = 3 * torch.eye(6)[2]

    class Margin(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain, self.centres = nn.Parameter(torch.ones(6)), nn.Parameter(torch.eye(4, 6))

        def head(self, features, label):
            cosine = F.normalize(features) @ F.normalize(self.centres).T
            rest = 1 - cosine.square()
            sine = torch.sqrt(rest if broken else rest.clamp(min=1e-6))  # culprit
            return 8 * torch.where(F.one_hot(label, 4).bool(), 0.88 * cosine - 0.48 * sine, cosine)

        def forward(self, x, label):
            return checkpoint(self.head, x * self.gain, label, use_reentrant=False)

    def step(net, batch):
        x, label = batch
        return F.cross_entropy(net(x, label), label)

    return Run(Task(Margin(), step), DataLoader(TensorDataset(x, torch.randint(4, (48,))), 12))


@fault("afiaka87/glide-finetune#5", by_step=1, facts=[HALF, r"\beps|adam"])
def adam_epsilon_vanishes_in_float16(broken):
    """Loss and gradients are finite. Adam's 1e-8 is 0 in float16, so the update itself divides by zero."""

    class Tuned(Task):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=1e-4, eps=1e-8 if broken else 1e-3)

    def step(net, batch):
        tokens, label = batch
        return F.cross_entropy(net(tokens).float(), label)

    net = nn.Sequential(nn.Embedding(50, 6), nn.Linear(6, 3)).half()
    data = TensorDataset(torch.randint(50, (32,)), torch.randint(3, (32,)))
    return Run(Tuned(net, step), DataLoader(data, 8, shuffle=True))


@fault("NVIDIA/apex#1052", by_step=0, facts=[HALF, r"overflow|65,?504|too (large|big)|range"])
def mask_value_does_not_fit_in_float16(broken):
    """Padding is masked with -1e9, which float16 cannot hold."""

    def step(net, batch):
        x, padded, label = batch
        with torch.autocast(x.device.type, dtype=torch.float16):
            scores = net["score"](x).squeeze(2)
            scores = scores.masked_fill(padded, -1e9 if broken else -1e4)  # culprit
            logits = net["head"]((scores.softmax(1).unsqueeze(2) * x).sum(1))
        return F.cross_entropy(logits.float(), label)

    net = nn.ModuleDict({"score": nn.Linear(6, 1), "head": nn.Linear(6, 3)})
    padded = torch.arange(5) >= torch.randint(2, 6, (24, 1))
    return Run(Task(net, step), DataLoader(TensorDataset(torch.randn(24, 5, 6), padded, torch.randint(3, (24,))), 8))


# Loading and collation


@fault("facebookresearch/ParlAI#1592", samples=[136], facts=[r"length|empty", r"\b0\b|zero|empty"])
def empty_message_cannot_be_packed(broken):
    """One message has no tokens. Padding hides that until the encoder packs the batch."""
    items = [(torch.randint(1, 30, (2 + i % 5,)), i % 3) for i in range(156)]
    if broken:
        items[136] = (torch.zeros(0, dtype=torch.long), 0)

    def collate(items):
        texts, labels = zip(*sorted(items, key=lambda item: -len(item[0])), strict=True)
        lengths = [len(text) for text in texts]
        return {"text": pad_sequence(texts, batch_first=True), "lengths": lengths, "label": torch.tensor(labels)}

    def step(net, batch):
        packed = pack_padded_sequence(net["words"](batch["text"]), batch["lengths"], batch_first=True)  # culprit
        return F.cross_entropy(net["head"](net["read"](packed)[1][0]), batch["label"])

    net = nn.ModuleDict({"words": nn.Embedding(30, 6), "read": nn.GRU(6, 6), "head": nn.Linear(6, 3)})
    return Run(Task(net, step), DataLoader(items, 12, shuffle=True, collate_fn=collate))


@fault("yinboc/liif#58", samples=[103], facts=[r"empty range|randrange|randint"])
def image_smaller_than_the_random_crop(broken):
    """Image 123, which is sample 103 of the training subset, is too small for the crop made in a worker."""
    images = [torch.rand(1, 5 if broken and i == 123 else 9 + i % 4, 10) for i in range(160)]

    class Patches(Dataset):
        def __len__(self):
            return len(images)

        def __getitem__(self, index):
            image = images[index]
            top = random.randint(0, image.size(1) - 8)  # culprit
            return image[:, top : top + 8]

    def step(net, patch):
        return F.l1_loss(net(patch), patch)

    loader = DataLoader(Subset(Patches(), range(20, 160)), 14, shuffle=True, num_workers=2)
    return Run(Task(nn.Conv2d(1, 1, 3, padding=1), step), loader)


@fault("openclimatefix/ocf-data-sampler#211", samples=[114, 141], facts=[r"stride", r"negative"])
def reversed_numpy_view_cannot_be_collated(broken):
    """Two tiles are stored north to south, and turning them round gives a view with a negative stride."""
    tiles = np.random.rand(150, 4, 4).astype("float32")

    class Tiles(Dataset):
        def __len__(self):
            return len(tiles)

        def __getitem__(self, index):
            tile = tiles[index]
            if index in (114, 141):
                tile = tile[::-1] if broken else tile[::-1].copy()
            return {"tile": tile, "power": tile.mean()}

    def step(net, batch):
        return F.mse_loss(net(batch["tile"].flatten(1)).squeeze(1), batch["power"])

    return Run(Task(nn.Linear(16, 1), step), DataLoader(Tiles(), 15, shuffle=True))


@fault("sunlabuiuc/PyHealth#1222", samples=[125], facts=[r"hard_negative"])
def one_record_lacks_a_key_that_collation_expects(broken):
    """No hard negative was mined for one query, and collation takes its keys from the batch's first record."""
    items = [{key: torch.randn(5) for key in ("query", "match", "hard_negative")} for _ in range(144)]
    if broken:
        del items[125]["hard_negative"]

    def collate(records):
        return {key: torch.stack([record[key] for record in records]) for key in records[0]}  # culprit

    def step(net, batch):
        return F.triplet_margin_loss(net(batch["query"]), net(batch["match"]), net(batch["hard_negative"]))

    return Run(Task(nn.Linear(5, 4), step), DataLoader(items, 12, collate_fn=collate))


# Healthy runs


@healthy("facebookresearch/swav#47")
def scaler_skips_its_first_steps():
    """The loss scale starts too high, so the first gradients overflow and the scaler drops them."""
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**21))
    data = TensorDataset(torch.randn(96, 6), torch.randint(3, (96,)))
    return Run(Task(nn.Linear(6, 3), classify), DataLoader(data, 8, shuffle=True), trainer={"plugins": [plugin]})


@healthy("Lightning-AI/pytorch-lightning#4956")
def module_discards_its_own_bad_gradients():
    """One pair gives NaN gradients, and the module throws them away before the update."""
    first, second = torch.randn(2, 48, 5)
    second[29] = first[29]

    class Careful(Task):
        def on_after_backward(self):
            if not all(p.grad.isfinite().all() for p in self.parameters()):
                self.zero_grad()

    def step(net, batch):
        return (net(batch[0]) - net(batch[1])).square().sum(1).sqrt().mean()

    return Run(Careful(nn.Linear(5, 3), step), DataLoader(TensorDataset(first, second), 8, shuffle=True))


@healthy("Lightning-AI/pytorch-lightning#6753")
def collate_gives_none_and_the_step_skips_it():
    """Nothing in the third batch is usable, so collation returns None and so does the step."""
    items = [(torch.randn(5), -1 if 12 <= i < 19 else i % 3) for i in range(36)]

    def collate(items):
        usable = [item for item in items if item[1] >= 0]
        return default_collate(usable) if usable else None

    def step(net, batch):
        return None if batch is None else classify(net, batch)

    return Run(Task(nn.Linear(5, 3), step), DataLoader(items, 6, collate_fn=collate))


@healthy("Kchu/DeepRL_PyTorch#1")
def quantile_loss_compares_every_pair_on_purpose():
    """Quantile regression sets each predicted quantile against each target quantile."""

    def step(net, batch):
        predicted, wanted = net(batch[0]).unsqueeze(2), batch[1].unsqueeze(1)
        levels = (torch.arange(7, device=wanted.device).view(1, 7, 1) + 0.5) / 7
        huber = F.smooth_l1_loss(predicted, wanted, reduction="none")
        return ((levels - (wanted < predicted).float()).abs() * huber).mean()

    data = TensorDataset(torch.randn(40, 5), torch.randn(40, 7))
    return Run(Task(nn.Linear(5, 7), step), DataLoader(data, 10, shuffle=True))


@healthy("cfzd/Ultra-Fast-Lane-Detection#95")
def focal_weights_applied_before_nll_loss():
    """What `nll_loss` gets is a weighted log-probability, which is not normalised."""

    def step(net, batch):
        scores = net(batch[0])
        return F.nll_loss((1 - scores.softmax(1)).square() * scores.log_softmax(1), batch[1], ignore_index=255)

    cells = torch.randint(6, (32, 4, 4))
    cells[::2, 0] = 255
    return Run(Task(nn.Conv2d(3, 6, 1), step), DataLoader(TensorDataset(torch.randn(32, 3, 4, 4), cells), 8))


@healthy("hill-a/stable-baselines#453")
def illegal_actions_have_logits_of_minus_infinity():
    """The policy samples among the legal actions, and a cloning loss sees the same -inf logits."""
    legal, expert = torch.rand(48, 6) < 0.5, torch.randint(6, (48,))
    legal[torch.arange(48), expert] = True

    def step(net, batch):
        state, legal, expert, payoff = batch
        logits = net(state).masked_fill(~legal, -torch.inf)
        policy = torch.distributions.Categorical(logits=logits)
        action = policy.sample()
        gain = payoff.gather(1, action[:, None]).squeeze(1) * policy.log_prob(action)
        return F.cross_entropy(logits, expert) - gain.mean() - 0.01 * policy.entropy().mean()

    data = TensorDataset(torch.randn(48, 5), legal, expert, torch.randn(48, 6))
    return Run(Task(nn.Linear(5, 6), step), DataLoader(data, 12, shuffle=True))


@healthy("pytorch/pytorch#1137")
def dataset_replaces_an_unreadable_sample():
    """The dataset catches its decoder's error, in a worker, and serves the next sample instead."""
    features = torch.randn(40, 5)

    def decode(index):
        if index in (7, 8, 39):
            raise OSError("damaged file")
        return features[index], index % 3

    class Forgiving(Dataset):
        def __len__(self):
            return len(features)

        def __getitem__(self, index):
            try:
                return decode(index)
            except OSError:
                return self[(index + 1) % len(self)]

    return Run(Task(nn.Linear(5, 3), classify), DataLoader(Forgiving(), 8, shuffle=True, num_workers=2))


@healthy("NX-AI/tirex#4")
def gaps_in_the_input_are_masked_by_the_model():
    """NaN marks a missing reading. It passes through the scaling, and is then swapped for zero and a flag."""
    history = torch.randn(48, 10)
    history[:, 2:][torch.rand(48, 8) < 0.3] = torch.nan

    def step(net, batch):
        level = batch["history"].nanmean(1, keepdim=True)
        centred = batch["history"] - level
        forecast = net(torch.cat([centred.nan_to_num(), centred.isnan().float()], 1)) + level
        return F.l1_loss(forecast, batch["future"])

    items = [{"history": row, "future": torch.randn(3)} for row in history]
    return Run(Task(nn.Linear(20, 3), step), DataLoader(items[:32], 8, shuffle=True), DataLoader(items[32:], 8))


@healthy("qubvel-org/segmentation_models.pytorch#852")
def void_pixels_zeroed_after_bce_with_logits():
    """The loss has no `ignore_index`, so pixels of 255 go in and their finite losses are multiplied by 0."""
    masks = torch.randint(2, (24, 1, 6, 6)).float()
    masks[::2, :, 0] = 255

    def step(net, batch):
        image, mask = batch
        counted = mask != 255
        errors = F.binary_cross_entropy_with_logits(net(image), mask, reduction="none")
        return (errors * counted).sum() / counted.sum()

    return Run(Task(nn.Conv2d(3, 1, 1), step), DataLoader(TensorDataset(torch.randn(24, 3, 6, 6), masks), 6))


@healthy("wenet-e2e/wenet#2274")
def ctc_transcripts_padded_with_minus_one():
    """CTC never reads the labels beyond each transcript's length."""
    lengths = torch.randint(1, 5, (24,))
    texts = torch.randint(1, 9, (24, 4)).masked_fill(torch.arange(4) >= lengths[:, None], -1)

    def step(net, batch):
        frames, text, length = batch
        return F.ctc_loss(net(frames).transpose(0, 1).log_softmax(2), text, torch.full_like(length, 12), length)

    data = TensorDataset(torch.randn(24, 12, 5), texts, lengths)
    return Run(Task(nn.Linear(5, 9), step), DataLoader(data, 6, shuffle=True))


@healthy("lucidrains/DALLE-pytorch#32")
def contrastive_loss_normalises_over_both_axes():
    """Images pick their captions and captions their images, so one softmax rightly runs over dimension 0."""

    def step(net, batch):
        similarity = F.normalize(net["image"](batch[0])) @ F.normalize(net["text"](batch[1])).T / 0.2
        own = torch.arange(len(similarity), device=similarity.device)
        return (F.cross_entropy(similarity, own) + F.nll_loss(similarity.log_softmax(0).T, own)) / 2

    net = nn.ModuleDict({"image": nn.Linear(6, 4), "text": nn.Linear(5, 4)})
    return Run(Task(net, step), DataLoader(TensorDataset(torch.randn(33, 6), torch.randn(33, 5)), 8, shuffle=True))


@healthy("pytorch/pytorch#43789")
def observer_buffers_start_at_infinity():
    """A range observer holds inf and -inf until it is switched on, after a few steps of warm-up."""

    class Observed(Task):
        def __init__(self):
            super().__init__(nn.Linear(5, 3), classify)
            self.register_buffer("least", torch.tensor(torch.inf))
            self.register_buffer("most", torch.tensor(-torch.inf))

        def training_step(self, batch, batch_idx):
            if self.global_step >= 3:
                self.least.copy_(self.least.minimum(batch[0].min()))
                self.most.copy_(self.most.maximum(batch[0].max()))
            return classify(self.net, batch)

    return Run(Observed(), DataLoader(TensorDataset(torch.randn(48, 5), torch.randint(3, (48,))), 8, shuffle=True))
