"""Classification accuracy."""


def top1_and_top5(logits, labels):
    """Both accuracies in per cent, as tensors on the logits' device."""
    hits = logits.topk(5, dim=1).indices.eq(labels.unsqueeze(1))
    scale = 100 / len(labels)
    return hits[:, :1].float().sum() * scale, hits.float().sum() * scale
