import re

from command import call

from optimize_model.cli import main


def test_every_flag_is_in_one_group():
    groups = dict(re.findall(r"^(\w[^\n]*):\n((?:  .*\n)+)", call("--help").stdout, re.MULTILINE))
    listed = [flag for text in groups.values() for flag in re.findall(r"^  (?:-\w, )?(--[\w-]+)", text, re.MULTILINE)]
    assert listed == [found.opts[-1] for found in main.params if found.opts[-1][0] == "-" and not found.hidden]
    assert "--max-loss" in groups["Precision (lossy)"] and "--tune" in groups["Timing"]
