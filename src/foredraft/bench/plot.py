"""A benchmark's tokens per second as a bar chart."""

import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path

from foredraft.core.errors import OptionError
from foredraft.core.files import replacing

_FORMATS = ("png", "svg", "pdf")
_COLOURS = ("#9aa3ad", "#1f6feb")


def check_plot(path: Path) -> None:
    """Before the benchmark, so that its time is not lost."""
    if path.suffix[1:].lower() not in _FORMATS:
        raise OptionError(f"--plot must name a file that ends in .png, .svg or .pdf, not {path.name}")
    if not path.parent.is_dir() or path.is_dir():
        raise OptionError(f"--plot {path} cannot be written; name a file in a folder that exists")
    if importlib.util.find_spec("matplotlib") is None:
        raise OptionError("--plot needs matplotlib; install it with `pip install matplotlib`")


def draw_plot(path: Path, title: str, labels: Sequence[str], series: Mapping[str, Sequence[float]]) -> None:
    """`series` has the baseline, and then perhaps the side that is compared with it."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none"}):
        figure = Figure(figsize=(max(6.0, 1.5 * len(labels)), 3.8), dpi=130, layout="constrained")
        axes, baseline, width = figure.subplots(), next(iter(series.values())), 0.8 / len(series)
        for side, (name, rates) in enumerate(series.items()):
            places = [place + (side - (len(series) - 1) / 2) * width for place in range(len(labels))]
            bars = axes.bar(places, rates, width, label=name, color=_COLOURS[side])
            ratios = [
                f"\n{rate / base:.2f}x" if side and base else "" for rate, base in zip(rates, baseline, strict=True)
            ]
            axes.bar_label(bars, [f"{rate:.1f}{ratio}" for rate, ratio in zip(rates, ratios, strict=True)], fontsize=9)
        axes.set_xticks(range(len(labels)), labels)
        axes.set_ylabel("tokens per second")
        axes.set_title(title, fontsize=10)
        axes.margins(y=0.2)
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside lower center", ncols=2, frameon=False)
        try:
            with replacing(path) as temporary:
                figure.savefig(temporary, format=path.suffix[1:].lower())
        except OSError as error:
            raise OptionError(f"--plot {path} cannot be written: {error.strerror}") from error
