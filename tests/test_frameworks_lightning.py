"""Lightning's Trainer, in this process."""

import pytest
import torch
from replaying import Net, compare, on_each_device
from torch.utils.data import DataLoader

pytestmark = [on_each_device, pytest.mark.filterwarnings("ignore")]


def fitted(is_manual=False, averages=False, **options):
    import lightning

    class Learner(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.losses, self.automatic_optimization = Net(), [], not is_manual

        def training_step(self, x, index):
            if index == 5:
                return None  # which skips the batch
            loss = self.net(x).square().mean()
            self.log("loss", loss, on_epoch=True)
            self.losses.append(loss.detach())
            if is_manual:
                self.optimizers().zero_grad()
                self.manual_backward(loss)
                self.optimizers().step()
            return loss

        def validation_step(self, x):
            self.losses.append(self.net(x).sum().clone())

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.01)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    def scenario(device):
        model, loader = Learner(), DataLoader(torch.randn(58, 4), 5, shuffle=True)
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
        callbacks = (
            [lightning.pytorch.callbacks.WeightAveraging(use_buffers=False)] if averages else []
        )
        trainer = lightning.Trainer(
            accelerator=device, devices=1, max_epochs=4, callbacks=callbacks, **quiet, **options
        )
        trainer.fit(model, loader, DataLoader(torch.randn(30, 4), 5))
        return model, model.losses

    return scenario


@pytest.mark.parametrize(
    "options",
    [
        {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1},
        {"precision": "bf16-mixed"},
        {"precision": "16-mixed"},
        {"is_manual": True},
        {"averages": True},
    ],
    ids=lambda options: " ".join(map(str, *list(options.items())[:1])),
)
def test_the_model_and_its_optimizer_are_replayed(device, options):
    compare(fitted(**options), device, ["Net", "AdamW"], dtype=torch.float32)
