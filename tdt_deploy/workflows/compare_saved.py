"""Two runs that `bench` saved."""

from collections.abc import Iterator

from tdt_deploy.errors import listed
from tdt_deploy.measure.results import EngineResult, Results
from tdt_deploy.measure.verdict import (
    Finding,
    Side,
    Tolerance,
    judge,
    on_labelled,
    other_shapes,
    unpaired_ratio,
    version_notes,
)


def compare_saved(base: Results, new: Results, tolerance: Tolerance) -> tuple[list[Finding], list[str]]:
    base_names, new_names = ([result.engine for result in side.results] for side in (base, new))
    pairs = [(b, new.results[new_names.index(b.engine)]) for b in base.results if b.engine in new_names]
    if len(pairs) < len(base_names) == len(new_names):  # renamed engines keep their places
        rest = (
            [r for r in base.results if r.engine not in new_names],
            [r for r in new.results if r.engine not in base_names],
        )
        pairs += zip(*rest, strict=False)
    if not pairs:
        reason = (
            "The two runs have no engine name in common, and not as many engines. Bench the same list "
            "on both sides."
        )
        return [
            Finding("not comparable", reason, Side(", ".join(base_names)), Side(", ".join(new_names)))
        ], []
    findings = []
    for b, n in pairs:
        sides = [Side(r.engine, r.latency_ms.p50, r.accuracy.mean_px if r.accuracy else None) for r in (b, n)]
        if reason := " ".join(_mismatches(base, new, b, n)):
            findings.append(Finding("not comparable", reason, sides[0], sides[1]))
            continue
        ratio = unpaired_ratio(b.process_medians_ms(), n.process_medians_ms())
        advice = "Save both with more --processes, or compare the engines themselves."
        answers = None
        if b.accuracy and n.accuracy:
            scored_on = listed(list(base.recordings)) or "the saved recordings"
            answers = on_labelled(b.accuracy.mean_px, n.accuracy.mean_px, tolerance.max_loss_px, scored_on)
        findings.append(judge(sides[0], sides[1], ratio, tolerance.threshold, advice, answers))
    notes = [
        "Saved runs were not interleaved: any change in the machine's load between them counts as NEW's."
    ]
    if any(finding.ratio and finding.loss_px is None for finding in findings):
        notes.append("Accuracy was not compared: that needs both runs saved with labelled --data.")
    paired = {result.engine for pair in pairs for result in pair}
    notes += [
        f"{name} is in only one of the runs, and was not judged."
        for name in base_names + new_names
        if name not in paired
    ]
    return findings, notes + version_notes(base.environment.versions, new.environment.versions)


def _mismatches(base: Results, new: Results, b: EngineResult, n: EngineResult) -> Iterator[str]:
    on_gpu = "cuda" in (b.device, n.device)
    machines = [side.environment.identity(on_gpu) for side in (base, new)]
    for what in machines[0]:
        if machines[0][what] != machines[1][what]:
            yield (
                f"The machines differ in {what}: {machines[0][what]}, then {machines[1][what]}. Bench "
                "both on one."
            )
    if b.threads != n.threads:
        yield f"BASE ran on {b.threads} threads and NEW on {n.threads}. Bench both with the same --threads."
    if reason := other_shapes(b, n):
        yield reason
    if (
        b.accuracy
        and n.accuracy
        and (base.recordings, b.accuracy.frames) != (new.recordings, n.accuracy.frames)
    ):
        yield "The two were scored on different recordings. Bench both on the same --data."
