"""Training jobs outside transformers' models, on libraries' own code where PyPI has some.

A job gives its model, the samples of a step, and the loss for some of those samples. Every loss is a mean over samples.
"""

import contextlib

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn


class Job:
    batch = 8

    def sample(self, generator):
        raise NotImplementedError

    def samples(self, step):
        generator = torch.Generator().manual_seed(step)
        return [self.sample(generator) for _ in range(self.batch)]

    def collate(self, samples):
        return [torch.stack(column) for column in zip(*samples, strict=True)]

    def loss(self, model, *batch):
        return model(*batch)

    def optimizers(self, model):
        parameters = [p for p in model.parameters() if p.requires_grad]
        return [torch.optim.AdamW(parameters, lr=1e-4, fused=not any(p.is_complex() for p in parameters))]


def between(low, high, generator):
    return int(torch.randint(low, high + 1, (), generator=generator))


def import_torchvision():
    """PyPI's build cannot load its kernels beside a CPU-only torch. These models call none, but it needs two names."""
    if not torch.cuda.is_available():
        with contextlib.suppress(RuntimeError):
            for name in ("nms", "qnms"):
                torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")
    import torchvision

    return torchvision


class Detector(Job):
    """torchvision's RetinaNet, on images of different sizes with 1 to 8 boxes each."""

    batch = 4

    def build(self):
        vision = import_torchvision()
        layers = {
            "returned_layers": [2, 3, 4],
            "extra_blocks": vision.ops.feature_pyramid_network.LastLevelP6P7(256, 256),
        }
        backbone = vision.models.detection.backbone_utils.resnet_fpn_backbone(
            backbone_name="resnet18", weights=None, trainable_layers=5, **layers
        )
        return vision.models.detection.RetinaNet(backbone, 21, min_size=160, max_size=256)

    def sample(self, generator):
        size, count = [between(120, 200, generator) for _ in range(2)], between(1, 8, generator)
        corners = torch.rand(count, 2, generator=generator) * 60
        boxes = torch.cat([corners, corners + 20 + torch.rand(count, 2, generator=generator) * 40], 1)
        return torch.rand(3, *size, generator=generator), {
            "boxes": boxes,
            "labels": torch.randint(21, (count,), generator=generator),
        }

    def collate(self, samples):
        return [*map(list, zip(*samples, strict=True))]

    def loss(self, model, images, targets):
        return sum(model(images, targets).values())


class Classifier(Job):
    """timm's ResNet-18, on 32 images of 96 x 96."""

    batch = 32

    def build(self):
        import_torchvision()
        import timm

        return timm.create_model("resnet18", num_classes=100)

    def sample(self, generator):
        return torch.randn(3, 96, 96, generator=generator), torch.randint(100, (), generator=generator)

    def loss(self, model, images, labels):
        return F.cross_entropy(model(images), labels)


class Denoiser(Job):
    """diffusers' U-Net with attention, on 8 images of 32 x 32."""

    def build(self):
        import_torchvision()
        from diffusers import UNet2DModel

        down, up = ("DownBlock2D", "AttnDownBlock2D", "DownBlock2D"), ("UpBlock2D", "AttnUpBlock2D", "UpBlock2D")
        return UNet2DModel(
            32, block_out_channels=(64, 128, 128), layers_per_block=1, down_block_types=down, up_block_types=up
        )

    def sample(self, generator):
        return *torch.randn(2, 3, 32, 32, generator=generator), torch.randint(1000, (), generator=generator)

    def loss(self, model, images, noise, times):
        return F.mse_loss(model(images + noise, times).sample, noise)


class GraphNetwork(Job):
    """PyTorch Geometric's GIN, on 128 graphs of 20 to 60 nodes."""

    batch = 128

    def build(self):
        from torch_geometric.nn import GIN, global_add_pool

        class Regressor(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers, self.head = GIN(32, 256, 4), nn.Linear(256, 1)

            def forward(self, x, edges, graph_of_node, targets):
                pooled = global_add_pool(self.layers(x, edges), graph_of_node, targets.shape[0])
                return F.mse_loss(self.head(pooled)[:, 0] / 100, targets)

        return Regressor()

    def sample(self, generator):
        nodes = between(20, 60, generator)
        edges = torch.randint(nodes, (2, 2 * nodes), generator=generator)
        return torch.randn(nodes, 32, generator=generator), edges, torch.randn((), generator=generator)

    def collate(self, samples):
        nodes, edges, targets = zip(*samples, strict=True)
        counts = torch.tensor([*map(len, nodes)])
        shifted = [each + first for each, first in zip(edges, counts.cumsum(0) - counts, strict=True)]
        return (
            torch.cat(nodes),
            torch.cat(shifted, 1),
            torch.arange(len(nodes)).repeat_interleave(counts),
            torch.stack(targets),
        )


class _Dlrm(nn.Module):
    def __init__(self, tables, rows, width):
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(rows, width, mode="sum", sparse=True) for _ in range(tables))
        self.bottom = nn.Sequential(nn.Linear(13, 256), nn.ReLU(), nn.Linear(256, width), nn.ReLU())
        self.top = nn.Sequential(nn.Linear(width + (tables + 1) ** 2, 256), nn.ReLU(), nn.Linear(256, 1))
        for table in self.tables:
            nn.init.normal_(table.weight, std=0.05)

    def forward(self, dense, indices, offsets, clicks):
        dense = self.bottom(dense)
        vectors = torch.stack(
            [dense, *(table(*bags) for table, *bags in zip(self.tables, indices, offsets, strict=True))], 1
        )
        logits = self.top(torch.cat([dense, (vectors @ vectors.mT).flatten(1)], 1))
        return F.binary_cross_entropy_with_logits(logits[:, 0], clicks)


class Recommender(Job):
    """A DLRM with 8 tables of 100,000 x 64 and SparseAdam, on 1,024 rows with 1 to 20 lookups in each table."""

    batch, tables, rows = 1024, 8, 100_000

    def build(self):
        return _Dlrm(self.tables, self.rows, 64)

    def sample(self, generator):
        lengths = torch.randint(1, 21, (self.tables,), generator=generator)
        bags = torch.randint(self.rows, (int(lengths.sum()),), generator=generator).split(lengths.tolist())
        return torch.randn(13, generator=generator), bags, torch.rand((), generator=generator).round()

    def collate(self, samples):
        dense, bags, clicks = zip(*samples, strict=True)
        by_table = [*zip(*bags, strict=True)]
        offsets = [torch.tensor([0, *map(len, each[:-1])]).cumsum(0) for each in by_table]
        return torch.stack(dense), [*map(torch.cat, by_table)], offsets, torch.stack(clicks)

    def optimizers(self, model):
        dense = [*model.bottom.parameters(), *model.top.parameters()]
        return torch.optim.SparseAdam([*model.tables.parameters()], lr=1e-3), torch.optim.AdamW(
            dense, lr=1e-4, fused=True
        )


class FourierOperator(Job):
    """neuraloperator's FNO, on 16 fields of 64 x 64."""

    batch = 16

    def build(self):
        from neuralop.models import FNO

        return FNO(n_modes=(16, 16), in_channels=1, out_channels=1, hidden_channels=32)

    def sample(self, generator):
        return torch.randn(2, 1, 64, 64, generator=generator)

    def loss(self, model, fields, targets):
        return F.mse_loss(model(fields), targets)


class GradientPenalty(Job):
    """The critic's step of WGAN-GP, on 32 real and 32 generated images of 32 x 32. The script takes the gradient."""

    batch = 32

    def build(self):
        widths = (3, 64), (64, 128), (128, 256)
        layers = [each for pair in widths for each in (nn.Conv2d(*pair, 4, 2, 1), nn.LeakyReLU(0.2))]
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(256 * 16, 1))

    def sample(self, generator):
        return *torch.randn(2, 3, 32, 32, generator=generator), torch.rand(1, 1, 1, generator=generator)

    def loss(self, critic, real, fake, share):
        mixed = (share * real + (1 - share) * fake).requires_grad_()
        (grad,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
        return critic(fake).mean() - critic(real).mean() + 10 * (grad.flatten(1).norm(dim=1) - 1).square().mean()


class _Burgers(nn.Module):
    def __init__(self):
        super().__init__()
        hidden = [each for _ in range(4) for each in (nn.Linear(128, 128), nn.Tanh())]
        self.net = nn.Sequential(nn.Linear(2, 128), nn.Tanh(), *hidden, nn.Linear(128, 1))

    def forward(self, points):
        points = points.detach().requires_grad_()
        u = self.net(points)[:, 0]
        u_x, u_t = torch.autograd.grad(u.sum(), points, create_graph=True)[0].unbind(1)
        u_xx = torch.autograd.grad(u_x.sum(), points, create_graph=True)[0][:, 0]
        return (u_t + u * u_x - 0.01 * u_xx).square().mean() + (u - points[:, 0].sin()).square().mean()


class Physics(Job):
    """The residual of Burgers' equation at 8,192 points. `forward` takes the derivatives."""

    def build(self):
        return _Burgers()

    def sample(self, generator):
        return torch.rand(1024, 2, generator=generator)

    def collate(self, samples):
        return [torch.cat(samples)]


class _Recognizer(nn.Module):
    def __init__(self):
        super().__init__()
        self.front, self.head = nn.Conv1d(80, 256, 5, 2, 2), nn.Linear(512, 29)
        self.encoder = nn.LSTM(256, 256, 2, batch_first=True, bidirectional=True)

    def forward(self, frames, lengths, letters, num_letters):
        steps = self.front(frames.transpose(1, 2)).relu().transpose(1, 2)
        packed = rnn.pack_padded_sequence(steps, (lengths + 1) // 2, batch_first=True, enforce_sorted=False)
        steps, lengths = rnn.pad_packed_sequence(self.encoder(packed)[0])
        return F.ctc_loss(self.head(steps).log_softmax(2), letters, lengths, num_letters)


class Speech(Job):
    """A convolution and a packed two-way LSTM with CTC, on 32 utterances of 60 to 160 frames."""

    batch = 32

    def build(self):
        return _Recognizer()

    def sample(self, generator):
        frames = torch.randn(between(60, 160, generator), 80, generator=generator)
        return frames, torch.randint(1, 29, (between(5, 14, generator),), generator=generator)

    def collate(self, samples):
        columns = zip(*samples, strict=True)
        return [x for each in columns for x in (rnn.pad_sequence(each, True), torch.tensor([*map(len, each)]))]


class Segmenter(Job):
    """MONAI's 3D U-Net, on one volume of 96 x 64 x 64. DDP cannot split it, so its best is one rank alone."""

    batch = 1

    def build(self):
        import_torchvision()
        from monai.networks.nets import BasicUNet

        return BasicUNet(3, 1, 2, features=(16, 16, 32, 64, 128, 16))

    def sample(self, generator):
        return torch.randn(1, 96, 64, 64, generator=generator), torch.randint(2, (96, 64, 64), generator=generator)

    def loss(self, model, volumes, labels):
        return F.cross_entropy(model(volumes), labels)


class TitanLlama(Job):
    """torchtitan's Llama with 4 layers of width 256, whose rotary embedding is complex, on 8 x 256 tokens."""

    def build(self):
        import_torchvision()
        from torchtitan.models.llama3 import Transformer, TransformerModelArgs

        model = Transformer(TransformerModelArgs(dim=256, n_layers=4, n_heads=8, vocab_size=2048, max_seq_len=256))
        with torch.no_grad():
            model.init_weights()
        return model

    def sample(self, generator):
        return torch.randint(2048, (2, 256), generator=generator)

    def loss(self, model, tokens, labels):
        return F.cross_entropy(model(tokens).flatten(0, 1), labels.flatten())


JOBS = {
    "detector": Detector(),
    "timm": Classifier(),
    "diffusion": Denoiser(),
    "graphs": GraphNetwork(),
    "recommender": Recommender(),
    "fourier": FourierOperator(),
    "gan": GradientPenalty(),
    "physics": Physics(),
    "speech": Speech(),
    "3d": Segmenter(),
    "titan": TitanLlama(),
}
