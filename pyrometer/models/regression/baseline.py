"""The matrices for a point estimate: the same columns, with straight lines and a weight for each level."""

import numpy as np
from scipy import sparse

from pyrometer.data.batches import Data, in_order, sample
from pyrometer.data.encoder import UNSEEN
from pyrometer.models.regression.scenario import PILOT_ROWS, Regression


def plain_matrices(scenario: Regression, train: Data, test: Data) -> list[tuple[sparse.csr_array, np.ndarray]]:
    """Features and targets, of the training rows (a sample, if there are very many) and of the test rows."""
    scenario = scenario if scenario.learned else scenario.encode(train).scenario  # type: ignore[assignment]
    return [(_matrix(scenario, data), scenario.observed(data)) for data in (sample(train, 10 * PILOT_ROWS), test)]


def _matrix(scenario: Regression, data: Data) -> sparse.csr_array:
    layout, blocks = scenario.layout, []
    for table in in_order(data, PILOT_ROWS):
        rows = layout.encoder.encode(table)
        parts = [sparse.csr_array(np.column_stack([np.ones(len(rows)), layout.features(rows)]))]
        for category, codes in zip(layout.encoder.categories, rows.codes.T, strict=True):
            entries = (
                (codes != UNSEEN) * 1.0,
                codes.clip(0).astype(np.int32),
                np.arange(len(rows) + 1, dtype=np.int32),
            )
            parts.append(sparse.csr_array(entries, (len(rows), len(category.levels))))
        blocks.append(sparse.hstack(parts, "csr"))
    return sparse.vstack(blocks, "csr")
