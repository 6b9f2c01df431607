"""``python -m benchmarks.reasons [EFFORT [ROWS]]``: ``explain`` and SHAP's permutation explainer.

Both explain one Auto model of 20,000 flights. The error is against Shapley values over all of the
model's usual rows, from four orders for each row that neither explainer used. SHAP gets the coded
table, which spares it the conversion of text and dates, and walks one order forth and back, which
is its least. Its time grows in proportion to the rows, so it is timed on those that are judged.
``explain`` is timed on ROWS rows, by default all 1,000, and its first call's work counts.
"""

import sys
from dataclasses import replace

import numpy as np
import shap

from benchmarks.measure import cpu_timed, report
from kfc_dask import AutoCOBRARegressor
from kfc_dask.arrays.inputs import from_memory
from kfc_dask.explain.columns import shapley_of
from kfc_dask.flights import raw_flights

FITTED, EXPLAINED, JUDGED, REFERENCE_ORDERS = 20_000, 1000, 10, 4


def reference_values(model, coded):
    walks, found = shapley_of(model).walks, []
    for seed in range(1, REFERENCE_ORDERS + 1):
        turns = np.random.default_rng(seed).random(walks.turns.shape).argsort(axis=1)
        other = replace(walks, turns=turns)
        found.append(other.mean_credits(other.answers(model, from_memory(coded))[0].gather()))
    return np.mean(found, axis=0)


def shap_values(model, coded, usual_rows):
    """A column's value is the number of a row, so that the features of a date change together."""
    shapley = shapley_of(model)
    table, owners = np.vstack([shapley.usual.points, coded]), shapley.walks.owners
    numbers = np.repeat(np.arange(len(table), dtype=float)[:, None], len(shapley.columns), axis=1)
    usual, queries = np.split(numbers, [len(shapley.usual)])

    def predict(mixed):
        rows = table[mixed.astype(int)[:, owners], np.arange(len(owners))]
        return model.predict(from_memory(rows)).values.gather()

    masker = shap.maskers.Independent(usual, max_samples=usual_rows)
    explainer = shap.PermutationExplainer(predict, masker, seed=0)
    return explainer(queries, max_evals=2 * usual.shape[1] + 1, silent=True).values


def main(effort="normal", timed_rows=EXPLAINED):
    X, y = raw_flights()
    train, test = np.split(np.random.default_rng(0).permutation(len(y)), [FITTED])
    estimator = AutoCOBRARegressor(effort=effort, random_state=0).fit(X.iloc[train], y.iloc[train])
    queries, model = X.iloc[test[:EXPLAINED]], estimator.fitted_model()
    spread, coded = estimator.predict(queries).std(), estimator.model_input(queries).gather()

    first, shapley = cpu_timed(lambda: shapley_of(model))
    ours, parts = cpu_timed(lambda: estimator.explain(queries[: int(timed_rows)], by="column"))
    ours = first + ours * EXPLAINED / int(timed_rows)
    reference = reference_values(model, coded[:JUDGED])
    print(f"{len(shapley.columns)} columns, {len(estimator.neighborhoods_)} neighbourhoods.")
    print(f"The first call's work takes {first:.1f} CPU seconds.")
    values = parts.pivot(index="query", columns="name", values="contribution")[shapley.columns]

    def line(name, seconds, values):
        errors = np.abs(values[:JUDGED] - reference) / spread
        cells = f"{np.sqrt((errors**2).mean()):.2%}", f"{errors.max():.2%}"
        report(name, *cells, f"{seconds:,.0f} s", f"{seconds / ours:.1f}x")

    report("Explainer", "RMS error", "Largest error", f"CPU time for {EXPLAINED:,} rows", "Ratio")
    line(f"explain, {shapley.count} walks", ours, values.to_numpy())
    shap_values(model, coded[:1], 2)  # compiles its code
    for rows in (100, len(shapley.usual)):
        seconds, values = cpu_timed(lambda rows=rows: shap_values(model, coded[:JUDGED], rows))
        line(f"SHAP, {rows} usual rows", seconds * EXPLAINED / JUDGED, values)


if __name__ == "__main__":
    main(*sys.argv[1:])
