"""Least squares on sparse rows, excluding the outliers that short-lived allocations cause."""

import bisect
import itertools
import math
import statistics
import time
from collections.abc import Iterable
from typing import NamedTuple

OUTLIER_DEVIATIONS = 4.0  # robust standard deviations
MIN_NOISE = 256.0  # bytes


class Row(NamedTuple):
    y: float
    x: dict[int, float]


def sum_rows(rows: Iterable[Row]) -> Row:
    y, x = 0.0, dict[int, float]()
    for row in rows:
        y += row.y
        for column, value in row.x.items():
            x[column] = x.get(column, 0) + value
    return Row(y, x)


def _yield_gil(step: int, every: int = 16) -> None:
    if step % every == 0:
        time.sleep(0.0002)  # in a worker, requests are waiting for the GIL


class Fit:
    """A least-squares fit of `rows`. Outliers are excluded; `is_inlier` marks the rows that remain."""

    def __init__(self, rows: list[Row], columns: int) -> None:
        self.rows = rows
        self.is_inlier = [False] * len(rows)
        self._gram = [[0.0] * columns for _ in range(columns)]
        self._moments = [0.0] * columns
        self._variance_correction = 1.0
        self.residuals = _compute_initial_residuals(rows)
        for _ in range(5):
            outlier_threshold = self.outlier_threshold
            if (is_inlier := [abs(residual) <= outlier_threshold for residual in self.residuals]) != self.is_inlier:
                self._refit(is_inlier)

    @property
    def outlier_threshold(self) -> float:
        """The absolute residual above which a row is an outlier."""
        spread = 1.48 * statistics.median(map(abs, self.residuals)) * math.sqrt(self._variance_correction)
        return OUTLIER_DEVIATIONS * max(spread, MIN_NOISE)

    def get_robust_error(self, column: int) -> float:
        """Return the standard error of `column`'s coefficient, robust to heteroscedasticity."""
        weights = self._inverse[column]
        inliers = itertools.compress(zip(self.rows, self.residuals, strict=True), self.is_inlier)
        sandwich = sum((residual * sum(weights[c] * v for c, v in row.x.items())) ** 2 for row, residual in inliers)
        return max(self.get_standard_error(column), float((sandwich * self._variance_correction) ** 0.5))

    def get_standard_error(self, column: int) -> float:
        return float((self._variance * max(self._inverse[column][column], 0)) ** 0.5)

    def _refit(self, is_inlier: list[bool]) -> None:
        for step, (row, was_included, is_included) in enumerate(zip(self.rows, self.is_inlier, is_inlier, strict=True)):
            if was_included != is_included:
                _yield_gil(step)
                items = list(row.x.items())
                for column, value in items:
                    matrix_row, signed = self._gram[column], value if is_included else -value
                    self._moments[column] += signed * row.y
                    for other, other_value in items:
                        matrix_row[other] += signed * other_value
        self.is_inlier, self._inverse = is_inlier, _invert_matrix(self._gram)
        coefficients = self.coefficients = [math.sumprod(matrix_row, self._moments) for matrix_row in self._inverse]
        self.residuals = []
        for step, row in enumerate(self.rows):
            _yield_gil(step, every=128)
            self.residuals.append(row.y - sum([coefficients[column] * value for column, value in row.x.items()]))
        self._variance_correction = sum(is_inlier) / max(1, sum(is_inlier) - len(coefficients))  # degrees of freedom
        squares = sum(residual**2 for residual in itertools.compress(self.residuals, is_inlier))
        self._variance = max(squares / max(1, sum(is_inlier)) * self._variance_correction, MIN_NOISE**2)


def _compute_initial_residuals(rows: list[Row]) -> list[float]:
    """Return the residuals of a least-absolute-deviations fit, since outliers would bias a least-squares start."""
    residuals, columns = [row.y for row in rows], dict[int, list[tuple[int, float]]]()
    for index, row in enumerate(rows):
        for column, value in row.x.items():
            if value:
                columns.setdefault(column, []).append((index, value))
    for step, entries in enumerate(list(columns.values()) * 3):
        _yield_gil(step, every=2)
        slopes = sorted([(residuals[index] / value, abs(value)) for index, value in entries])
        weights = list(itertools.accumulate(weight for _, weight in slopes))
        slope = slopes[bisect.bisect_left(weights, weights[-1] / 2)][0]
        for index, value in entries:
            residuals[index] -= slope * value
    return residuals


def _invert_matrix(matrix: list[list[float]]) -> list[list[float]]:
    """Invert `matrix` by Gauss-Jordan. A small ridge term gives collinear columns a large error instead of raising."""
    matrix_rows = [matrix_row[:] for matrix_row in matrix]
    for index, matrix_row in enumerate(matrix_rows):
        matrix_row[index] += 1e-7 * abs(matrix_row[index]) + 1e-9
    for index in range(len(matrix_rows)):
        _yield_gil(index, every=4)
        pivot, matrix_rows[index][index] = matrix_rows[index][index], 1.0
        pivot_row = matrix_rows[index] = [value / pivot for value in matrix_rows[index]]
        for other, matrix_row in enumerate(matrix_rows):
            if other != index and (factor := matrix_row[index]):
                matrix_row[index] = 0.0
                matrix_rows[other] = [a - factor * b for a, b in zip(matrix_row, pivot_row, strict=True)]
    return matrix_rows
