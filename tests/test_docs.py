"""The docs say what the code does."""

import re
from pathlib import Path

from tenure.core import phases

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]


def phase_table():
    rows = ["| phase | leads to | if the owner is gone |", "| --- | --- | --- |"]
    for phase, rule in phases.RULES.items():
        onward = ", ".join(f"`{phases.NAMES[each]}`" for each in sorted(rule.leads_to - {phase}))
        rows.append(
            f"| `{phases.NAMES[phase]}` | {onward or 'the end'} | {rule.succession.value} |"
        )
    return "\n".join(rows)


def test_the_phase_table_is_the_codes():
    assert phase_table() in (ROOT / "docs/ownership.md").read_text()


def test_the_tests_and_files_that_the_docs_name_exist():
    tests = "".join(path.read_text() for path in ROOT.glob("tests/test_*.py"))
    for page in PAGES:
        for name in re.findall(r"`(test_\w+)`", page.read_text()):
            assert f"def {name}(" in tests, name
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), link
