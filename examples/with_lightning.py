"""ResNet-18 on 32x32 images, under Lightning's Trainer."""

import lightning
import shared
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


def convolution(inputs, outputs, side, stride):
    layer = nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.first = convolution(inputs, outputs, 3, stride)
        self.second = convolution(outputs, outputs, 3, 1)
        self.shortcut = convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return F.relu(self.second(F.relu(self.first(x))) + self.shortcut(x))


class ResNet18(nn.Module):
    def __init__(self, width):
        super().__init__()
        widths = [width * factor for factor in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
        self.stem = convolution(3, width, 3, 1)
        self.blocks = nn.Sequential(*map(Block, widths, widths[1:]))
        self.head = nn.Linear(widths[-1], 10)

    def forward(self, x):
        return self.head(self.blocks(F.relu(self.stem(x))).mean((2, 3)))


class Classifier(lightning.LightningModule):
    def __init__(self, width, steps):
        super().__init__()
        self.network = ResNet18(width)
        self.stopwatch = shared.Stopwatch(steps)

    def training_step(self, batch):
        images, labels = batch
        loss = F.cross_entropy(self.network(images), labels)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        images, labels = batch
        accuracy = (self.network(images).argmax(1) == labels).float().mean()
        self.log("accuracy", accuracy, sync_dist=True)

    def on_train_batch_end(self, outputs, batch, index):
        self.stopwatch()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.05, momentum=0.9, weight_decay=5e-4)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, self.trainer.max_steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def main():
    options = shared.parse(
        __doc__, devices=(1, 2, 4, 8), precision=("32", "16-mixed", "bf16-mixed")
    )
    width, batch = (4, 8) if options.tiny else (64, 64)
    model = Classifier(width, options.steps)
    workers = {} if options.tiny else {"num_workers": 2, "pin_memory": torch.cuda.is_available()}
    images = shared.images(options.steps * batch * options.devices)
    trainer = lightning.Trainer(
        devices=options.devices,
        precision=options.precision,
        max_steps=options.steps,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    training = DataLoader(images, batch, shuffle=True, **workers)
    trainer.fit(model, training, DataLoader(shared.images(8 * batch), batch))
    if trainer.is_global_zero:
        model.stopwatch.finish(model, options)


if __name__ == "__main__":
    main()
