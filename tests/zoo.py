"""Tiny real models of every kind that haltwise accepts, each with a batch of inputs."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

ROWS, CLASSES, VOCABULARY = 7, 3, 40
LENGTHS = torch.tensor([9, 3, 7, 2, 5, 9, 4])
TEXT = {"vocab_size": VOCABULARY, "num_labels": CLASSES, "initializer_range": 0.2}
LAYERS = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}


def real_tokens():
    return torch.arange(9) < LENGTHS[:, None]


def tokens():
    return {
        "input_ids": torch.randint(1, VOCABULARY, (ROWS, 9)) * real_tokens(),
        "attention_mask": real_tokens().long(),
    }


def images(side=16, channels=3):
    return torch.randn(ROWS, channels, side, side)


class Skips(nn.Module):
    """A long skip, an in-place step, a functional activation and a second input."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        self.middle = nn.Conv2d(8, 8, 3, padding=1)
        self.norm = nn.BatchNorm2d(8)
        self.last = nn.Conv2d(8, 8, 3, padding=1)
        self.out = nn.Linear(8, CLASSES)

    def forward(self, image, *, bias):
        first = F.relu(self.stem(image), inplace=True)
        x = self.norm(self.middle(first)).relu_()
        return self.out((self.last(x) + first).mean((2, 3))) + bias


class Encoder(nn.Module):
    """torch's own transformer, with a mask that flags the padding."""

    def __init__(self, batch_first):
        super().__init__()
        self.batch_first = batch_first
        self.embed = nn.Embedding(VOCABULARY, 16)
        layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=batch_first)
        self.encoder = nn.TransformerEncoder(layer, 3, enable_nested_tensor=batch_first)
        self.out = nn.Linear(16, CLASSES)

    def forward(self, ids, padding_mask):
        x = self.embed(ids if self.batch_first else ids.T)
        x = self.encoder(x, src_key_padding_mask=padding_mask)
        return self.out(x[:, 0] if self.batch_first else x[0])


class Folded(nn.Module):
    """Carries a tensor whose first axis is rows times four past every block."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))
        self.out = nn.Linear(8, CLASSES)

    def forward(self, x):
        side = x.reshape(-1, 2).tanh()
        for layer in self.layers:
            x = layer(x).relu() + side.reshape(-1, 8)
        return self.out(x)


class Branching(nn.Module):
    """Its control flow reads the data, which torch.export cannot follow."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(3)))
        self.out = nn.Linear(8, CLASSES)

    def forward(self, x):
        if x.abs().max() > 1e6:
            x = x.clamp(-1e6, 1e6)
        return self.out(self.layers(x))


def mlp():
    layers = [nn.Linear(8, 16), nn.ReLU(), nn.Dropout(0.5), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, CLASSES)]
    return nn.Sequential(*layers), torch.randn(ROWS, 8)


def cnn():
    blocks = [[nn.Conv2d(a, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(2)] for a in (3, 8, 8)]
    layers = [layer for block in blocks for layer in block]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32, CLASSES)), images()


def bert(kind=transformers.BertForSequenceClassification):
    return kind(transformers.BertConfig(**TEXT, **LAYERS, intermediate_size=32)), tokens()


def distilbert():
    config = transformers.DistilBertConfig(**TEXT, dim=16, n_layers=3, n_heads=2, hidden_dim=32)
    return transformers.DistilBertForSequenceClassification(config), tokens()


def llama():
    config = transformers.LlamaConfig(**TEXT, **LAYERS, intermediate_size=32, pad_token_id=0)
    return transformers.LlamaForSequenceClassification(config), tokens()


def vit():
    config = transformers.ViTConfig(**LAYERS, intermediate_size=32, image_size=16, patch_size=4, num_labels=CLASSES)
    return transformers.ViTForImageClassification(config), {"pixel_values": images()}


def dinov2():
    config = transformers.Dinov2Config(**LAYERS, image_size=32, patch_size=4)
    return transformers.Dinov2Model(config), {"pixel_values": images()}


def hf_resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 2], num_labels=CLASSES)
    return transformers.ResNetForImageClassification(config), {"pixel_values": images(32)}


def zoo(package, name, side, **options):
    library = pytest.importorskip(package, reason="run by `make test-zoo`")
    create = library.create_model if package == "timm" else library.models.get_model
    return create(name, num_classes=CLASSES, **options), images(side)


BUILDERS = {
    "mlp": mlp,
    "cnn": cnn,
    "skips": lambda: (Skips(), {"image": images(), "bias": torch.randn(ROWS, CLASSES)}),
    "batch-first": lambda: (Encoder(True), (tokens()["input_ids"], ~real_tokens())),
    "length-first": lambda: (Encoder(False), (tokens()["input_ids"], ~real_tokens())),
    "folded": lambda: (Folded(), torch.randn(ROWS, 8)),
    "branching": lambda: (Branching(), torch.randn(ROWS, 8)),
    "bert": bert,
    "bert-headless": lambda: bert(transformers.BertModel),
    "distilbert": distilbert,
    "llama": llama,
    "vit": vit,
    "dinov2-headless": dinov2,
    "hf-resnet": hf_resnet,
    "timm-resnet": lambda: zoo("timm", "resnet10t", 32),
    "timm-vit": lambda: zoo("timm", "vit_tiny_patch16_224", 32, img_size=32, depth=3),
    "timm-convnext": lambda: zoo("timm", "convnext_atto", 32),
    "torchvision-resnet": lambda: zoo("torchvision", "resnet18", 32),
    "torchvision-mobilenet": lambda: zoo("torchvision", "mobilenet_v3_small", 32),
}


def build(name):
    torch.manual_seed(0)
    model, inputs = BUILDERS[name]()
    return model.eval(), inputs


def call(model, inputs):
    """The model's main output, called as its owner would."""
    with torch.no_grad():
        if isinstance(inputs, dict):
            output = model(**inputs)
        else:
            output = model(*inputs) if isinstance(inputs, tuple) else model(inputs)
    return output if isinstance(output, torch.Tensor) else output[0]
