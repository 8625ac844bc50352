"""The public surface as plain data, so that a release's can be stored and compared with today's."""

import argparse
import inspect
import re
from importlib import import_module

import lightning

MODULES = [
    "torchport",
    *(f"torchport.{name}" for name in ["adanet", "adanet.ensemble", "adanet.simple_dnn"]),
    *(f"torchport.{name}" for name in ["adanet.subnetwork", "cli", "demo", "estimator", "export"]),
    *(f"torchport.{name}" for name in ["metrics", "metrics.losses", "migrate", "models", "nn"]),
    *(f"torchport.{name}" for name in ["migrate.verification", "optim", "recipes", "runtime"]),
    *(f"torchport.{name}" for name in ["runtime.checkpoints", "trainers"]),
    "torchport_compat",
    *(f"torchport_compat.{name}" for name in ["checkpoint", "checkpoint.roles", "errors"]),
    *(f"torchport_compat.{name}" for name in ["mapping", "recipes"]),
]
COMMANDS = ["convert", "demo", "export", "fit", "inspect", "recipe", "verify"]


def describe_module(name):
    """Each public name, with a function's parameters or a class's members."""
    module = import_module(name)
    own = [n for n, v in vars(module).items() if getattr(v, "__module__", None) == name]
    names = getattr(module, "__all__", [n for n in own if not n.startswith("_")])
    return {name: describe(getattr(module, name)) for name in names}


def describe(value):
    if inspect.isclass(value):
        ours = [base for base in value.__mro__ if base.__module__.startswith("torchport")]
        names = {n for base in ours for n in vars(base) if n == "__init__" or n[0] != "_"}
        return {name: parameters(getattr(value, name, None)) for name in sorted(names)}
    return parameters(value)


def parameters(function):
    """`name`, `name=default`, `*args`, `**kwargs` and a bare `*`; None for what is no function."""
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        return None
    found = []
    for p in inspect.signature(function).parameters.values():
        if p.kind is p.KEYWORD_ONLY and not any(text.startswith("*") for text in found):
            found.append("*")
        stars = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**"}.get(p.kind, "")
        default = "" if p.default is p.empty else "=" + re.sub(r" at 0x\w+", "", repr(p.default))
        found.append(f"{stars}{p.name}{default}")
    return found


def describe_command(name):
    parser = argparse.ArgumentParser()
    import_module(f"torchport.cli.{name}").configure(parser)
    return sorted(flags(parser))


def flags(parser):
    for action in parser._actions:
        yield from action.option_strings
        if isinstance(action, argparse._SubParsersAction):
            yield from (f"{n} {flag}" for n, sub in action.choices.items() for flag in flags(sub))


def state_keys():
    """Checkpoints store each callback's state under these."""
    classes = {
        f"{module}.{name}": value
        for module in MODULES
        for name in describe_module(module)
        if inspect.isclass(value := getattr(import_module(module), name))
        and issubclass(value, lightning.Callback)
    }
    return {name: object.__new__(kind).state_key for name, kind in classes.items()}
