"""The staged update against the loss as one formula, on diffusers' own modules."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from tiny_models import noise
from tiny_vaes import build_vae

from surestep.train.config.settings import LossSettings, TrainerSettings
from surestep.train.data.loading import Batch
from surestep.train.losses import lpips as lpips_module
from surestep.train.losses.discriminators import build_discriminators
from surestep.train.losses.lpips import Lpips
from surestep.train.ranks import Ranks
from surestep.train.trainer import Trainer
from surestep.utils.metrics import distance

WHOLE_LOSS = {
    "disc_start": 0,
    "logvar_init": 0.3,
    "kl_weight": 0.01,
    "l2_loss_weight": 0.1,
    "perceptual_weight": 0.7,
    "disc_factor": 0.8,
    "disc_weight": 0.5,
    "disc_num_layers": 2,
    "outlier_penalty_loss_r": 1.0,
    "outlier_penalty_loss_weight": 100.0,
}
LEARNING_RATE = 1e-3


@pytest.fixture(autouse=True)
def gradients(inference):
    with torch.enable_grad():
        yield


def make_trainer(vae, settings=None, device="cpu", **changes):
    loss = LossSettings(**WHOLE_LOSS | changes)
    torch.manual_seed(0)
    lpips = Lpips(None) if loss.perceptual_weight else None
    settings, ranks = TrainerSettings(**settings or {}), Ranks(torch.device(device))
    with pytest.MonkeyPatch.context() as smaller:  # The whole clip discriminator is slow in fp64 and fp16.
        smaller.setattr("surestep.train.losses.discriminators.CLIP_BLOCKS", loss.disc_num_layers)
        return Trainer(vae, lpips, loss, settings, ranks, LEARNING_RATE, 0.9)


def make_batch(frames=9, samples=2, seed=0, dtype=torch.float64):
    clips = noise(samples, 3, frames, 16, 16, seed=seed).tanh().to(dtype)
    return Batch(clips, [10 * seed + 2 * at for at in range(samples)])


class Plain:
    """One graph for the whole loss, and torch's own optimizers."""

    def __init__(self, trainer, **changes):
        self.vae, self.discriminators, self.lpips = copy.deepcopy(
            (trainer.vae, trainer.discriminators, trainer.lpips)
        )
        self.loss = LossSettings(**WHOLE_LOSS | changes)
        self.adams = [
            torch.optim.AdamW(model.parameters(), LEARNING_RATE, (0.9, 0.999), weight_decay=0.05)
            for model in (self.vae, self.discriminators)
        ]

    def forward(self, batch, draw):
        mean, log_variance = self.vae.encoder(batch.clips)[0].chunk(2, 1)
        draws = [
            torch.randn(mean.shape[1:], generator=torch.Generator().manual_seed(s ^ draw))
            for s in batch.seeds
        ]
        latent = mean + (0.5 * log_variance).exp() * torch.stack(draws)
        return self.vae.decoder(latent)[0], mean, log_variance

    def vae_loss(self, batch, step):
        loss, (y, mean, log_variance) = self.loss, self.forward(batch, 0)
        real, fake = (clips.transpose(1, 2).flatten(0, 1) for clips in (batch.clips, y))
        error = (real - fake).abs() + loss.l2_loss_weight * (real - fake) ** 2
        if self.lpips is not None:
            error = error + loss.perceptual_weight * self.lpips(real, fake).view(-1, 1, 1, 1)
        nll = (error / math.exp(loss.logvar_init) + loss.logvar_init).sum() / len(real)
        kl = 0.5 * (mean**2 + log_variance.exp() - 1 - log_variance).sum() / len(mean)
        reach = loss.outlier_penalty_loss_r * mean.std((3, 4), keepdim=True)
        outliers = ((mean - mean.mean((3, 4), keepdim=True)).abs() - reach).clamp_min(0).mean()
        assert outliers > 0
        g_loss = -sum(discriminator(y).mean() for discriminator in self.discriminators.values())
        last = self.vae.decoder.conv_out.conv.weight
        norms = [torch.autograd.grad(term, last, retain_graph=True)[0].norm() for term in (nll, g_loss)]
        weight = loss.disc_weight * (norms[0] / (norms[1] + 1e-4)).clamp(0, 1e4)
        adversarial = weight * loss.disc_factor * (step >= loss.disc_start) * g_loss
        return nll + loss.kl_weight * kl + adversarial + loss.outlier_penalty_loss_weight * outliers

    def discriminator_loss(self, batch, step):
        fake = self.forward(batch, 1)[0].detach()
        penalty = (lambda x: F.relu(1 + x)) if self.loss.disc_loss == "hinge" else F.softplus
        halves = (
            penalty(-discriminator(batch.clips)).mean() + penalty(discriminator(fake)).mean()
            for discriminator in self.discriminators.values()
        )
        return self.loss.disc_factor * (step >= self.loss.disc_start) * sum(halves) / 2

    def update(self, batch, step):
        for offset, (adam, loss_of) in enumerate(
            zip(self.adams, (self.vae_loss, self.discriminator_loss), strict=True)
        ):
            adam.zero_grad()
            loss_of(batch, step + offset).backward()
            adam.step()


def gradients_of(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


def weights_of(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


@pytest.mark.parametrize(("frames", "disc_loss"), [(17, "hinge"), (1, "vanilla")])
def test_the_whole_loss_has_the_plain_gradients(frames, disc_loss, monkeypatch):
    monkeypatch.setattr(lpips_module, "PIXELS_AT_ONCE", 5 * 16 * 16)
    # One convolution for each head: both sides share the network, and fp64 makes the whole of it slow.
    monkeypatch.setattr(lpips_module, "_LEVELS", [level[:1] for level in lpips_module._LEVELS])
    trainer = make_trainer(build_vae("cogvideox", torch.float64), disc_loss=disc_loss)
    plain, batch = Plain(trainer, disc_loss=disc_loss), make_batch(frames)
    scalars, _ = trainer.backward_vae(batch, 1.0, is_adversarial=True)
    (total := plain.vae_loss(batch, 0)).backward(inputs=list(plain.vae.parameters()))
    assert 0 < scalars["d_weight"] < 0.5e4 and distance(scalars["total_loss"], total) < 1e-10
    assert distance(gradients_of(trainer.vae), gradients_of(plain.vae)) < 1e-10
    scalars = trainer.backward_discriminators(batch, 1.0)
    (total := plain.discriminator_loss(batch, 1)).backward()
    assert distance(scalars["disc_loss"], total) < 1e-10
    assert distance(gradients_of(trainer.discriminators), gradients_of(plain.discriminators)) < 1e-10


def test_updates_follow_the_plain_ones_into_the_gan_phase():
    changes = {"disc_start": 3, "perceptual_weight": 0}
    trainer = make_trainer(build_vae("cogvideox", torch.float64), **changes)
    plain, start = Plain(trainer, **changes), weights_of(trainer.vae)
    average, logged = start, []
    for update in range(3):
        batch = make_batch(seed=update, samples=1)
        logged.append(trainer.update([batch], 2 * update).scalars.keys() & {"g_loss", "disc_loss"})
        plain.update(batch, 2 * update)
        average = 0.9 * average + 0.1 * weights_of(plain.vae)
    assert logged == [set(), {"disc_loss"}, {"g_loss", "disc_loss"}]
    # Adam magnifies the rounding in gradients that are zero but for it.
    assert distance(weights_of(trainer.vae) - start, weights_of(plain.vae) - start) < 1e-5
    assert distance(weights_of(trainer.discriminators), weights_of(plain.discriminators)) < 1e-7
    assert distance(torch.cat([weight.flatten() for weight in trainer.ema.values()]), average) < 1e-7


def test_offloading_changes_neither_the_updates_nor_the_checkpoint(offloading_gpu, device):
    def run(pressure):
        offloading_gpu.pressure = pressure
        vae = build_vae("cogvideox", torch.float64)
        trainer = make_trainer(vae, device=device, perceptual_weight=0, disc_num_layers=1)
        batch = Batch(make_batch(samples=1).clips.to(device), [0])
        for step in (0, 2):
            assert trainer.update([batch], step).was_taken
        is_offloaded = any(not moment.numel() for moment in trainer.optimizers["vae"].moments())
        saved = trainer.state_dict()
        moments = [moment["exp_avg"] for moment in saved["optimisers"]["vae"]["moments"].values()]
        parts = saved["state_dict"].values(), saved["ema"].values(), moments
        return is_offloaded, [torch.cat([tensor.flatten() for tensor in part]) for part in parts]

    was_offloaded, expected = run(pressure=0)
    assert not was_offloaded and offloading_gpu.downloads == 0
    was_offloaded, found = run(pressure=1)
    assert was_offloaded
    for ours, theirs in zip(found, expected, strict=True):
        # cuDNN may sum in another order each time, and Adam magnifies that.
        assert distance(ours, theirs) < 1e-7 if ours.is_cuda else torch.equal(ours, theirs)


def test_accumulating_equals_a_larger_batch():
    whole = make_batch()
    halves = [Batch(whole.clips[at : at + 1], whole.seeds[at : at + 1]) for at in range(2)]
    trainers = [
        make_trainer(build_vae("wan", torch.float64), disc_factor=0, perceptual_weight=0) for _ in range(2)
    ]
    updates = [
        trainer.update(batches, 0) for trainer, batches in zip(trainers, ([whole], halves), strict=True)
    ]
    assert updates[0].scalars == pytest.approx(updates[1].scalars, rel=1e-5)
    first, second = (trainer.state_dict()["optimisers"]["vae"]["moments"] for trainer in trainers)
    assert distance(*(moments["encoder.conv_in.weight"]["exp_avg"] for moments in (first, second))) < 1e-10


@pytest.mark.parametrize(("algorithm", "order"), [("norm", 2), ("value", math.inf)])
def test_gradients_are_clipped(algorithm, order):
    settings = {"gradient_clip_val": 0.5, "gradient_clip_algorithm": algorithm}
    trainer = make_trainer(build_vae("magvit", torch.float64), settings, disc_factor=0, perceptual_weight=0)
    trainer.update([make_batch()], 0)
    moments = trainer.state_dict()["optimisers"]["vae"]["moments"].values()
    gradient = torch.cat([moment["exp_avg"].flatten() for moment in moments]) / (1 - 0.9)
    assert gradient.norm(order).item() == pytest.approx(0.5, rel=1e-4)


def test_a_step_that_is_not_finite_is_skipped_and_counted():
    trainer = make_trainer(build_vae("cogvideox"), perceptual_weight=0)
    before, bad = (
        (weights_of(trainer.vae), weights_of(trainer.discriminators)),
        make_batch(dtype=torch.float32),
    )
    bad.clips[0, 0, 0, 0, 0] = math.nan
    assert not trainer.update([bad], 0).was_taken
    assert all(map(torch.equal, before, (weights_of(trainer.vae), weights_of(trainer.discriminators))))
    assert trainer.update([make_batch(dtype=torch.float32)], 2).was_taken
    assert [optimizer.skipped for optimizer in trainer.optimizers.values()] == [1, 1]
    assert weights_of(trainer.vae).isfinite().all()


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.2), ("16", 0.05)])
def test_half_precision_is_near_full(precision, tolerance, device):
    def run(precision):
        trainer = make_trainer(build_vae("cogvideox"), {"precision": precision}, device, disc_num_layers=1)
        batch = make_batch(samples=1, dtype=torch.float32)
        scalars, _ = trainer.backward_vae(
            Batch(batch.clips.to(device), batch.seeds), 1.0, is_adversarial=True
        )
        return gradients_of(trainer.vae) / trainer.optimizers["vae"].scaler.get_scale(), scalars["d_weight"]

    for found, expected in zip(run(precision), run("32"), strict=True):
        assert 0 < distance(found, expected) < tolerance


def test_the_discriminators_have_the_published_sizes():
    counts = [
        sum(weight.numel() for weight in discriminator.parameters())
        for discriminator in build_discriminators(3).values()
    ]
    assert counts == [2_765_633, 3_599_425 - 512]  # less a norm that EasyAnimate never applies


@pytest.mark.parametrize("layers", [1, 4])
def test_disc_num_layers_sizes_only_the_frame_discriminator(layers):
    with torch.device("meta"):
        frames, clips = (
            sum(map(torch.numel, one.parameters())) for one in build_discriminators(layers).values()
        )
    assert frames != 2_765_633 and clips == 3_599_425 - 512


def test_lpips_has_a_finite_gradient_where_every_feature_is_zero():
    lpips = Lpips(None)
    black = lpips.shift.expand(1, 3, 16, 16).clone().requires_grad_()
    (apart := lpips(noise(1, 3, 16, 16), black)).backward()
    assert apart > 0 and black.grad.isfinite().all() and lpips(black, black) == 0
