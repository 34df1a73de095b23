"""The sparse experiment's rows and its picture. A row has `figures`, and perhaps a `curve` or `stops` to draw."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from haltwise.experiments.plots import drawing

#: The problems take these in turn.
SNRS = (20, 30, 40)
CURVES = ("ista-20", "fista-20", "lista", "lista-last", "lista-stop-fixed", "vamp")
POLICIES = {"lista-stop": "lista-stop-fixed", "vamp-stop": "vamp"}


@dataclass(frozen=True)
class Scores:
    """Rows from squared `errors` (samples, exits), for signals of these `energies` (samples,)."""

    energies: Tensor

    def figures(self, errors: Tensor) -> dict[str, float]:
        groups = {"mixed": slice(None)} | {str(snr): slice(k, None, len(SNRS)) for k, snr in enumerate(SNRS)}
        ratios = {name: errors[rows].sum() / self.energies[rows].sum() for name, rows in groups.items()}
        return {name: round(10 * float(ratio.log10()), 2) for name, ratio in ratios.items()}

    def fixed(self, errors: Tensor, exit: int) -> dict[str, Any]:
        figures = self.figures(errors[:, exit]) | {"steps": exit % errors.shape[1] + 1}
        return {"figures": figures, "curve": [self.figures(column)["mixed"] for column in errors.T]}

    def stopped(self, errors: Tensor, exits: Tensor) -> dict[str, Any]:
        steps = round(float(exits.double().mean()) + 1, 2)
        groups = (exits[k :: len(SNRS)] for k in range(len(SNRS)))
        return {
            "figures": self.figures(errors.gather(1, exits[:, None])[:, 0]) | {"steps": steps},
            "stops": [(group.bincount(minlength=errors.shape[1]) / len(exits)).tolist() for group in groups],
        }

    def beside_equal_cost(self, name: str, errors: Tensor, exits: Tensor) -> dict[str, Any]:
        """A policy's row, with its `gain` in dB over the better of the two fixed depths around its mean."""
        row, mean = self.stopped(errors, exits), exits.double().mean()
        rivals = (self.fixed(errors, int(exit)) for exit in (torch.floor(mean), torch.ceil(mean)))
        rival = min(rivals, key=lambda each: each["figures"]["mixed"])
        row["figures"]["gain"] = round(rival["figures"]["mixed"] - row["figures"]["mixed"], 2)
        return {name: row, f"{name}-equal-cost": rival}


def plot(rows: Mapping[str, Any], path: Path) -> None:
    with drawing(path, 12, 3.8) as figure:
        convergence, *panels = figure.subplots(1, 3, width_ratios=[3, 2, 2])
        steps = torch.arange(1, len(rows["vamp"]["curve"]) + 1)
        lines = {name: convergence.plot(steps, rows[name]["curve"][: len(steps)], label=name)[0] for name in CURVES}
        for panel, (name, network) in zip(panels, POLICIES.items(), strict=True):
            figures, below = rows[name]["figures"], torch.zeros(len(steps))
            convergence.plot(
                figures["steps"], figures["mixed"], "*", ms=12, color=lines[network].get_color(), label=name
            )
            for snr, shares in zip(SNRS, rows[name]["stops"], strict=True):
                panel.bar(steps, shares, bottom=below, label=f"{snr} dB")
                below = below + torch.tensor(shares)
            panel.set(title=f"Where {name} stops", xlabel="Step", ylabel="Share of the problems", xticks=steps[1::2])
            panel.legend()
        convergence.set(title="Convergence", xlabel="Step", ylabel="NMSE in dB, mixed", xticks=steps[1::2])
        convergence.set_ylim(top=2)
        convergence.legend(fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5))
