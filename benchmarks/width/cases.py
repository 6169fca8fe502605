"""What is run, and at what size. Most are also run at ten times that."""

from typing import NamedTuple


class Case(NamedTuple):
    """`data` names a function of `inputs`, and `size` is run times each of `factors`."""

    data: str | None
    size: int
    unit: str = "rows"
    options: tuple[tuple[str, object], ...] = ()
    method: str = "auto"
    factors: tuple[int, ...] = (1, 10)


_PERSONAL = (("groups", "user"), ("time", "time"))
_LINEAR = (("terms", "linear"),)

# A case's name starts with its scenario's.
SCENARIOS = {
    "house_prices": Case("sales", 2000),
    "house_prices, 60 columns": Case("wide_sales", 500, options=_LINEAR),
    "ctr": Case("clicks", 1000, options=_PERSONAL),
    "ctr, a user to 20 rows": Case("sparse_clicks", 100_000, options=_PERSONAL),
    "credit_risk": Case("applicants", 1000),
    "recommender": Case("ratings", 2000, "ratings"),
    "retention": Case("cohorts", 200, "cohorts"),
    "segments": Case("customers", 1000),
    "gene_expression": Case("expression", 100, "samples"),
    "rul": Case("pumps", 5, "units", (("members", 1),)),
    "segmentation": Case("cells", 3, "images", (("members", 1),)),
    "tomography": Case("tilts", 5, "tilts"),
    "fault_diagnosis": Case("network", 30, "nodes"),
    "bimodal": Case(None, 1, factors=(1,)),
}

# Each kind of file is read at two sizes, and compared. Long fits, timed above, give way to a quick method.
_QUICK = dict.fromkeys(["gene_expression", "rul", "segmentation", "tomography"], "map")
_EACH_KIND = ("segmentation", "tomography", "fault_diagnosis")
COMMANDS = {
    name: case._replace(method=_QUICK.get(name, "auto"), factors=(1, 10) if name in _EACH_KIND else (1,))
    for name, case in SCENARIOS.items()
    if name != "house_prices" and not name.startswith("ctr")
} | {"ctr": Case("sparse_clicks", 30_000, options=_PERSONAL, method="online")}

# Each method, on a model that it serves.
_REGRESSION = "credit_risk", Case("applicants", 1000, options=_LINEAR)
_MIXTURE = "segments", Case("customers", 200)
_NETWORK = "fault_diagnosis", Case("network", 30, "nodes")
METHODS = {
    **dict.fromkeys(["normal", "low_rank", "full_rank", "mixture", "flow", "laplace", "map"], _REGRESSION),
    **dict.fromkeys(["gumbel", "amortized"], _MIXTURE),
    **dict.fromkeys(["nuts", "metropolis", "sgld", "online"], _REGRESSION),
    **dict.fromkeys(["gibbs", "exact"], _NETWORK),
}
