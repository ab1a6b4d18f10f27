"""Great Expectations' results as files under gx/, and their sum over parts of the rows."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

Result = dict[str, Any]  # as `run_checkpoint` gives it


def save_result(result: Result, folder: Path) -> None:
    (folder / "gx").mkdir(exist_ok=True)
    path = folder / "gx" / f"{result['suite_name']}.json"
    # An expectation may have an infinite bound, for which JSON has no number.
    document = json.loads(json.dumps(result), parse_constant=str)
    path.write_text(json.dumps(document, indent=1), encoding="utf-8")


def save_merged(files: Iterable[Path], folder: Path) -> None:
    """Saves one result a suite, from those among the partitions' files."""
    by_suite = defaultdict(list)
    for path in files:
        if path.parent.name == "gx":
            by_suite[path.name].append(json.loads(path.read_bytes()))
    for results in by_suite.values():
        save_result(merged(results), folder)


def merged(results: Sequence[Result]) -> Result:
    """One suite's results on several partitions, as its result on all their rows."""
    whole: Result = json.loads(json.dumps(results[0]))
    for position, one in enumerate(whole["results"]):
        parts = [result["results"][position] for result in results]
        one["success"] = all(part["success"] for part in parts)
        counts = {
            key: sum(part["result"].get(key) or 0 for part in parts)
            for key in ("element_count", "unexpected_count", "missing_count")
        }
        percent = 100 * counts["unexpected_count"] / max(counts["element_count"], 1)
        one["result"] = counts | {"unexpected_percent": percent}
    passed, total = sum(one["success"] for one in whole["results"]), len(whole["results"])
    whole["success"] = passed == total
    whole["statistics"] = {
        "evaluated_expectations": total,
        "successful_expectations": passed,
        "unsuccessful_expectations": total - passed,
        "success_percent": 100 * passed / total,
    }
    return whole
