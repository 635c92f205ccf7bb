"""Run the tutorials' code, and put its real output and figures under each block."""

import ast
import io
import re
import sys
import tempfile
import warnings
from contextlib import chdir, redirect_stdout
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

FOLDER = Path(__file__).resolve().parent.parent / "docs/tutorials"
BLOCK = re.compile(r"```python\n(.*?)```\n(?:\n```text\n.*?```\n)?(?:\n!\[[^\n]*\]\(figures/[^\n]*\)\n)?", re.DOTALL)


def run(code: str, names: dict[str, Any]) -> tuple[str, Figure | None]:
    """What a notebook would show: all that is printed, and the last expression."""
    *statements, last = ast.parse(code).body
    with redirect_stdout(io.StringIO()) as printed:
        exec(compile(ast.Module([*statements, *[last] * (not isinstance(last, ast.Expr))]), "tutorial", "exec"), names)
        value = eval(ast.unparse(last), names) if isinstance(last, ast.Expr) else None
        if not isinstance(value, Figure | None):
            print(value)
    return printed.getvalue(), value if isinstance(value, Figure) else None


def refresh(page: Path) -> None:
    """Rewrite one page."""
    names, figures = dict[str, Any](), list[str]()

    def with_output(block: re.Match[str]) -> str:
        text, figure = run(block[1], names)
        shown = f"```python\n{block[1]}```\n" + f"\n```text\n{text}```\n" * bool(text)
        if figure is None:
            return shown
        figures.append(name := f"figures/{page.stem}-{len(figures) + 1}.png")
        figure.savefig(FOLDER / name, dpi=90)
        return f"{shown}\n![The figure that this code draws]({name})\n"

    with tempfile.TemporaryDirectory() as scratch, chdir(scratch), warnings.catch_warnings(action="ignore"):
        page.write_text(BLOCK.sub(with_output, page.read_text()))


if __name__ == "__main__":
    (FOLDER / "figures").mkdir(exist_ok=True)
    for each in [FOLDER / f"{name}.md" for name in sys.argv[1:]] or sorted(FOLDER.glob("*.md")):
        refresh(each)
