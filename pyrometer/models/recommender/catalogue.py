"""The users and items that a fit knows, and who has rated what."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse

from pyrometer.data.columns import id_codes, refuse, respelled
from pyrometer.data.records import stored


@stored("recommender_ids")
@dataclass(frozen=True, eq=False)
class Ids:
    """One side's ids. `activity` is log(1 + ratings) at the fit, centred, and `idle` is a newcomer's."""

    names: list[str] = field(default_factory=list)
    activity: np.ndarray = field(default_factory=lambda: np.zeros(0))
    idle: float = 0.0

    @classmethod
    def learn(cls, cells: pd.Series) -> tuple["Ids", np.ndarray]:
        ids, codes = cls().joined(cells)
        activity = np.log1p(np.bincount(codes))
        # A newcomer counts as the least active, since the trend was not seen below that.
        idle = activity.min()
        return cls(ids.names, activity - activity.mean(), float(idle - activity.mean())), codes

    def __len__(self) -> int:
        return len(self.names)

    def find(self, cells: pd.Series) -> np.ndarray:
        """Each cell's place, which for any newcomer is one past the end."""
        codes, names = self._read(cells)
        return np.array([self.places.get(name, len(self)) for name in names])[codes]

    def joined(self, cells: pd.Series) -> tuple["Ids", np.ndarray]:
        """These ids with the newcomers among `cells` added, and each cell's place."""
        codes, names = self._read(cells)
        new = sorted({name for name in names[:-1] if name not in self.places})
        ids = Ids(self.names + new, np.append(self.activity, [self.idle] * len(new)), self.idle) if new else self
        return ids, np.array([ids.places[name] for name in names[:-1]])[codes]

    @cached_property
    def places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.names)}

    def _read(self, cells: pd.Series) -> tuple[np.ndarray, np.ndarray]:
        codes, names = id_codes(cells)
        refuse(cells, (names == "")[codes], "where an id is needed", "Fill it in or remove the row.")
        return codes, respelled(cells, names, self.names, self.places)


@stored("recommender_catalogue")
@dataclass(frozen=True, eq=False)
class Catalogue:
    """User n has rated the items `rated[starts[n] : starts[n + 1]]`. The ratings themselves are not kept."""

    users: Ids
    items: Ids
    starts: np.ndarray
    rated: np.ndarray

    @classmethod
    def of(cls, users: Ids, items: Ids, user: np.ndarray, item: np.ndarray) -> "Catalogue":
        seen = sparse.csr_array((np.ones(len(user), bool), (user, item)), (len(users), len(items)))
        return cls(users, items, seen.indptr.astype(np.int64), seen.indices.astype(np.int32))

    def seen(self, user: int) -> np.ndarray:
        return self.rated[self.starts[user] : self.starts[user + 1]] if user < len(self.users) else self.rated[:0]

    def pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """The user and the item of every rating."""
        return np.repeat(np.arange(len(self.users)), np.diff(self.starts)), self.rated
