"""The command's entry point, which turns every mistake into one line and an exit code."""

import errno
import os
import signal
import sys
import warnings
from typing import Annotated, Any, NoReturn

import typer

from expstore import __version__
from expstore.cli import convert, inspection, upkeep
from expstore.cli.collect import collect
from expstore.cli.compare import compare
from expstore.cli.demo import demo
from expstore.cli.describe import describe
from expstore.cli.evaluate import evaluate
from expstore.cli.info import info
from expstore.cli.output import complain
from expstore.cli.query import query
from expstore.cli.tag import tag
from expstore.errors import ExpstoreError, check_platform
from expstore.support.notices import advice_on

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
# `--help` lists the commands in this order, and shows their docstrings.
for _command in (demo, collect, info, query, compare, tag, *inspection.COMMANDS, *upkeep.COMMANDS):
    app.command()(_command)
app.command("eval")(evaluate)
app.command()(describe)
app.command("import")(convert.import_)
app.command("export")(convert.export)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """A columnar on-disk store for reinforcement-learning experience."""
    if version or context.invoked_subcommand is None:
        typer.echo(f"expstore {__version__}" if version else context.get_help())
        raise typer.Exit


class _Stopped(BaseException):
    """A signal arrived. It is raised as an exception, so that writers flush on the way out."""


def _stop(number: int, frame: object) -> NoReturn:
    raise _Stopped(number)


def _show_warning(message: object, *_: Any, **__: Any) -> None:
    complain("warning", message)


def main() -> NoReturn:
    """Run the command that `sys.argv` names, and exit."""
    signal.signal(signal.SIGINT, _stop)
    signal.signal(signal.SIGTERM, _stop)
    warnings.showwarning = _show_warning
    try:
        check_platform()
        code = app(prog_name="expstore", standalone_mode=False)
        sys.stdout.flush()
    except ExpstoreError as error:
        complain("error", "; ".join([str(error), *advice_on(error)]))
        code = 1
    except MemoryError as error:
        reason = f" ({error})" if str(error) else ""
        complain("error", f"there is not enough memory{reason}; raise this job's limit")
        code = 1
    except typer.TyperException as error:
        command = getattr(getattr(error, "ctx", None), "command_path", "expstore")
        complain("error", f"{error.format_message().rstrip('.')}; see '{command} --help'")
        code = 2
    except _Stopped as stopped:
        cause = f"by {signal.Signals(stopped.args[0]).name}"
        complain("stopped", "; ".join([cause, *advice_on(stopped)]))
        code = 128 + stopped.args[0]
    except BrokenPipeError:
        # The reader has seen enough, as `head` does.
        _discard_output()
        code = 128 + signal.SIGPIPE
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        complain("error", f"cannot write the output: {error.strerror}")
        _discard_output()
        code = 1
    sys.exit(code)


def _discard_output() -> None:
    """Send stdout nowhere, or Python would try to flush it at exit and complain again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
