# SPDX-License-Identifier: GPL-2.0
"""Compares a tree's interfaces with their record. Run scripts/compat."""

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import c_api
import interfaces
from interfaces import Facts

HEADING = "# SPDX-License-Identifier: GPL-2.0\n# Written by scripts/compat --record.\n\n"


def read(path: Path) -> Facts:
    lines = [line for line in path.read_text().splitlines() if line and line[0] != "#"]
    return dict(line.split(" = ", 1) for line in lines)


def write(path: Path, facts: Facts) -> None:
    path.write_text(HEADING + "".join(f"{key} = {value}\n" for key, value in facts.items()))


def still_holds(old: str, new: str) -> bool:
    """Most facts are fixed, but a size or a range may grow."""
    for bound, sign in ("at least ", 1), ("at most ", -1):
        if old.startswith(bound) and new.startswith(bound):
            return sign * (int(new.removeprefix(bound)) - int(old.removeprefix(bound))) >= 0
    return old == new


def breaks(recorded: Facts, current: Facts) -> Iterator[str]:
    for key, old in recorded.items():
        if re.fullmatch(r"struct \w+\.reserved", key):
            continue
        if key not in current:
            yield f"{key} is gone"
        elif not still_holds(old, current[key]):
            yield f"{key} was {old}, and is now {current[key]}"
    yield from c_api.misplaced_members(recorded, current)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", action="store_true")
    parser.add_argument("tree", type=Path)
    parser.add_argument("kdir", type=Path)
    arguments = parser.parse_args()
    tree = arguments.tree
    directory = tree / "Documentation/abi"
    found = {
        directory / "c-api.txt": c_api.facts(tree, arguments.kdir),
        directory / "netlink.txt": interfaces.netlink(tree),
        directory / "module.txt": interfaces.module(tree),
        directory / "wire.txt": interfaces.wire(tree),
    }

    broken = additions = 0
    for path, current in found.items():
        recorded = read(path)
        additions += len(current.keys() - recorded.keys())
        for message in breaks(recorded, current):
            print(f"{path.name}: {message}", file=sys.stderr)
            broken += 1
    if broken:
        print("That would break users. See Documentation/compatibility.rst.", file=sys.stderr)
        return 1

    if arguments.record:
        for path, current in found.items():
            write(path, current)
        print(f"Recorded {additions} additions.")
    elif additions:
        print(f"{additions} additions are not protected until scripts/compat --record is run.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
