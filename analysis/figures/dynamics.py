"""The figures of the stability, perturbation and probe analyses."""

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rayexp.analysis.figures.style import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    Arrays,
    closed,
    panels,
    unit_circle,
)

KICKS = {"hidden": "Hidden state kicked", "environment": "Agent moved"}
_LINEAR_FTLI = 1e-3


def ftli(arrays: Arrays) -> Figure:
    """Figure 5, on an axis that is logarithmic away from zero."""
    figure, axes = panels(1, 1, 3)
    series = [arrays[name][np.isfinite(arrays[name])] for name in ("ftli", "untrained_ftli")]
    spanned = np.arcsinh(np.concatenate([*series, [-_LINEAR_FTLI, _LINEAR_FTLI]]) / _LINEAR_FTLI)
    bins = _LINEAR_FTLI * np.sinh(np.linspace(spanned.min() - 0.2, spanned.max() + 0.2, 90))
    for values, color, label in zip(series, (BLUE, ORANGE), ("Trained", "Untrained"), strict=True):
        axes.hist(values, bins, color=color, alpha=0.75, label=label)
    axes.axvline(0, color="black", linewidth=1)
    axes.set_xscale("asinh", linear_width=_LINEAR_FTLI)
    decades = 10.0 ** np.arange(-3, 2)
    axes.set_xticks([t for t in (*-decades, 0, *decades) if bins[0] <= t <= bins[-1]])
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="FTLI per step", ylabel="Levels")
    axes.legend(frameon=False)
    return figure


def spectra(arrays: Arrays) -> Figure:
    """Floquet multipliers, their margins, and Figure 10's spectra of single steps."""
    figure, (plane, margins, steps) = panels(1, 3)
    unit_circle(plane)
    values = arrays["multipliers"].ravel()
    plane.plot(values.real, values.imag, ".", color=BLUE, markersize=1.5, alpha=0.4)
    plane.set(title="Floquet multipliers")

    gap = 1 - arrays["multiplier"]
    margins.plot(gap, arrays["margin"], ".", color=BLUE, alpha=0.6)
    if gap.min() > 0:
        margins.set_xscale("log")
    else:
        margins.set_xscale("symlog", linthresh=1e-3)
        margins.axvline(0, color="black", linewidth=1)
    margins.set(title="Each cycle", xlabel="1 - |leading multiplier|", yscale="log")
    margins.set(ylabel="Smallest margin of an action")

    for row in arrays.get("step_spectrum", ()):
        ranks = np.arange(1, len(row) + 1)
        steps.plot(ranks, row, color=BLUE, linewidth=0.7, alpha=0.6)
        steps.plot(ranks[row >= 0], row[row >= 0], ".", color=ORANGE)
    steps.axhline(0, color="black", linewidth=1)
    steps.set_visible("step_spectrum" in arrays)
    steps.set(title="Each step of one cycle", xlabel="Eigenvalue's rank", ylabel="Re λ(J - I)")
    return figure


def recovery(arrays: Arrays) -> Figure:
    """Figures 4 and 13, with a row for each kind of kick."""
    figure, rows = panels(2, 3, 6.4)
    times, loop = arrays["times"], closed(arrays["loop"])
    for (kind, title), (picture, curves, shares) in zip(KICKS.items(), rows, strict=True):
        for trace in arrays[f"{kind}/trace"][:4]:
            picture.plot(*trace[:, :2].T, color=ORANGE, linewidth=0.5, alpha=0.5)
            picture.plot(*trace[0, :2], "x", color="black")
        picture.plot(*loop[:, :2].T, "o-", color=BLUE, markersize=4, linewidth=2)
        picture.set(title=title, xlabel="PC 1", ylabel="PC 2")

        distance = arrays[f"{kind}/distance"].reshape(-1, len(times))[:, 1:].clip(1e-6)
        low, median, high = np.percentile(distance, [10, 50, 90], axis=0)
        curves.fill_between(times[1:], low, high, color=BLUE, alpha=0.2, linewidth=0)
        curves.plot(times[1:], median, color=BLUE)
        curves.set(yscale="log", ylabel="Distance from the cycle")

        for name, color in ("path", GREEN), ("state", BLUE):
            taken = arrays[f"{kind}/{name}_time"].reshape(-1, 1)
            share = ((taken >= 0) & (taken <= times)).mean(0)
            shares.step(times, share, where="post", color=color, label=name.capitalize())
        shares.set(ylabel="Share recovered", ylim=(-0.02, 1.02))
        shares.legend(frameon=False)
        for axes in curves, shares:
            axes.set_xscale("symlog", linthresh=1, linscale=0.4)
            axes.set(xlabel="Steps since the kick", xlim=(0, times[-1]))
    return figure


def orbit_color(wrong: float) -> tuple[float, float, float, float]:
    """Green for a valid orbit; for a ghost, redder as more of its actions are wrong."""
    return colormaps["OrRd"](0.45 + 0.55 * wrong) if wrong else colormaps["Greens"](0.7)


def example_orbits(arrays: Arrays, network: str) -> list[tuple[Arrays, str]]:
    """The drawn level's orbits, each with its `loop` and `wrong` share, and a label."""
    here = arrays[f"{network}/orbit_level"] == arrays["example_level"]
    columns = (arrays[f"{network}/orbit_{name}"][here] for name in ("wrong", "share"))
    return [
        (
            {"loop": closed(loop), "wrong": wrong},
            f"{network.capitalize()}, {'ghost' if wrong else 'valid'}: {share:.1%}",
        )
        for loop, wrong, share in zip(arrays[f"{network}/loops"], *columns, strict=False)
    ]


def landscape(arrays: Arrays) -> Figure:
    """Figure 15, with every level's basin shares and every state's closure error."""
    figure, ((picture, errors), bars) = panels(2, 2, 6.6, height_ratios=(3, 2))
    for network, style in ("trained", "o-"), ("untrained", "x:"):
        for orbit, label in example_orbits(arrays, network) if "example_level" in arrays else ():
            color = orbit_color(float(orbit["wrong"]))
            picture.plot(*orbit["loop"][:, :2].T, style, color=color, label=label, markersize=4)
    picture.set(title="Orbits under one level's drive", xlabel="PC 1", ylabel="PC 2")
    if picture.lines:
        picture.legend(fontsize=8)

    for network, hue, axes in zip(("trained", "untrained"), (BLUE, ORANGE), bars, strict=True):
        counts, name = arrays[f"{network}/error_counts"].sum(0), network.capitalize()
        errors.stairs(counts, arrays["error_bins"], fill=True, color=hue, alpha=0.7, label=name)
        shares = arrays[f"{network}/shares"]
        kinds = ("Valid", GREEN), ("Ghost", orbit_color(0.5)), ("Not closed", GREY)
        for k, (label, shade) in enumerate(kinds):
            places, under = np.arange(len(shares)) + 1, shares[:, :k].sum(1)
            axes.bar(places, shares[:, k], bottom=under, color=shade, label=label)
        axes.set(title=name, xlabel="Level", ylabel="Share of states", ylim=(0, 1))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    errors.set(title="Closure", xscale="log", xlabel="L2 closure error", ylabel="States")
    errors.legend(frameon=False)
    figure.legend(handles=bars[0].containers, loc="outside lower center", ncols=3, frameon=False)
    return figure
