"""The public surface, as one line for each promise. `python -m tests.support.api` prints it."""

import dataclasses
import inspect

import typer

import expstore
from expstore.cli.app import app
from expstore.convert.committing import Imported
from expstore.convert.exporting import Exported
from expstore.dataset.rings.batches import Batches
from expstore.rollout.recorders.recorder import Recorder
from expstore.rollout.recorders.vector_recorder import VectorRecorder
from expstore.rollout.simulators.foreign import ForeignRecorder
from expstore.schema.columns import Column, Schema
from expstore.upkeep.compaction import Compacted
from expstore.upkeep.repairing import Repair
from expstore.upkeep.vacuuming import Vacuumed
from expstore.writer.options import WriterOptions
from tests.support.batches import ROOT

PROTOCOLS = ("__len__", "__enter__", "__bool__")
ADAPTERS = "adapters."
CONSTRUCTED_CLASSES = (
    "Act",
    "Codec",
    "RingBuffer",
    "Prioritized",
    "Mixture",
    "Goal",
    "MixedBatches",
)
# Users get these from a call, and never import them.
RETURNED_CLASSES = (
    *(Recorder, VectorRecorder, ForeignRecorder, Batches, Schema, Column),
    *(Compacted, Vacuumed, Repair, Imported, Exported),
)


def parameters(name, function):
    """What a call must give is one line, so that a new required parameter changes it."""
    found = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    required = [p.name for p in found if p.default is p.empty and p.kind < p.VAR_KEYWORD]
    yield f"{name}({', '.join(required)})"
    for position, p in enumerate(found):
        if p.default is not p.empty:
            place = f" at {position}" if p.kind < p.KEYWORD_ONLY else ""
            yield f"{name} {p.name}={p.default!r}{place}"


def members(kind):
    for name in sorted(dir(kind)):
        owner = next(base for base in kind.__mro__ if name in vars(base))
        if owner.__module__.startswith("expstore") and (name[0] != "_" or name in PROTOCOLS):
            member, title = getattr(kind, name), f"{kind.__name__}.{name}"
            yield from parameters(title, member) if callable(member) else [title]
    if dataclasses.is_dataclass(kind):
        yield from (f"{kind.__name__}.{field.name}" for field in dataclasses.fields(kind))


def commands():
    root = typer.main.get_command(app)
    for name, command in {
        "expstore": root,
        **{f"expstore {n}": c for n, c in root.commands.items()},
    }.items():
        yield " ".join([name, *(p.name.upper() for p in command.params if p.required)])
        for p in command.params:
            if not p.required:
                yield from (f"{name} {flag}={p.default!r}" for flag in (*p.opts, *p.secondary_opts))


def surface():
    for name in expstore.__all__:
        value = getattr(expstore, name)
        yield from [name, *members(value)] if inspect.isclass(value) else parameters(name, value)
    for name in CONSTRUCTED_CLASSES:
        yield from parameters(name, getattr(expstore, name))
    yield from parameters("writer_options", WriterOptions.checked)
    for kind in RETURNED_CLASSES:
        yield from members(kind)
    yield from (f"Schema is {base.__name__}" for base in Schema.__bases__)
    for name, kind in vars(expstore.errors).items():
        if inspect.isclass(kind) and issubclass(kind, Exception):
            yield from (
                f"errors.{name} is {base.__name__}"
                for base in kind.__mro__[1:]
                if base not in Exception.__mro__
            )
    yield from commands()


def public_callables():
    """The name and the value of each function, method, property and constructor that users call."""
    exported = [getattr(expstore, name) for name in expstore.__all__]
    for value in (*exported, *RETURNED_CLASSES):
        if not inspect.isclass(value) or value.__name__ in CONSTRUCTED_CLASSES:
            yield value.__name__, value
        bases = getattr(value, "__mro__", ())
        for base in (base for base in bases if base.__module__.startswith("expstore")):
            for name, member in vars(base).items():
                is_ours = inspect.isfunction(member) or isinstance(member, property)
                if is_ours and not name.startswith("_"):
                    yield f"{base.__name__}.{name}", member


def adapters_surface():
    """These are apart from the rest, since they import PyTorch, Stable-Baselines3 and Ray."""
    from expstore.adapters import ray, rllib, sb3, torch

    for value in (
        torch.SampledBatches,
        torch.StreamedBatches,
        sb3.ReplayBuffer,
        ray.Sink,
        rllib.OutputWriter,
        rllib.output_writer,
    ):
        lines = list(parameters(value.__name__, value))
        if inspect.isclass(value):
            lines += members(value)
            bases = [base for base in value.__bases__ if base is not object]
            lines += [f"{value.__name__} is {base.__name__}" for base in bases]
        module = value.__module__.rpartition(".")[2]
        yield from (f"{ADAPTERS}{module}.{line}" for line in lines)


def assert_only_grows(current, *, of_adapters):
    lines = (ROOT / "tests/frozen/api.txt").read_text().splitlines()
    promised = {line for line in lines if line.startswith(ADAPTERS) == of_adapters}
    broken = sorted(promised - set(current))
    assert not broken, f"these promises are broken: {broken}"
    new = sorted(set(current) - promised)
    assert not new, f"add these new promises to api.txt: {new}"


if __name__ == "__main__":
    print("\n".join([*surface(), *adapters_surface()]))
