"""Draw the README's picture, as comparison.png in the current folder. Its home is docs/images."""

import pyrometer as pmr

comparison = pmr.compare("house_prices", ["normal", "full_rank", "nuts"], seed=0)
figure = pmr.plot.posteriors(comparison, ["area.slope", "bedrooms.slope"])
figure.savefig("comparison.png", dpi=150)
