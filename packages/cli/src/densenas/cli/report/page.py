"""One self-contained HTML file."""

import json
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from densenas.cli import text
from densenas.cli.report import charts
from densenas.cli.report.contents import RunContents
from densenas.cli.report.diagram import draw_space
from densenas.cli.report.repeating import commands
from densenas.core.errors import DensenasError
from densenas.core.files import StrPath, write_atomic
from densenas.latency import Prediction, predict


def _prediction(contents: RunContents) -> Prediction | None:
    try:
        network, table = contents.architecture, contents.table
        return predict(network, table) if network and table else None
    except DensenasError:
        return None  # The network lies outside the table's space.


def _verdict(contents: RunContents, prediction: Prediction | None) -> tuple[str, str]:
    """A sentence, and whether it is good news, bad news or neither."""
    if contents.architecture is None:
        return "The search is unfinished.", "open"
    target = contents.search.target if contents.search else None
    measured_ms = contents.measurement.measured_ms if contents.measurement else None
    if target is None:
        return "No budget was set.", "open"
    if prediction is None:
        return "The budget in MACs is met.", "good"
    if measured_ms is None:
        return "The budget is met by prediction only: the network is not yet measured.", "open"
    if measured_ms <= target:
        return "The budget is met, by measurement.", "good"
    return f"The network measures {measured_ms / target - 1:.1%} over the budget.", "bad"


def write_report(run: StrPath = "run") -> Path:
    """Write `report.html` in the run's folder, from whatever the run holds so far."""
    contents = RunContents(run)
    prediction, distribution = _prediction(contents), contents.distribution
    plans = {"search": contents.search_plan, "train": contents.train_plan}
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters["ms"] = lambda ms: text.ms(ms).replace(" ", "\N{NO-BREAK SPACE}")
    template = files("densenas.cli.report").joinpath("report.html.jinja").read_text("utf-8")
    html = environment.from_string(template).render(
        **vars(contents),
        name=contents.run.path.resolve().name,
        verdict=_verdict(contents, prediction),
        prediction=prediction,
        diagram=distribution
        and draw_space(distribution, contents.search.blocks if contents.search else ()),
        learning=list(charts.learning(contents)),
        alternatives=list(charts.alternatives(contents)),
        evidence=list(charts.evidence(contents)),
        commands=commands(contents),
        plan=contents.train_plan or contents.search_plan,
        settings={
            stage: json.dumps(plan.to_dict(), indent=1, ensure_ascii=False)
            for stage, plan in plans.items()
            if plan
        },
    )
    write_atomic(contents.run.report, html.encode(errors="replace"))
    return contents.run.report
