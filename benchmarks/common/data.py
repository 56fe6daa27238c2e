"""Seeded synthetic images, made a batch at a time so that loading is never the bottleneck."""

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset

CLASSES = 10


class Images(Dataset):
    """`length` labelled images in [-1, 1]: a pattern for each class, plus noise.

    Only `pool` of them are distinct. With `augment`, each gets a padded random crop and a flip.
    """

    def __init__(self, length, side, *, seed, augment=False, pool=1024):
        self.length = length
        self.side = side
        self.margin = side // 8 if augment else 0
        patterns = torch.rand(CLASSES, 3, side, side, generator=torch.Generator().manual_seed(0))
        generator = torch.Generator().manual_seed(seed + 1)
        self.labels = torch.randint(CLASSES, (pool,), generator=generator)
        noise = torch.rand(pool, 3, side, side, generator=generator)
        images = 0.5 * patterns[self.labels] + 1.5 * noise - 1
        self.images = F.pad(images, [self.margin] * 4)

    def __len__(self):
        return self.length

    def __getitems__(self, indices):
        rows = torch.tensor(indices) % len(self.labels)
        if not self.margin:
            return self.images[rows], self.labels[rows]
        top, left = torch.randint(2 * self.margin + 1, (2, len(rows)))
        windows = self.images.unfold(2, self.side, 1).unfold(3, self.side, 1)
        crops = windows[rows, :, top, left]
        flipped = torch.rand(len(rows), 1, 1, 1) < 0.5
        return torch.where(flipped, crops.flip(3), crops).contiguous(), self.labels[rows]


def already_collated(batch):
    return batch


def make_loader(dataset, batch, options, **settings):
    """A pinned loader over a data set whose `__getitems__` returns a whole batch."""
    return DataLoader(
        dataset,
        batch,
        collate_fn=already_collated,
        num_workers=options.workers,
        pin_memory=torch.cuda.is_available(),
        **settings,
    )


def cifar_loader(size, batches, options, *, train, seed=0):
    """`batches` batches of `size.batch` images, except that the last has `size.last_batch`."""
    length = (batches - 1) * size.batch + min(size.last_batch, size.batch)
    images = Images(length, size.side, seed=options.seed + 2 * seed + train, augment=train)
    return make_loader(images, size.batch, options, shuffle=train)
