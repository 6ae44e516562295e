"""One self-contained HTML file."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from densenas.core.errors import DensenasError
from densenas.core.progress import ms_text
from densenas.core.storage.writing import StrPath, write_atomic
from densenas.export.examples.templates import example
from densenas.latency import Prediction, predict
from densenas.latency.backends import BACKENDS
from densenas.latency.backends.formats import Onnx
from densenas.pipeline.report import charts, summary
from densenas.pipeline.report.contents import RunContents
from densenas.pipeline.report.diagram import draw_space
from densenas.train.tasks.results import Rates


def _prediction(contents: RunContents) -> Prediction | None:
    try:
        network, table = contents.architecture, contents.table
        return predict(network, table) if network and table else None
    except DensenasError:
        return None  # The network lies outside the table's space.


def _snippet(contents: RunContents) -> str | None:
    if contents.model is None:
        return None
    shipped = contents.shipped
    kind = BACKENDS[shipped.conditions.backend].FORMAT if shipped else Onnx()
    return example(kind.EXAMPLES[0], contents.model, shipped, in_folder=False)


def _prose(sentences: str) -> Markup:
    """Messages put commands between backticks."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(sentences))))


def _last_within(missed_percent: float, curve: Sequence[Rates]) -> Rates:
    """Or the first, if a detector does not find so many defects at all."""
    return [curve[0], *(r for r in curve if (r.missed_percent or 0) <= missed_percent)][-1]


def write_report(run: StrPath = "run") -> Path:
    """Write `report.html` from whatever a run holds so far.

    Args:
        run: The run's folder.

    Returns:
        The report's path.

    Raises:
        DensenasError: The folder holds no run.
    """
    contents = RunContents(run)
    prediction, distribution = _prediction(contents), contents.distribution
    plans = {"search": contents.search_plan, "train": contents.train_plan}
    environment = Environment(
        loader=PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    environment.filters["ms"] = lambda ms: ms_text(ms).replace(" ", "\N{NO-BREAK SPACE}")
    environment.filters["last_within"] = _last_within
    environment.filters["prose"] = _prose
    html = environment.get_template("report.html.jinja").render(
        **vars(contents),
        name=contents.run.path.resolve().name,
        verdict=summary.verdict(contents),
        confidence=summary.confidence,
        leakage=summary.may_be_far_lower(contents),
        trial=summary.trial(contents),
        others=summary.others(contents),
        baseline=summary.baseline(contents),
        doubts=list(summary.doubts(contents)),
        snippet=_snippet(contents),
        prediction=prediction,
        diagram=distribution
        and draw_space(distribution, contents.search.blocks if contents.search else ()),
        inspection_verdict=summary.inspection_verdict(contents),
        inspection=list(charts.inspection(contents)),
        learning=list(charts.learning(contents)),
        alternatives=list(charts.alternatives(contents)),
        evidence=list(charts.evidence(contents)),
        commands=list(dict.fromkeys(p.command for p in plans.values() if p and p.command)),
        plan=contents.train_plan or contents.search_plan,
        settings={
            stage: json.dumps(plan.to_dict(), indent=1, ensure_ascii=False)
            for stage, plan in plans.items()
            if plan
        },
    )
    write_atomic(contents.run.report, html.encode(errors="replace"))
    return contents.run.report
