"""A long trace, kept on the disk, and used again for the same model on any data of the same shapes.

Neither a model's source nor its closure tells what it computes, as it may read anything. So it is run once, in plain
Pyro, and known by the torch calls that it then makes (`transcript`). That run is also the first probe. It supplies
the data, too: a kept trace holds only where each constant came from (`provenance`). `reusable` puts them together.
"""

from pyrometer.inference.engine.reuse.reusable import Reusable

__all__ = ["Reusable"]
