"""Write the recorded results into the docs' tables, between `<!-- results: NAME -->` and `<!-- end -->`."""

import argparse
import json
import re
import sys
from pathlib import Path

HERE = Path(__file__).parent
BLOCK = re.compile(r"(<!-- results: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
# A virtual machine gives only the family.
CPU_NAMES = {
    "AMD EPYC (cpu family 25, model 1)": "Zen 3 (AVX2)",
    "AMD EPYC (cpu family 26, model 2)": "Zen 5 (AVX-512)",
    "Intel(R) Xeon(R) Processor (cpu family 6, model 167)": "a Xeon (AMX)",
}


def recorded(name: str) -> dict:
    return json.loads((HERE / "results" / f"{name}.json").read_text(encoding="utf-8"))


def headline() -> dict:
    """The README's rows: the fastest of each kind, all from the one run of cpu.py."""
    record = recorded("cpu")
    kinds = {
        "PyTorch, eager": lambda row: row["engine"].startswith("PyTorch"),
        "Fastest stock path in float": lambda row: (
            stock(row) and not re.search("int8|quantize", row["engine"])
        ),
        "Fastest stock int8": lambda row: stock(row) and re.search("int8|quantize", row["engine"]),
        "**`export`, int8: the same answers**": lambda row: row["engine"].startswith("tdt-deploy"),
        "**`compress`, int8: a student**": lambda row: row["engine"].startswith("student small"),
        "**`compress --size tiny`, int8**": lambda row: row["engine"].startswith("student tiny"),
    }
    fastest = (min(filter(fits, record["rows"]), key=lambda row: row["p50 ms"]) for fits in kinds.values())
    return record | {"rows": [row | {"engine": kind} for kind, row in zip(kinds, fastest, strict=True)]}


def stock(row: dict) -> bool:
    return row["engine"].startswith("stock")


def table(name: str) -> str:
    record = headline() if name == "headline" else recorded(name)
    rows, machine = record["rows"], record["environment"]
    # What is the same in every row of a long table is said once, below it.
    same = {key: cell for key, cell in rows[0].items() if len(rows) > 5 and all(r[key] == cell for r in rows)}
    rows = [{key: cell for key, cell in row.items() if key not in same} for row in rows]
    rule = ["--:" if isinstance(cell, int | float) else "---" for cell in rows[0].values()]
    head, *body = (
        [("" if cell is None else str(cell)) for cell in row] for row in (rows[0], *map(dict.values, rows))
    )
    lines = [f"| {' | '.join(head)} |", f"|{'|'.join(rule)}|", *(f"| {' | '.join(row)} |" for row in body)]
    cpu = CPU_NAMES.get(machine["cpu"], machine["cpu"])
    cores = "" if "cores" in head else f", {machine['cores']} core{'s' if machine['cores'] > 1 else ''}"
    shared = f" In every row: {'; '.join(f'{key}: {cell}' for key, cell in same.items())}." if same else ""
    return "\n".join([*lines, "", f"On {cpu}{cores}.{shared}", ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--check", action="store_true", help="change nothing, and fail if a table is out of date"
    )
    check = parser.parse_args().check
    for page in (HERE.parent / "README.md", HERE.parent / "docs" / "figures.md"):
        text = page.read_text(encoding="utf-8")
        fresh = BLOCK.sub(lambda found: found[1] + table(found[2]) + found[3], text)
        if fresh != text and check:
            sys.exit(f"A table in {page.name} is out of date. Run: python benchmarks/figures.py")
        if fresh != text:
            page.write_text(fresh, encoding="utf-8")


if __name__ == "__main__":
    main()
