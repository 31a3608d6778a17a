"""Compares two sets of records. A record maps the place of each value to the value."""

import re
from collections import defaultdict

_NUMBERED = re.compile(r"(?<=[/-])\d+\b")


def compare(before, now, values=1):
    """Returns whether all is the same, and the lines that say so. New values are no difference."""
    lines, different, new = [], 0, defaultdict(set)
    for case, old in before.items():
        if old is None or now[case] is None:
            found = [f"it failed {'at the commit' if old is None else 'in the working tree'}"]
        else:
            found = list(_differences(old, now[case]))
            for place in now[case].keys() - old.keys():
                new[_NUMBERED.sub("N", place)].add(case)
        if found:
            different += 1
            lines += [f"DIFFERS {case} ({len(found)})", *(f"  {one}" for one in found[:values])]
    lines += [f"new {place}, in {len(cases)} cases" for place, cases in sorted(new.items())]
    count = sum(len(record or ()) for record in before.values())
    lines.append(f"{len(before) - different} of {len(before)} cases are the same ({count} values).")
    return not different, lines


def _differences(old, new):
    for place, value in old.items():
        if place not in new:
            yield f"{place}: {value!r} is gone"
        elif repr(new[place]) != repr(value):  # unlike ==, this tells 1 from 1.0 and NaN is itself
            yield f"{place}: {value!r} is now {new[place]!r}"
