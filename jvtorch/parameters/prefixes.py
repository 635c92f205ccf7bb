"""The names of parameters in a model of several markers or outcomes. A prefix is a name and a dot."""

import re
from collections.abc import Mapping

BY_EFFECT = re.compile(r"(effect_mean|random_sd|random_corr)\[([^\]]*)\](.*)", re.DOTALL)


def prefixed(prefix: str, name: str) -> str:
    """`bili.mean[year]`, but `random_sd[bili.b0]`."""
    if match := BY_EFFECT.fullmatch(name):
        return f"{match[1]}[{','.join(prefix + each for each in match[2].split(','))}]{match[3]}"
    return prefix + name


def split_prefix(name: str) -> tuple[str, str]:
    """Undo `prefixed`. The prefix is empty where there is none, or more than one."""
    if match := re.fullmatch(r"(\w+\.)(.*)", name, re.DOTALL):
        return match[1], match[2]
    if (match := BY_EFFECT.fullmatch(name)) and len(found := set(re.findall(r"\w+\.", match[2]))) == 1:
        prefix = found.pop()
        return prefix, f"{match[1]}[{match[2].replace(prefix, '')}]{match[3]}"
    return "", name


def choices_for[Value](prefix: str, given: Mapping[str, Value]) -> dict[str, Value]:
    """A part's priors by its own names: those for all, and over them those with its prefix."""
    split = [(*split_prefix(str(key)), value) for key, value in given.items()]
    return {name: value for wanted in ("", prefix) for own, name, value in split if own == wanted}
