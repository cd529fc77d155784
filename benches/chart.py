#!/usr/bin/env python3
"""Draw the ratios that `race.py --json` wrote as the README's chart.

chart.py ratios.json "Xing4.0's shapes, 40 layers" > docs/speed.svg
"""

import json
import sys
from html import escape
from pathlib import Path

LABELS = {
    "prefill": "512-token prompt",
    "decode": "one stream",
    "mtp": "one stream, MTP on",
    "batch": "eight streams",
}
AT_DEPTH = {"prefill": "{:,}-token prompt", "decode": "one stream at {:,}"}
WIDTH, LEFT, TOP, ROW = 640, 180, 64, 30


def chart(ratios: dict[str, float], subtitle: str) -> str:
    bars = [(label, ratios[name]) for name, label in LABELS.items() if name in ratios]
    for kind, label in AT_DEPTH.items():
        deep = [name for name in ratios if name.startswith(f"{kind}_")]
        bars += [(label.format(int(name.split("_")[1])), ratios[name]) for name in deep]
    unit = (WIDTH - LEFT - 64) / max(ratio for _, ratio in bars)
    bottom, peer = TOP + ROW * len(bars), round(LEFT + unit)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + 32}"'
        ' font-family="sans-serif" font-size="14" fill="#1f2328">',
        '<rect width="100%" height="100%" rx="6" fill="#fff"/>',
        '<text x="16" y="26" font-weight="bold">Speed against llama.cpp</text>',
        f'<text x="16" y="46" fill="#59636e">{escape(subtitle)}</text>',
    ]
    for row, (label, ratio) in enumerate(bars):
        y, width = TOP + ROW * row, round(unit * ratio)
        lines += [
            f'<text x="{LEFT - 8}" y="{y + 16}" text-anchor="end">{label}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{width}" height="22" fill="#54aeff"/>',
            f'<text x="{LEFT + width + 8}" y="{y + 16}">{ratio:.1f}×</text>',
        ]
    lines += [
        f'<path d="M{peer} {TOP - 6}V{bottom}" stroke="#1f2328" stroke-dasharray="4"/>',
        f'<text x="{peer}" y="{bottom + 16}" text-anchor="middle">llama.cpp</text>',
    ]
    return "\n".join([*lines, "</svg>"])


if __name__ == "__main__":
    print(chart(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2]))
