"""report.html: one file, no scripts, nothing loaded from elsewhere."""

import operator
from collections.abc import Mapping
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from fedsmear.report import wording
from fedsmear.report.charts import draw_all, svg
from fedsmear.report.detection import BOX_TITLES, METHODS, draw_choices, draw_precision
from fedsmear.report.metrics import BALANCED, FUSED, SHOWN
from fedsmear.report.rounding import percent
from fedsmear.version import __version__

TEMPLATES = Environment(
    loader=PackageLoader("fedsmear.report"),
    autoescape=True,
    undefined=StrictUndefined,
)
TEMPLATES.globals |= {
    "TITLES": SHOWN,
    "BALANCED": BALANCED,
    "BOX_TITLES": BOX_TITLES,
    "METHODS": METHODS,
    "FUSED": FUSED,
    "wording": wording,
    "version": __version__,
}
TEMPLATES.filters |= {
    "percent": percent,
    "thousands": "{:,}".format,
    "entry": operator.getitem,
    "entry_of": lambda key, table: table[key],
}


def render(results: Mapping[str, Any]) -> str:
    if results["task"] == "evaluate":
        test = results["test"]
        groups = ({"All labs together": test["overall"]} if test["overall"] else {}) | test["labs"]
        about = "An earlier model, scored on the labs' test patients without any training."
        return TEMPLATES.get_template("scores.html").render(results, groups=groups, about=about, with_patients=True)
    if results.get("detects"):
        charts, overall = {}, results.get("exact", results["test"])["overall"]["models"][FUSED]
        if "curves" in overall:
            charts["precision"] = svg(1, draw_precision, overall["curves"])
        if results["fusion"]["validation"]:
            charts["choices"] = svg(2, draw_choices, results)
        return TEMPLATES.get_template("detection.html").render(
            results, cautions=wording.cautions(results), charts=charts
        )
    template = "private.html" if results["privacy"]["differential_privacy"] else "report.html"
    return TEMPLATES.get_template(template).render(
        {"heads": {}, "balance": {}, **results}, cautions=wording.cautions(results), charts=draw_all(results)
    )
