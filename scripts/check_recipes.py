"""Runs docs/recipes.md and the README's examples as printed, from a wheel, in new environments outside the checkout.

    python scripts/check_recipes.py [--only NAME] [--folder FOLDER]

NAME is a part of a recipe's heading, `readme` for the README's --fastest example, or `git` for the main job, installed
from this repository's last commit. The environments take several GB; FOLDER keeps them for the next run. The browser's
recipe runs in Node.js, and the gate needs jq.
"""

import no_telemetry  # noqa: F401

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
_BLOCK = re.compile(r"^```(\w+)\n((?s:.*?))^```$|(?<=\n\n)((?: {4}.*\n)+)", re.MULTILINE)
_INTERPRETERS = {"python": "app/bin/python -", "js": "node --input-type=module -"}
_SET_UP = "set up"


def as_shell(section: str) -> str:
    """The section's code blocks, in order."""
    script = ""
    for language, fenced, indented in _BLOCK.findall(section):
        interpreter = _INTERPRETERS.get(language)
        script += f"{interpreter} <<'END'\n{fenced}END\n" if interpreter else fenced + indented
    return script


def recipes() -> dict[str, str]:
    """Shell scripts by name, the set-up first."""
    sections = (ROOT / "docs/recipes.md").read_text(encoding="utf-8").split("\n## ")[1:]
    found = {section.partition("\n")[0].lower(): as_shell(section) for section in sections}
    readme = (ROOT / "README.md").read_text(encoding="utf-8").split("\n## ")
    fastest = next(section for section in readme if "hf://" in as_shell(section))
    return found | {"readme": 'PATH="$PWD/app/bin:$PATH"\n' + as_shell(fastest)}


def from_git() -> str:
    url = ROOT.as_uri().replace("file://", "git+file://localhost")  # Older versions of pip want a host.
    requirement = shlex.quote(f"optimize-model[cpu] @ {url}")
    return (
        f"python -m venv --clear from-git\nfrom-git/bin/pip install {requirement}\n"
        f"from-git/bin/optimize-model --type bert {shlex.quote(str(ROOT / 'examples/bert-tiny.onnx'))} fast.onnx\n"
    )


def passes(script: str, folder: Path) -> bool:
    """Nothing of the checkout may be importable. A failure before `&&` would not stop the shell."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {"PIP_QUIET": "1"}
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), environment["PATH"]])
    return subprocess.run(["bash", "-ec", script.replace(" && ", "\n")], cwd=folder, env=environment).returncode == 0


def build_wheel(folder: Path) -> Path:
    shutil.rmtree(wheels := folder / "wheel", ignore_errors=True)
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", wheels, ROOT], check=True)
    for pip in folder.glob("*/bin/pip"):  # which would keep an earlier wheel of the same version
        subprocess.run([pip, "uninstall", "--quiet", "--yes", "optimize-model"], check=True)
    return next(wheels.glob("*.whl"))


def check(names: list[str], folder: Path) -> dict[str, bool]:
    passed = {"git": passes(from_git(), folder)} if "git" in names else {}
    if names := [name for name in names if name != "git"]:
        wheel = build_wheel(folder)
        scripts = {name: script.replace("'.[", f"'{wheel}[") for name, script in recipes().items()}
        if not passes(scripts[_SET_UP], folder):
            return passed | {_SET_UP: False}
        exports = "".join(re.findall(r"^ *export .*\n", scripts[_SET_UP], re.MULTILINE))
        passed |= {name: passes(exports + scripts[name], folder) for name in names}
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", metavar="NAME", action="append", help="repeatable")
    parser.add_argument("--folder", type=Path)
    arguments = parser.parse_args()
    known = ["git", *(name for name in recipes() if name != _SET_UP)]
    if unknown := [part for part in arguments.only or () if not any(part in name for name in known)]:
        parser.error(f"no recipe has {unknown[0]!r} in its name; choose from {', '.join(known)}")
    names = [name for name in known if any(part in name for part in arguments.only or [""])]
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.folder or Path(scratch)).resolve()
        if folder.is_relative_to(ROOT):
            parser.error("--folder must be outside the checkout")
        folder.mkdir(parents=True, exist_ok=True)
        passed = check(names, folder)
    print("\n".join(f"{'passed' if is_right else 'FAILED'}  {name}" for name, is_right in passed.items()))
    sys.exit(int(not all(passed.values())))


if __name__ == "__main__":
    main()
