"""The survey's tables, and whether it passed."""

from bench import harness
from bench.survey.drive import OUTCOMES, Result

MUST_JOIN = 0.9
"""Of the sound models."""


def line(result: Result) -> str:
    words = ["sound" if result.sound else "unsound", result.outcome]
    if result.padding != "off":
        words.append(f"padding {result.padding}")
    if result.sound and not result.joined:
        words.append("NOT JOINED")
    if result.wrong:
        words.append(f"{result.wrong} of {result.answers} answers WRONG")
    cause = f": {result.cause}" if result.cause else ""
    return f"{result.name} ({result.source}): {', '.join(words)}{cause}"


def summarize(results: list[Result]) -> None:
    outcomes = [*OUTCOMES.values(), "refused"]
    rows = []
    for sound in True, False:
        for source in dict.fromkeys(result.source for result in results):
            group = [r for r in results if (r.sound, r.source) == (sound, source)]
            counts = [sum(r.outcome == outcome for r in group) for outcome in outcomes]
            joined, wrong = sum(r.joined for r in group), sum(r.wrong > 0 for r in group)
            title = f"{'sound' if sound else 'unsound'}, {source}"
            rows.append((title, len(group), *counts, joined, wrong))
    harness.print_table("Models", ("", "models", *outcomes, "joined", "wrong"), rows)

    sound = [result for result in results if result.sound]
    print(f"{sum(r.joined for r in sound)} of {len(sound)} sound models joined.")
    for ignores, title in (True, "ignore padding"), (False, "count padding"):
        group = [r for r in sound if r.padding != "off" and r.ignores_padding == ignores]
        print(
            f"{sum(r.padding == 'passed' for r in group)} of {len(group)} that {title} were padded."
        )
    wrong, answers = sum(r.wrong for r in results), sum(r.answers for r in results)
    print(f"{wrong:,} of {answers:,} answers were wrong.")


def failure(results: list[Result]) -> str | None:
    if wrong := [f"{r.name} ({r.source})" for r in results if r.wrong]:
        return f"wrong answers from {', '.join(wrong)}"
    joined = [result.joined for result in results if result.sound]
    if sum(joined) < MUST_JOIN * len(joined):
        return f"only {sum(joined)} of {len(joined)} sound models joined; {MUST_JOIN:.0%} must"
    return None
