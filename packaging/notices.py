"""Reads `cargo metadata`, and prints the licence texts of the crates, each text once."""

import json
import sys
from collections import defaultdict
from pathlib import Path

users: dict[str, list[str]] = defaultdict(list)
for crate in json.load(sys.stdin)["packages"]:
    files = sorted(
        path
        for path in Path(crate["manifest_path"]).parent.iterdir()
        if path.is_file()
        and path.name.upper().startswith(("LICEN", "COPYING", "NOTICE"))
    )
    texts = [path.read_text(errors="replace").strip() for path in files]
    for text in texts or [f"Licensed under {crate['license']}."]:
        users[text].append(f"{crate['name']} {crate['version']}")

for text, crates in users.items():
    print(f"==== {', '.join(crates)}\n\n{text}\n")
