# SPDX-License-Identifier: GPL-2.0
"""What users can rely on in <rdma/ferry.h> and <rdma/ferry_socket.h>, on x86-64."""

import json
import re
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from interfaces import Facts

Node = dict[str, Any]


class Header:
    def __init__(self, tree: Path, kdir: Path) -> None:
        directories = [tree / "include", tree / "include/uapi"]
        for uapi in "", "uapi":
            for part in "arch/x86/include", "include":
                directories += [kdir / "source" / part / uapi, kdir / part / "generated" / uapi]
        directories.append(kdir / "include")
        self.command = [
            *"clang -xc -std=gnu11 -fms-extensions -nostdinc -w -D__KERNEL__ -".split(),
            *"-include linux/kconfig.h -include linux/compiler_types.h".split(),
            *"-include rdma/ferry.h -include rdma/ferry_socket.h -DCC_USING_FENTRY".split(),
            '-DKBUILD_MODNAME="ulp"',
            *(f"-I{directory}" for directory in directories),
        ]

    def clang(self, source: str, *options: str) -> str:
        return subprocess.check_output([*self.command, *options], input=source, text=True)

    def declarations(self, word: str, source: str = "") -> Iterator[Node]:
        """Those with that word in their names, or with none and in such a file."""
        dump = "-Xclang -ast-dump=json -Xclang -ast-dump-filter -Xclang"
        text = self.clang(source, "-fsyntax-only", *dump.split(), word)
        for tree in re.findall(r"^\{$.*?^\}$", text, re.MULTILINE | re.DOTALL):
            yield json.loads(tree)

    def macros(self) -> list[tuple[str, str]]:
        pattern = r"^#define (FERRY_\w+|\w+_FERRY) (.+)"
        return sorted(re.findall(pattern, self.clang("", "-E", "-dM"), re.M))

    def evaluate(self, expressions: Iterable[str]) -> dict[str, str]:
        order = sorted(set(expressions))
        source = "".join(f"enum {{ ferry_value_{i} = {it} }};\n" for i, it in enumerate(order))
        values = map(first_value, self.declarations("ferry_value_", source))
        return dict(zip(order, values, strict=True))


def first_value(node: Node) -> str:
    return str(node["value"]) if "value" in node else first_value(node["inner"][0])


def members(record: Node) -> Iterator[Node]:
    """With those of its anonymous unions."""
    for node in record.get("inner", []):
        if node["kind"] == "FieldDecl" and "name" in node:
            yield node
        elif node["kind"] == "RecordDecl" and "name" not in node:
            yield from members(node)


def describe(node: Node) -> Iterator[tuple[str, str]]:
    """A value may hold C expressions, in backquotes."""
    name = node.get("name")
    if node["kind"] in ("FunctionDecl", "TypedefDecl", "VarDecl"):
        kind = node["kind"].removesuffix("Decl").lower()
        yield f"{kind} {name}", node["type"]["qualType"]
    elif node["kind"] == "EnumDecl":
        entries = [it["name"] for it in node["inner"] if it["kind"] == "EnumConstantDecl"]
        # Netlink's commands and attributes have their own record, and limits that move.
        if not any(entry.startswith("__FERRY_") for entry in entries):
            yield from ((f"constant {entry}", f"`{entry}`") for entry in entries)
    elif node["kind"] == "RecordDecl" and (fields := list(members(node))):
        tag = f"{node['tagUsed']} {name}"
        may_grow = "at least " if fields[0]["name"] == "size" else ""
        yield tag, f"{may_grow}`sizeof({tag})`"
        for field in fields:
            start = f"`offsetof({tag}, {field['name']})`"
            end = f"`offsetofend({tag}, {field['name']})`"
            yield f"{tag}.{field['name']}", f"{start}..{end} {field['type']['qualType']}"


def facts(tree: Path, kdir: Path) -> Facts:
    header = Header(tree, kdir)
    found = dict(fact for node in header.declarations("ferry_") for fact in describe(node))
    for name, text in header.macros():
        found[f"constant {name}"] = text if text.startswith('"') else f"`{name}`"

    quoted = re.compile("`(.*?)`")
    values = header.evaluate(it for text in found.values() for it in quoted.findall(text))
    found = {key: quoted.sub(lambda it: values[it[1]], text) for key, text in found.items()}

    exports = (tree / "rust/bindings/exports.c").read_text()
    for macro, name in re.findall(r"^(EXPORT_SYMBOL\w*)\((\w+)", exports, re.MULTILINE):
        found[f"symbol {name}"] = macro
    return found


def span(member: str) -> set[int]:
    return set(range(*map(int, member.split()[0].split(".."))))


def misplaced_members(recorded: Facts, current: Facts) -> Iterator[str]:
    """A new member goes beyond the old size or into reserved bytes: ULPs do not zero padding."""
    for key, value in current.items():
        tag, _, member = key.partition(".")
        if not member or key in recorded or not recorded.get(tag, "").startswith("at least "):
            continue
        old_bytes = set(range(int(recorded[tag].split()[-1])))
        if (span(value) & old_bytes) - span(recorded.get(f"{tag}.reserved", "0..0")):
            yield f"{key} is in bytes that were not reserved"
