"""The command line. It imports the library only once it has work to do, so that `--help` is instant."""

import argparse
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, NoReturn, Union, get_args, get_origin, get_type_hints

import pyrometer as pmr
from pyrometer.data.inputs import inputs_protected, note_input, require_not_input
from pyrometer.errors import InputError, unknown
from pyrometer.models import SCENARIOS, scenario_class

_EXAMPLE = "example: pyrometer compare house_prices sales.csv --target price --ignore id --categorical zipcode"
_WORDS = ("scenario", "method", "device", "engine")  # any other text may be the name of an input file


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        if not words or words[0] in ("-h", "--help"):
            listed = "\n".join(f"  {name:<9}{command.__doc__}" for name, command in _COMMANDS.items())
            print(f"usage: pyrometer COMMAND [--help] ...\n\n{pmr.__doc__}\n\n{listed}\n\n{_EXAMPLE}")
            return 0
        if words[0] not in _COMMANDS:
            raise unknown("command", words[0], _COMMANDS)
        command = _COMMANDS[words[0]]
        with inputs_protected():
            command(_Parser(prog=f"pyrometer {words[0]}", description=command.__doc__, allow_abbrev=False), words[1:])
    except InputError as error:
        print(f"pyrometer: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`; Python would report it again while flushing at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _list(parser: _Parser, words: list[str]) -> None:
    """Name the scenarios and the methods."""
    parser.parse_args(words)
    from pyrometer.api import ALL_METHODS

    print("Scenarios (for one's options: pyrometer compare NAME --help)")
    for name in SCENARIOS:
        print(f"  {name:<17}{(scenario_class(name).__doc__ or '').splitlines()[0]}")
    print("\nMethods\n  " + ", ".join(ALL_METHODS))


def _compare(parser: _Parser, words: list[str]) -> None:
    """Fit a scenario by several methods, and say which to trust."""
    parser.add_argument("--methods", type=_names, help="comma-separated (default: the scenario's own list)")
    parser.add_argument("--test", default="0.2", help="share of rows to hold out, or a file of them (default: 0.2)")
    parser.add_argument("--report", metavar="PAGE.html", help="also write the report")
    parser.add_argument("--workers", type=int, default=1, help="processes to spread the methods over")
    args, problem, settings = _problem(parser, words, output="report")
    test = args.test if os.path.exists(os.path.expanduser(args.test)) else _number(args.test)
    comparison = pmr.compare(problem, args.methods, test=test, workers=args.workers, **settings)
    print(comparison)
    if comparison.interrupted:
        raise KeyboardInterrupt
    if args.report:
        comparison.report(args.report)
    if not comparison.fits:
        raise InputError("Every method failed.")


def _fit(parser: _Parser, words: list[str]) -> None:
    """Fit a scenario on all its rows by one method, and save the fit."""
    parser.add_argument("--method", default="auto", help="default: auto")
    parser.add_argument("--out", metavar="FIT", help="where to save the fit")
    args, problem, settings = _problem(parser, words, output="out")
    fit = pmr.fit(problem, args.method, **settings)
    if args.out:
        fit.save(args.out)
    from pyrometer.report.text import fit_text

    print(fit_text(fit))
    if "interrupted" in fit.diagnostics.codes:
        raise KeyboardInterrupt


def _predict(parser: _Parser, words: list[str]) -> None:
    """Predict the rows of a table from a saved fit."""
    parser.add_argument("fit", help="a file from pyrometer fit --out")
    parser.add_argument("data", help="the rows to predict")
    parser.add_argument("--level", type=float, default=0.9, help="of the intervals (default: 0.9)")
    parser.add_argument("--out", metavar="TABLE", help="where to write the predictions (default: CSV on stdout)")
    args = parser.parse_intermixed_args(words)
    _check_output(args.out, args.fit, args.data)
    fit = pmr.load(args.fit)
    if fit.scenario is None:
        raise InputError(f"{args.fit} is a fit of your own model, whose code it does not hold. Predict from Python.")
    from pyrometer.data.writing import write_table

    write_table(fit.predict(args.data, level=args.level), args.out or sys.stdout)


def _export(parser: _Parser, words: list[str]) -> None:
    """Write a saved fit's images or volumes to a folder."""
    parser.add_argument("fit", help="a file from pyrometer fit --out")
    parser.add_argument("data", nargs="?", help="for segmentation, the images")
    parser.add_argument("--out", metavar="FOLDER", required=True)
    args = parser.parse_intermixed_args(words)
    note_input(args.fit)
    print(*pmr.load(args.fit).export(args.out, args.data), sep="\n")


def _problem(parser: _Parser, words: list[str], output: str) -> tuple[argparse.Namespace, Any, dict[str, Any]]:
    """Parse a command that names a scenario. Returns its arguments, the problem, and the run's settings."""
    parser.add_argument("scenario", help=f"one of {', '.join(SCENARIOS)}; name it before --help to see its options")
    parser.add_argument("data", nargs="?", help="a file (default: simulated data)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    parser.add_argument("--engine", default="auto", help="auto, traced, plain or pyro")
    name = words[0] if words and not words[0].startswith("-") else next((w for w in words if w in SCENARIOS), None)
    options = _add_options(parser, scenario_class(name)) if name else {}
    args = parser.parse_intermixed_args(words)
    inputs = [value for name, value in vars(args).items() if name not in (output, *_WORDS) and isinstance(value, str)]
    _check_output(getattr(args, output), *inputs)
    given = {option: finish(getattr(args, option)) for option, finish in options.items() if hasattr(args, option)}
    problem = pmr.scenario(args.scenario, args.data, seed=args.seed, **given)
    _check_output(getattr(args, output))  # against what the scenario found for itself, such as a folder's files
    return args, problem, {"seed": args.seed, "device": args.device, "engine": args.engine}


def _add_options(parser: _Parser, scenario: Any) -> dict[str, Callable[[Any], Any]]:
    """A flag for each of the scenario's options that words can spell, and how to finish its parsed value."""
    group = parser.add_argument_group(f"options of {scenario.name}", scenario.__doc__.replace("%", "%%"))
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    hints, options = get_type_hints(scenario), dict[str, Callable[[Any], Any]]()
    for field in fields(scenario):
        spec = _flag(hints[field.name]) if field.repr and field.name != "priors" else None
        if spec is not None:
            options[field.name] = dict if spec.get("type") is _pairs else lambda value: value
            group.add_argument(f"--{field.name.replace('_', '-')}", default=argparse.SUPPRESS, **spec)
    return options


def _flag(hint: Any) -> dict[str, Any] | None:
    kinds = (
        [each for each in get_args(hint) if each is not NoneType] if get_origin(hint) in (Union, UnionType) else [hint]
    )
    origins = [get_origin(each) for each in kinds]
    if Mapping in origins:
        return {"type": _pairs, "action": "extend", "metavar": "NAME=VALUE,..."}
    if Sequence in origins:
        return {"type": _names, "action": "extend", "metavar": "NAME,..."}
    if Literal in origins:
        return {"choices": [value for each in kinds if get_origin(each) is Literal for value in get_args(each)]}
    if bool in kinds:
        return {"action": argparse.BooleanOptionalAction}
    return next(({"type": kind} for kind in (str, float, int) if kind in kinds), None)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _pairs(text: str) -> list[tuple[str, str]]:
    pairs = [name.partition("=") for name in _names(text)]
    if not all(sign for _, sign, _ in pairs):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
    return [(name.strip(), value.strip()) for name, _, value in pairs]


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise InputError(f"--test takes a share such as 0.2, or a file, and there is no file {text!r}.") from None


def _check_output(output: str | None, *inputs: str | None) -> None:
    """Refuse now what would fail, or destroy an input, after the fit."""
    if output is None:
        return
    path = Path(output).expanduser()
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(
            f"Cannot write {output}: {'it is a folder' if path.is_dir() else 'its folder does not exist'}."
        )
    for each in inputs:
        note_input(each)
    require_not_input(output)


_COMMANDS = {"list": _list, "compare": _compare, "fit": _fit, "predict": _predict, "export": _export}
