"""The named scenarios. A new one is its own files and one line in this table."""

from importlib import import_module
from typing import TYPE_CHECKING

from pyrometer.errors import unknown

if TYPE_CHECKING:
    from pyrometer.inference.scenario import Scenario

# Each is imported when it is first asked for, so that a fit pays only for the libraries it uses.
SCENARIOS = {
    "house_prices": "house_prices.scenario:HousePrices",
    "ctr": "ctr.scenario:ClickThrough",
    "credit_risk": "credit_risk.scenario:CreditRisk",
    "recommender": "recommender.scenario:Recommender",
    "retention": "retention.scenario:Retention",
    "segments": "segments.scenario:Segments",
    "bimodal": "bimodal:Bimodal",
    "fault_diagnosis": "fault_diagnosis.scenario:FaultDiagnosis",
    "gene_expression": "gene_expression.scenario:GeneExpression",
    "rul": "rul.scenario:RemainingLife",
    "segmentation": "segmentation.scenario:Segmentation",
    "tomography": "tomography.scenario:Tomography",
}


def scenario_class(name: str) -> "type[Scenario]":
    if name not in SCENARIOS:
        raise unknown("scenario", name, SCENARIOS)
    module, cls = SCENARIOS[name].split(":")
    return getattr(import_module(f"{__name__}.{module}"), cls)
