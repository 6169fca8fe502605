"""Draw the README's picture: `python examples/readme_picture.py [PICTURE.png]`."""

import sys

import pyrometer as pmr

comparison = pmr.compare("house_prices", ["normal", "full_rank", "nuts"], seed=0)
figure = pmr.plot.posteriors(comparison, ["area.slope", "bedrooms.slope"])
figure.savefig(sys.argv[1] if sys.argv[1:] else "comparison.png", dpi=150)
