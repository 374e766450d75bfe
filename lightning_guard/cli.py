"""The `lightning-guard` command. Each subcommand imports only what it needs."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from lightning_guard.replay import capsule, supervisor, verdicts
lazy from lightning_guard import demo, environment, rules
lazy from lightning_guard.scanning import sources

FOUND, REFUSED = 1, 2


def _demo(args: argparse.Namespace) -> int:
    try:
        train = demo.main
    except ModuleNotFoundError as error:
        raise ValueError(f"the demo needs {error.name}. Install lightning-guard with its extra: [demo]") from None
    train()
    return 0


def _replay(args: argparse.Namespace) -> int:
    capsule.read(args.capsule)
    print("This runs the code in the capsule, so replay only capsules that you trust.\n", file=sys.stderr)
    verdict = verdicts.replay(args.capsule, args.device, debug=args.pdb)
    print(verdict)
    return REFUSED if verdict.kind == "not run" else FOUND if verdict.finding else 0


def _show(args: argparse.Namespace) -> int:
    print(capsule.describe(args.capsule))
    return 0


def _run(args: argparse.Namespace) -> int:
    return supervisor.supervise(args.command, args.time_limit)


def _scan(args: argparse.Namespace) -> int:
    findings = sources.scan_all(args)
    if args.json:
        print(json.dumps([{"loader": name, **finding.as_dict()} for name, finding in findings], indent=1))
    else:
        print("\n\n".join(f"[{name}] {finding}" for name, finding in findings) or "No findings.")
    return FOUND if findings else 0


def _doctor(args: argparse.Namespace) -> int:
    facts, faults = environment.examination()
    text = "\n\n".join([facts, *(str(fault.finding()) for fault in faults)]) + "\n\nNo findings." * (not faults)
    print(f"```\n{text.replace(str(Path.home() / '_')[:-1], '~/')}\n```")
    return FOUND if faults else 0


def _rules(args: argparse.Namespace) -> int:
    print(rules.table())
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("lightning-guard", description="Says what went wrong in a PyTorch Lightning run.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(action: object, name: str, summary: str) -> argparse.ArgumentParser:
        each = commands.add_parser(name, help=summary, description=summary)
        each.set_defaults(action=action)
        return each

    command(_demo, "demo", "Train on digits with one bad label: the finding, its replay, and the mended run.")
    replay = command(_replay, "replay", "Run a saved step again in a fresh process. Exits with 1 if it fails again.")
    replay.add_argument("capsule", type=Path)
    replay.add_argument(
        "--device", choices=["cpu", "cuda", "mps", "xpu"], help="only this one, not its own and the CPU"
    )
    replay.add_argument("--pdb", action="store_true", help="open the debugger at the failing line")
    command(_show, "show", "Print what a capsule holds, without running any of it.").add_argument("capsule", type=Path)
    run = command(_run, "run", "Guard an unmodified command, and report an abort, a segfault or a kill.")
    run.add_argument("--time-limit", type=float, default=120, metavar="SECONDS", help="for the replay; 0 turns it off")
    run.add_argument("command", nargs="+", help="after --, as in: run -- python train.py")
    scan = command(_scan, "scan", "Check every sample before training. Exits with 1 if there are findings.")
    scan.add_argument(
        "source", nargs="*", help="LightningCLI config files, or module:name of a loader, dataset or datamodule"
    )
    scan.add_argument(
        "--model",
        nargs="?",
        const="",
        metavar="MODULE:NAME",
        help="also run this model, or the config's, on every batch",
    )
    scan.add_argument("--data", metavar="MODULE:NAME", help="the datamodule's class, for a config without a class_path")
    scan.add_argument(
        "--stage",
        choices=["train", "validate", "test", "predict"],
        action="append",
        help="train and validate by default",
    )
    scan.add_argument("--contract", type=Path, metavar="FILE", help="a contract in YAML, instead of the config's")
    scan.add_argument("--write-contract", type=Path, metavar="FILE", help="write a draft contract from what was seen")
    scan.add_argument("--batch-size", type=int, help="of each rank in training; the loader's by default")
    scan.add_argument("--ranks", type=int, help="the number of ranks in training; the config's or 1 by default")
    scan.add_argument("--ignore", action="append", default=[], metavar="RULE")
    scan.add_argument("--json", action="store_true", help="print the findings as JSON")
    command(_doctor, "doctor", "Check this machine, and print a block for a bug report.")
    command(_rules, "rules", "List the rules.")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        return int(args.action(args))
    except (ValueError, OSError) as error:
        print(f"lightning-guard: {error}", file=sys.stderr)
        return REFUSED
