"""The chart of docs/performance.md. Needs matplotlib."""

COLOURS = ("#9aa0a6", "#1a73e8", "#e8a33d")


def draw(bars, path):
    """`bars` gives, for each pair of formats, the seconds of each contender."""
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ckport"})
    figure, axes = plt.subplots(figsize=(8, 5), layout="constrained")
    for index, (name, colour) in enumerate(zip(next(iter(bars.values())), COLOURS, strict=True)):
        places = [place + 0.28 * (index - 1) for place in range(len(bars))]
        drawn = axes.barh(places, [each[name] for each in bars.values()], 0.26, label=name, color=colour)
        axes.bar_label(drawn, fmt="%.1f", padding=2, fontsize=8)
    axes.set_yticks(range(len(bars)), list(bars))
    axes.set(xlabel="seconds, whole process", title="Converting 1.9 GB")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, metadata={"Date": None})
