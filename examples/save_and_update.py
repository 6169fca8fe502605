"""Fit a click-through model, save it, and let the loaded fit learn from later rows."""

import pyrometer as pmr

clicks = pmr.scenario("ctr")
earlier, later = clicks.data.iloc[:-500], clicks.data.iloc[-500:]

pmr.fit(clicks.scenario.encode(earlier), "online").save("clicks.fit")

fit = pmr.load("clicks.fit")
print("before", fit.evaluate(later), sep="\n")
print("after", fit.update(later).evaluate(later), sep="\n")
print(fit.explain(later.head(1)))
