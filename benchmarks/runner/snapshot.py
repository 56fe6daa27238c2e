"""All that a workload's step starts from, carried from one process to another."""

import torch
from torch import nn
from torch.utils._pytree import tree_map_only


def holdings(loop, kind):
    """The objects of a kind among the frame's variables, or held by a trainer that is."""
    found = {}
    for name, value in dict(loop.f_locals).items():
        found[name] = value
        if type(value).__module__ == loop.f_globals["__name__"]:
            found |= {f"{name}.{attribute}": held for attribute, held in vars(value).items()}
    first_names = {}
    for name in sorted(found):
        if isinstance(found[name], kind):
            first_names.setdefault(id(found[name]), name)
    return {name: found[name] for name in first_names.values()}


def take(loop, batch):
    """Only reads, so that it gives no guard a reason to fail."""
    optimizers = holdings(loop, torch.optim.Optimizer)
    tensors = _tensors(loop)
    known = {id(tensor) for tensor in tensors.values()}
    if not optimizers or any(id(p) not in known for o in optimizers.values() for p in weights(o)):
        raise SystemExit("the script's loop does not show its optimizers and all that they train")
    snapshot = {
        "batch": batch,
        "tensors": tensors,
        "optimizers": {name: optimizer.state_dict() for name, optimizer in optimizers.items()},
        "scales": scales(loop),
        "generator": torch.get_rng_state(),
        "cuda_generator": torch.cuda.get_rng_state() if torch.cuda.is_available() else None,
    }
    return tree_map_only(torch.Tensor, lambda t: t.detach().to("cpu", copy=True), snapshot)


def restore(loop, snapshot):
    """Gives the batch. Every value is the snapshot's, in this process's precision."""
    with torch.no_grad():
        for name, tensor in _tensors(loop).items():
            tensor.copy_(snapshot["tensors"][name])
    for name, optimizer in holdings(loop, torch.optim.Optimizer).items():
        optimizer.load_state_dict(snapshot["optimizers"][name])
    for name, scaler in holdings(loop, torch.amp.GradScaler).items():
        scaler.load_state_dict(scaler.state_dict() | {"scale": snapshot["scales"][name]})
    torch.set_rng_state(snapshot["generator"])
    if torch.cuda.is_available():
        torch.cuda.set_rng_state(snapshot["cuda_generator"])
    return tree_map_only(torch.Tensor, _in_default_precision, snapshot["batch"])


def scales(loop):
    return {name: s.get_scale() for name, s in holdings(loop, torch.amp.GradScaler).items()}


def weights(optimizer):
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _tensors(loop):
    return {
        f"{owner}.{name}": tensor
        for owner, module in holdings(loop, nn.Module).items()
        for name, tensor in (*module.named_parameters(), *module.named_buffers())
    }


def _in_default_precision(tensor):
    return tensor.to(torch.get_default_dtype()) if tensor.is_floating_point() else tensor
