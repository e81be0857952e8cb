"""Figures with a labelled row for each choice, request or outcome."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from multiverse.core.record import Record
from multiverse.core.summary import ModelEstimate, NullableInterval
from multiverse.report.findings import format_changes
from multiverse.report.formatting import format_interval, format_p_clause, format_percent, make_effect_formatter
from multiverse.report.intervals import get_anderson_rubin_set, get_limits, has_weak_first_stage
from multiverse.report.outcome_tables import list_headlines
from multiverse.report.plots import style
from multiverse.report.plots.choices import list_choice_rows
from multiverse.report.plots.effects import draw_interval, mark_ensemble
from multiverse.report.plots.style import (
    DARK,
    FAINT,
    GREY,
    ORIGINAL,
    PALE,
    FigureSize,
    NotebookFigure,
    wrap_label,
)
from multiverse.report.request_tables import format_row_name, group_requests, list_units_notes, merge_series

_MAX_ROWS = 60


def label_rows(
    ax: Axes,
    labels: Sequence[str],
    size: FigureSize,
    width_fraction: float = 0.36,
    max_lines: int = 2,
    omitted: Sequence[str] = (),
) -> None:
    """Label the rows from the top down, keeping them distinct from the `omitted` labels too."""
    ax.set_yticks(
        range(len(labels)),
        style.fit_labels([*labels, *omitted], size.count_characters(width_fraction * size.width), max_lines)[
            : len(labels)
        ],
        linespacing=0.9,
    )
    ax.set_ylim(len(labels) - 0.4, -0.6)
    ax.tick_params(axis="y", length=0)
    ax.locator_params(axis="x", nbins=5)
    ax.spines["left"].set_visible(False)


def _compute_panel_height(row_count: int, size: FigureSize) -> float:
    return (1.6 * min(row_count, _MAX_ROWS) + 5) * size.line_height


def _format_truncation_note(count: int) -> str:
    return f" (first {_MAX_ROWS} of {count:,})" if count > _MAX_ROWS else ""


def plot_influence(record: Record, size: FigureSize) -> NotebookFigure:
    """Plot each choice's effect on the estimate, and each decision's share of the variance."""
    ensembles, note = style.select_ensembles(record, lambda ensemble: ensemble.get("influence"))
    with style.apply_style(size):
        effect_lists = [influence["effects"] for ensemble in ensembles if (influence := ensemble["influence"])]
        max_effect_count = max(map(len, effect_lists))
        figure, axes = style.create_panels(
            2 * len(ensembles), size, _compute_panel_height(max_effect_count, size), note
        )
        titles = style.fit_headings(record, ensembles, size.count_characters(0.5 * size.width), 1)
        for left, right, ensemble, all_effects in zip(axes[::2], axes[1::2], ensembles, effect_lists, strict=True):
            identified = [item for item in all_effects if item["effect"] is not None]
            effects = sorted(identified, key=lambda item: -abs(item["effect"] or 0))[:_MAX_ROWS]
            left.barh(range(len(effects)), np.array([item["effect"] for item in effects]), 0.6, color=DARK)
            left.axvline(0, color="black", lw=0.5)
            labels = [format_changes(record, {item["decision"]: item["option"]}) for item in effects]
            references = [format_changes(record, {item["decision"]: item["reference"]}) for item in effects]
            label_rows(left, labels, size, 0.25, omitted=references)
            left.set(
                xlabel=f"Change in the estimate,\nagainst the first option{_format_truncation_note(len(identified))}"
            )
            left.set_title(titles[ensemble["group"]])
            shares = ensemble["variance_shares"][:_MAX_ROWS]
            bars = right.barh(range(len(shares)), [100 * max(item["share"], 0) for item in shares], 0.6, color=PALE)
            right.bar_label(bars, [format_percent(max(item["share"], 0)) for item in shares], padding=2)
            label_rows(right, [record.get_label(item["decision"]) for item in shares], size, 0.2)
            right.set(xlabel="Share of the variance (%)", xlim=(0, 125 * shares[0]["share"]), ylim=left.get_ylim())
    return figure


def plot_options(record: Record, size: FigureSize) -> NotebookFigure:
    """Plot the distribution of the estimates under each option, which shows the source of a second mode."""
    ensembles, note = style.select_ensembles(record, lambda ensemble: ensemble.get("influence"))
    tables = [record.get_ensemble_rows(ensemble) for ensemble in ensembles]
    choices = [
        {row.column: str(value)}
        for row in list_choice_rows(record, tables)
        for value in ((False, True) if row.value is True else (row.value,))
    ]
    with style.apply_style(size):
        figure, axes = style.create_panels(
            len(ensembles), size, _compute_panel_height(len(choices), size), note, column_count=1
        )
        titles = style.fit_headings(record, ensembles, size.count_characters(0.55 * size.width), 1)
        for ax, ensemble, table in zip(axes, ensembles, tables, strict=True):
            estimates = table["estimate"].to_numpy()
            limits = np.quantile(estimates, [0.002, 0.998], method="nearest")
            edges = np.linspace(limits[0] - ensemble["std_error"] / 100, limits[1] + ensemble["std_error"] / 100, 81)
            for y, choice in enumerate(choices[:_MAX_ROWS]):
                ((name, option),) = choice.items()
                option_estimates = estimates[
                    (table[name] == (option == "True" if table[name].dtype == bool else option)).to_numpy()
                ]
                if len(option_estimates):
                    counts = np.histogram(option_estimates.clip(*limits), edges)[0]
                    ax.stairs(y + 0.35 - 0.8 * counts / counts.max(), edges, baseline=y + 0.35, fill=True, color=PALE)
                    ax.plot(
                        np.quantile(option_estimates, [0.25, 0.75]),
                        [y + 0.35] * 2,
                        color=DARK,
                        lw=1.2,
                        label="Middle half",
                    )
                    ax.plot(np.median(option_estimates), y + 0.35, "o", color=DARK, ms=3.5, label="Median")
            mark_ensemble(ax, record, ensemble, vertical=True)
            label_rows(ax, [format_changes(record, choice) for choice in choices[:_MAX_ROWS]], size)
            ax.set(
                title=titles[ensemble["group"]],
                xlabel=style.get_effect_label(record) + _format_truncation_note(len(choices)),
            )
        style.add_legend(figure, axes, size)
    return figure


def plot_requests(record: Record, size: FigureSize) -> NotebookFigure:
    """Plot a forest of the requests under their original."""
    groups = list(group_requests(record))[: style.MAX_PANELS]
    height = _compute_panel_height(len(merge_series(groups[0][2])) + 1, size) - 3 * size.line_height
    with style.apply_style(size):
        figure, axes = style.create_panels(len(groups), size, height, column_count=1)
        for ax, (name, original, requests) in zip(axes, groups, strict=True):
            all_rows = merge_series(requests)
            rows, models = all_rows[:_MAX_ROWS], [original, *requests]
            _set_forest_limits(ax, models, list(map(_get_deciding_interval, models)))
            if original["estimate"] is not None:
                if (interval := _get_deciding_interval(original))["interval_shape"] != "empty":
                    ax.axvspan(*np.clip(get_limits(interval), *ax.get_xlim()), color=FAINT, alpha=0.5, lw=0)
                ax.axvline(original["estimate"], color=GREY, lw=0.8, ls=":")
            _draw_request_row(ax, 0, [original], record.summary["alpha"])
            for y, members in enumerate(rows, 1):
                _draw_request_row(ax, y, members, record.summary["alpha"])
            ax.axvline(0, color="black", lw=0.5)
            label_rows(ax, [name, *map(format_row_name, rows)], size)
            counts = [f"n {'≥' if len(row) > 1 else '='} {min(each['n'] for each in row):,}" for row in rows]
            _label_right_axis(ax, [f"n = {original['n']:,}", *counts])
            label = f"{style.get_effect_label(record)} and {record.confidence_level} interval"
            label += _format_truncation_note(len(all_rows))
            notes = list_units_notes(requests)
            if any(map(has_weak_first_stage, models)):
                notes.append("Weak first stages have Anderson–Rubin limits.")
            if any(len(row) > 1 for row in rows):
                notes.append("Leave one out: a tick for each estimate, over all the intervals.")
            ax.set_xlabel(
                "\n".join([label, *(wrap_label(note, size.count_characters(0.55 * size.width), 2) for note in notes)])
            )
    return figure


def plot_outcomes(record: Record, size: FigureSize) -> NotebookFigure:
    """Plot every ensemble's headline. Their units may differ, so each is drawn in its own standard errors."""
    all_headlines = list_headlines(record)
    headlines = all_headlines[:_MAX_ROWS]
    if len(all_headlines) > _MAX_ROWS:
        headlines = sorted(all_headlines, key=lambda headline: headline.p_value)[:_MAX_ROWS]
    is_standardized = record.summary["standardize"]
    intervals = [
        _rescale_interval(headline.pooled, 1 if is_standardized else headline.pooled["std_error"])
        for headline in headlines
    ]
    with style.apply_style(size):
        figure, (ax,) = style.create_panels(1, size, _compute_panel_height(len(headlines), size))
        _set_forest_limits(ax, intervals, intervals)
        texts = []
        for y, (headline, interval) in enumerate(zip(headlines, intervals, strict=True)):
            draw_interval(ax, y, interval, DARK, vertical=False)
            is_significant = headline.holm_p_value < record.summary["alpha"]
            ax.plot(interval["estimate"] or 0, y, "o", ms=4.5, mec=DARK, mfc=DARK if is_significant else "white")
            formatter = make_effect_formatter(headline.pooled["std_error"])
            texts.append(f"{formatter(headline.pooled['estimate'])} {format_interval(headline.pooled, formatter)}")
        ax.axvline(0, color="black", lw=0.5)
        label_rows(ax, [headline.label for headline in headlines], size, 0.3)
        _label_right_axis(ax, texts)
        label = style.get_effect_label(record) if is_standardized else "Estimate over its standard error,"
        notes = [f"{label} and {record.confidence_level} interval", "Filled: significant after Holm's adjustment"]
        if len(all_headlines) > _MAX_ROWS:
            notes.append(f"The {_MAX_ROWS} smallest p-values of {len(all_headlines):,}")
        ax.set_xlabel("\n".join(notes))
    return figure


def _rescale_interval(interval: NullableInterval, unit: float | None) -> NullableInterval:
    def divide(value: float | None) -> float | None:
        return value / unit if value is not None and unit else None

    return {
        **interval,
        "estimate": divide(interval["estimate"]),
        "conf_low": divide(interval["conf_low"]),
        "conf_high": divide(interval["conf_high"]),
    }


def _get_deciding_interval(model: ModelEstimate) -> NullableInterval:
    return (has_weak_first_stage(model) and get_anderson_rubin_set(model)) or model


def _draw_request_row(ax: Axes, y: int, models: Sequence[ModelEstimate], alpha: float) -> None:
    color, fitted = DARK if y else ORIGINAL, [model for model in models if model["estimate"] is not None]
    if not fitted:
        p_values = [model["p_value"] for model in models if model["p_value"] is not None]
        text = f"joint test, {format_p_clause(min(p_values))}" if p_values else "could not be fitted"
        background = {"facecolor": "white", "edgecolor": "none", "pad": 1}
        ax.text(0.02, y, text, transform=ax.get_yaxis_transform(), va="center", color="#555555", bbox=background)
    elif len(models) > 1:
        limits = np.array([get_limits(_get_deciding_interval(model)) for model in fitted]).clip(*ax.get_xlim())
        ax.plot([np.fmin.reduce(limits[:, 0]), np.fmax.reduce(limits[:, 1])], [y, y], color=GREY, lw=1.1)
        ax.plot([model["estimate"] or 0 for model in fitted], [y] * len(fitted), "|", ms=6, color=color)
    else:
        interval = _get_deciding_interval(fitted[0])
        draw_interval(ax, y, interval, color, vertical=False)
        face_color = color if interval["p_value"] is not None and interval["p_value"] < alpha else "white"
        ax.plot(fitted[0]["estimate"] or 0, y, "o" if y else "D", ms=4.5, mec=color, mfc=face_color)


def _label_right_axis(ax: Axes, labels: Sequence[str]) -> None:
    axis = ax.secondary_yaxis("right")
    axis.set_yticks(range(len(labels)), labels)
    axis.tick_params(length=0)
    axis.spines["right"].set_visible(False)


def _set_forest_limits(ax: Axes, rows: Sequence[NullableInterval], intervals: Sequence[NullableInterval]) -> None:
    """Fix the x axis to cover zero, the Wald intervals of `rows`, and the finite ends of `intervals`."""
    values = np.array([0, *(limit for interval in (*rows, *intervals) for limit in get_limits(interval))])
    values = values[np.isfinite(values)]
    margin = 0.05 * np.ptp(values) or 1
    ax.set_xlim(values.min() - margin, values.max() + margin)
