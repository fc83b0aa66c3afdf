# SPDX-License-Identifier: GPL-2.0
"""What users can rely on in the netlink family, the module and the wire protocol."""

import importlib
import re
from pathlib import Path

Facts = dict[str, str]


def netlink(tree: Path) -> Facts:
    # The kernel's own parser, so that implicit numbers are those of the generated code.
    ynl = importlib.import_module("lib.nlspec")
    family = ynl.SpecFamily(str(tree / "Documentation/netlink/specs/ferry.yaml"), schema_path="")
    facts = {"family": family.name}

    for name, constant in family.consts.items():
        if constant["type"] == "const":
            facts[f"constant {name}"] = str(constant["value"])
        else:
            for entry in constant.entries.values():
                facts[f"{constant['type']} {name}.{entry.name}"] = str(entry.value)

    for set_name, attributes in family.attr_sets.items():
        for name, attribute in attributes.items():
            traits = [
                f"{key} {value}"
                for key, value in sorted(attribute.yaml.items())
                if key not in ("name", "doc", "value", "display-hint")
            ]
            facts[f"attribute {set_name}.{name}"] = ", ".join([str(attribute.value), *traits])

    for name, operation in family.msgs.items():
        spec = operation.yaml
        traits = [
            f"{key} {spec[key]}"
            for key in ("attribute-set", "flags", "mcgrp", "notify")
            if key in spec
        ]
        facts[f"operation {name}"] = ", ".join([str(operation.value), *traits])
        for mode in "do", "dump", "event":
            if mode not in spec:
                continue
            facts[f"operation {name} {mode}"] = "present"
            messages = {"message": spec[mode]} if mode == "event" else spec[mode] or {}
            for kind in "request", "reply", "message":
                for attribute in messages.get(kind, {}).get("attributes", []):
                    facts[f"operation {name} {mode} {kind} {attribute}"] = "present"

    return facts | {f"group {name}": "present" for name in family.mcast_groups}


def module(tree: Path) -> Facts:
    def find(pattern: str, file: str) -> list[tuple[str, ...]]:
        return [it.groups() for it in re.finditer(pattern, (tree / "rust" / file).read_text())]

    facts = {}
    for (name,) in find(r'module! \{[^}]*? name: "(\w+)"', "rdma_ferry.rs"):
        facts["module"] = name
    for name, kind, default in find(r"(\w+): (\w+) \{\s*default: (\w+),", "rdma_ferry.rs"):
        facts[f"parameter {name}"] = f"{kind}, default {default}"

    for name, least, most in find(r"(\w+) = \w+ in (\w+)\.\.=(\w+):", "settings.rs"):
        facts[f"setting {name.lower()} minimum"] = f"at most {int(least)}"
        facts[f"setting {name.lower()} maximum"] = f"at least {int(most)}"

    for kind, name in find(r"\b(Total|Level) ([A-Z0-9_]+):", "stats.rs"):
        facts[f"counter {name.lower()}"] = kind.lower()
    return facts


def wire(tree: Path) -> Facts:
    """The bytes of each step of the conversations to which the simulator holds the code."""
    facts = {}
    for path in sorted(tree.glob("Documentation/protocol-v*.txt")):
        steps: list[str] = []
        for line in path.read_text().splitlines():
            line = line.partition("#")[0]
            if line.startswith(" "):
                steps[-1] += bytes.fromhex(line).hex()
            elif line:
                steps.append("")
        for number, step in enumerate(steps, 1):
            facts[f"{path.stem} step {number}"] = step
    return facts
