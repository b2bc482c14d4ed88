import argparse
import shutil
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from soaking import minio
from soaking.roles import Target
from soaking.trials import SoakError, fairness, kills

# On the checkout's disk, since /tmp may be memory.
WORK = Path(__file__).parents[2] / ".bench"


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/soak")
    parser.add_argument("--kills", type=int, default=1000, help="SIGKILLs on each file system")
    parser.add_argument("--writers", type=int, default=16)
    parser.add_argument("--fair-seconds", type=float, default=60, help="of the race with no kills")
    parser.add_argument(
        "--delay", type=float, default=0.03, help="seconds per request in that race"
    )
    parser.add_argument("--limit", type=float, default=3600, help="seconds before a trial gives up")
    parser.add_argument("--only", choices=["local", "minio"])
    parser.add_argument("--seed", type=int, default=0, help="of who is killed when")
    arguments = parser.parse_args()

    WORK.mkdir(exist_ok=True)
    for system in [arguments.only] if arguments.only else ["local", "minio"]:
        if system == "minio" and not shutil.which("minio"):
            print("minio: skipped, as there is no minio on PATH")
            continue
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=WORK)))
            root, options = str(folder / "stores"), {}
            if system == "minio":
                root, options = stack.enter_context(minio.serving(folder / "minio"))
            try:
                target = Target(f"{root}/kills", options, folder / "kills")
                result = kills(
                    target, arguments.writers, arguments.kills, arguments.limit, arguments.seed
                )
                print(f"{system}: {result}", flush=True)
                target = Target(f"{root}/fair", options, folder / "fair", arguments.delay)
                result = fairness(target, arguments.writers, arguments.fair_seconds)
                print(f"{system}: {result}", flush=True)
            except SoakError as error:
                sys.exit(f"{system}: FAILED: {error}")


if __name__ == "__main__":
    main()
