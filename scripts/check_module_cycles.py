"""Fail if sibling modules of any crate in the workspace import each other in a cycle.

A module depends on a sibling if any file under it names a path into that sibling, directly or
through a name that their parent imports. A parent and its own children may use each other.
"""

import graphlib
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

# The segments of a path from the crate root.
RustPath = tuple[str, ...]

COMMENT_OR_LITERAL = re.compile(r"//[^\n]*|'(?:\\.|[^\\'])'|\"(?:\\.|[^\\\"])*\"", re.DOTALL)
USE_DECLARATION = re.compile(r"\buse\s+([^;]+);")
RELATIVE_PATH = re.compile(r"\b(?:crate|super)(?:::\w+)+")
TEST_MODULE = re.compile(r"^#\[cfg\(test\)\]\nmod \w+ \{.*", re.DOTALL | re.MULTILINE)


def expand_use_tree(tree: str) -> Iterator[tuple[RustPath, str]]:
    """Yield each path of a `use` declaration, with the name that it binds."""
    prefix_lengths = [0]
    segments: list[str] = []
    alias = None
    for token in re.findall(r"as\s+\w+|\w+|[{},*]", tree + ","):
        if token == "{":
            prefix_lengths.append(len(segments))
        elif token in ",}":
            if len(segments) > prefix_lengths[-1]:
                path = tuple(segment for segment in segments if segment != "self")
                yield path, alias or path[-1]
            alias = None
            if token == "}":
                prefix_lengths.pop()
            del segments[prefix_lengths[-1] :]
        elif len(token.split()) == 2:
            alias = token.split()[1]
        else:
            segments.append(token)


def make_absolute(path: RustPath, module: RustPath) -> RustPath:
    """Return `path`, as it is written in `module`, from the crate root."""
    if path[0] == "crate":
        return path[1:]
    while path and path[0] == "super":
        path = path[1:]
        module = module[:-1]
    return module + path


def read_modules(source_directory: Path) -> dict[RustPath, str]:
    """Return the code of each module of a library, without comments, strings and unit tests."""
    modules = {}
    for file in sorted(source_directory.rglob("*.rs")):
        segments = file.relative_to(source_directory).with_suffix("").parts
        if segments[0] != "bin" and segments[-1] != "tests":
            module = segments[:-1] if segments[-1] in ("lib", "mod") else segments
            modules[module] = TEST_MODULE.sub("", COMMENT_OR_LITERAL.sub("", file.read_text()))
    return modules


def find_cycle(source_directory: Path) -> list[str]:
    """Return the imports that form one cycle in a crate, or an empty list if there is none."""
    modules = read_modules(source_directory)
    imports: dict[RustPath, RustPath] = {}
    references: list[tuple[RustPath, RustPath]] = []
    for module, code in modules.items():
        for tree in USE_DECLARATION.findall(code):
            for path, name in expand_use_tree(tree):
                imports[(*module, name)] = make_absolute(path, module)
                references.append((module, make_absolute(path, module)))
        for text in RELATIVE_PATH.findall(USE_DECLARATION.sub("", code)):
            references.append((module, make_absolute(tuple(text.split("::")), module)))

    evidence: dict[RustPath, dict[RustPath, str]] = defaultdict(dict)
    for module, path in references:
        description = f"{'::'.join(module)} uses {'::'.join(path)}"
        # A function and a type can have one name, so a chain of imports may return to its start.
        visited_paths = set()
        while path not in modules and path in imports and path not in visited_paths:
            visited_paths.add(path)
            path = imports[path]
        for depth in range(1, min(len(module), len(path)) + 1):
            if module[:depth] != path[:depth]:
                if path[:depth] in modules:
                    evidence[module[:depth]][path[:depth]] = description
                break
    try:
        graphlib.TopologicalSorter(evidence).prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1][::-1]
        return [evidence[user][used] for user, used in zip(cycle, cycle[1:], strict=False)]
    return []


def main() -> None:
    root = Path(sys.argv[1] if len(sys.argv) > 1 else ".")
    messages = []
    for library in sorted([*root.glob("*/src/lib.rs"), *root.glob("*/*/src/lib.rs")]):
        if cycle := find_cycle(library.parent):
            messages.append("\n  ".join([f"error: import cycle in {library.parent}:", *cycle]))
    sys.exit("\n".join(messages) or 0)


if __name__ == "__main__":
    main()
