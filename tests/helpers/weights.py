import torch


def weights(module):
    """A copy of the parameters, on the CPU."""
    return {name: value.detach().cpu().clone() for name, value in module.named_parameters()}


def snapshot(module):
    """A copy of the parameters and the buffers."""
    return {name: value.clone() for name, value in module.state_dict().items()}


def assert_same_weights(one, other, *, atol=0.0, rtol=0.0):
    """Compare two modules, or any nesting of tensors, by default to the last bit."""
    one, other = (x.state_dict() if isinstance(x, torch.nn.Module) else x for x in (one, other))
    assert len(one), "there are no weights to compare"
    torch.testing.assert_close(one, other, atol=atol, rtol=rtol)
