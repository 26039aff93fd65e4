"""`fastq4 info`: what this installation can run on this machine."""

import argparse
import json

from .. import formats, info

HELP = "show the instruction set, threads and back ends"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> None:
    about = info()
    read_only = [name for name in formats(readable=True) if name not in formats()]
    if arguments.json:
        print(json.dumps(about | {"formats": formats(), "read_only_formats": read_only}, indent=2))
        return
    print(f"fastq4 {about['version']}")
    print(f"isa      {about['isa']} (usable here: {', '.join(about['isas'])})")
    print(f"threads  {about['threads']}")
    print(f"formats  {', '.join(formats())}")
    print(f"         read only: {', '.join(read_only)}")
    print(f"backend  {about['backend']}")
    for name, backend in about["backends"].items():
        status = backend["reason"] if backend["available"] else f"unavailable: {backend['reason']}"
        print(f"  {name:6} {status}")
        devices = backend.get("devices", [])
        for number, device in enumerate(devices if len(devices) > 1 else []):
            print(f"         device {number}: {device}")
