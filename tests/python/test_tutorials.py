"""The code on the two tutorial pages."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def code_blocks(page, language):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    blocks = re.findall(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
    assert blocks, f"{page} has no {language} blocks."
    return blocks


def unindented(code):
    """Has a newline at both ends, so that only whole lines match."""
    return "\n" + "".join(line.strip() + "\n" for line in code.splitlines())


def test_the_cpp_page_quotes_its_program():
    program = unindented((ROOT / "examples" / "tutorial.cpp").read_text(encoding="utf-8"))
    for block in code_blocks("tutorial.md", "cpp"):
        assert unindented(block) in program, f"examples/tutorial.cpp lacks:\n{block}"


def test_the_pytorch_page_trains_checks_and_catches_its_fault(capsys):
    names = {}
    for number, block in enumerate(code_blocks("tutorial-pytorch.md", "python"), 1):
        exec(compile(block, f"tutorial-pytorch.md, block {number}", "exec"), names)
    printed = capsys.readouterr().out

    assert "Same result: True" in printed
    assert names["losses"][-1] < names["losses"][0] / 2
    checks = names["report"].checks
    assert checks.comparisons > 0 and checks.mismatches == 0
    assert "Mismatch in layer layer2.0.conv1" in printed
