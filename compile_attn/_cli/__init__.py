"""The command `compile-attn`: a model or a script goes in, a report and an exit status come out.

This file parses the arguments. `explain`, `verify` and `bench` are the commands, and the last two
share `comparison`. `models` loads a model, `hollow` builds one with no weights, and `output` holds
the result, the errors and the progress lines.
"""

from __future__ import annotations

import argparse
import json
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout

from compile_attn import __version__
from compile_attn._cli import bench, explain, verify
from compile_attn._cli.models import is_script
from compile_attn._cli.output import CommandError, first_line, is_out_of_memory

_STATUS = """exit status:
  0  no attention is missed (explain), results agree (verify), ours is no slower (bench)
  1  that is not so
  2  the command could not be carried out
"""
_COMMANDS = {
    "explain": (explain.run, "say which attention is fused, which is not, and why"),
    "verify": (verify.run, "compare outputs and gradients with eager"),
    "bench": (bench.run, "compare time and memory with stock torch.compile"),
}


def main(argv: Sequence[str] | None = None) -> int:
    ours, scripts = _split_after_script(sys.argv[1:] if argv is None else list(argv))
    args = _parser().parse_args(ours, argparse.Namespace(script_arguments=scripts))
    try:
        # Only the result goes to standard output when a program reads it.
        with redirect_stdout(sys.stderr if args.json else sys.stdout), _quiet(args.model):
            result = args.run(args)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        logging.getLogger("compile_attn").debug("the command failed", exc_info=error)
        cause = str(error) if isinstance(error, CommandError) else first_line(error)
        if is_out_of_memory(error) and not isinstance(error, CommandError):
            cause = f"out of memory ({cause}); lower --batch, --length or --layers"
        print(f"compile-attn: error: {cause}", file=sys.stderr)
        return 2
    text = json.dumps(result.document, indent=1) if args.json else result.text
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
    return int(not result.passed)


@contextmanager
def _quiet(model: str) -> Iterator[None]:
    """Hides what libraries say about their own code. A script keeps its warnings and its logs."""
    if is_script(model) or os.environ.get("COMPILE_ATTN_LOG"):
        yield
        return
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?!compile_attn)")
        logging.disable(logging.ERROR)
        try:
            yield
        finally:
            logging.disable(logging.NOTSET)


def _split_after_script(words: list[str]) -> tuple[list[str], list[str]]:
    """Our own arguments, and those that follow a script's name and belong to it."""
    ends = (n + 1 for n, word in enumerate(words) if is_script(word))
    end = next(ends, len(words))
    return words[:end], words[end:]


def _parser() -> argparse.ArgumentParser:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser("compile-attn", epilog=_STATUS, formatter_class=layout)
    parser.add_argument("--version", action="version", version=__version__)
    choices = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (run, purpose) in _COMMANDS.items():
        command = choices.add_parser(
            name, help=purpose, description=purpose, epilog=_STATUS, formatter_class=layout
        )
        command.set_defaults(run=run)
        model = "a HuggingFace name or folder"
        if run is explain.run:
            model += ", or a script; all that follows a script is passed to it"
            command.add_argument("--html", metavar="FILE", help="also save the report as a page")
        command.add_argument("model", metavar="MODEL", help=model)
        _add_options(command)
    return parser


def _add_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("--json", action="store_true", help="print the result as JSON")
    command.add_argument("--attn", choices=["eager", "sdpa"], help="default: the model's own")
    command.add_argument("--batch", type=_positive, default=2, help="default: 2")
    command.add_argument("--length", type=_positive, help="tokens; default: 512, if it fits")
    command.add_argument("--layers", type=_positive, help="keep only this many")
    command.add_argument("--dtype", choices=["float32", "float16", "bfloat16"])
    command.add_argument("--device", help="default: cuda if there is one, else cpu")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)
