import argparse
import importlib
import os
import platform
from importlib.metadata import version

BENCHMARKS = (
    "sampling",
    "samplers",
    "windows",
    "goals",
    "pixels",
    "cameras",
    "filming",
    "tokens",
    "adding",
    "disk",
    "writing",
    "lanes",
    "remote",
    "queries",
    "epochs",
    "episodes",
    "passes",
    "labels",
    "jsonl",
    "importing",
    "returns",
    "recording",
    "scaling",
    "startup",
    "growth",
    "memory",
    "runs",
    "intervals",
    "shifts",
)
PACKAGES = (
    "expstore",
    "numpy",
    "pyarrow",
    "polars",
    "pylance",
    "gymnasium",
    "cpprb",
    "stable-baselines3",
    "torchrl",
    "flashbax",
    "jax",
    "minari",
    "ray",
    "rliable",
    "av",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/bench")
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(BENCHMARKS)}; all by default")
    parser.add_argument("--scale", type=float, default=1.0, help="a fraction of the full sizes")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"unknown benchmark {unknown.pop()!r}")

    print(f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    print(", ".join(f"{name} {version(name)}" for name in PACKAGES))
    for name in arguments.names or BENCHMARKS:
        importlib.import_module(f"benchmarks.{name}").run(arguments.scale)


if __name__ == "__main__":
    main()
