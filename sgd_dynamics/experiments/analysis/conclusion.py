"""What a comparison or a sweep found, in a few plain sentences."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean

from sgd_dynamics.experiments.analysis.groups import GD_TWIN, Group
from sgd_dynamics.experiments.analysis.parting import SHARPNESS
from sgd_dynamics.experiments.analysis.seeds import late_means, number, over_seeds
from sgd_dynamics.samplers import RandomReshuffle
from sgd_dynamics.stability import EVENTS, Finding

BASELINE = RandomReshuffle.name
_MOST_NAMED = 4


def paragraphs(*blocks: Iterable[str]) -> str:
    """Each block of lines as a paragraph, unless it is empty."""
    return "\n\n".join(filter(None, map("\n".join, blocks)))


def of_comparison(
    groups: Sequence[Group], from_gd: Mapping[str, Finding], from_baseline: Mapping[str, Finding]
) -> Iterator[str]:
    """Doubts first. Then whether SGD left GD's path, whether order mattered, and the controls."""
    yield from _unfinished(groups)
    seeds = max(len(group.runs) for group in groups)
    if seeds == 2:
        yield "Two seeds give only a rough spread, so a small difference may be chance."
    late = _late(groups, SHARPNESS)
    schemes = [group.label for group in groups if not group.is_control and group.label != GD_TWIN]
    controls = [group.label for group in groups if group.is_control]
    subject, twins = ("SGD", schemes) if schemes else ("The controls", controls)
    parted, stayed, open_ = _sorted({name: from_gd[name] for name in twins})
    if parted:
        which = "" if len(parted) == len(twins) else f" under {_listed(parted)}"
        after = min(from_gd[name].after or 0 for name in parted)
        by = max(from_gd[name].step or 0 for name in parted)
        rest = f" It did not under {_listed(stayed)}." if stayed else ""
        when = f"between steps {after:,} and {by:,}" if after else f"by step {by:,}"
        yield (
            f"{subject} left the path of gradient descent (GD){which} {when}."
            f"{_ending(parted, late, GD_TWIN)}{rest}"
        )
    elif stayed:
        which = "" if len(stayed) == len(twins) else f" under {_listed(stayed)}"
        yield (
            f"{subject} did not clearly leave the path of gradient descent (GD){which}."
            f"{_ending(stayed, late, GD_TWIN)}"
        )
    if open_:
        reasons = "; ".join(dict.fromkeys(from_gd[name].reason or "" for name in open_))
        cure = " Run three seeds or more." * (seeds == 1)
        which = subject if len(open_) == len(twins) else _listed(open_)
        yield (
            f"Whether {which} left the path of gradient descent (GD) cannot be told: {reasons}."
            f"{cure}{_ending(open_, late, GD_TWIN)}"
        )
    yield from _order({n: from_baseline[n] for n in schemes if n in from_baseline}, late)
    if schemes and (reference := BASELINE if BASELINE in schemes else schemes[0]) in parted:
        yield from _explained(controls, reference, late)


def of_sweep(groups: Sequence[Group]) -> Iterator[str]:
    """How the runs ended, and the settings with the highest and lowest accuracy and sharpness."""
    outcomes = Counter(run.outcome for group in groups for run in group.runs)
    counts = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common())
    yield f"{outcomes.total()} runs of {len(groups)} setting{'s' * (len(groups) > 1)}: {counts}."
    yield from _unfinished(groups)
    finished = [group for group in groups if group.finished]
    scores = {group.label: over_seeds(group.runs, "test/accuracy").mean for group in finished}
    accuracy = {label: values[-1] for label, values in scores.items() if len(values)}
    if len(accuracy) > 1:
        low, *_, high = sorted(accuracy, key=accuracy.__getitem__)
        yield (
            f"Test accuracy ended between {accuracy[low]:.1%} ({low}) and "
            f"{accuracy[high]:.1%} ({high})."
        )
    if len(late := _late(groups, SHARPNESS)) > 1:
        low, *_, high = sorted(late, key=late.__getitem__)
        yield (
            "Over the last quarter of the steps, sharpness (the loss's steepest curvature) "
            f"averaged between {number(late[low])} ({low}) and {number(late[high])} ({high})."
        )


def criteria(groups: Sequence[Group]) -> Iterator[str]:
    """For each criterion, the groups that met it and when. Those never met share one line."""
    if lines := list(_criteria(groups)):
        yield "Published criteria (for research; none needs action, and the glossary defines them):"
        yield from lines


def _criteria(groups: Sequence[Group]) -> Iterator[str]:
    never = []
    for event, title in EVENTS.items():
        lines, statuses = [], Counter[str]()
        for group in (group for group in groups if not group.is_control):
            statuses.update(summary.status[event] for summary in group.summaries)
            if steps := sorted(group.seen_steps(event)):
                when = " to ".join(f"{step:,}" for step in dict.fromkeys([steps[0], steps[-1]]))
                seeds = f", in {len(steps)} of {len(group.runs)} seeds" * (len(group.runs) > 1)
                lines.append(f"  {group.label}: by step {when}{seeds}")
        doubt = f" (undetermined in {statuses['undetermined']})" * ("undetermined" in statuses)
        if lines:
            yield from (f"{title}{doubt}:", *lines)
        elif statuses.keys() - {"not applicable"}:
            never.append(title + doubt)
    if never:
        yield f"Met in no run: {'; '.join(never)}."


def _unfinished(groups: Sequence[Group]) -> Iterator[str]:
    cut = []
    for group in groups:
        outcomes = Counter(run.outcome for run in group.runs if run.outcome != "finished")
        if counts := [f"{n} of {len(group.runs)} {kind}" for kind, n in sorted(outcomes.items())]:
            cut.append(f"{group.label} ({', '.join(counts)})")
    if cut:
        yield f"Not every run finished: {_listed(cut)}."


def _order(findings: Mapping[str, Finding], late: Mapping[str, float]) -> Iterator[str]:
    parted, stayed, open_ = _sorted(findings)
    if parted:
        ending = _ending(parted, late, BASELINE)
        yield f"The order of examples mattered: {_listed(parted)} parted from {BASELINE}.{ending}"
    elif stayed:
        which = _listed(stayed) if open_ else "the other schemes"
        yield f"The order made no clear difference: {which} did not part from {BASELINE}."


def _explained(controls: Sequence[str], reference: str, late: Mapping[str, float]) -> Iterator[str]:
    if not ({reference, GD_TWIN} <= late.keys() and (gap := late[reference] - late[GD_TWIN])):
        return
    shares = {name: (late[name] - late[GD_TWIN]) / gap for name in controls if name in late}
    if nearest := sorted(shares, key=lambda name: abs(shares[name] - 1)):
        named = ", ".join(f"{name} {shares[name]:.0%}" for name in nearest)
        yield f"Of the gap in sharpness between {reference} and GD, the controls give: {named}."


def _sorted(findings: Mapping[str, Finding]) -> tuple[list[str], list[str], list[str]]:
    """The twins that parted, those that did not, and those for which it is open."""
    kinds = defaultdict(list)
    for name, finding in findings.items():
        kinds[finding.status if finding.step is None else "parted"].append(name)
    return kinds["parted"], kinds["not seen"], kinds["undetermined"]


def _ending(names: Sequence[str], late: Mapping[str, float], reference: str) -> str:
    if not late.get(reference) or not (known := [name for name in names if name in late]):
        return ""
    title = "GD" if reference == GD_TWIN else reference
    gaps = sorted((late[name] - late[reference]) / abs(late[reference]) for name in known)
    ends = [f"{abs(gap):.0%} {'above' if gap > 0 else 'below'}" for gap in (gaps[0], gaps[-1])]
    if min(abs(gaps[0]), abs(gaps[-1])) < 0.005 or max(map(abs, gaps)) < 0.01:
        within = max(1, round(100 * max(map(abs, gaps))))
        return f" Late in the run, sharpness was within {within}% of {title}'s."
    if gaps[0] * gaps[-1] < 0:
        return f" Late in the run, sharpness was between {ends[0]} and {ends[1]} {title}'s."
    sizes = dict.fromkeys(f"{size:.0%}" for size in sorted([abs(gaps[0]), abs(gaps[-1])]))
    span = f"{' to '.join(sizes)} {'above' if gaps[-1] > 0 else 'below'}"
    return f" Late in the run, sharpness was {span} {title}'s."


def _late(groups: Sequence[Group], key: str) -> dict[str, float]:
    means = {group.label: late_means(group.runs, key) for group in groups if group.finished}
    return {label: fmean(values) for label, values in means.items() if values}


def _listed(names: Sequence[str]) -> str:
    if len(names) > _MOST_NAMED + 1:
        names = [*names[:_MOST_NAMED], f"{len(names) - _MOST_NAMED} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
