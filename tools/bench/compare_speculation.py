"""Time `pewter generate` with and without speculation, and print a Markdown table of tokens per second.

The modes take turns, and each one's best round counts, since a shared machine only ever slows a round
down. It fails if speculation changes a reply. Options that it does not know go to `pewter generate`.
"""

import argparse
import json
import subprocess
import sys
from typing import Any

CODE = """\
def summarize_orders(orders):
    totals = {}
    for order in orders:
        customer = order["customer"]
        if customer not in totals:
            totals[customer] = {"count": 0, "amount": 0.0}
        totals[customer]["count"] += 1
        totals[customer]["amount"] += order["price"] * order["quantity"]
    lines = []
    for customer in sorted(totals):
        entry = totals[customer]
        lines.append(f"{customer}: {entry['count']} orders, {entry['amount']:.2f}")
    return lines
"""

NOTICE = """\
The ferry to the north island leaves the old harbour at nine every morning and returns at five. Tickets are \
sold at the kiosk beside the lighthouse, and children under six travel free. Bicycles may be taken on board \
for a small fee, but cars must be left in the car park behind the fish market. In stormy weather the captain \
may cancel the crossing, and tickets can then be used on any other day.
"""

PROMPTS = {
    "edit code": f"Rename `totals` to `sums` in this function, and print all of it again.\n\n{CODE}",
    "quote a text": f"{NOTICE}\nRepeat this notice word for word, but change nine to ten.",
    "free-form": "Tell a story about a lighthouse keeper who finds a message in a bottle.",
}


def generate(command: list[str]) -> Any:
    result = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, check=False)
    if result.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{result.stderr}")
    return json.loads(result.stdout)


def rate(reply: Any) -> float:
    measured = reply["timings"]["generation_tokens_per_second"]
    if measured is None:
        sys.exit("a reply was too short to time; raise -n, or use a model that follows instructions")
    return float(measured)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--draft", help="also time this draft model")
    parser.add_argument("--pewter", default="target/release/pewter")
    parser.add_argument("-n", default="256", help="the most tokens in a reply")
    parser.add_argument("--temp", default="0")
    parser.add_argument("--seed", default="1")
    parser.add_argument("--rounds", type=int, default=2)
    options, others = parser.parse_known_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    command = [options.pewter, "generate", "-m", options.model, "--json", "-n", options.n]
    command += ["--temp", options.temp, "--seed", options.seed, *others]
    modes = {"plain": [], "lookup": ["--lookup"]}
    if options.draft:
        modes["draft model"] = ["--draft", options.draft]

    print("| prompt | tokens | speculation | without | with | gain | accepted |")
    print("|---|--:|---|--:|--:|--:|--:|")
    for name, prompt in PROMPTS.items():
        replies: dict[str, list[Any]] = {mode: [] for mode in modes}
        for _ in range(options.rounds):
            for mode, flags in modes.items():
                reply = generate([*command, *flags, prompt])
                replies[mode].append(reply)
                first = replies["plain"][0]
                if any(reply[key] != first[key] for key in ("text", "reasoning", "tokens")):
                    sys.exit(f"{name}: {mode} wrote\n{reply['text']}\nin place of\n{first['text']}")
        without = max(map(rate, replies.pop("plain")))
        for mode, rounds in replies.items():
            best = max(rounds, key=rate)
            drafted, accepted = best["timings"]["drafted_tokens"], best["timings"]["accepted_tokens"]
            share = f" ({accepted / drafted:.0%})" if drafted else ""
            print(
                f"| {name} | {len(best['tokens'])} | {mode} | {without:,.1f} | {rate(best):,.1f} "
                f"| {rate(best) / without:.2f} | {accepted} of {drafted}{share} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
