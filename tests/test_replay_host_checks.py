"""What PyTorch does otherwise under a recorder, or checks on the host, is left to PyTorch."""

import math
import warnings

import pytest
import torch
from replaying import Net, batch, compare, entry, on_each_device, train
from torch import linalg
from torch.utils import _python_dispatch

pytestmark = on_each_device


def count_then_pop(hidden):
    modes = [_python_dispatch._pop_mode() for _ in range(torch._C._len_torch_dispatch_stack())]
    for mode in reversed(modes):
        _python_dispatch._push_mode(mode)
    return "text"


TEXTS = {
    "f-string": lambda h: f"means: {h.mean(0)}",
    "format": lambda h: "{}".format(h[0]),  # noqa: UP032
    "percent": lambda h: "%s" % (h,),  # noqa: UP031
    "repr": lambda h: f"{h!r}",
    "method": lambda h: h.__repr__(),
    "the script's own count of modes": count_then_pop,
}


@pytest.mark.parametrize("name", TEXTS)
def test_a_tensor_can_be_formatted_while_its_call_is_recorded(device, name):
    def scenario(device):
        seen = []

        def extra(self, hidden):
            text = TEXTS[name](hidden.detach())
            seen.append(text)
            return hidden

        return train(Net(extra).to(device), device), seen

    compare(scenario, device, "Linear")
    assert entry("Net").replayed == 0


def test_torchs_own_message_about_a_bad_batch_reaches_the_script(device):
    def scenario(device):
        model = Net(lambda self, h, scale: torch.distributions.Normal(h, scale).mean).to(device)
        seen = []
        for step in range(40):
            scale = torch.full((6,), -1.0 if step > 10 and step % 3 else 1.0, device=device)
            try:
                seen.append(model(batch(device), scale))
            except ValueError as error:
                seen.append(str(error))
        return seen, model

    seen, _ = compare(scenario, device)
    assert "tensor([[-1." in seen[-2]


SINGULAR_VALUES = {
    "svd": lambda m: linalg.svd(m).S,
    "eigh": lambda m: linalg.eigh(m @ m.T).eigenvalues,
    "pinv": linalg.pinv,
    "cond": linalg.cond,
    "rank": linalg.matrix_rank,
    "matrix_norm": lambda m: linalg.matrix_norm(m, 2),
    "least": lambda m: linalg.matrix_norm(m, ord=-2),
    "norm": lambda m: linalg.norm(m, 2),
    "norm over two dimensions": lambda m: linalg.norm(m[None], ord="nuc", dim=(1, 2)),
    "nuclear": lambda m: torch.norm(m, p="nuc"),
}
REJECTING = {
    **SINGULAR_VALUES,
    "cholesky": lambda m: torch.cholesky(m @ m.T + torch.eye(8, device=m.device)),
    "histogram": lambda m: torch.histogram(m.cpu(), 3).hist.to(m.device),
    "quantile": lambda m: torch.quantile(m.cpu(), m[0, 0].cpu() * 0 + 0.5).to(m.device),
    "lookup": lambda m: torch.ones(3).gather(0, 7 * m[0].cpu().isnan().long()).to(m.device),
    "draw": lambda m: torch.multinomial(m[0].cpu().abs(), 2).to(m),
}


@pytest.mark.parametrize("name", REJECTING)
def test_a_bad_matrix_meets_the_handler_and_good_ones_keep_every_bit(device, name):
    def extra(self, hidden, matrix):
        try:
            return hidden * REJECTING[name](matrix).sum().nan_to_num()
        except RuntimeError:
            return hidden

    def scenario(device):
        model, results = Net(extra).to(device), []
        for step in range(16):
            matrix = torch.randn(8, 8).to(device) * (math.nan if step == 13 else 1)
            results.append(model(batch(device), matrix))
        return results, model

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # `torch.cholesky` is deprecated
        compare(scenario, device)


def test_a_handler_does_not_keep_lookups_and_draws_on_the_device_from_being_replayed(device):
    def extra(self, hidden):
        try:
            return torch.dropout(hidden, 0.5, True).gather(1, hidden.argsort(1))
        except RuntimeError:
            return hidden

    compare(lambda device: train(Net(extra).to(device), device), device, "Net", 1e-12)


def test_other_norms_and_quantiles_are_replayed(device):
    def extra(self, h):
        norms = linalg.norm(h, 2, dim=1, keepdim=True) + linalg.norm(h[0], 2) + linalg.norm(h)
        return h / (norms + linalg.matrix_norm(h, 1)) + torch.quantile(h.detach(), 0.5)

    compare(lambda device: train(Net(extra).to(device), device), device, "Net", 1e-12)
