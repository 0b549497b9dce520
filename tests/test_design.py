"""Rules of the design that no import contract can state."""

import re
from pathlib import Path

import pytest

import fedsmear

NAME = r"""["'](detect|classify|boxes|classes)["']"""
ASKS_FOR_THE_TASK = re.compile(
    "|".join(
        [
            r"\bdetects\b(?!: bool$)",  # the stored flag, but for its declaration
            r"\bis_(detector|classifier)\b",
            r"(isinstance|issubclass)\(.*\b(\w*(Bundle|Architecture|Predictor)|Detector|Detections|Predictions)\b",
            rf"(==|!=|\bcase) {NAME}|{NAME} (==|!=)|\.task (not )?in \(",
            r"""["'](map50|map|accuracy)["'] (not )?in |BALANCED (not )?in (metrics|scores)""",
        ]
    )
)


def test_at_most_three_lines_outside_tasks_ask_which_task_it_is():
    package = Path(fedsmear.__file__).parent
    asking = [
        f"{file.relative_to(package)}:{number}: {line.strip()}"
        for file in [*package.rglob("*.py"), *package.rglob("*.html")]
        if not file.is_relative_to(package / "tasks")
        for number, line in enumerate(file.read_text(encoding="utf-8").splitlines(), 1)
        if ASKS_FOR_THE_TASK.search(line)
    ]
    assert len(asking) <= 3, "\n".join(asking)


@pytest.mark.parametrize(
    "line",
    [
        'if plan.settings.task == "detect":',
        "{% elif detects|default(false) %}",
        "if not isinstance(bundle, Bundle):",
        "if isinstance(found, Detections):",
        "written = more if is_detector(model) else one",
        'return box_lines(scores) if "map50" in scores else score_lines(scores)',
        "{% set first = BALANCED if BALANCED in metrics else metrics|first %}",
        'listing = list_fields(data) if rules.labels == "boxes" else list_images(data)',
    ],
)
def test_the_scan_knows_each_way_of_asking(line):
    assert ASKS_FOR_THE_TASK.search(line)
